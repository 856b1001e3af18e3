"""Times each way to multiply by FP8 weights on a GPU, and prints where one overtakes another.

    python -m benchmarks.fp8 [--scales blocks|rows] [--sweep] [--flashinfer]

The matrices are those of Qwen3-8B and Qwen3-30B-A3B, with random values. A figure includes the
rounding that a model would not get from its norm. The crossovers are for these constants:

    kernels/activations.py        WEIGHT_ONLY_TOKENS, WEIGHT_ONLY_PAIRS
    kernels/triton_ops/w8a8.py    LIBRARY_TOKENS, LIBRARY_RESULTS; with --sweep, the tilings too
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import graph_microseconds
from bulkhead.kernels.activations import Fp8Activations
from bulkhead.kernels.matrices import BLOCK, FP8, Format, Matrix
from bulkhead.kernels.triton_ops import experts, linear, w8a8
from bulkhead.kernels.triton_ops.gemm import Tiling, Tilings, splits_for
from bulkhead.kernels.triton_ops.precompile import compiling_ahead
from bulkhead.kernels.triton_ops.quantize import quantize
from bulkhead.kernels.types import SILU

TOKENS = 1, 2, 16, 32, 64, 128, 192, 256, 512, 1024, 2048, 8192
EXPERT_TOKENS = 64, 256, 384, 512, 896, 1024, 2048, 8192
SWEPT_TOKENS = 64, 128, 256, 512, 8192
EXPERTS, TOP_K, WIDTH, INNER = 128, 8, 2048, 768
PAST_THE_CACHE = 200 << 20
"""Calls take turns with copies of a matrix, which have so many bytes together."""

GATED_TILINGS = [
    Tiling(64, 64, 128, 4, 4),
    Tiling(64, 128, 128, 8, 4),
    Tiling(128, 64, 128, 4, 3),
    Tiling(128, 64, 128, 8, 4),
    Tiling(128, 128, 128, 8, 4),
]
PLAIN_TILINGS = [
    Tiling(64, 64, 128, 4, 6),
    Tiling(64, 128, 128, 4, 3),
    Tiling(128, 64, 128, 4, 3),
    Tiling(128, 128, 128, 8, 4),
]


class Dense(NamedTuple):
    outputs: int
    inputs: int
    gated: bool = False
    after_attention: bool = False


DENSE = {
    "8B qkv": Dense(6144, 4096),
    "8B o": Dense(4096, 4096, after_attention=True),
    "8B gate and up": Dense(24576, 4096, gated=True),
    "8B down": Dense(4096, 12288),
    "30B qkv": Dense(5120, 2048),
    "30B o": Dense(2048, 4096, after_attention=True),
}

Candidates = dict[str, Callable[[], object]]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@cache
def copies(scaling: str, *shape: int) -> Iterator[Matrix]:
    *stack, outputs, inputs = shape
    grid = (outputs // BLOCK, inputs // BLOCK) if scaling == "blocks" else (outputs, 1)
    scales = torch.full((*stack, *grid), inputs**-0.5, device="cuda")
    count = -(-PAST_THE_CACHE // math.prod(shape))
    return itertools.cycle(
        [Matrix(normal(*shape).to(FP8), scales, format=Format.FP8) for _ in range(count)]
    )


def dense_candidates(shape: Dense, tokens: int, options: argparse.Namespace) -> Candidates:
    matrices, hidden = copies(options.scales, *shape[:2]), normal(tokens, shape.inputs)
    sample, activation = next(matrices), SILU if shape.gated else None
    group, ready = sample.block[1], quantize(hidden, sample.block[1])
    inner_group = BLOCK if options.scales == "blocks" else shape.outputs // 2

    def rounded() -> Fp8Activations:
        return quantize(hidden, group) if shape.after_attention else ready

    def ours(tiling: Tiling, splits: int) -> object:
        if activation:
            return w8a8.gate_by_tiles(rounded(), next(matrices), activation, inner_group, tiling)
        return w8a8.by_tiles(rounded(), next(matrices), None, tiling, splits)

    def gated(out: Tensor) -> object:
        return quantize(out, inner_group, activation) if activation else out

    def flashinfer() -> object:
        from flashinfer.gemm import fp8_blockscale_gemm_sm90

        matrix = next(matrices)
        return gated(fp8_blockscale_gemm_sm90(hidden, matrix.values, None, matrix.scales))

    most = w8a8.size_class(w8a8.TILINGS, tokens)
    tilings = w8a8.TILINGS[most]
    tiling = tilings.gated if activation else tilings.plain
    found: Candidates = {
        "weight-only": lambda: linear.project(hidden, next(matrices), activation),
        "ours": partial(ours, tiling, splits_for(*shape[:2], most, tiling, tilings.enough_warps)),
    }
    if w8a8.library_accepts(sample, hidden.dtype):
        found["torch"] = lambda: gated(w8a8.by_library(rounded(), next(matrices)))
    if options.flashinfer:
        found["FlashInfer"] = flashinfer
    if options.sweep and tokens in SWEPT_TOKENS:
        for tiling in GATED_TILINGS if activation else PLAIN_TILINGS:
            for splits in (1,) if activation or tokens > 512 else (1, 2, 4):
                found[f"{tuple(tiling)} in {splits}"] = partial(ours, tiling, splits)
    return found


def expert_candidates(tokens: int, options: argparse.Namespace) -> Candidates:
    shapes = (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    gate_up, down = (next(copies(options.scales, *shape)) for shape in shapes)
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    inputs = normal(tokens, WIDTH), ids.int(), weights, gate_up, down, SILU
    found: Candidates = {
        "weight-only": partial(experts.experts, *inputs),
        "ours": partial(w8a8.experts, *inputs),
    }
    if options.sweep:
        for gated, plain in itertools.product(GATED_TILINGS, PLAIN_TILINGS):
            if gated.tokens == plain.tokens:
                run = partial(w8a8.experts, *inputs, tilings=Tilings(gated, plain))
                found[f"{tuple(gated)} and {tuple(plain)}"] = run
    return found


def report(name: str, by_tokens: dict[int, Candidates], weights_used: int) -> None:
    print(f"\n{name}, in µs", flush=True)
    times: dict[int, dict[str, float]] = {}
    for tokens, candidates in by_tokens.items():
        repeats = 24 if tokens <= 1024 else 6
        timed = {label: graph_microseconds(work, repeats) for label, work in candidates.items()}
        swept = sorted((label for label in timed if label.startswith("(")), key=timed.__getitem__)
        shown = [label for label in timed if label not in swept[2:]]
        best = 2e-6 * tokens * weights_used / min(timed.values())
        cells = "  ".join(f"{label} {timed[label]:7.1f}" for label in shown)
        print(f"{tokens:6} tokens  {cells}  best {best:5.0f} TFLOP/s", flush=True)
        times[tokens] = timed | {"8 bits": min(timed["ours"], timed.get("torch", math.inf))}
    for winner, loser in ("8 bits", "weight-only"), ("torch", "ours"):
        if winner in times[max(times)]:
            lost = max(
                (n for n, timed in times.items() if timed[winner] >= timed[loser]), default=0
            )
            first = next((n for n in times if n > lost), None)
            verdict = f"from {first} tokens on" if first else "not even at the most tokens"
            print(f"  {winner} beats {loser} {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", choices=["blocks", "rows"], default="blocks")
    parser.add_argument("--sweep", action="store_true", help="also print the two best tilings")
    parser.add_argument(
        "--flashinfer", action="store_true", help="for blocks; compiles for minutes"
    )
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, flush=True)
    tables = [
        (name, {n: dense_candidates(shape, n, options) for n in TOKENS}, math.prod(shape[:2]))
        for name, shape in DENSE.items()
    ]
    title = f"30B experts, of which each gets one token in {EXPERTS // TOP_K}"
    routed = {n: expert_candidates(n, options) for n in EXPERT_TOKENS}
    tables.append((title, routed, TOP_K * 3 * WIDTH * INNER))
    with compiling_ahead(partial(torch.cuda.set_device, 0)):
        for _, by_tokens, _ in tables:
            for candidates in by_tokens.values():
                for work in candidates.values():
                    work()
    for table in tables:
        report(*table)


if __name__ == "__main__":
    main()
