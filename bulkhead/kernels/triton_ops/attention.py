"""Attention over paged KV that reads every length on the device.

A sequence's queries for one KV head form a matrix with a line for each (token, head of the group).
The host knows how many tokens each sequence computes, so it cuts those matrices into tiles. Where
the tiles are too few to fill the GPU, each is also split along its context, and a second kernel
merges the parts. One kernel therefore serves decode, prefill and the few queries between.

A graph's grid is fixed while its steps differ. Its list of tiles is padded with empty ones, and the
number of splits is read on the device, so the programs that tiles leave over go to their splits.
Programs that still have no work end at once, while the kernel before them is running.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.triton_ops.pdl import await_inputs, leave_idle, overlapping
from bulkhead.kernels.triton_ops.softmax import accumulate, block_for, load_lines
from bulkhead.kernels.triton_ops.tilings import Tiling
from bulkhead.kernels.types import RowTables, Sequences
from bulkhead.messages.model import LocalAttention, window_and_chunk

LOG2_E = tl.constexpr(math.log2(math.e))

UNSPLIT_KEYS = 256
"""A context this short is not split, since reading it costs less than merging would."""

EMPTY_TILE = 0, 1 << 24
"""A tile that starts past the end of any sequence."""

MERGE_PROGRAMS = 2048
"""An H100 runs about so many at once. More would only be slower to launch."""


@triton.jit
def lines_of_tile(
    tiles, offsets, tile, kv_head, line, KV_HEADS: tl.constexpr, GROUP: tl.constexpr
):  # fmt: skip
    """Returns each line's token in its sequence, whether it exists, and its index in `queries`."""
    sequence = tl.load(tiles + 2 * tile)
    line += tl.load(tiles + 2 * tile + 1)
    index = tl.load(offsets + sequence) + line // GROUP
    head = (index.to(tl.int64) * KV_HEADS + kv_head) * GROUP + line % GROUP
    return line // GROUP, index < tl.load(offsets + sequence + 1), head


@triton.jit
def first_seen_from(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    return tl.maximum(position - WINDOW + 1, 0) if WINDOW else position // CHUNK * CHUNK


@triton.jit(do_not_specialize_on_alignment=["kv_scales"])
def _attend(
    out, parts, part_weights, queries, rotary_queries, keys, values, sinks, kv_scales,
    tiles, planned_splits, lookahead, rows, offsets, pages, lengths, scale,
    PAGES_STRIDE: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr,
    CAUSAL: tl.constexpr, ROTARY: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    ROTARY_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, LINES: tl.constexpr, KEYS: tl.constexpr, FIRST_KEY: tl.constexpr,
    VALUE_PARTS: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    width: tl.constexpr = DIM_BLOCK // VALUE_PARTS
    first_column = tl.program_id(2) * width if VALUE_PARTS > 1 else 0
    if planned_splits is None:
        program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    else:
        splits = tl.load(planned_splits)
        program, split = tl.program_id(0) // splits, tl.program_id(0) % splits
        if program >= tl.load(planned_splits + 1):
            leave_idle()
            return
    await_inputs()
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    line = tl.arange(0, LINES)
    token, exists, head = lines_of_tile(tiles, offsets, tile, kv_head, line, KV_HEADS, GROUP)
    query = load_lines(queries + head * DIM, exists, DIM, DIM_BLOCK)
    if ROTARY:
        rotary = load_lines(rotary_queries + head * ROTARY_STRIDE, exists, ROTARY, ROTARY_BLOCK)
    else:
        rotary = None
        values += kv_head * DIM + first_column
    keys += kv_head * (DIM + ROTARY)

    sequence, first_line = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    row = tl.load(rows + sequence).to(tl.int64)
    pages += row * PAGES_STRIDE
    past = tl.load(lengths + row)
    count = tl.load(offsets + sequence + 1) - tl.load(offsets + sequence)
    first_position = past + first_line // GROUP
    if CAUSAL:
        context = past + tl.minimum((first_line + LINES - 1) // GROUP + 1, count)
        last_seen = past + token
        if lookahead is not None:
            last_seen += tl.load(lookahead + tl.load(offsets + sequence) + token, exists, 0)
            context = tl.maximum(context, tl.max(tl.where(exists, last_seen, 0)) + 1)
    else:
        context = past + count
        last_seen = tl.zeros_like(token) + context - 1
    if WINDOW or CHUNK:
        first_seen = first_seen_from(past + token, WINDOW, CHUNK)
        start = first_seen_from(first_position, WINDOW, CHUNK)
        start_together = start == first_seen_from(context - 1, WINDOW, CHUNK)
        seen_by_all = start + tl.where(start_together, first_position + 1 - start, 0) // KEYS * KEYS
    else:
        first_seen = None
        start = FIRST_KEY
        seen_by_all = start + (first_position + 1 - start) // KEYS * KEYS
    share = tl.cdiv(tl.cdiv(context - start, splits), KEYS) * KEYS
    begin = start + split * share
    end = tl.minimum(begin + share, context)

    result = tl.zeros((LINES, width), tl.float32)
    peak = tl.full((LINES,), -1e30, tl.float32)  # finite: a line may see nothing of its split
    total = tl.zeros((LINES,), tl.float32)
    stride: tl.constexpr = KV_HEADS * (DIM + ROTARY)
    result, peak, total = accumulate(
        result, peak, total, query, rotary, keys, keys + DIM, values, pages,
        begin, tl.minimum(end, seen_by_all), None, None, scale,
        stride, stride, PAGE, DIM, ROTARY, DIM, KEYS, CAP,
    )  # fmt: skip
    result, peak, total = accumulate(
        result, peak, total, query, rotary, keys, keys + DIM, values, pages,
        tl.maximum(begin, seen_by_all), end, first_seen, last_seen, scale,
        stride, stride, PAGE, DIM, ROTARY, DIM, KEYS, CAP,
    )  # fmt: skip

    if sinks is not None:  # one more score, which the first split counts
        sink = tl.load(sinks + head % (KV_HEADS * GROUP)).to(tl.float32) * LOG2_E
        sink = tl.where(split == 0, sink, -float("inf"))
        new_peak = tl.maximum(peak, sink)
        decay = tl.exp2(peak - new_peak)
        result *= decay[:, None]
        total = total * decay + tl.exp2(sink - new_peak)
        peak = new_peak
    total = tl.where(total == 0, 1.0, total)
    result /= total[:, None]
    if kv_scales is not None:
        result *= tl.load(kv_scales + 1)
    column = first_column + tl.arange(0, width)[None, :]
    valid = exists[:, None] & (column < DIM)
    if splits == 1:
        tl.store(out + head[:, None] * DIM + column, result, valid)
    else:
        part = (program.to(tl.int64) * LINES + line) * splits + split
        tl.store(parts + part[:, None] * DIM + column, result, valid)
        tl.store(part_weights + part, peak + tl.log2(total), exists)


@triton.jit(do_not_specialize=["splits", "programs", "lines"])
def _merge(
    out, parts, part_weights, tiles, planned_splits, offsets, splits, programs, lines,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    LINES: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Merges the splits of the first `lines` of each of `_attend`'s `programs`."""
    if planned_splits is not None:
        splits = tl.load(planned_splits)
        programs = tl.where(splits > 1, tl.load(planned_splits + 1), 0)
        if tl.program_id(0) >= programs * lines:
            leave_idle()
            return
    await_inputs()
    split, column = tl.arange(0, MAX_SPLITS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), programs * lines, tl.num_programs(0)):
        program, line = task // lines, task % lines
        tile, kv_head = program // KV_HEADS, program % KV_HEADS
        _, exists, head = lines_of_tile(tiles, offsets, tile, kv_head, line, KV_HEADS, GROUP)
        if exists:
            part = (tl.cast(program, tl.int64) * LINES + line) * splits + split
            log_weights = tl.load(part_weights + part, split < splits, -float("inf"))
            valid = (split < splits)[:, None] & (column < DIM)[None, :]
            results = tl.load(parts + part[:, None] * DIM + column[None, :], valid, 0.0)
            weights = tl.exp2(log_weights - tl.max(log_weights))
            merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
            tl.store(out + head * DIM + column, merged, column < DIM)


def most_splits(programs: int, tiling: Tiling) -> int:
    return min(tiling.splits, max(1, tiling.programs // max(1, programs)))


def count_splits(programs: int, keys: int, tiling: Tiling) -> int:
    """The splits for so many pairs of a tile and a KV head, of which none sees more `keys`."""
    return min(most_splits(programs, tiling), max(1, -(-keys // UNSPLIT_KEYS)))


def attend(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None,
    *,
    tables: RowTables,
    sequences: Sequences,
    tiles: Tensor,
    tiling: Tiling,
    scale: float,
    softcap: float = 0.0,
    local: LocalAttention | None = None,
    causal: bool = True,
    first_key: int = 0,
    sinks: Tensor | None = None,
    kv_scales: Tensor | None = None,
    rotary_queries: Tensor | None = None,
    planned_splits: Tensor | None = None,
    lookahead: Tensor | None = None,
) -> None:
    """Fills the lines of `out` that `tiles` cover.

    For latents, `queries` are absorbed, `rotary_queries` meet the rest of each key, and `values`
    is None. No page is read that lies wholly before what a sequence's first query sees. Of
    `kv_scales`, only the values' is applied here, since the queries include the keys'.

    `planned_splits` holds what `count_splits` gave for the tiles that are not empty, and then their
    number times the KV heads. `tiles` must be padded to make at least the tiling's programs.

    `lookahead` has, for each query, how many of the later tokens of its sequence it sees too.
    """
    (_, heads, dim), kv_heads = queries.shape, keys.shape[1]
    group, rotary = heads // kv_heads, keys.shape[2] - dim
    rotary_stride = 0 if rotary_queries is None else rotary_queries.stride(1)
    window, chunk = window_and_chunk(local)
    programs = len(tiles) * kv_heads
    if planned_splits is None:
        splits = 1 if 0 < window <= UNSPLIT_KEYS else most_splits(programs, tiling)
        merged, part_count = programs * (splits > 1), programs * splits * tiling.lines
    else:
        splits, merged, part_count = 1, tiling.programs // 2, tiling.programs * tiling.lines
    part_count = part_count if merged else 1
    parts = queries.new_empty(part_count, dim, dtype=torch.float32)
    part_weights = parts.new_empty(part_count)
    _attend[programs, splits, tiling.value_parts](
        out, parts, part_weights, queries, rotary_queries, keys, values, sinks, kv_scales,
        tiles, planned_splits, lookahead, sequences.rows, sequences.offsets, tables.pages,
        tables.lengths,
        scale / math.log(2), tables.pages.stride(0), tables.page_size, window, chunk, causal,
        rotary, block_for(rotary), rotary_stride, kv_heads, group, dim, block_for(dim),
        tiling.lines, tiling.keys, first_key, tiling.value_parts, softcap / scale,
        num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=overlapping(),
    )  # fmt: skip
    if merged:
        columns, lines = min(128, block_for(dim)), min(tiling.lines, sequences.longest * group)
        _merge[min(merged * lines, MERGE_PROGRAMS), triton.cdiv(dim, columns)](
            out, parts, part_weights, tiles, planned_splits, sequences.offsets, splits, merged,
            lines, kv_heads, group, dim, columns, tiling.lines, tiling.splits,
            launch_pdl=overlapping(),
        )  # fmt: skip
