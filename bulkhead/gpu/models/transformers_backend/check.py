"""Compares a freshly loaded model with transformers' own forward pass on the same checkpoint.

The trace cannot see everything that a definition does. This shows a tensor that was loaded under
the wrong name, or state that passes from one packed sequence to the next.
"""

import itertools
import logging
import random
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from torch import Tensor

from bulkhead.gpu.layers.forward_batch import Model
from bulkhead.gpu.memory.kv_pool import PoolShape
from bulkhead.gpu.models.transformers_backend.config import Source
from bulkhead.gpu.models.transformers_backend.definition import fix_rope, read_config
from bulkhead.gpu.models.transformers_backend.names import WRAPPED_TEXT_MODEL
from bulkhead.gpu.runner import sizing
from bulkhead.gpu.runner.runner import ModelRunner
from bulkhead.gpu.runner.unscheduled import UnscheduledTables
from bulkhead.kernels.bundle import Kernels
from bulkhead.messages.base import cdiv, pack
from bulkhead.messages.config import DeviceConfig, StartError
from bulkhead.messages.requests import SamplingParams
from bulkhead.messages.steps import RESERVED_PAGE, Admission, Step

log = logging.getLogger(__name__)

PROMPT_LENGTHS = (3, 18, 7, 12, 5)

FLOAT32_TOLERANCE, HALF_TOLERANCE, FP8_TOLERANCE = 1e-3, 0.1, 0.3
"""For the relative error of the logits, as the median over the prompts. Rounding can change one
prompt's experts, and the median overlooks that."""

NOT_COMPARED = "the model is not compared with transformers' own forward pass: %s"


def against_transformers(
    config: DeviceConfig, model: Model, kernels: Kernels, device: torch.device
) -> None:
    """All ranks run the model, and one compares. Raises `StartError`."""
    prompts, dtype = _prompts(config), getattr(torch, config.executor.dtype)
    found = _packed_logits(config, model, kernels, device, prompts)
    if not config.shard.last or config.shard.part:
        return
    executor = config.executor
    if not found.isfinite().all():
        hint = "; try --dtype bfloat16, which has a wider range" * (dtype == torch.float16)
        raise StartError(f"the model's logits are not finite in {executor.dtype}{hint}")
    if reason := _obstacle(config, device, dtype):
        log.warning(NOT_COMPARED, reason)
        return
    expected = _separate_logits(config, prompts, device, dtype)
    if not expected.isfinite().all():  # eager attention keeps its scores in 16 bits; ours does not
        log.warning(NOT_COMPARED, f"that overflows in {executor.dtype}")
        return
    errors = (found - expected).norm(dim=2) / expected.norm(dim=2)
    error = float(errors.median(dim=1).values.max())
    tolerance = FLOAT32_TOLERANCE if executor.dtype == "float32" else HALF_TOLERANCE
    if not error <= (FP8_TOLERANCE if executor.fp8_weights or executor.fp8_kv else tolerance):
        raise StartError(
            f"{config.model.architecture} cannot be served through transformers: in a packed "
            f"batch, its logits differ from those of its own forward pass by {error:.1%}"
        )
    log.info("the logits are within %.2g of those of transformers' own forward pass", error)


def _prompts(config: DeviceConfig) -> list[list[int]]:
    limits, rng = config.limits, random.Random(0)
    rows = min(limits.max_running_requests, limits.prefill_tokens, len(PROMPT_LENGTHS))
    longest = min(limits.context_length, limits.prefill_tokens // rows + 1)
    vocabulary = range(config.model.vocab_size)
    return [rng.choices(vocabulary, k=min(length, longest)) for length in PROMPT_LENGTHS[:rows]]


def _packed_logits(
    config: DeviceConfig,
    model: Model,
    kernels: Kernels,
    device: torch.device,
    prompts: list[list[int]],
) -> Tensor:
    """Returns [2, prompts, vocabulary]: after a prefill, and after one more token of each."""
    fresh, tables, admissions = itertools.count(RESERVED_PAGE + 1), UnscheduledTables(config), []
    for row, prompt in enumerate(prompts):
        pages = list(itertools.islice(fresh, config.limits.pages_for(len(prompt))))
        admissions.append(
            Admission(
                row=row, tokens=pack(prompt), prompt_length=len(prompt), computed=0,
                pages=tables.for_step(row, pages, 0, len(prompt)), sampling=SamplingParams(1),
            )
        )  # fmt: skip
    shape = PoolShape.of(config)
    pools = shape.scratch([next(fresh)] * len(admissions[0].pages), device, exact=True)
    runner, rows = ModelRunner(config, model, kernels, pools), pack(range(len(prompts)))
    logits = []
    for step in (
        Step(0, admissions, [], rows, pack(len(prompt) - 1 for prompt in prompts)),
        Step(1, [], [], rows, pack([1] * len(prompts))),
    ):
        forward = runner.forward(runner.check(step))
        logits.append(forward.logits.to("cpu", torch.float32, copy=True))
        runner.sample(forward).wait(step.number)
    return torch.stack(logits)


def _obstacle(config: DeviceConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    if config.model.quantization:
        return "transformers needs other packages for a quantised checkpoint"
    stored = sum(path.stat().st_size for path in Path(config.model.folder).glob("*.safetensors"))
    needed = 1.2 * stored * dtype.itemsize / 2  # as if the checkpoint had 16 bits a value
    # Every replica on this machine makes its own copy, at about the same time.
    layout = config.parallelism
    room = sizing.spare_host_bytes() // cdiv(layout.node_ranks, layout.ranks)
    if device.type == "cuda":
        room = min(room, torch.cuda.mem_get_info()[0])
    return "there is no memory for a second copy of the weights" if needed > room else None


def _separate_logits(
    config: DeviceConfig, prompts: list[list[int]], device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Reads only the weight files, since a reload may find no others."""
    source = msgspec.convert(config.model.config, Source)
    transformers.logging.disable_progress_bar()
    reference: Any = transformers.AutoModelForCausalLM.from_pretrained(
        config.model.folder, config=read_config(source), dtype=dtype, use_safetensors=True,
        trust_remote_code=False, attn_implementation="eager", experts_implementation="eager",
        key_mapping=WRAPPED_TEXT_MODEL, generation_config=transformers.GenerationConfig(),
    )  # fmt: skip
    fix_rope(reference, source.long_rope)
    reference.to(device)
    with torch.inference_mode():
        outputs = (
            reference(torch.tensor([ids], device=device), use_cache=False) for ids in prompts
        )
        return torch.stack([output.logits[0, -2:].float().cpu() for output in outputs], dim=1)
