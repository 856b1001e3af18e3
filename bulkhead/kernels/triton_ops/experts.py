"""Fused experts.

A *pair* is a token and one of its experts. Pairs are sorted into *tiles* of one expert each, and
both products run over the tiles. Each pair's output has a row of its own, so nothing is atomic.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.matrices import Format, Matrix
from bulkhead.kernels.triton_ops.gating import activate, rows_of
from bulkhead.kernels.triton_ops.gemm import Tiling, add_up, fit, launch_options, operands, product
from bulkhead.kernels.triton_ops.pdl import await_inputs, overlapping
from bulkhead.kernels.triton_ops.routing import FEW_TOKENS
from bulkhead.kernels.types import Activation

# Each tiling serves up to this many pairs an expert, on average. 0 stands for a single token.
_FOUR_BIT = {
    0: Tiling(16, 64, 128, 4, 5),
    10: Tiling(16, 128, 128, 4, 3),
    24: Tiling(32, 128, 128, 4, 3),
    56: Tiling(64, 128, 128, 4, 3),
    256: Tiling(64, 128, 128, 4, 4),
    math.inf: Tiling(128, 128, 128, 4, 2),
}
TILINGS: dict[Format, dict[float, Tiling]] = {
    Format.PLAIN: {
        0: Tiling(16, 64, 128, 4, 5),
        24: Tiling(32, 64, 128, 4, 3),
        56: Tiling(64, 128, 64, 4, 4),
        math.inf: Tiling(128, 256, 64, 8, 4),
    },
    Format.FP8: {
        0: Tiling(16, 64, 128, 4, 5),
        10: Tiling(16, 128, 128, 4, 3),
        24: Tiling(32, 64, 128, 4, 4),
        56: Tiling(64, 128, 64, 4, 4),
        192: Tiling(128, 128, 64, 4, 4),
        math.inf: Tiling(256, 128, 64, 8, 4),
    },
    **dict.fromkeys((Format.MXFP4, Format.NVFP4, Format.INT4), _FOUR_BIT),
}


class Tiles(NamedTuple):
    experts: Tensor  # [tiles], -1 where a tile is not needed
    pairs: Tensor | None  # [tiles, size], -1 as padding. None if tile i holds just pair i


@triton.jit(do_not_specialize=["pairs", "tiles"])
def _sort_pairs(
    tile_experts, tile_pairs, ids, pairs, tiles,
    SIZE: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program fills one expert's tiles. The last program also marks the unused tiles."""
    expert, lane, bins = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BINS)
    counts = tl.zeros((BINS,), tl.int32)
    await_inputs()
    for start in range(0, pairs, BLOCK):
        valid = start + lane < pairs
        counts += tl.histogram(tl.load(ids + start + lane, valid, 0), BINS, valid)
    first = tl.sum(tl.where(bins < expert, tl.cdiv(counts, SIZE), 0))
    count = tl.sum(tl.where(bins == expert, counts, 0))
    end = first + tl.cdiv(count, SIZE)

    tile_pairs += first.to(tl.int64) * SIZE
    padding = count + tl.arange(0, SIZE)
    tl.store(tile_pairs + padding, -1, padding < (end - first) * SIZE)
    for start in range(0, pairs, BLOCK):
        mine = tl.load(ids + start + lane, start + lane < pairs, -1) == expert
        tl.store(tile_pairs + tl.cumsum(mine.to(tl.int32)) - 1, start + lane, mine)
        tile_pairs += tl.sum(mine.to(tl.int32))

    stop = tl.where(expert == tl.num_programs(0) - 1, tiles, end)
    for start in range(first, stop, BLOCK):
        tile = start + lane
        tl.store(tile_experts + tile, tl.where(tile < end, expert, -1), tile < stop)


def sort_pairs(ids: Tensor, experts: int, size: int) -> Tiles:
    if len(ids) == 1:
        return Tiles(ids[0], None)
    pairs = ids.numel()
    touched = min(pairs, experts)
    count = touched + (pairs - touched) // size
    tile_experts, tile_pairs = ids.new_empty(count), ids.new_empty(count, size)
    warps = 4 if size <= 32 else 16
    _sort_pairs[(experts,)](
        tile_experts, tile_pairs, ids, pairs, count,
        size, max(32, triton.next_power_of_2(experts)), warps * 128,
        num_warps=warps, launch_pdl=overlapping(),
    )  # fmt: skip
    return Tiles(tile_experts, tile_pairs)


@triton.jit
def _project(
    out, source, weights, tile_experts, tile_pairs, values, scales, bias, LAYOUT: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    gated: tl.constexpr = ACTIVATION is not None
    blocks: tl.constexpr = (LAYOUT.outputs + OUTPUTS - 1) // OUTPUTS
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if TOKENS >= 128:  # an expert has several tiles, which should meet its weights in the L2 cache
        tile, block = tl.swizzle2d(tile, block, tl.num_programs(0) // blocks, blocks, 8)
    await_inputs()
    expert = tl.load(tile_experts + tile).to(tl.int64)
    if tile_pairs is None:
        pair = tl.where(tl.arange(0, TOKENS) == 0, tile, -1).to(tl.int64)
    else:
        pair = tl.load(tile_pairs + tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    if expert < 0:
        return

    width: tl.constexpr = LAYOUT.outputs // 2 if gated else LAYOUT.outputs
    step: tl.constexpr = OUTPUTS // 2 if gated else OUTPUTS
    rows = rows_of(block, tl.arange(0, OUTPUTS), OUTPUTS, LAYOUT.outputs, gated, 8)
    live = pair >= 0
    turns: tl.constexpr = (LAYOUT.inputs + DEPTH - 1) // DEPTH
    total = product(
        source + pair // PAIRS_PER_INPUT * LAYOUT.inputs, live, values, scales, expert, rows, 0,
        turns, DEPTH, LAYOUT, turns * DEPTH > LAYOUT.inputs,
    )  # fmt: skip

    if weights is not None and gated:
        total *= tl.load(weights + pair, live, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + expert * LAYOUT.outputs + rows).to(tl.float32)[:, None]
    if gated:
        total = activate(total, 8, ACTIVATION)
    elif weights is not None:
        total *= tl.load(weights + pair, live, 0.0)[None, :]
    column = block * step + tl.arange(0, step)[:, None]
    tl.store(out + pair[None, :] * width + column, total, live[None, :] & (column < width))


def _run(
    source: Tensor,
    pairs: int,
    weights: Tensor | None,
    tiles: Tiles,
    matrix: Matrix,
    activation: Activation | None,
    tiling: Tiling,
) -> Tensor:
    """Computes a row for each pair. `source` has a row for each token, or for each pair."""
    tiling, gated = fit(tiling, matrix, source), activation is not None
    out = source.new_empty(pairs, matrix.outputs // 2 if gated else matrix.outputs)
    _project[(len(tiles.experts) * triton.cdiv(matrix.outputs, tiling.outputs),)](
        out, source, weights, *tiles, *operands(matrix, source.shape[1]), pairs // len(source),
        activation, **launch_options(tiling),
    )  # fmt: skip
    return out


def experts(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: Activation,
    weight_on_input: bool = False,
    shared: Tensor | None = None,
    *,
    tilings: dict[Format, dict[float, Tiling]] = TILINGS,
) -> Tensor:
    count, pairs = len(gate_up.values), ids.numel()
    if (len(down.values), down.outputs) != (count, hidden.shape[1]):
        raise ValueError("the two stacks differ in their number of experts or in their width")
    load = 0 if len(hidden) == 1 else pairs / count
    first, second = (
        next(tiling for most, tiling in tilings[stack.format].items() if load <= most)
        for stack in (gate_up, down)
    )
    size = min(first.tokens, second.tokens)
    first, second = first._replace(tokens=size), second._replace(tokens=size)
    tiles = sort_pairs(ids, count, size)
    before, after = (weights, None) if weight_on_input else (None, weights)
    inner = _run(hidden.contiguous(), pairs, before, tiles, gate_up, activation, first)
    outputs = _run(inner, pairs, after, tiles, down, None, second).unflatten(0, ids.shape)
    return add_up(outputs, None if shared is None else shared.contiguous(), hidden.dtype)


def size_classes(count: int, top_k: int) -> list[int]:
    """The fewest tokens that reach each compiled variant of `experts` and `route`."""
    bounds = {most for tilings in TILINGS.values() for most in tilings if most < math.inf}
    return sorted({1, FEW_TOKENS + 1, *(max(2, int(most * count) // top_k + 1) for most in bounds)})
