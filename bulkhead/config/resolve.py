"""Turns `ServerArgs` into the frozen `Config`, and only then has it validated.

No check sees an "auto" or a None that stands for a default, so leaving a flag out and spelling out
its default cannot behave differently. Weights are downloaded last, once nothing else can refuse.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from bulkhead.actors.tokenizer.chat.renderer import ChatRenderer
from bulkhead.actors.tokenizer.files import TokenizerFiles, read_json, read_text
from bulkhead.actors.tokenizer.parsers import registry
from bulkhead.config import credentials, determinism, hardware, options
from bulkhead.config.args import FLAGS, ServerArgs
from bulkhead.config.hardware import Gpu
from bulkhead.config.hub import find_model, find_tokenizer
from bulkhead.config.images import with_images, with_tower_weights
from bulkhead.config.lora import with_lora
from bulkhead.config.model import ModelConfig, quantizes_on_load, read_model_config
from bulkhead.config.parallelism import resolve_cluster, resolve_parallelism
from bulkhead.config.parse import from_command_line
from bulkhead.config.pooling import Pooling, check_pooling_flags, is_for_pairs, read_pooling
from bulkhead.config.speculation import resolve_speculation
from bulkhead.config.tiers import resolve_tiers
from bulkhead.config.validate import validate
from bulkhead.gateway.api.common.settings import Settings
from bulkhead.messages.config import (
    Config,
    ExecutorConfig,
    FlagValues,
    GatewayConfig,
    Limits,
    PoolingDefaults,
    ResponseStoreConfig,
    SamplingDefaults,
    SchedulerConfig,
    StartError,
    SupervisorConfig,
    TokenizerConfig,
    key_digest,
)
from bulkhead.messages.model import ModelSpec
from bulkhead.messages.parallelism import Shard

log = logging.getLogger(__name__)

LONGEST_DEFAULT_CONTEXT = 1 << 20
"""Each row has room for a whole context: Llama 4 Scout's would take 10 GB in each executor."""
LAUNCH_BOUND_PRODUCTS = 2.5e11
"""An H100 does about so many multiply-adds while Python launches the kernels of one layer."""
STEPS_IN_POOL = 4
"""Two steps are in flight while the next is admitted, which may overshoot by one input."""


def resolve_flags(words: Sequence[str]) -> Config:
    """Returns what `bulkhead serve` would run with these words after it."""
    return resolve(from_command_line(words))


def resolve(args: ServerArgs) -> Config:
    """Returns the server's configuration, with the checkpoint on disk. Raises `StartError`."""
    for notice in args.notices:
        log.warning("%s", notice)
    api_keys = credentials.api_keys(args.api_key)
    admin_key = credentials.admin_key(args.admin_api_key)
    if not api_keys and os.environ.get("VLLM_API_KEY"):
        log.warning("ignoring $VLLM_API_KEY, so clients need no key; set $BULKHEAD_API_KEY")
    if args.allow_remote_admin and (api_keys or admin_key):
        raise StartError(
            "--allow-remote-admin is for a server without keys, and this one has a key, from a "
            "flag or the environment; drop the flag, and send the admin key from any machine"
        )
    gpu = hardware.choose_gpu(args.device, args.base_gpu_id)
    args = determinism.with_implied_flags(args, gpu)
    tokenizer_path = args.tokenizer_path or args.model_path
    own_tokenizer, weights = tokenizer_path == args.model_path, args.load_format != "dummy"
    cache = options.absolute_path(args.download_dir) if args.download_dir else None
    checkpoint = find_model(
        args.model_path, args.revision, tokenizer=own_tokenizer, weights=weights, cache=cache
    )
    model = read_model_config(
        checkpoint.folder, args.json_model_override_args, args.model_impl, args.context_length
    )
    vocabulary = checkpoint if own_tokenizer else find_tokenizer(tokenizer_path, cache)
    files = TokenizerFiles.load(vocabulary.folder)
    template = None if args.chat_template is None else _read_template(args.chat_template)
    if (pooling := read_pooling(args, checkpoint, model, files, template)) and pooling.spec:
        model = model.with_pooling(pooling.spec)
        check_pooling_flags(args, model.spec)
    determinism.check_model(args, model, gpu)
    tokenizer = _tokenizer(args, vocabulary.folder, files, template, pooling)
    longest = pooling.max_tokens if pooling else model.max_positions
    context_length = args.context_length or min(longest, LONGEST_DEFAULT_CONTEXT)
    speculation = resolve_speculation(args, model, context_length, cache)
    parallelism = resolve_parallelism(args, [model.spec, *speculation.models])
    limits = _limits(args, gpu, context_length, parallelism.stages, speculation.num_draft_tokens)
    if model.spec.needs_whole_inputs:
        limits = _for_whole_inputs(limits, args)
    local_model = Shard.of(parallelism, 0, model.spec.num_hidden_layers).narrow(model.spec)
    state_dir = options.absolute_path(args.state_dir or default_state_dir())
    model_name, *aliases = dict.fromkeys(filter(None, args.served_model_name)) or [args.model_path]
    config = Config(
        model=model.ending_also_at(*_end_tokens(tokenizer, files)),
        limits=limits,
        gateway=GatewayConfig(
            host=args.host,
            port=args.port,
            model_name=model_name,
            model_aliases=tuple(aliases),
            max_queued_requests=args.max_queued_requests,
            fault_injection=args.enable_fault_injection,
            sampling_defaults=_sampling_defaults(args, checkpoint.folder),
            pooling_defaults=pooling.defaults if pooling else PoolingDefaults(),
            logprobs_mode=args.logprobs_mode,
            random_seed=args.random_seed,
            incremental_streaming=args.incremental_streaming_output,
            model_path=args.model_path,
            tokenizer_path=tokenizer_path,
            model_type=model.model_type,
            api_key_digests=tuple(key_digest(key.encode()) for key in api_keys),
            admin_key_digest=key_digest(admin_key.encode()) if admin_key else None,
            allow_remote_admin=args.allow_remote_admin,
            allowed_origins=args.allowed_origins,
            log_requests=args.log_requests,
            response_store=_response_store(args),
        ),
        tokenizer=tokenizer,
        scheduler=SchedulerConfig(
            policy=args.schedule_policy,
            prefix_cache=not (args.disable_radix_cache or model.spec.needs_whole_inputs),
            queue_timeout_s=args.queue_timeout,
            scrub_share=args.scrub_share,
        ),
        executor=_executor(args, model, local_model, gpu, limits),
        speculation=speculation.config,
        parallelism=parallelism,
        cluster=resolve_cluster(args),
        tiers=resolve_tiers(args, state_dir),
        supervisor=SupervisorConfig(
            standbys=args.standby,
            max_restarts=args.max_restarts,
            watchdog_timeout_s=args.watchdog_timeout,
            drain_timeout_s=args.drain_timeout,
            state_dir=state_dir,
            crash_dump_folder=options.absolute_path(dumps)
            if (dumps := args.crash_dump_folder)
            else None,
            node_timeout_s=args.dist_timeout,
        ),
        log_level=args.log_level,
    )
    validate(config, model, files.count_text_ids())
    config = with_lora(with_images(config, args, checkpoint), args, cache)
    if gpu:
        config = hardware.with_best_recovery(config)
    if weights:
        checkpoint.fetch_weights()
        if speculation.checkpoint:
            speculation.checkpoint.fetch_weights()
    return replace(with_tower_weights(config), flags=_flag_values(args, config))


def _flag_values(args: ServerArgs, config: Config) -> FlagValues:
    """Returns every flag but the secret ones: as given, or as resolved where the two can differ."""
    limits, executor, stored = config.limits, config.executor, config.model.quantization
    quantized_on_load = "fp8" if executor.fp8_weights else None
    values = asdict(args) | config.switchable_flags()
    values |= {
        "tokenizer_path": config.gateway.tokenizer_path,
        "served_model_name": config.gateway.model_name,
        "dtype": executor.dtype,
        "fp8_activations": executor.fp8_activations,
        "quantization": stored.name if stored else quantized_on_load,
        "load_format": "dummy" if executor.dummy_weights else "safetensors",
        "model_impl": config.model.implementation,
        "context_length": limits.context_length,
        "tool_call_parser": config.tokenizer.tool_call_parser,
        "reasoning_parser": config.tokenizer.reasoning_parser,
        "enable_metrics": True,
        "is_embedding": config.model.pooling is not None,
        "disable_radix_cache": not config.scheduler.prefix_cache,
        "enable_lora": config.lora is not None,
        "max_lora_rank": config.lora and config.lora.max_rank,
        "device": executor.device,
        "standby": config.supervisor.standbys,
        "pp_size": config.parallelism.stages,
        "pp_layer_partition": config.parallelism.stage_layers or None,
        "max_running_requests": limits.max_running_requests,
        "chunked_prefill_size": limits.prefill_tokens,
        "steps_in_flight": limits.steps_in_flight,
        "disable_overlap_schedule": limits.steps_in_flight == 1,
        "state_dir": config.supervisor.state_dir,
        "crash_dump_folder": config.supervisor.crash_dump_folder,
    }
    public = [name for name, flag in FLAGS.items() if not flag.arg.secret]
    return FlagValues(
        json={name: msgspec.json.encode(values[name]).decode() for name in public},
        compared=tuple(name for name in public if FLAGS[name].arg.compared),
    )


def default_state_dir() -> str:
    return os.path.join(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "bulkhead")


# Chats and sampling


def _tokenizer(
    args: ServerArgs,
    folder: Path,
    files: TokenizerFiles,
    given: str | None,
    pooling: Pooling | None,
) -> TokenizerConfig:
    """`given` is the text of `--chat-template`."""
    defaults = msgspec.json.encode(args.default_chat_template_kwargs)
    if pooling and pooling.spec:
        return TokenizerConfig(
            folder=str(folder),
            num_ids=files.count_ids(),
            default_template_kwargs=defaults,
            chats=False,
            lower_case=pooling.lower_case,
            appends_end_token=files.asks_for_end_token,
            pair_template=pooling.pair_template,
        )
    chats = True
    for source in filter(None, [given] if given else [files.template, files.tool_template]):
        try:  # a useless template is refused before the weights are downloaded
            ChatRenderer(source, files.special_tokens, defaults)
        except StartError:
            if not is_for_pairs(source):
                raise
            log.warning("the chat template is a reranker's, so chats are refused")
            chats = False
    template = given or files.tool_template or files.template or ""
    asked = (args.tool_call_parser, args.reasoning_parser)
    is_harmony = "gpt-oss" in asked  # Harmony is one syntax for both calls and reasoning
    if is_harmony and not set(asked) <= {"gpt-oss", "auto", "none"}:
        raise StartError("the gpt-oss parser cannot be combined with another model's")
    auto_calls = "gpt-oss" if is_harmony else registry.detect_tool_call_parser(template)
    auto_reasoning = "gpt-oss" if is_harmony else registry.detect_reasoning_parser(template)
    return TokenizerConfig(
        folder=str(folder),
        num_ids=files.count_ids(),
        chat_template=given,
        default_template_kwargs=defaults,
        tool_call_parser=_parser(args.tool_call_parser, auto_calls),
        reasoning_parser=_parser(args.reasoning_parser, auto_reasoning),
        chats=chats,
        pair_template=pooling.pair_template if pooling else None,
    )


def _parser(asked: str, detected: str | None) -> Any:
    return {"auto": detected, "none": None}.get(asked, asked)


def _read_template(name: str) -> str:
    path = Path(name).expanduser()
    if path.suffix == ".json" or not os.path.isfile(path):
        raise StartError(
            f"--chat-template {name:.200} is not a Jinja file. Built-in names, inline and JSON "
            "templates are not supported; leave the flag out to use the checkpoint's template"
        )
    if not (template := read_text(path)).strip():
        raise StartError(f"--chat-template {name} is empty")
    return template


def _end_tokens(config: TokenizerConfig, files: TokenizerFiles) -> list[int | None]:
    """Returns the tokenizer's end tokens. Some configs omit the one that ends a call."""
    syntax = config.tool_call_parser or config.reasoning_parser or ""
    names = parser.end_markers if (parser := registry.TOOL_CALL_PARSERS.get(syntax)) else ()
    return [files.end_token_id, *map(files.tokenizer.token_to_id, names)]


def _sampling_defaults(args: ServerArgs, folder: Path) -> SamplingDefaults:
    if args.sampling_defaults == "openai":
        return SamplingDefaults()
    path = folder / "generation_config.json"
    wanted = SamplingDefaults.__struct_fields__
    given = {k: value for k, value in read_json(path).items() if k in wanted and value is not None}
    try:
        msgspec.convert(given, Settings)  # a default has the same range as a request's value
    except msgspec.ValidationError as error:
        raise StartError(f"{path}: {error}; --sampling-defaults openai leaves it unused") from None
    return msgspec.convert(given, SamplingDefaults)


# The device


def _limits(
    args: ServerArgs, gpu: Gpu | None, context_length: int, stages: int, num_draft_tokens: int
) -> Limits:
    prefill_tokens = args.chunked_prefill_size or hardware.default_prefill_tokens(gpu)
    steps_in_flight = args.steps_in_flight or (6 if gpu and stages == 1 else stages + 1)
    return Limits(
        context_length=context_length,
        page_size=args.page_size,
        max_running_requests=args.max_running_requests or (256 if gpu else 64),
        prefill_tokens=context_length if prefill_tokens == -1 else prefill_tokens,
        steps_in_flight=1 if args.disable_overlap_schedule else steps_in_flight,
        num_draft_tokens=min(num_draft_tokens, context_length),
    )


def _for_whole_inputs(limits: Limits, args: ServerArgs) -> Limits:
    """Such models are small and their inputs short, so a step holds more. It has no decodes."""
    longest = limits.context_length
    if args.chunked_prefill_size and limits.prefill_tokens < longest:
        raise StartError(
            f"this model computes each input in one step, so --chunked-prefill-size cannot be "
            f"below the context length of {longest}"
        )
    tokens = limits.prefill_tokens * (1 if args.chunked_prefill_size else 2)
    rows = limits.max_running_requests * (1 if args.max_running_requests else 4)
    return replace(limits, prefill_tokens=max(tokens, longest), max_running_requests=rows)


def _pool_cap(args: ServerArgs, model: ModelSpec, limits: Limits) -> int | None:
    """A model that caches no prefix needs pages only for its steps, and leaves the rest free."""
    if args.max_total_tokens or args.mem_fraction_static or not model.needs_whole_inputs:
        return args.max_total_tokens
    pages = STEPS_IN_POOL * limits.pages_for(limits.prefill_tokens)
    return (pages + 2 * limits.max_running_requests) * limits.page_size


def _executor(
    args: ServerArgs, model: ModelConfig, local_model: ModelSpec, gpu: Gpu | None, limits: Limits
) -> ExecutorConfig:
    # An encoder's values fit float16, and bfloat16's few digits would make close scores tie.
    prefers_float16 = gpu and model.spec.is_encoder and model.dtype == "float32"
    dtype = hardware.choose_dtype(args.dtype, "float16" if prefers_float16 else model.dtype, gpu)
    model.check_dtype(dtype)
    fp8_kv = args.kv_cache_dtype == "fp8_e4m3"
    fp8_weights = quantizes_on_load(args.quantization, model.spec)
    if fp8_weights or model.spec.quantization:
        hardware.check_quantized_weights(gpu)
    stored = model.spec.quantization.rules if model.spec.quantization else ()
    any_fp8 = fp8_weights or any(rule.name == "fp8" for rule in stored)
    rounding = hardware.choose_fp8_activations(
        args.fp8_activations, gpu, dtype, fp8_weights=any_fp8
    )
    if args.enable_flashmla and args.attention_backend in ("triton", "native", "torch"):
        raise StartError(
            f"--enable-flashmla contradicts --attention-backend {args.attention_backend}"
        )
    if args.gpu_memory_utilization and not gpu:
        log.warning("ignoring --gpu-memory-utilization: the server runs on the CPU")
    asked: hardware.AskedBackend = "flashmla" if args.enable_flashmla else args.attention_backend
    backend = hardware.choose_backend(asked, gpu, dtype, local_model, limits, fp8_kv=fp8_kv)
    graphs = backend not in ("native", "torch") and not args.disable_cuda_graph
    if graphs and not model.capturable:
        log.warning("using no CUDA graphs: %s waits for the device", model.spec.architecture)
        graphs = False
    return ExecutorConfig(
        device="cuda" if gpu else "cpu",
        gpu_id=args.base_gpu_id,
        dtype=dtype,
        dummy_weights=args.load_format == "dummy",
        attention_backend=backend,
        cuda_graph_max_bs=min(args.cuda_graph_max_bs, limits.max_running_requests) if graphs else 0,
        cuda_graph_max_tokens=_prefill_graph_tokens(args, local_model) if graphs else 0,
        memory_fraction=args.mem_fraction_static,
        gpu_memory_utilization=args.gpu_memory_utilization,
        max_total_tokens=_pool_cap(args, model.spec, limits) if gpu else args.max_total_tokens,
        fp8_kv=fp8_kv,
        fp8_weights=fp8_weights,
        fp8_activations=rounding,
        window_ratio=args.swa_full_tokens_ratio,
        max_snapshots=args.max_mamba_cache_size,
        routed_experts=args.enable_return_routed_experts,
        invariant_on=determinism.platform_of(gpu) if args.enable_deterministic_inference else "",
    )


def _prefill_graph_tokens(args: ServerArgs, local_model: ModelSpec) -> int:
    disabled = args.disable_prefill_cuda_graph or args.cuda_graph_backend_prefill == "disabled"
    # Latent attention cuts a prompt's context into passes, whose number follows from its length.
    if disabled or not args.cuda_graph_max_bs or any(h.latent for h in local_model.head_shapes):
        return 0
    if args.cuda_graph_max_bs_prefill is not None:
        return args.cuda_graph_max_bs_prefill
    width, mlps = local_model.hidden_size, [layer.mlp for layer in local_model.layers]
    inner = sum(
        mlp.intermediate_size * (mlp.num_experts_per_tok or 1) + mlp.shared_intermediate_size
        for mlp in mlps
    )
    weights = width * (2 * width + 3 * inner / len(mlps)) / args.tp_size
    return min(max(1, int(LAUNCH_BOUND_PRODUCTS / weights) // 256) * 256, 2048)


# Checks of the whole


def _response_store(args: ServerArgs) -> ResponseStoreConfig | None:
    size_bytes, ttl_s = args.response_store_size * 2**20, args.response_store_ttl
    if args.enable_response_store:
        return ResponseStoreConfig(size_bytes=size_bytes, ttl_s=ttl_s)
    return None
