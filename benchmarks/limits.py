"""The most tokens/s that an H100 could give a model, in the `single` and `batch` workloads.

    python benchmarks/shapes.py gpt-oss-20b FOLDER
    python benchmarks/limits.py FOLDER --measure

Prefill, decode's matrix products and decode's attention are taken one after another, each as the
longer of its bytes and its operations. Only the experts that a step touches are read. Their number
is that of independent, even choices, or with --measure, what random weights really choose.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from bulkhead.cli.serve import resolve
from bulkhead.gpu import weights
from bulkhead.gpu.linear import Projection
from bulkhead.gpu.mlp import Router
from bulkhead.gpu.models import build_model
from bulkhead.gpu.pool import PoolShape
from bulkhead.gpu.runner import Runner
from bulkhead.gpu.startup import kernels_for
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.matrices import RUN, Format
from bulkhead.messages.base import pack
from bulkhead.messages.config import Config
from bulkhead.messages.requests import Sampling
from bulkhead.messages.steps import RESERVED_PAGE, Admission, Step

BYTES_PER_S = 3.16e12
OPERATIONS_PER_S = 798e12
WORKLOADS = {"single": (1, 128, 512), "batch": (64, 1024, 256)}
"""Requests, and each one's tokens in and out."""
ROWS, PROMPT_TOKENS, _ = WORKLOADS["batch"]
MEASURED_STEPS = 32


def seconds(size: float, products: float) -> float:
    return max(size / BYTES_PER_S, 2 * products / OPERATIONS_PER_S)


def matrices(config: Config) -> Iterator[tuple[int, float, bool]]:
    """Those of the layers: their values, their bytes without padding, and whether one expert's."""
    model = build_model(config, Kernels(), torch.device("cpu"))
    for path, module in model.named_modules():
        if isinstance(module, Projection):
            each = {Format.PLAIN: 2, Format.FP8: 1, Format.MXFP4: 0.5 + 1 / RUN}
            values = module.inputs * module.outputs
            yield values, values * each[module.matrix.format], module.experts > 0
        elif path.startswith("layers."):
            plain = [each.numel() for each in module.parameters(recurse=False) if each.dim() == 2]
            yield sum(plain), 2 * sum(plain), False


def limit(config: Config, workload: str, touched: float) -> float:
    """`touched` is how many of a layer's experts a decode step reads."""
    (rows, prompt, output), spec = WORKLOADS[workload], config.model
    experts, chosen = (spec.mixture.experts, spec.mixture.chosen) if spec.mixture else (0, 0)
    found, head = list(matrices(config)), spec.vocab_size * spec.width
    products = sum(values * (chosen if expert else 1) for values, _, expert in found)

    def weight_bytes(read_experts: float) -> float:
        return 2 * head + sum(size * (read_experts if expert else 1) for _, size, expert in found)

    # The keys that the query at each position sees, in all layers together.
    lengths = np.arange(1, prompt + output)
    seen = spec.layers * lengths
    if local := spec.local:
        near = (
            lengths.clip(max=local.tokens)
            if local.kind == "window"
            else (lengths - 1) % local.tokens + 1
        )
        seen -= len(local.layers) * (lengths - near)
    if latent := spec.latent:
        cached = latent.rank + latent.rotary_dim
        prefill_pair, decode_pair = spec.head_dim + latent.value_dim, cached + latent.rank
    else:
        cached = 2 * spec.kv_heads * spec.head_dim
        prefill_pair = decode_pair = 2 * spec.head_dim
    prefill_keys, decode_keys = rows * int(seen[:prompt].sum()), rows * int(seen[prompt:].sum())

    attending = prefill_keys * spec.query_heads * prefill_pair
    prefill = seconds(weight_bytes(experts), rows * (prompt * products + head) + attending)
    decode = (output - 1) * seconds(weight_bytes(touched), rows * (products + head))
    attention = seconds(decode_keys * 2 * cached, decode_keys * spec.query_heads * decode_pair)
    return rows * output / (prefill + decode + attention)


def measure_touched(config: Config, prompt_tokens: int = PROMPT_TOKENS) -> float:
    """The mean, over layers and greedy steps after random prompts, of the distinct experts."""
    config = replace(config, executor=replace(config.executor, window_ratio=1.0))  # nothing slides
    device, dtype = torch.device(config.executor.device), getattr(torch, config.executor.dtype)
    kernels, limits = kernels_for(config.executor), config.limits
    model = build_model(config, kernels, device)
    size = weights.weight_bytes(model, dtype)
    weights.bind(model, torch.empty(size, dtype=torch.uint8, device=device), dtype)
    weights.randomize(model)
    pages = limits.pages_for(prompt_tokens + MEASURED_STEPS)
    shape, tokens = PoolShape.of(config), ROWS * pages * limits.page_size
    memory = torch.zeros(shape.bytes_for(tokens), dtype=torch.uint8, device=device)
    runner = Runner(config, model, kernels, shape.over(memory, tokens))

    def run(admissions: list[Admission], rows: list[int], count: int) -> None:
        step = Step(0, admissions, b"", pack(rows), pack([count] * len(rows)))
        runner.sample(runner.forward(runner.check(step))).wait(step.number)

    draw, greedy = np.random.default_rng(0), Sampling(max_tokens=MEASURED_STEPS + 1)
    for row in range(ROWS):
        prompt = draw.integers(config.model.vocab_size, size=prompt_tokens, dtype=np.int32)
        first = RESERVED_PAGE + 1 + row * pages
        own = pack(range(first, first + pages))
        run([Admission(row, prompt.tobytes(), prompt_tokens, 0, own, greedy)], [row], prompt_tokens)

    choices: list[Tensor] = []
    for module in model.modules():
        if isinstance(module, Router):
            module.register_forward_hook(lambda _, __, routed: choices.append(routed[0]))
    for _ in range(MEASURED_STEPS):
        run([], list(range(ROWS)), 1)
    return statistics.mean(len(ids.unique()) for ids in choices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--measure", action="store_true", help="run the model; needs its memory")
    arguments = parser.parse_args()

    flags = ["--model-path", str(arguments.folder), "--load-format", "dummy"]
    flags += ["--context-length", "2048", "--chunked-prefill-size", str(PROMPT_TOKENS)]
    flags += ["--max-running-requests", str(ROWS), "--dtype", "bfloat16"]
    config = resolve(flags if arguments.measure else [*flags, "--device", "cpu"])
    touched = {"single": 0.0, "batch": 0.0}
    if mixture := config.model.mixture:
        even = mixture.experts * (1 - (1 - mixture.chosen / mixture.experts) ** ROWS)
        batch = measure_touched(config) if arguments.measure else even
        touched = {"single": mixture.chosen, "batch": batch}
        how = f"measured; {even:.1f} if even" if arguments.measure else "if even"
        print(f"{ROWS} rows touch {batch:.1f} of a layer's {mixture.experts} experts ({how})")
    for workload in WORKLOADS:
        print(f"{workload}: {limit(config, workload, touched[workload]):,.0f} tokens/s")


if __name__ == "__main__":
    main()
