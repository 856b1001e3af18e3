"""Times one layer of the Triton attention kernel under each candidate tiling, on a GPU.

    python benchmarks/attention.py

The winners belong in `bulkhead.kernels.fused.attention.TILINGS`.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from bulkhead.kernels.fused.attention import TILINGS, Tiling, attend, cut_tiles
from bulkhead.kernels.tables import RowTables, Sequences

QUERY_HEADS, KV_HEADS, DIM, PAGE_SIZE = 32, 8, 128, 16

# (sequences, queries, context), for each of TILINGS
SHAPES = [
    [(1, 1, 512), (1, 1, 8192), (16, 1, 2048), (64, 1, 1152), (256, 1, 800)],
    [(1, 16, 2048), (8, 16, 2048), (64, 16, 1152)],
    [(1, 8192, 8192), (8, 1024, 1024), (1, 128, 8192)],
]


def candidates(current: Tiling) -> list[Tiling]:
    if current.lines <= 64:
        grid = itertools.product([current.lines], [32, 64, 128], [4], [2, 3, 5], [256, 512, 1024])
    else:
        grid = itertools.product([64, 128], [64, 128], [4, 8], [2, 3, 5], [128])
    return list(dict.fromkeys([current, *itertools.starmap(Tiling, grid)]))


def prepare(count: int, queries: int, context: int) -> Callable[[Tiling], Callable[[], None]]:
    pages = torch.randperm(count * context // PAGE_SIZE, device="cuda").int().view(count, -1)
    rows = torch.arange(count + 1, device="cuda").int()
    lengths = torch.full_like(rows, context - queries)
    table = pages.new_zeros(count, 512)  # one width, so that all shapes share a compiled kernel
    table[:, : pages.shape[1]] = pages
    tables = RowTables(rows, table, lengths, rows, rows, rows, rows, rows, rows, PAGE_SIZE)
    sequences = Sequences(rows[:count], rows * queries, count * queries, queries)
    keys, values = torch.randn(2, count * context, KV_HEADS, DIM, device="cuda").bfloat16()
    query, out = torch.randn(2, count * queries, QUERY_HEADS, DIM, device="cuda").bfloat16()
    lines = np.full(count, queries * QUERY_HEADS // KV_HEADS)

    def under(tiling: Tiling) -> Callable[[], None]:
        tiles = torch.from_numpy(cut_tiles(lines, 0, tiling)).cuda()
        return lambda: attend(out, query, keys, values, tables, sequences, tiles, tiling)

    return under


def main() -> None:
    for current, shapes in zip(TILINGS, SHAPES, strict=True):
        cases = list(itertools.starmap(prepare, shapes))
        with ThreadPoolExecutor(16) as compilers:
            built = {each: compilers.submit(cases[0](each)) for each in candidates(current)}
        times = {
            tiling: [1000 * do_bench_cudagraph(case(tiling), rep=2) for case in cases]
            for tiling, build in built.items()
            if build.exception() is None  # some do not fit in shared memory
        }
        print("µs for (sequences, queries, context) of", *shapes)
        for tiling in [current, *sorted(times, key=lambda each: np.prod(times[each]))[:5]]:
            print(
                *(f"{time:8.1f}" for time in times[tiling]), tiling, "in use" * (tiling == current)
            )


if __name__ == "__main__":
    main()
