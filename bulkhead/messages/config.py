"""The resolved configuration: no "auto" is left in it, and nothing changes it after start-up."""

import enum
import hashlib
from typing import Literal, TypeAlias

import msgspec

DType: TypeAlias = Literal["bfloat16", "float16", "float32"]
AttentionBackend: TypeAlias = Literal["flashinfer", "triton", "torch"]


class StartError(Exception):
    """The server cannot start as configured. The text is for the user and names the cause."""


class Section(msgspec.Struct, frozen=True, kw_only=True):
    pass


class Llama3Rope(Section, frozen=True, kw_only=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


class ModelSpec(Section, frozen=True, kw_only=True):
    """A checkpoint's configuration, in one spelling."""

    folder: str
    architecture: str
    layers: int
    width: int
    mlp_width: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Rope | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_head: bool = False
    end_token_ids: tuple[int, ...] = ()


class Limits(Section, frozen=True, kw_only=True):
    """Every capacity that two actors must agree on is read or derived here, and only here."""

    context_tokens: int
    page_size: int
    rows: int
    """Requests that may run at once."""
    prefill_tokens: int
    """Prompt tokens in one step. Decodes ride along on top of these."""
    steps_in_flight: int

    @property
    def step_tokens(self) -> int:
        return self.prefill_tokens + self.rows

    @property
    def row_pages(self) -> int:
        return self.pages_for(self.context_tokens)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class SamplingDefaults(Section, frozen=True, kw_only=True):
    """For the settings that a request leaves out."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


class GatewayConfig(Section, frozen=True, kw_only=True):
    host: str
    port: int
    model_name: str
    max_queued_requests: int
    fault_injection: bool
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    incremental_streaming: bool = False
    """`/generate` streams only what is new."""
    model_path: str = ""
    tokenizer_path: str = ""
    """These two as the operator gave them, for clients that load the tokenizer too."""
    api_key_digest: bytes | None = None
    admin_key_digest: bytes | None = None
    """From `key_digest`. No actor is told a key itself, so none can leak it."""
    allowed_origins: tuple[str, ...] = ()
    log_requests: bool = False


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


ToolCallParser = Literal["qwen", "llama3", "pythonic", "deepseekv3", "deepseekv31", "gpt-oss"]
ReasoningParser = Literal["qwen3", "deepseek-r1", "deepseek-v3", "gpt-oss"]


class TokenizerConfig(Section, frozen=True, kw_only=True):
    folder: str
    chat_template: str | None = None
    """The text of one that replaces the checkpoint's, so that a restart reads no edited file."""
    tool_call_parser: ToolCallParser | None = None
    reasoning_parser: ReasoningParser | None = None


class SchedulerConfig(Section, frozen=True, kw_only=True):
    policy: Literal["fcfs", "lpm"]
    prefix_cache: bool
    queue_timeout_s: float | None = None


class Rung(enum.StrEnum):
    """A feature that the supervisor may switch off when faults belong to no request, in order."""

    CUDA_GRAPHS = "cuda_graphs"
    ATTENTION_BACKEND = "attention_backend"


class ExecutorConfig(Section, frozen=True, kw_only=True):
    device: Literal["cpu", "cuda"]
    gpu_id: int
    dtype: DType
    dummy_weights: bool
    attention_backend: AttentionBackend
    graph_rows: int
    """The largest decode batch that runs as a CUDA graph; 0 for none."""
    memory_fraction: float | None
    """The share of memory for weights and KV. None takes what the measured peak leaves."""
    max_total_tokens: int | None

    def rungs(self) -> list[Rung]:
        """What is still switched on."""
        enabled = {
            Rung.CUDA_GRAPHS: self.graph_rows > 0,
            Rung.ATTENTION_BACKEND: self.attention_backend == "flashinfer",
        }
        return [rung for rung in Rung if enabled[rung]]

    def without(self, rung: Rung) -> "ExecutorConfig":
        match rung:
            case Rung.CUDA_GRAPHS:
                return msgspec.structs.replace(self, graph_rows=0)
            case Rung.ATTENTION_BACKEND:
                return msgspec.structs.replace(self, attention_backend="triton")


class SupervisorConfig(Section, frozen=True, kw_only=True):
    standbys: int
    max_restarts: int
    watchdog_timeout_s: float
    drain_timeout_s: float
    state_dir: str
    crash_dump_folder: str | None


class DeviceConfig(Section, frozen=True, kw_only=True):
    """All that decides what a step computes. Crash dumps store it: new fields need defaults."""

    model: ModelSpec
    limits: Limits
    executor: ExecutorConfig


class Config(DeviceConfig, frozen=True, kw_only=True):
    gateway: GatewayConfig
    tokenizer: TokenizerConfig
    scheduler: SchedulerConfig
    supervisor: SupervisorConfig
    log_level: str = "info"

    @property
    def device(self) -> DeviceConfig:
        return DeviceConfig(model=self.model, limits=self.limits, executor=self.executor)
