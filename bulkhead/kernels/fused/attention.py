"""Causal attention over paged KV that reads every length on the device.

A sequence's queries for one KV head form a matrix with a line for each (token, head of the group).
The host knows how many tokens each sequence computes, so it cuts those matrices into tiles. Where
the tiles are too few to fill the GPU, each is also split along its context, and a second kernel
merges the parts. One kernel therefore serves decode, prefill and the few queries between.
"""

import math

import attrs
import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.kernels.tables import RowTables, Sequences

MAX_SPLITS = 32


@attrs.frozen
class Tiling:
    lines: int
    """Of queries, in a tile."""
    keys: int
    """Taken in one turn of the loop."""
    warps: int
    stages: int
    programs: int
    """The context is split until there are about this many."""


TILINGS = (
    Tiling(lines=16, keys=64, warps=4, stages=2, programs=512),
    Tiling(lines=64, keys=64, warps=4, stages=2, programs=256),
    Tiling(lines=128, keys=64, warps=8, stages=5, programs=128),
)
"""Tuned on an H100 by `benchmarks/attention.py`, for 16-bit heads of 128."""


def tilings_for(head_bytes: int, device: torch.device) -> tuple[Tiling, ...]:
    """The tuned ones, cut down where they would not fit in shared memory."""
    shared_bytes = math.inf
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]

    def fitted(tiling: Tiling) -> Tiling:
        buffers = tiling.stages // 2 + 1  # of keys and of values; every other stage loads page ids
        needed = head_bytes * (tiling.lines + 2 * tiling.keys * buffers)
        if head_bytes <= 256 and needed <= shared_bytes:
            return tiling
        return attrs.evolve(tiling, lines=min(tiling.lines, 32), keys=32, warps=4, stages=1)

    return tuple(map(fitted, TILINGS))


def choose_tiling(tilings: tuple[Tiling, ...], lines: int) -> Tiling:
    """For sequences of at most `lines` query lines."""
    return next((each for each in tilings if lines <= each.lines), tilings[-1])


def cut_tiles(lines: NDArray[np.int64], first_sequence: int, tiling: Tiling) -> NDArray[np.int32]:
    """[tiles, 2]: a sequence and a first line. Late lines see the most keys, so they go first."""
    counts = -(-lines // tiling.lines)
    sequence = np.repeat(np.arange(len(lines)), counts)
    first_line = (np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence]) * tiling.lines
    tiles = np.stack([first_sequence + sequence, first_line], axis=1).astype(np.int32)
    return tiles[np.argsort(-first_line, kind="stable")]


@triton.jit
def _lines_of_tile(
    tiles, offsets, tile, kv_head, line,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """For these lines of a tile: the token in its sequence, whether it exists, and its offset."""
    sequence = tl.load(tiles + 2 * tile)
    line += tl.load(tiles + 2 * tile + 1)
    index = tl.load(offsets + sequence) + line // GROUP
    at = ((index.to(tl.int64) * KV_HEADS + kv_head) * GROUP + line % GROUP) * DIM
    return line // GROUP, index < tl.load(offsets + sequence + 1), at


@triton.jit
def _accumulate(
    result, peak, total, query, positions, keys, values, pages, begin, end, scale,
    MASKED: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The online softmax, in base 2, over the context from `begin` to `end`."""
    column = tl.arange(0, DIM_BLOCK)[None, :]
    for first in range(begin, end, KEYS):
        context = first + tl.arange(0, KEYS)
        if MASKED:
            page = tl.load(pages + context // PAGE, context < end, 0)
            valid = (context < end)[:, None] & (column < DIM)
        else:
            page = tl.load(pages + context // PAGE)
            valid = column < DIM
        at = (page.to(tl.int64) * PAGE + context % PAGE)[:, None] * SLOT_STRIDE + column
        key = tl.load(keys + at, valid, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if MASKED:
            scores = tl.where(context[None, :] <= positions[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        value = tl.load(values + at, valid, 0.0)
        result *= decay[:, None]
        result = tl.dot(weights.to(value.dtype), value, result, input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return result, peak, total


@triton.jit
def _attend(
    out, parts, part_weights, queries, keys, values, tiles, rows, offsets, pages, lengths, scale,
    PAGES_STRIDE: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, LINES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    line, column = tl.arange(0, LINES), tl.arange(0, DIM_BLOCK)[None, :]
    token, exists, at = _lines_of_tile(tiles, offsets, tile, kv_head, line, KV_HEADS, GROUP, DIM)
    valid = exists[:, None] & (column < DIM)
    query = tl.load(queries + at[:, None] + column, valid, 0.0)

    sequence, first_line = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    row = tl.load(rows + sequence).to(tl.int64)
    past = tl.load(lengths + row)
    count = tl.load(offsets + sequence + 1) - tl.load(offsets + sequence)
    context = past + tl.minimum((first_line + LINES - 1) // GROUP + 1, count)
    share = tl.cdiv(tl.cdiv(context, splits), KEYS) * KEYS
    begin = split * share
    end = tl.minimum(begin + share, context)
    seen_by_all = (past + first_line // GROUP + 1) // KEYS * KEYS

    result = tl.zeros((LINES, DIM_BLOCK), tl.float32)
    peak = tl.full((LINES,), -1e30, tl.float32)  # finite: a line may see nothing of its split
    total = tl.zeros((LINES,), tl.float32)
    keys += kv_head * DIM
    values += kv_head * DIM
    pages += row * PAGES_STRIDE
    result, peak, total = _accumulate(
        result, peak, total, query, past + token, keys, values, pages,
        begin, tl.minimum(end, seen_by_all), scale,
        False, KV_HEADS * DIM, PAGE, DIM, DIM_BLOCK, KEYS,
    )  # fmt: skip
    result, peak, total = _accumulate(
        result, peak, total, query, past + token, keys, values, pages,
        tl.maximum(begin, seen_by_all), end, scale,
        True, KV_HEADS * DIM, PAGE, DIM, DIM_BLOCK, KEYS,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    result /= total[:, None]
    if splits == 1:
        tl.store(out + at[:, None] + column, result, valid)
    else:
        part = (tl.program_id(0).to(tl.int64) * LINES + line) * splits + split
        tl.store(parts + part[:, None] * DIM + column, result, valid)
        tl.store(part_weights + part, peak + tl.log2(total), exists)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out, parts, part_weights, tiles, offsets, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    LINES: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    line = tl.program_id(1)
    _, exists, at = _lines_of_tile(tiles, offsets, tile, kv_head, line, KV_HEADS, GROUP, DIM)
    if exists:
        split, column = tl.arange(0, MAX_SPLITS), tl.arange(0, DIM_BLOCK)
        part = (tl.program_id(0).to(tl.int64) * LINES + line) * splits + split
        log_weights = tl.load(part_weights + part, split < splits, -float("inf"))
        valid = (split < splits)[:, None] & (column < DIM)[None, :]
        results = tl.load(parts + part[:, None] * DIM + column[None, :], valid, 0.0)
        weights = tl.exp2(log_weights - tl.max(log_weights))
        merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
        tl.store(out + at + column, merged, column < DIM)


def attend(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: RowTables,
    sequences: Sequences,
    tiles: Tensor,
    tiling: Tiling,
) -> None:
    """Fills the lines of `out` that `tiles` cover."""
    _, kv_heads, dim = keys.shape
    group = queries.shape[1] // kv_heads
    programs = len(tiles) * kv_heads
    splits = min(MAX_SPLITS, max(1, tiling.programs // programs))
    part_count = programs * tiling.lines * splits if splits > 1 else 1
    parts = queries.new_empty(part_count, dim, dtype=torch.float32)
    part_weights = parts.new_empty(part_count)
    shape = kv_heads, group, dim, max(16, triton.next_power_of_2(dim)), tiling.lines
    _attend[programs, splits](
        out, parts, part_weights, queries, keys, values, tiles, sequences.rows, sequences.offsets,
        tables.pages, tables.lengths, math.log2(math.e) / math.sqrt(dim),
        tables.pages.stride(0), tables.page_size, *shape, tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if splits > 1:
        _merge[programs, min(tiling.lines, sequences.longest * group)](
            out, parts, part_weights, tiles, sequences.offsets, splits, *shape, MAX_SPLITS
        )
