"""Every flag of `bulkhead serve`, each declared once as a field of `ServerArgs`.

The command line, `--config` files, `Engine`'s keywords, docs/flags.md, `/server_info` and the
nodes' handshake all derive from these fields. To add a flag, add a field, use it in `resolve.py`,
and regenerate docs/flags.md. A default of None or "auto" depends on the model or the machine, and
`resolve.py` fills it in.
"""

import json
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, get_args, get_origin

import attrs
import msgspec

from bulkhead.config import options
from bulkhead.config.options import (
    INT32_MAX,
    Flag,
    above_zero,
    finite_above_zero,
    from_zero,
    json_object,
    length,
    natural,
    number,
    positive,
)
from bulkhead.messages.config import (
    AttentionBackendName,
    DType,
    ReasoningParser,
    ToolCallParser,
    WritePolicy,
)

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 30000

SpeculativeAlgorithm = Literal["none", "ngram", "nextn", "eagle3", "dflash"]
MTP_NAMES = "eagle", "mtp", "deepseek_mtp", "qwen3_next_mtp", "qwen3_5_mtp"
"""What SGLang and vLLM call NEXTN besides."""


@attrs.frozen
class Arg:
    """What a field of `ServerArgs` declares beside its name, type and default.

    A `bool` field is a switch, and a `Literal` field takes one of its values in any case.
    """

    group: str
    help: str
    metavar: str | None = None
    parse: Callable[[str], Any] = str
    aliases: str = ""
    """Other spellings of the flag, separated by spaces."""
    synonyms: Mapping[str, str] = attrs.field(factory=dict)
    """Other spellings of a `Literal` field's values."""
    several: Literal["replace", "extend"] | None = None
    """Set if the flag takes several values. It says what giving the flag again does."""
    secret: bool = False
    """The value may hold a password, so neither `/server_info` nor the handshake has it."""
    compared: bool = True
    """All nodes must give the same value. False if each has its own, or only node 0 uses it."""


_model = partial(Arg, "Model")
_chat = partial(Arg, "Chat", compared=False)
_images = partial(Arg, "Images", compared=False)
_pooling = partial(Arg, "Embeddings")
_http = partial(Arg, "HTTP", compared=False)
_device = partial(Arg, "Device")
_scaling = partial(Arg, "Scaling")
_speculation = partial(Arg, "Speculation")
_lora = partial(Arg, "LoRA")
_scheduling = partial(Arg, "Scheduling")
_tiers = partial(Arg, "Cache tiers")
_faults = partial(Arg, "Faults")

_chunk_size = number(
    options.with_unit, "-1 or a whole number from 1", lambda n: n == -1 or 1 <= n <= INT32_MAX
)
_draft_tokens = number(int, "a whole number from 2 to 64", lambda n: 2 <= n <= 64)
_draft_steps = number(int, "a whole number from 1 to 63", lambda n: 1 <= n <= 63)
_seed = number(int, "a whole number from 0, of 64 bits at most", lambda n: 0 <= n < 2**64)
_size = number(int, "a whole number from 1 to 1024", lambda n: 1 <= n <= 1024)
_share = number(float, "a number above 0, and at most 1", lambda x: 0 < x <= 1)


# fmt: off
class ServerArgs(msgspec.Struct, frozen=True, kw_only=True):
    """The flags as the user gave them. `parse.py` builds and checks one."""

    model_path: Annotated[str, _model(
        "A folder, or a model on the Hugging Face hub. It may also be the first argument, as in "
        "bulkhead serve MODEL. A model in the local cache starts without the network.",
        "MODEL", aliases="--model", compared=False)]
    tokenizer_path: Annotated[str | None, _model(
        "Where the tokenizer and chat template are, if not with the model.",
        "MODEL", aliases="--tokenizer", compared=False)] = None
    revision: Annotated[str, _model(
        "The model's branch, tag or commit on the hub.", "REVISION", compared=False)] = "main"
    download_dir: Annotated[str | None, _model(
        "The cache of models from the hub. Default: Hugging Face's own, $HF_HUB_CACHE.",
        "DIR", compared=False)] = None
    dtype: Annotated[Literal["auto", DType], _model(
        "The type of activations, and of weights and KV that are not quantised. auto takes the "
        "checkpoint's, but float32 becomes bfloat16 on a GPU, or float16 in an encoder.",
        synonyms={"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32",
                  "float": "float32"})] = "auto"
    quantization: Annotated[Literal["auto", "fp8", "mxfp4", "awq", "gptq", "int4", "nvfp4"], _model(
        "auto keeps the weights as the checkpoint has them. fp8 quantises the layers' matrices of "
        "an unquantised checkpoint as they load. The others need a checkpoint in that format.",
        aliases="-q",
        synonyms={"compressed-tensors": "auto", "modelopt": "auto", "moe_wna16": "auto",
                  "awq_marlin": "awq", "gptq_marlin": "gptq", "modelopt_fp4": "nvfp4"})] = "auto"
    fp8_activations: Annotated[Literal["auto", "never", "where-faster", "always"], _model(
        "When the inputs of FP8 matrices are rounded to FP8 too, which is faster and a little less "
        "accurate. auto is where-faster on Ada and Hopper in 16 bits, or else never.")] = "auto"
    kv_cache_dtype: Annotated[Literal["auto", "fp8_e4m3"], _model(
        "auto is --dtype. fp8_e4m3 holds twice the tokens at a small cost in accuracy, and uses "
        "the checkpoint's KV scales if it has any.",
        synonyms={"fp8": "fp8_e4m3"})] = "auto"
    enable_deterministic_inference: Annotated[bool, _model(
        "A request's tokens and logprobs have the same bits in any batch, with any cache hit and "
        "across any fault. A request without a seed gets 42, unless the server has a "
        "--random-seed.")] = False
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], _model(
        "dummy makes random weights and downloads none.")] = "auto"
    model_impl: Annotated[Literal["auto", "native", "transformers"], _model(
        "Whose definition of the model runs. auto is Bulkhead's own if it has one, and otherwise "
        "that of transformers.", synonyms={"vllm": "native", "sglang": "native"})] = "auto"
    json_model_override_args: Annotated[dict[str, Any], _model(
        "Keys that replace those of config.json.",
        "JSON", json_object, aliases="--hf-overrides", compared=False)] = {}
    context_length: Annotated[int | None, _model(
        "The limit on prompt plus output, at most the model's. Default: the model's, up to "
        "1,048,576.", "LENGTH", length)] = None

    chat_template: Annotated[str | None, _chat(
        "A Jinja template to use instead of the checkpoint's.", "FILE")] = None
    default_chat_template_kwargs: Annotated[dict[str, Any], _chat(
        'Template variables for every chat, such as {"enable_thinking": false}. A request\'s '
        "chat_template_kwargs and reasoning settings override them.", "JSON", json_object)] = {}
    tool_call_parser: Annotated[Literal["auto", "none", ToolCallParser], _chat(
        "The syntax of the model's tool calls. auto detects it from the chat template.",
        synonyms={"qwen25": "qwen", "hermes": "qwen", "llama3_json": "llama3",
                  "llama4_json": "llama3", "llama4_pythonic": "pythonic",
                  "deepseek_v3": "deepseekv3", "deepseek_v31": "deepseekv31",
                  "openai": "gpt-oss", "qwen3_xml": "qwen3_coder", "glm45": "glm",
                  "glm47": "glm"})] = "auto"
    reasoning_parser: Annotated[Literal["auto", "none", ReasoningParser], _chat(
        "How the model marks its reasoning. auto detects it from the chat template.",
        synonyms={"glm47": "glm45", "qwen3-thinking": "deepseek-r1", "deepseek_r1": "deepseek-r1",
                  "deepseek_v3": "deepseek-v3", "openai_gptoss": "gpt-oss"})] = "auto"

    is_embedding: Annotated[bool, _pooling(
        "Embed with a model that would otherwise generate. Encoders, rerankers and checkpoints "
        "saved by sentence-transformers are recognised without it.")] = False
    runner: Annotated[Literal["auto", "generate", "pooling"], _pooling(
        "generate keeps a decoder generating though its files make it an embedding model. pooling "
        "is --is-embedding.", synonyms={"none": "auto"})] = "auto"
    pooler_config: Annotated[dict[str, Any], _pooling(
        "Settings that replace the checkpoint's: pooling_type (CLS, MEAN or LAST), normalize, and "
        "use_activation for a score's sigmoid.", "JSON", json_object,
        aliases="--override-pooler-config")] = {}

    language_model_only: Annotated[bool, _images(
        "Leave out the vision tower, and refuse images. That saves the memory of the tower and "
        "the decoders, and the seconds that a start takes to import transformers.",
        aliases="--disable-multimodal")] = False
    limit_mm_per_prompt: Annotated[int, _images(
        'The most images in a prompt: a number, or JSON such as {"image": 8}.',
        "N", options.image_count, aliases="--limit-mm-data-per-request"
    )] = options.DEFAULT_IMAGES
    allowed_media_domains: Annotated[tuple[str, ...], _images(
        "The hosts from which images may be fetched, such as images.example.com. Default: none, "
        "so only data: URLs work.", "HOST", options.domain, several="extend")] = ()
    mm_processor_kwargs: Annotated[dict[str, Any], _images(
        "Settings that replace those of the checkpoint's image processor, such as "
        '{"max_pixels": 1048576} for Qwen.', "JSON", json_object)] = {}

    host: Annotated[str, _http("The address to listen on.", "HOST")] = DEFAULT_HOST
    port: Annotated[int, _http(
        "The port to listen on; 0 takes any free one.", "PORT", options.port)] = DEFAULT_PORT
    served_model_name: Annotated[tuple[str, ...], _http(
        "One or more names for the model. /v1/models lists all, and replies and metrics use the "
        "first. Default: the model path.", "NAME", several="replace")] = ()
    sampling_defaults: Annotated[Literal["model", "openai"], _http(
        "The source of temperature, top_k, top_p, min_p and repetition_penalty when a chat, "
        "response or message omits them: the checkpoint's generation_config.json, or neutral "
        "values. /generate, /v1/completions and Engine always take neutral values.")] = "model"
    logprobs_mode: Annotated[Literal["auto", "raw_logprobs", "temperature_logprobs"], _http(
        "Whether output logprobs are the model's own, or are taken after dividing the logits by "
        "the temperature. auto is temperature_logprobs for /generate and Engine, as in SGLang, and "
        "raw_logprobs for OpenAI's routes.")] = "auto"
    random_seed: Annotated[int | None, _http(
        "Determines the seeds of the requests that have none, so that the same requests in the "
        "same order get the same samples. Default: random.", "N", _seed, aliases="--seed")] = None
    incremental_streaming_output: Annotated[bool, _http(
        "Each event of /generate holds only what is new, instead of all the output so far."
    )] = False
    enable_return_routed_experts: Annotated[bool, _http(
        "Keep the experts of each token of an MoE model beside its KV, so that a request may ask "
        "for them with return_routed_experts.", compared=True)] = False
    api_key: Annotated[tuple[str, ...] | None, _http(
        "One or more keys for clients, each with its own cached pages and request ids. A key is "
        "required on every route but the probes, /metrics, /version and the status page's files. "
        "Default: $BULKHEAD_API_KEY and the words of $BULKHEAD_API_KEYS, which other users cannot "
        "see in ps.", "KEY", several="extend", secret=True)] = None
    admin_api_key: Annotated[str | None, _http(
        "Opens every route, including those that change the server, which no --api-key opens. "
        "Default: $BULKHEAD_ADMIN_API_KEY.", "KEY", secret=True)] = None
    allow_remote_admin: Annotated[bool, _http(
        "On a server without a key, let anyone who reaches the port pause it, replace its weights "
        "and load adapters, as an RL trainer on another node must. By default only programs on "
        "its own machine may.")] = False
    allowed_origins: Annotated[tuple[str, ...], _http(
        "Web pages that may call the API (CORS), such as https://chat.example.com, or * for any. "
        "A JSON list works too. Default: only the status page.",
        "ORIGIN", options.origins, several="extend")] = ()
    log_requests: Annotated[bool, _http(
        "Write one line of JSON for each request to standard output, without its text.",
        aliases="--enable-log-requests")] = False
    enable_response_store: Annotated[bool, _http(
        "Keep the responses of /v1/responses in memory, for retrieval, previous_response_id and "
        "background.")] = False
    response_store_size: Annotated[int, _http(
        "The store's memory. The oldest responses make room, and one may take a quarter.",
        "MIB", options.number(int, "a whole number from 1 to 65536", lambda n: 1 <= n <= 2**16),
        )] = 256
    response_store_ttl: Annotated[float, _http(
        "How long a response is kept after it has ended.",
        "SECONDS", options.finite_above_zero)] = 3600.0
    enable_metrics: Annotated[bool, _http("Has no effect: /metrics is always served.")] = False

    device: Annotated[Literal["auto", "cuda", "cpu"], _device(
        "auto takes a GPU if there is one and torch is a CUDA build. A GPU that then cannot be "
        "used, as with a broken driver, stops the start.", synonyms={"gpu": "cuda"})] = "auto"
    base_gpu_id: Annotated[int, _device(
        "The first of the visible GPUs to use.", "N", natural, compared=False)] = 0
    gpu_id_step: Annotated[int, _device(
        "The distance between the GPUs of consecutive ranks. With 0 all ranks share one GPU, which "
        "is slow, and meant for tests.", "N", natural)] = 1
    mem_fraction_static: Annotated[float | None, _device(
        "The share of GPU memory for weights and KV, as in SGLang. Activations and standbys come "
        "on top. Default: what the measured peak leaves.", "FRACTION", options.fraction)] = None
    gpu_memory_utilization: Annotated[float | None, _device(
        "The most GPU memory that the server takes in all, as in vLLM: weights, KV, activations "
        "and standbys. Default: all that is free.",
        "FRACTION", _share, aliases="--device-memory-utilization")] = None
    max_total_tokens: Annotated[int | None, _device(
        "A cap on the KV pool. It may be below the context length.", "LENGTH", length)] = None
    swa_full_tokens_ratio: Annotated[float, _device(
        "The size of the sliding-window layers' pool, relative to the main pool. This is a "
        "lower bound: the pool takes about half of the main pool's tokens if requests need them. "
        "It limits how many run at once, and the rest of it serves the prefix cache.",
        "RATIO", finite_above_zero)] = 0.2
    max_mamba_cache_size: Annotated[int | None, _device(
        "How many snapshots of recurrent state the device holds, for models with linear attention. "
        "Two requests can run for every three. Default: it follows the size of the KV pool.",
        "COUNT", number(int, "a whole number from 3", lambda n: 3 <= n <= INT32_MAX))] = None
    attention_backend: Annotated[Literal["auto", AttentionBackendName, "fa3", "flashmla"], _device(
        "On a GPU, auto takes flashinfer if that is installed and accepts the model, and else "
        "triton. On the CPU it takes native, the C kernels, if GCC is installed, and else torch. "
        "fa3 and flashmla select FlashInfer's matching kernels.",
        synonyms={"torch_native": "torch", "triton_attn": "triton", "flash_attn": "auto",
                  "flashinfer_mla": "flashmla"})] = "auto"
    enable_flashmla: Annotated[bool, _device(
        "The same as --attention-backend flashmla.", compared=False)] = False
    cuda_graph_max_bs: Annotated[int, _device(
        "The largest decode batch that runs as a CUDA graph, capped by --max-running-requests. The "
        "CPU and the torch backend run no graphs.", "ROWS", natural,
        aliases="--cuda-graph-max-bs-decode --max-cudagraph-capture-size")] = 256
    cuda_graph_max_bs_prefill: Annotated[int | None, _device(
        "The most tokens, decodes included, of a step with prompts that runs as a CUDA graph. "
        "Default: 256 to 2048, fewer for a model whose layers take the GPU longer than their "
        "launches take Python. Latent attention runs such steps eagerly.", "TOKENS", natural,
        aliases="--piecewise-cuda-graph-max-tokens")] = None
    disable_prefill_cuda_graph: Annotated[bool, _device(
        "Run only decode steps as CUDA graphs.", aliases="--disable-piecewise-cuda-graph")] = False
    cuda_graph_backend_prefill: Annotated[Literal["full", "disabled"], _device(
        "`disabled` is `--disable-prefill-cuda-graph`. A graph always holds all the layers.",
        synonyms=dict.fromkeys(["breakable", "tc_piecewise"], "full"))] = "full"
    disable_cuda_graph: Annotated[bool, _device(
        "Run no CUDA graphs.", aliases="--disable-decode-cuda-graph --enforce-eager")] = False

    tp_size: Annotated[int, _scaling(
        "The number of ranks that each layer is split over.",
        "N", _size, aliases="--tensor-parallel-size --tp -tp")] = 1
    pp_size: Annotated[int | None, _scaling(
        "The number of pipeline stages. Default: 1, or as many as --pp-layer-partition has.",
        "N", _size, aliases="--pipeline-parallel-size --pp -pp")] = None
    pp_layer_partition: Annotated[tuple[int, ...] | None, _scaling(
        "The number of layers in each stage. Default: $SGLANG_PP_LAYER_PARTITION, or equal shares "
        "with the remainder on the last stages.", "N,N,...", options.counts)] = None
    dp_size: Annotated[int, _scaling(
        "The number of replicas behind one gateway. Limits and memory flags apply to each replica.",
        "N", _size, aliases="--data-parallel-size --dp -dp")] = 1
    nnodes: Annotated[int, _scaling(
        "The number of machines. Each runs an equal share of the ranks.",
        "N", _size, aliases="-n")] = 1
    node_rank: Annotated[int, _scaling(
        "The number of this machine. Node 0 serves the API.",
        "N", natural, aliases="-r", compared=False)] = 0
    dist_init_addr: Annotated[str | None, _scaling(
        "Where node 0 listens for the other nodes, on a private network.",
        "HOST:PORT", options.address, aliases="--nccl-init-addr", compared=False)] = None
    cluster_secret_file: Annotated[str | None, _scaling(
        "A file with the secret that the nodes share. Default: the secret is in "
        "$BULKHEAD_CLUSTER_SECRET.", "FILE", secret=True)] = None
    dist_timeout: Annotated[float, _scaling(
        "How long requests wait for a lost node before they fail.", "SECONDS", from_zero)] = 300.0
    distributed_executor_backend: Annotated[Literal["mp", "ray"], _scaling(
        "With mp, you start each node. With ray, an existing Ray cluster does.",
        synonyms={"uni": "mp"}, compared=False)] = "mp"

    speculative_algorithm: Annotated[SpeculativeAlgorithm, _speculation(
        "NGRAM copies its drafts from earlier in the request. NEXTN uses the checkpoint's own "
        "layer for multi-token prediction. EAGLE3 and DFLASH need a draft model.",
        aliases="--spec-method", synonyms=dict.fromkeys(MTP_NAMES, "nextn"))] = "none"
    speculative_draft_model_path: Annotated[str | None, _speculation(
        "An EAGLE-3 or DFlash checkpoint for this model: a folder, or a model on the hub.",
        "MODEL", aliases="--speculative-draft-model --spec-model", compared=False)] = None
    speculative_draft_model_revision: Annotated[str, _speculation(
        "The draft model's branch, tag or commit.", "REVISION", compared=False)] = "main"
    speculative_num_draft_tokens: Annotated[int | None, _speculation(
        "The tokens that one step verifies for a request: its last token and the drafts after it. "
        "Default: 4 for NEXTN and EAGLE3, the draft's block size for DFLASH, and 16 for NGRAM.",
        "TOKENS", _draft_tokens, aliases="--speculative-dflash-block-size")] = None
    speculative_num_steps: Annotated[int | None, _speculation(
        "How many tokens NEXTN or EAGLE3 drafts: one less than --speculative-num-draft-tokens, "
        "which it overrides.",
        "STEPS", _draft_steps)] = None
    speculative_eagle_topk: Annotated[int, _speculation(
        "Above 1, this asks for a tree of drafts. One chain of the same depth is drafted instead.",
        "K", positive)] = 1
    disable_speculative_backoff: Annotated[bool, _speculation(
        "Go on drafting even while plain steps would be faster.")] = False

    enable_lora: Annotated[bool, _lora(
        "Serve LoRA adapters, which may be loaded later. --lora-paths implies it.")] = False
    lora_paths: Annotated[tuple[str, ...], _lora(
        "PEFT adapters to serve from the start: folders, or adapters on the hub. Without a name, "
        "the path is the name.", "NAME=PATH", options.adapters, aliases="--lora-modules",
        several="extend", compared=False)] = ()
    max_loras_per_batch: Annotated[int, _lora(
        "How many adapters the device holds, beside the base model. Requests for others wait.",
        "N", _size, aliases="--max-loras --max-device-loras")] = 8
    max_lora_rank: Annotated[int | None, _lora(
        "The largest rank of any adapter. Each takes the time and memory of this rank. Default: "
        "16, or the largest in --lora-paths.", "RANK", _size)] = None
    lora_target_modules: Annotated[tuple[str, ...], _lora(
        "The kinds of matrix that adapters may change, such as q_proj. The others then cost "
        "nothing. Default: all.", "NAME", several="extend")] = ()

    max_running_requests: Annotated[int | None, _scheduling(
        "The most requests in a batch. Default: 256 on a GPU, 64 on the CPU, and four times that "
        "for a model that computes each input whole.",
        "N", positive, aliases="--max-num-seqs")] = None
    max_queued_requests: Annotated[int, _scheduling(
        "The most requests that may wait. More are refused.", "N", natural, compared=False)] = 16384
    queue_timeout: Annotated[float | None, _scheduling(
        "A request that has waited this long without starting gets a 503. Default: no limit.",
        "SECONDS", above_zero)] = None
    chunked_prefill_size: Annotated[int | None, _scheduling(
        "The most prompt tokens in one step; -1 for the context length. Default: 8192 on a GPU of "
        "60 GiB or more, 4096 from 20 GiB, 2048 below that, 512 on the CPU. A model that computes "
        "each input whole gets twice that, or the context length if that is more.",
        "LENGTH", _chunk_size)] = None
    page_size: Annotated[int, _scheduling(
        "The tokens in a KV page, which is the unit of prefix matching. Any size works.",
        "TOKENS", positive, aliases="--block-size")] = 16
    schedule_policy: Annotated[Literal["fcfs", "lpm"], _scheduling(
        "First come, first served, or the longest cached prefix first.")] = "fcfs"
    disable_radix_cache: Annotated[bool, _scheduling("Reuse no prefixes.")] = False
    steps_in_flight: Annotated[int | None, _scheduling(
        "The most steps sent to the executor before the first is answered. Beyond two, only as "
        "many are sent as last about 5 ms, except in a pipeline. Default: 6 on a GPU, 2 on the "
        "CPU, and in a pipeline one more than its stages.", "N", positive)] = None
    disable_overlap_schedule: Annotated[bool, _scheduling(
        "The same as --steps-in-flight 1.")] = False

    enable_hierarchical_cache: Annotated[bool, _tiers(
        "Keep KV pages in host memory as well as on the device.",
        aliases="--enable-hicache")] = False
    hicache_ratio: Annotated[float, _tiers(
        "The host tier's size, as a multiple of the device's KV pool.",
        "RATIO", finite_above_zero)] = 2.0
    hicache_size: Annotated[float, _tiers(
        "The host tier's size in units of 10^9 bytes, for each rank. Above 0, it overrides the "
        "ratio.", "GB", from_zero)] = 0.0
    hicache_write_policy: Annotated[WritePolicy, _tiers(
        "A page is copied to the host when it has been computed, when it is used a second time, or "
        "when the device is about to evict it.")] = "write_through"
    hicache_storage_backend: Annotated[str | None, _tiers(
        "A third tier: file, redis, or an installed plug-in.", "NAME")] = None
    hicache_storage_url: Annotated[str | None, _tiers(
        "A folder, or redis://host:port/db. Default: $BULKHEAD_STORAGE_URL, which other users "
        "cannot see in ps; for file, then $SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR, or else the "
        "folder pages in --state-dir.", "URL", secret=True)] = None
    hicache_storage_size: Annotated[float, _tiers(
        "The cap on the store, for all the servers that share it together.",
        "GB", finite_above_zero)] = 32.0
    hicache_storage_prefetch_policy: Annotated[Literal["timeout", "wait_complete", "best_effort"],
                                               _tiers(
        "How long a request waits for its pages to come from storage: 1 s and 0.25 s for every "
        "1024 tokens, until they have come, or only while it is queued anyway.")] = "timeout"
    hicache_storage_timeout: Annotated[float, _tiers(
        "A call to the backend that takes longer is a miss.", "SECONDS", finite_above_zero)] = 5.0
    hicache_storage_backend_extra_config: Annotated[dict[str, Any], _tiers(
        "Options for the backend.", "JSON", json_object, secret=True)] = {}

    standby: Annotated[int, _faults(
        "The number of warm executors that wait to take over, for each replica. With 0, a new "
        "executor starts on the held memory after a fault.", "N", natural)] = 1
    max_restarts: Annotated[int, _faults(
        "The server gives up when one actor needs more restarts than this in 10 minutes.",
        "N", natural)] = 20
    watchdog_timeout: Annotated[float, _faults(
        "The ceiling on how long a step may take before it counts as hung.",
        "SECONDS", above_zero)] = 300.0
    scrub_share: Annotated[float, _faults(
        "The share of the device's time that goes to checking the KV cache and the weights for "
        "damage that raised no fault. Up to as much again goes to pages that are about to be "
        "reused. 0 switches the checks off.", "FRACTION",
        number(float, "a number from 0 to 1", lambda share: 0 <= share <= 1))] = 0.004
    drain_timeout: Annotated[float, _faults(
        "How long live requests get to finish after SIGTERM.",
        "SECONDS", from_zero, aliases="--shutdown-timeout")] = 30.0
    state_dir: Annotated[str | None, _faults(
        "The folder for incident records and compiled kernels. Default: $XDG_STATE_HOME/bulkhead, "
        "or ~/.local/state/bulkhead.", "DIR", compared=False)] = None
    crash_dump_folder: Annotated[str | None, _faults(
        "Keep the requests of a failing step here, prompts included.",
        "DIR", compared=False)] = None
    enable_fault_injection: Annotated[bool, _faults("Serve POST /faults.", compared=False)] = False
    log_level: Annotated[Literal["info", "debug", "warning", "error", "critical"], _faults(
        "The least severe level that is logged.",
        synonyms={"warn": "warning"}, compared=False)] = "info"

    notices: tuple[str, ...] = ()
    """Not a flag: a line for each ignored flag, kept until logging is set up."""
# fmt: on


@attrs.frozen
class ServerFlag:
    """One field of `ServerArgs`, with its declaration."""

    name: str
    type: Any
    default: Any
    arg: Arg

    @property
    def spellings(self) -> list[str]:
        return ["--" + self.name.replace("_", "-"), *self.arg.aliases.split()]

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def nargs(self) -> Literal[0, "+"] | None:
        return 0 if self.type is bool else "+" if self.arg.several else None

    def read(self, given: object) -> Any:
        """Checks and converts text, or a Python value. Raises `ArgumentTypeError`."""
        if self.type is bool:
            return as_switch(given)
        if self.arg.several:
            items = given if isinstance(given, list | tuple) else [given]
            parsed = [self.arg.parse(as_text(item)) for item in items]
            return sum((item if isinstance(item, tuple) else (item,) for item in parsed), ())
        if isinstance(given, list | tuple) and self.arg.parse is options.counts:
            given = ",".join(map(as_text, given))
        text = as_text(given)
        if not self.choices:
            return self.arg.parse(text)
        if (chosen := self.arg.synonyms.get(text.lower(), text.lower())) not in self.choices:
            raise ArgumentTypeError(f"expected one of {', '.join(self.choices)}, not {text!r}")
        return chosen

    def described(self) -> Flag:
        """Returns the flag as `--help` and docs/flags.md show it."""
        if self.type is bool:
            return Flag(self.spellings, self.arg.help, {"action": "store_true"})
        synonyms = ", ".join(f"{other} ({usual})" for other, usual in self.arg.synonyms.items())
        help = f"{self.arg.help} Other spellings: {synonyms}." if synonyms else self.arg.help
        default = None if self.default in (None, (), msgspec.NODEFAULT) else self.default
        shown = f"{default:g}" if isinstance(default, float) else default
        settings: dict[str, Any] = {"metavar": self.arg.metavar, "choices": self.choices or None}
        settings |= {"type": self.arg.parse, "nargs": self.nargs, "default": shown}
        return Flag(self.spellings, help, settings)


def as_switch(given: object) -> bool:
    if not isinstance(given, bool):
        raise ArgumentTypeError(f"expected True or False, not {given!r}")
    return given


def as_text(given: object) -> str:
    """Spells one value as a command line would, so that every source gets the same checks."""
    if isinstance(given, bool):
        raise ArgumentTypeError(f"expected a value, not {given}")
    if isinstance(given, list | tuple):
        raise ArgumentTypeError("expected one value, not a list")
    return json.dumps(dict(given), default=str) if isinstance(given, Mapping) else str(given)


def _declared_flags() -> dict[str, ServerFlag]:
    flags = {}
    for field in msgspec.structs.fields(ServerArgs):
        if get_origin(field.type) is Annotated:
            kind, arg = get_args(field.type)
            factory = field.default_factory
            default = field.default if factory is msgspec.NODEFAULT else factory()
            flags[field.name] = ServerFlag(field.name, kind, default, arg)
    return flags


FLAGS = _declared_flags()
