"""Sweeps the launch parameters of the 4-bit products on a GPU, over one layer of Qwen3-8B.

    python -m benchmarks.four_bit [--kind int4-128] [--tokens 1 64 256] [--no-sweep]

A time is for the layer's four products, in a graph that goes through more weights than the L2
cache holds. Each size starts with bfloat16, with what `project` chooses today, and with expanding
for cuBLAS. The best line belongs in `kernels/triton_ops/linear.py`, or for one token in `gemv.py`.
Nearly all of the run is compilation, of which each line needs a few seconds. The threshold for
expanding shows with `--tokens 512 1024 --no-sweep`.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias
from unittest import mock

import torch
from torch import Tensor

from benchmarks.timing import graph_microseconds
from bulkhead.kernels.matrices import Format, Matrix
from bulkhead.kernels.triton_ops import linear
from bulkhead.kernels.triton_ops.gemm import Tiling, Tilings
from bulkhead.kernels.triton_ops.gemv import int4_times_vector
from bulkhead.kernels.types import SILU, Activation
from tests.kernels.matrices import FOUR_BIT_KINDS, random_matrix

PRODUCTS = ((6144, 4096), None), ((4096, 4096), None), ((24576, 4096), SILU), ((4096, 12288), None)
LAYERS = 3
WEIGHTS = sum(outputs * inputs for (outputs, inputs), _ in PRODUCTS)

CANDIDATES = {
    16: [(16, 64, 4, 6), (16, 64, 4, 10), (16, 128, 4, 6), (16, 128, 8, 6)],
    32: [(32, 64, 4, 5), (32, 128, 4, 5), (32, 128, 8, 5)],
    64: [(64, 64, 4, 4), (64, 128, 4, 4), (64, 128, 8, 4), (64, 256, 8, 4)],
    128: [(128, 64, 4, 3), (128, 128, 4, 2), (128, 128, 8, 4), (128, 256, 8, 4)],
    1024: [(128, 128, 4, 2), (128, 128, 8, 4), (128, 256, 8, 4), (256, 128, 8, 3)],
}
"""The tokens, outputs, warps and stages of a tile, for steps of up to so many tokens."""
ENOUGH_WARPS = 1056, 2112
GEMV_ROWS, GEMV_WARPS = (4, 8, 16), (2, 4)

Multiply: TypeAlias = Callable[[Tensor, Matrix, Activation | None], Tensor]


def make_layers(kind: str) -> list[list[Matrix]]:
    return [
        [random_matrix(kind, shape, torch.bfloat16, biased=False) for shape, _ in PRODUCTS]
        for _ in range(LAYERS)
    ]


def report(name: str, multiply: Multiply, layers: list[list[Matrix]], tokens: int) -> None:
    inputs = [torch.randn(tokens, width, dtype=torch.bfloat16) for (_, width), _ in PRODUCTS]

    def run() -> None:
        for layer in layers:
            for hidden, matrix, (_, activation) in zip(inputs, layer, PRODUCTS, strict=True):
                multiply(hidden, matrix, activation)

    time = graph_microseconds(run, 1 if tokens > 256 else 4) / len(layers)
    size = sum(part.nbytes for m in layers[0] for part in (m.values, m.scales) if part is not None)
    rates = f"{size / time / 1e6:5.2f} TB/s {2 * tokens * WEIGHTS / time / 1e6:4.0f} TFLOP/s"
    print(f"{tokens:5} tokens {time:8.1f} µs {rates}  {name}", flush=True)


def by_expanding(hidden: Tensor, matrix: Matrix, activation: Activation | None) -> Tensor:
    return linear.project(hidden, linear._expanded(matrix, hidden), activation)


def candidates(form: Format, tokens: int) -> Iterator[tuple[str, Multiply]]:
    """Each is in force until the next is asked for."""
    if tokens == 1 and form is Format.INT4:
        for rows, warps in itertools.product(GEMV_ROWS, GEMV_WARPS):
            gemv = partial(int4_times_vector, rows=rows, warps=warps)
            yield f"GEMV of {rows} rows, {warps} warps", gemv
    most = next((most for most in linear.TILINGS[form] if tokens <= most), 0)
    tiles = next((tiles for bound, tiles in CANDIDATES.items() if tokens <= bound), [])
    tiles = tiles[:1] if tokens == 1 else tiles
    splitting = ENOUGH_WARPS if tokens <= 128 else ENOUGH_WARPS[:1]
    for (height, outputs, warps, stages), enough in itertools.product(tiles, splitting):
        tiling = Tiling(height, outputs, 128, warps, stages)
        with mock.patch.dict(linear.TILINGS[form], {most: Tilings.both(tiling, enough)}):
            yield f"{tiling}, {enough} warps in all", partial(linear._by_tiles, most=most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=FOUR_BIT_KINDS, default="int4-128")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--sweep", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    with torch.device("cuda"):
        plain, packed = make_layers("plain"), make_layers(arguments.kind)
        for tokens in arguments.tokens:
            report("bfloat16", linear.project, plain, tokens)
            report("today", linear.project, packed, tokens)
            if tokens >= 256:
                report("expanded", by_expanding, packed, tokens)
            for name, multiply in (
                candidates(packed[0][0].format, tokens) if arguments.sweep else ()
            ):
                report(name, multiply, packed, tokens)


if __name__ == "__main__":
    main()
