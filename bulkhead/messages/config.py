"""The resolved configuration: no "auto" is left in it, and nothing changes it after start-up."""

import enum
import hashlib
import ipaddress
from typing import Any, Literal, Self, TypeAlias

from msgspec import field
from msgspec.structs import replace

from bulkhead.messages.base import Section, cdiv
from bulkhead.messages.lora import LoraConfig
from bulkhead.messages.model import DraftSpec, ModelSpec
from bulkhead.messages.parallelism import Parallelism, Shard

DType: TypeAlias = Literal["bfloat16", "float16", "float32"]
AttentionBackendName: TypeAlias = Literal["flashinfer", "triton", "native", "torch"]
Fp8ActivationsMode: TypeAlias = Literal["never", "where-faster", "always"]

FALLBACK_BACKENDS: dict[AttentionBackendName, AttentionBackendName] = {
    "flashinfer": "triton",
    "native": "torch",
}
"""The fallback for each backend that is compiled by the machine's own toolchain."""

MAX_SPECULATED_TOKENS = 512
"""With more tokens in a step, compute costs more than reading the weights, so drafts do not pay."""


class StartError(Exception):
    """The server cannot start as configured. The text is for the user and names the cause."""


class Limits(Section, frozen=True, kw_only=True):
    """Every capacity that two actors must agree on is read or derived here, and only here."""

    context_length: int = field(name="context_tokens")
    page_size: int
    max_running_requests: int = field(name="rows")
    prefill_tokens: int
    """The most prompt tokens in one step. Decode tokens come on top."""
    steps_in_flight: int
    num_draft_tokens: int = field(default=1, name="block")
    """The most tokens per request in a decode step: its last token, and the drafts after it."""

    @property
    def decode_tokens(self) -> int:
        """The most decode tokens in one step, over all requests."""
        rows = self.max_running_requests
        return max(rows, min(rows * self.num_draft_tokens, MAX_SPECULATED_TOKENS))

    @property
    def step_tokens(self) -> int:
        return self.prefill_tokens + self.decode_tokens

    @property
    def row_pages(self) -> int:
        return self.pages_for(self.context_length)

    def pages_for(self, tokens: int) -> int:
        return cdiv(tokens, self.page_size)


class SamplingDefaults(Section, frozen=True, kw_only=True):
    """The values of the sampling settings that a request leaves out."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


class ResponseStoreConfig(Section, frozen=True, kw_only=True):
    size_bytes: int
    ttl_s: float


class PoolingDefaults(Section, frozen=True, kw_only=True):
    """The checkpoint's values for what a call to embed or score leaves out."""

    prompts: dict[str, str] = {}
    """The texts that may be put before an input, by name."""
    prompt: str = ""
    sigmoid: bool = False
    dimensions: int = 0
    label_tokens: tuple[int, ...] = ()
    """The tokens for "yes" and "no", if the model is a reranker that also generates."""


class GatewayConfig(Section, frozen=True, kw_only=True):
    host: str
    port: int
    model_name: str
    model_aliases: tuple[str, ...] = ()
    """Further names that `/v1/models` lists."""
    max_queued_requests: int
    fault_injection: bool
    sampling_defaults: SamplingDefaults = SamplingDefaults()
    pooling_defaults: PoolingDefaults = PoolingDefaults()
    logprobs_mode: Literal["auto", "raw_logprobs", "temperature_logprobs"] = "auto"
    """With auto, SGLang's routes give log probabilities after temperature and OpenAI's do not."""
    random_seed: int | None = None
    """Determines the seeds of the requests that give none. With None, they are random."""
    incremental_streaming: bool = False
    """`/generate` streams only what is new."""
    model_path: str = ""
    tokenizer_path: str = ""
    """Both paths are as the operator gave them, for clients that load the tokenizer too."""
    model_type: str = ""
    """transformers' name for the model's family."""
    api_key_digests: tuple[bytes, ...] = ()
    admin_key_digest: bytes | None = None
    """Digests come from `key_digest`. No actor is given a key itself, so none can leak it."""
    allow_remote_admin: bool = False
    allowed_origins: tuple[str, ...] = ()
    log_requests: bool = False
    response_store: ResponseStoreConfig | None = None


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


ToolCallParser = Literal[
    "qwen", "qwen3_coder", "llama3", "pythonic", "deepseekv3", "deepseekv31", "gpt-oss", "gemma4",
    "glm", "mistral",
]  # fmt: skip
ReasoningParser = Literal[
    "qwen3", "deepseek-r1", "deepseek-v3", "gpt-oss", "gemma4", "glm45", "mistral"
]


class TokenizerConfig(Section, frozen=True, kw_only=True):
    folder: str
    num_ids: int = 0
    """One more than the highest token id. The model's `vocab_size` may be above or below it."""
    chat_template: str | None = None
    """The text of --chat-template. It is kept here so that a restart reads no edited file."""
    default_template_kwargs: bytes = b"{}"
    """A JSON object of template variables, which a chat's own override."""
    tool_call_parser: ToolCallParser | None = None
    reasoning_parser: ReasoningParser | None = None
    chats: bool = True
    """False for a model that does not generate, or whose template writes only pairs."""
    lower_case: bool = False
    appends_end_token: bool = False
    """Whether each input to embed or score must end with the tokenizer's `eos_token`."""
    pair_template: str | None = None
    """A reranker's chat template, which writes a query and a document as one prompt."""


class ImageConfig(Section, frozen=True, kw_only=True):
    """How images become the inputs of `ModelSpec.vision`."""

    refusal: str = "this model has no vision tower"
    """Why the server takes no images, if it takes none."""
    per_prompt: int = 0
    allowed_domains: tuple[str, ...] = ()
    decoders: int = 1
    processor: dict[str, Any] = {}
    image_processor: dict[str, Any] = {}
    """The settings of transformers' two classes."""
    tower_digest: bytes = b""
    """Is part of each image's digest, since a stored page's key covers only the text model."""


class SchedulerConfig(Section, frozen=True, kw_only=True):
    policy: Literal["fcfs", "lpm"]
    prefix_cache: bool
    queue_timeout_s: float | None = None
    scrub_share: float = 0.0
    """The share of the device's time that goes to checking the KV and the weights."""


GB = 10**9
"""The unit of the tiers' flags."""


PrefetchPolicy: TypeAlias = Literal["best_effort", "wait_complete", "timeout"]


class StorageConfig(Section, frozen=True, kw_only=True):
    backend: str
    url: str
    """The URL may hold a password, so it is shown only after redaction."""
    capacity_bytes: int
    options: dict[str, Any] = {}
    prefetch_policy: PrefetchPolicy = "timeout"
    io_timeout_s: float = 5.0
    """After this long, a call to the backend is a miss."""


WritePolicy: TypeAlias = Literal["write_through", "write_through_selective", "write_back"]


class TiersConfig(Section, frozen=True, kw_only=True):
    """The tiers of the KV cache below the device."""

    host_ratio: float = 2.0
    host_bytes: int | None = None
    """The host tier's size, which overrides `host_ratio`."""
    write_policy: WritePolicy = "write_through"
    storage: StorageConfig | None = None


class SpeculationConfig(Section, frozen=True, kw_only=True):
    draft: DraftSpec | None = None
    """Without a draft model, drafts are copied from earlier in the request's own tokens."""
    active: bool = True
    """The fallback clears only this field, since held memory is laid out for the draft model."""
    backoff: bool = True
    """Whether drafting pauses while it is slower than plain steps."""


class Fallback(enum.StrEnum):
    """A feature that the supervisor switches off, in this order, if no request is at fault."""

    CACHE_TIERS = "cache_tiers"
    SPECULATION = "speculation"
    CUDA_GRAPHS = "cuda_graphs"
    ATTENTION_BACKEND = "attention_backend"


class ExecutorConfig(Section, frozen=True, kw_only=True):
    device: Literal["cpu", "cuda"]
    gpu_id: int
    """The GPU of each node's first rank."""
    dtype: DType
    dummy_weights: bool
    attention_backend: AttentionBackendName
    cuda_graph_max_bs: int = field(name="graph_rows")
    """The largest decode batch that runs as a CUDA graph; 0 for none."""
    cuda_graph_max_tokens: int = 0
    """The most tokens of a step with prompts that runs as a CUDA graph; 0 for none."""
    memory_fraction: float | None
    """The share of memory for weights and KV. None takes what the measured peak leaves."""
    gpu_memory_utilization: float | None = None
    """The most of a GPU that the weights, KV and all executors take together."""
    max_total_tokens: int | None
    fp8_kv: bool = False
    """The pool holds float8_e4m3fn instead of `dtype`."""
    fp8_weights: bool = False
    """The layers' matrices are quantised as they load. A quantised checkpoint leaves this off."""
    fp8_activations: Fp8ActivationsMode = "never"
    """When the inputs of FP8 matrices are rounded to FP8 too."""
    window_ratio: float = 0.2
    """The sliding-window pool's size relative to the main pool, unless requests need more."""
    max_snapshots: int | None = None
    """The size of the pool of recurrent states. With None, it follows the main pool's."""
    routed_experts: bool = False
    """Each token's experts are kept beside its KV, for the requests that ask for them."""
    holds_memory: bool = True
    """The device can share its memory. Otherwise the weights and KV end with each executor."""
    invariant_on: str = ""
    """Under `--enable-deterministic-inference`, the processor and versions that decide the bits."""

    @property
    def deterministic(self) -> bool:
        return bool(self.invariant_on)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2


class SupervisorConfig(Section, frozen=True, kw_only=True):
    standbys: int
    max_restarts: int
    watchdog_timeout_s: float
    drain_timeout_s: float
    state_dir: str
    crash_dump_folder: str | None
    node_timeout_s: float = 300.0
    """How long requests wait for a lost node."""


class ClusterConfig(Section, frozen=True, kw_only=True):
    """How the nodes of a server find each other. Their shared secret is never put here."""

    host: str
    port: int
    """Where node 0 listens for the others."""
    node: int = 0
    launcher: Literal["operator", "ray"] = "operator"
    """Who starts the other nodes' supervisors."""


class FlagValues(Section, frozen=True, kw_only=True):
    """The resolved flags, for `/server_info` and the nodes' handshake. None of them is secret."""

    json: dict[str, str] = {}
    """Each flag's value as JSON, by the flag's name in snake case."""
    compared: tuple[str, ...] = ()
    """The flags that must be equal on all nodes."""


class DeviceConfig(Section, frozen=True, kw_only=True):
    """All that decides what a step computes. Crash dumps store it: new fields need defaults."""

    model: ModelSpec
    limits: Limits
    executor: ExecutorConfig
    tiers: TiersConfig | None = None
    speculation: SpeculationConfig | None = None
    lora: LoraConfig | None = None
    parallelism: Parallelism = Parallelism()
    replica: int = 0
    rank: int = 0
    """`replica` and `rank` identify the receiving process. Storage gets its node's first rank."""

    @property
    def shard(self) -> Shard:
        return Shard.of(self.parallelism, self.rank, self.model.num_hidden_layers)

    @property
    def local_model(self) -> ModelSpec:
        return self.shard.narrow(self.model)

    @property
    def node(self) -> int:
        return self.parallelism.place(self.replica, self.rank)[0]

    @property
    def gpu_id(self) -> int:
        _, index = self.parallelism.place(self.replica, self.rank)
        return self.executor.gpu_id + index * self.parallelism.gpu_step

    @property
    def draft(self) -> DraftSpec | None:
        return self.speculation.draft if self.speculation else None

    @property
    def num_draft_tokens(self) -> int:
        """The most tokens per request in a decode step: 1, or the draft length."""
        return self.limits.num_draft_tokens if self.speculation and self.speculation.active else 1

    @property
    def speculative_algorithm(self) -> str | None:
        if self.speculation is None or not self.speculation.active:
            return None
        return self.draft.algorithm if self.draft else "NGRAM"

    def alone(self, rank: int) -> Self:
        """Returns the config of one rank alone on a node, with the first GPU and all its memory."""
        apart = replace(self.parallelism, replicas=1, nodes=self.parallelism.ranks)
        return replace(self, parallelism=apart, replica=0, rank=rank)

    def fallbacks(self) -> list[Fallback]:
        """Returns the fallbacks whose features are still switched on."""
        return [fallback for fallback in Fallback if self.without(fallback) != self]

    def without(self, fallback: Fallback) -> Self:
        match fallback:
            case Fallback.CACHE_TIERS:
                return replace(self, tiers=None)
            case Fallback.SPECULATION if self.speculation:
                return replace(self, speculation=replace(self.speculation, active=False))
            case Fallback.CUDA_GRAPHS:
                eager = replace(self.executor, cuda_graph_max_bs=0, cuda_graph_max_tokens=0)
                return replace(self, executor=eager)
            case Fallback.ATTENTION_BACKEND if not self.executor.deterministic:
                if backend := FALLBACK_BACKENDS.get(self.executor.attention_backend):
                    return replace(self, executor=replace(self.executor, attention_backend=backend))
        return self

    def switchable_flags(self) -> dict[str, object]:
        """Returns the current values of the flags that a fallback can change."""
        algorithm = self.speculative_algorithm
        return {
            "enable_hierarchical_cache": self.tiers is not None,
            "speculative_algorithm": algorithm,
            "speculative_draft_model_path": algorithm and self.draft and self.draft.model.folder,
            "speculative_num_draft_tokens": algorithm and self.num_draft_tokens,
            "cuda_graph_max_bs": self.executor.cuda_graph_max_bs,
            "disable_cuda_graph": not self.executor.cuda_graph_max_bs,
            "cuda_graph_max_bs_prefill": self.executor.cuda_graph_max_tokens,
            "disable_prefill_cuda_graph": not self.executor.cuda_graph_max_tokens,
            "attention_backend": self.executor.attention_backend,
        }


class Config(DeviceConfig, frozen=True, kw_only=True):
    gateway: GatewayConfig
    tokenizer: TokenizerConfig
    scheduler: SchedulerConfig
    supervisor: SupervisorConfig
    log_level: str = "info"
    cluster: ClusterConfig | None = None
    flags: FlagValues = FlagValues()
    images: ImageConfig = ImageConfig()

    @property
    def device(self) -> DeviceConfig:
        """The device's part of the config. It omits the tiers, whose URL may hold a password."""
        names = (name for name in DeviceConfig.__struct_fields__ if name != "tiers")
        return DeviceConfig(**{name: getattr(self, name) for name in names})
