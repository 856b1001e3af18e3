"""Checks and times one Gated DeltaNet layer of Qwen3.5-9B in bfloat16, on a GPU.

    python -m benchmarks.gated_delta           the kernels as they are tuned
    python -m benchmarks.gated_delta --sweep   also each kernel's other launch parameters

The winners belong in `kernels/triton_ops/gated_delta/`. A decode's time is the mean over a page's
positions, the last of which writes a snapshot. One row runs between the layer's two projections,
since it overlaps with them, and its state is read from the L2 cache.
"""

# What it imports from the tests has no annotations.
# mypy: allow-untyped-calls

import argparse
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.timing import graph_microseconds
from bulkhead.kernels.matrices import Matrix
from bulkhead.kernels.reference import gated_delta as reference
from bulkhead.kernels.triton_ops import gated_delta as fused
from bulkhead.kernels.triton_ops.linear import project
from tests.kernels.recurrence import Recurrence, delta_spec, delta_weights, projected

SPEC, HIDDEN_SIZE, DTYPE, PAGE = delta_spec(16, 32), 4096, torch.bfloat16, 16
DECODES = [(1, 1), (16, 1), (64, 1), (256, 1), (16, 4)]
PREFILLS = [(1, 128), (8, 1024), (1, 8192)]
"""(sequences, tokens of each)"""
CONTEXT = 8192
"""The same for all, since a kernel is compiled for the width of a page table."""

Launch = dict[str, Any]
Case = Callable[[], object]


def grid(**values: list[Any]) -> list[Launch]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


TUNED = {"decode": fused.decode.LAUNCH, **fused.prefill.LAUNCHES}
SWEEPS = {
    "decode": [
        *grid(ROWS=[8, 16, 32], num_warps=[2]),
        *grid(ROWS=[32, 64], num_warps=[4], maxnreg=[168, 255]),
    ],
    "convolve": grid(LINES=[8, 16, 32], num_warps=[2, 4]),
    "prepare": grid(maxnreg=[128, 168, 255]),
    "scan": [*grid(STAGES=[1, 3, 5]), *grid(COLUMNS=[128], STAGES=[3, 5], num_warps=[8])],
    "norm": grid(LINES=[16, 32, 64]),
}


@contextmanager
def launching(kernel: str, launch: Launch) -> Iterator[None]:
    with patch.dict(TUNED[kernel], launch):
        yield


def worst_error() -> float:
    """Runs a prefill and then decodes past a page's end. The error is relative, for each token."""
    torch.manual_seed(0)
    weights, given = delta_weights(SPEC, DTYPE), projected(SPEC, 210, DTYPE)
    outputs = []
    for gated_delta in reference.gated_delta, fused.gated_delta:
        layer, parts = Recurrence(weights, 1, CONTEXT, PAGE, pages=4), []
        for start, end in itertools.pairwise([0, 150, *range(206, len(given) + 1)]):
            parts.append(layer.run(gated_delta, given[start:end], layer.plan([(0, start, end)])))
        outputs.append(torch.cat(parts).float())
    expected, actual = outputs
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def make_case(rows: int, tokens: int) -> tuple[Case, int]:
    """Returns a function, and how many times it runs the layer."""
    decodes = (rows, tokens) in DECODES
    layer = Recurrence(delta_weights(SPEC, DTYPE), rows, CONTEXT, PAGE, pages=3 * rows)
    for pool in layer.pools:
        pool.zero_()
    given, steps = projected(SPEC, rows * tokens, DTYPE), []
    for start in range(PAGE, 2 * PAGE) if decodes else [0]:
        for row in range(rows):
            layer.keep(row, start, start)
        spans = [(row, start, start + tokens) for row in range(rows)]
        steps.append(layer.plan(spans, drafted=rows * decodes))
    run = partial(layer.run, fused.gated_delta)
    if rows * tokens > 1:
        return lambda: [run(given, step)[0] for step in steps], len(steps)

    def matrix(*shape: int) -> Matrix:
        return Matrix(torch.randn(shape, dtype=DTYPE) * shape[1] ** -0.5)

    inner, hidden = SPEC.num_value_heads * SPEC.value_dim, given[:, :HIDDEN_SIZE]
    first, last = matrix(given.shape[1], HIDDEN_SIZE), matrix(HIDDEN_SIZE, inner)

    def with_projections() -> list[Tensor]:
        return [project(run(project(hidden, first), step), last) for step in steps]

    return with_projections, len(steps)


def report(label: str, cases: list[tuple[Case, int]]) -> None:
    times = [graph_microseconds(case, repeats=2) / runs for case, runs in cases]
    print(*(f"{time:8.1f}" for time in times), f" error {worst_error():.4f} ", label, flush=True)


def compile_kernels(kernel: str, launch: Launch) -> None:
    with torch.device("cuda"), launching(kernel, launch):
        worst_error()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true")
    sweeps = SWEEPS if parser.parse_args().sweep else {}
    candidates = [(kernel, launch) for kernel in sweeps for launch in sweeps[kernel]]
    if candidates:
        with ProcessPoolExecutor(14, get_context("fork")) as compilers:  # before CUDA starts here
            list(compilers.map(compile_kernels, *zip(*candidates, strict=True)))
    with torch.device("cuda"):
        for shapes in DECODES, PREFILLS:
            cases = list(itertools.starmap(make_case, shapes))
            print("µs for (sequences, tokens) of", *shapes)
            report("as tuned", cases)
            for kernel, launch in candidates:
                if (kernel == "decode") == (shapes is DECODES):
                    with launching(kernel, launch):
                        report(f"{kernel}: {launch}", cases)


if __name__ == "__main__":
    main()
