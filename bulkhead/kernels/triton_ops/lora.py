"""Adds any mix of adapters to a projection in two launches, whatever siblings it fuses.

The first multiplies each tile by its adapter's a. That product is so narrow that it is split along
its inputs, or most of the GPU would idle. The second sums the splits in a fixed order, multiplies
by b and adds the base product. It also applies the gate, which so costs no launch of its own.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.lora import LONG_TILE, RANK_STEP, SHORT_TILE, LoraStack
from bulkhead.kernels.triton_ops.gating import apply_gate
from bulkhead.kernels.triton_ops.pdl import await_inputs, overlapping
from bulkhead.kernels.types import Activation

SPLITS = {SHORT_TILE: 16, LONG_TILE: 2}
COLUMNS = {SHORT_TILE: 256, LONG_TILE: 256}
"""By the size of a tile: the splits of the first kernel, and a program's outputs in the second."""
DEPTH = 128

_RANK_STEP = tl.constexpr(RANK_STEP)


@triton.jit
def _tile(tiles, TILE: tl.constexpr):
    """Returns the program's slot, its first token, and all its tokens."""
    row = tiles + tl.program_id(0) * (1 + TILE)
    tokens = tl.load(row + 1 + tl.arange(0, TILE)).to(tl.int64)
    return tl.load(row).to(tl.int64), tl.load(row + 1), tokens


@triton.jit
def _shrink(
    shrunk, hidden, stride, tiles, a, slot_stride, INPUTS: tl.constexpr, RANKS: tl.constexpr,
    SPLITS: tl.constexpr, TILE: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    turns: tl.constexpr = (INPUTS + SPLITS * DEPTH - 1) // (SPLITS * DEPTH)
    slot, _, tokens = _tile(tiles, TILE)  # a copy from the host wrote these, not a kernel
    await_inputs()
    if slot >= 0:
        split, line = tl.program_id(1), tl.program_id(2) * LINES + tl.arange(0, LINES)
        live, exists = tokens[:, None] >= 0, line[None, :] < RANKS
        lefts, rights = hidden + tokens[:, None] * stride, a + slot * slot_stride
        total = tl.zeros((TILE, LINES), tl.float32)
        for turn in range(turns):
            depth = (split * turns + turn) * DEPTH + tl.arange(0, DEPTH)
            left = tl.load(lefts + depth[None, :], live & (depth[None, :] < INPUTS), 0)
            at = line[None, :] * INPUTS + depth[:, None]
            right = tl.load(rights + at, exists & (depth[:, None] < INPUTS), 0)
            total = tl.dot(left, right, total, input_precision="ieee")
        at = (tokens[:, None] * SPLITS + split) * RANKS + line[None, :]
        tl.store(shrunk + at, total, live & exists)


@triton.jit
def _add_update(
    total, shrunk, tokens, b, sibling, outputs, valid, RANK: tl.constexpr, RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """Adds [tokens, outputs] of one sibling to `total`."""
    for first in range(0, RANK, _RANK_STEP):
        line = first + tl.arange(0, _RANK_STEP)
        right = tl.load(b + outputs[None, :] * RANK + line[:, None], valid[None, :], 0)
        lows = shrunk + tokens[:, None] * (SPLITS * RANKS) + sibling * RANK + line[None, :]
        low = tl.zeros((tokens.shape[0], _RANK_STEP), tl.float32)
        # With `static_range`, each split would pass through shared memory before the next loads.
        for split in range(SPLITS):
            low += tl.load(lows + split * RANKS, tokens[:, None] >= 0, 0)
        total = tl.dot(low.to(right.dtype), right, total, input_precision="ieee")
    return total


@triton.jit
def _expand(
    product, stride, shrunk, tiles, b, slot_stride, ENDS: tl.constexpr, RANK: tl.constexpr,
    SPLITS: tl.constexpr, TILE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    slot, _, tokens = _tile(tiles, TILE)
    # Each sibling starts a new block of outputs.
    start, end, sibling = tl.program_id(1) * COLUMNS, tl.full((), ENDS[0], tl.int32), 0
    for later in tl.static_range(1, len(ENDS)):
        beyond = start >= end
        start = tl.where(beyond, end + (start - end) // COLUMNS * COLUMNS, start)
        end, sibling = tl.where(beyond, ENDS[later], end), tl.where(beyond, later, sibling)
    await_inputs()
    if slot >= 0:
        outputs = start + tl.arange(0, COLUMNS)
        at, valid = tokens[:, None] * stride + outputs[None, :], outputs < end
        wanted = (tokens[:, None] >= 0) & valid[None, :]
        total = tl.load(product + at, wanted, 0).to(tl.float32)
        b += slot * slot_stride
        ranks: tl.constexpr = len(ENDS) * RANK
        total = _add_update(total, shrunk, tokens, b, sibling, outputs, valid, RANK, ranks, SPLITS)
        tl.store(product + at, total, wanted)


@triton.jit
def _expand_and_gate(
    out, product, stride, shrunk, tiles, b, slot_stride, WIDTH: tl.constexpr,
    SIBLINGS: tl.constexpr, ACTIVATION: tl.constexpr, RANK: tl.constexpr, SPLITS: tl.constexpr,
    TILE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    slot, first_token, tokens = _tile(tiles, TILE)
    await_inputs()
    if first_token >= 0:
        gates = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        valid, ups = gates < WIDTH, WIDTH + gates
        rows, wanted = product + tokens[:, None] * stride, (tokens[:, None] >= 0) & valid[None, :]
        gate = tl.load(rows + gates[None, :], wanted, 0).to(tl.float32)
        up = tl.load(rows + ups[None, :], wanted, 0).to(tl.float32)
        if slot >= 0:
            own = b + slot * slot_stride
            ranks: tl.constexpr = SIBLINGS * RANK
            gate = _add_update(gate, shrunk, tokens, own, 0, gates, valid, RANK, ranks, SPLITS)
            up = _add_update(up, shrunk, tokens, own, SIBLINGS - 1, ups, valid, RANK, ranks, SPLITS)
        gated = apply_gate(gate, up, ACTIVATION)
        tl.store(out + tokens[:, None] * WIDTH + gates[None, :], gated, wanted)


def add_lora(
    product: Tensor,
    hidden: Tensor,
    stack: LoraStack,
    tiles: Tensor,
    activation: Activation | None = None,
    *,
    invariant: bool = False,
) -> Tensor:
    (_, ranks, inputs), (_, outputs, rank), ends = stack.a.shape, stack.b.shape, stack.ends
    tokens, (count, size) = len(hidden), (len(tiles), tiles.shape[1] - 1)
    fits = (*hidden.shape, *product.shape) == (tokens, inputs, tokens, outputs)
    if not (fits and hidden.stride(1) == product.stride(1) == 1):
        raise ValueError(f"an adapter of {outputs} x {inputs} does not fit its operands")
    splits = SPLITS[SHORT_TILE if invariant else size]
    lines = min(triton.next_power_of_2(ranks), 64)
    depth = 32 if hidden.dtype == torch.float32 else DEPTH
    shrunk = hidden.new_empty(tokens, splits, ranks, dtype=torch.float32)
    _shrink[count, splits, triton.cdiv(ranks, lines)](
        shrunk, hidden, hidden.stride(0), tiles, stack.a, stack.a.stride(0), inputs, ranks, splits,
        size, lines, depth, num_warps=4, num_stages=4, launch_pdl=overlapping(),
    )  # fmt: skip
    operands = product, product.stride(0), shrunk, tiles, stack.b, stack.b.stride(0)
    options = {"num_warps": 4, "num_stages": 1, "launch_pdl": overlapping()}
    if invariant:  # or each tile's compilation would choose which roundings to skip
        options["enable_fp_fusion"] = False
    if activation is None:
        columns = COLUMNS[size]
        blocks = sum(triton.cdiv(end - start, columns) for start, end in pairwise((0, *ends)))
        _expand[count, blocks](*operands, ends, rank, splits, size, columns, **options)
        return product
    width, columns = outputs // 2, COLUMNS[size] // 2
    out = product.new_empty(tokens, width)
    _expand_and_gate[count, triton.cdiv(width, columns)](
        out, *operands, width, len(ends), activation, rank, splits, size, columns, **options
    )
    return out
