"""Products of FP8 weights and FP8 activations, dense and for experts. They need capability 8.9.

Large dense products go to torch's `_scaled_mm`, and all others to one kernel. Unlike in `gemm`, the
tokens are its left operand: a thread then holds results of only two, and needs only their scales.
`benchmarks/fp8.py` times the choices that the constants below make.
"""

import functools
import logging
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.activations import WEIGHT_ONLY_PAIRS, Activations, Fp8Activations
from bulkhead.kernels.matrices import BLOCK, FP8, Format, Matrix
from bulkhead.kernels.triton_ops.experts import Tiles, sort_pairs
from bulkhead.kernels.triton_ops.gating import apply_gate
from bulkhead.kernels.triton_ops.gemm import (
    Tiling,
    Tilings,
    add_up,
    launch_options,
    operands,
    scale_offsets,
    splits_for,
)
from bulkhead.kernels.triton_ops.hardware import shared_memory
from bulkhead.kernels.triton_ops.layers import act_and_mul
from bulkhead.kernels.triton_ops.pdl import await_inputs
from bulkhead.kernels.triton_ops.quantize import quantize, round_to_fp8
from bulkhead.kernels.types import Activation

log = logging.getLogger(__name__)

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


# A gated tiling reads two rows for each output. With 128 outputs, it quantises them as a group.
_LARGE = Tilings.both(Tiling(128, 128, 128, 8, 4))

# Each entry serves up to this many tokens, or for experts, this many pairs an expert on average.
TILINGS: dict[float, Tilings] = {
    64: Tilings(Tiling(64, 64, 128, 4, 4), Tiling(64, 64, 128, 4, 6), 792),
    128: Tilings(_LARGE.gated, Tiling(64, 64, 128, 4, 6)),
    256: Tilings(_LARGE.gated, Tiling(64, 128, 128, 4, 4)),
    math.inf: _LARGE,
}
EXPERT_TILINGS: dict[float, Tilings] = {
    160: Tilings(Tiling(64, 128, 128, 8, 4), Tiling(64, 128, 128, 4, 3)),
    math.inf: _LARGE,
}

LIBRARY_TOKENS, LIBRARY_RESULTS = 65, 900_000
"""`_scaled_mm` takes a product with at least so many tokens, and so many tokens times outputs."""


@triton.jit
def _weight_scales(scales, expert, first, rows, LAYOUT: tl.constexpr, SHARED: tl.constexpr):
    """Points at the first scale of each of a tile's rows, or at the one that they share."""
    if SHARED:
        scales += scale_offsets(expert, first, LAYOUT)
    else:
        scales += scale_offsets(expert, rows, LAYOUT)[None, :]
    return scales


@triton.jit
def _load_block(start, depth, INPUTS: tl.constexpr, RAGGED: tl.constexpr):
    if RAGGED:
        return tl.load(start + depth, depth < INPUTS, 0.0)
    return tl.load(start + depth)


@triton.jit
def _finished(total):
    """Keeps a sum before the next product. Two products at once would not fit in registers."""
    if _COMPILED:
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)
    return total


@triton.jit
def _products(
    inputs, input_scales, live, padded, values, scales, expert, first, first_turn,
    TURNS: tl.constexpr, RAGGED: tl.constexpr, LAYOUT: tl.constexpr, GATED: tl.constexpr,
    OUTPUTS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Returns [tokens, outputs] in float32 from row `first` on, and if GATED, the up rows' too."""
    width: tl.constexpr = LAYOUT.outputs // 2 if GATED else LAYOUT.outputs
    by_block: tl.constexpr = LAYOUT.scale_columns < LAYOUT.inputs
    tl.static_assert(OUTPUTS <= 128)
    shared: tl.constexpr = LAYOUT.scale_rows == 128 and (width % 128 == 0 or not GATED)
    line = tl.arange(0, OUTPUTS)
    if width % OUTPUTS:  # otherwise a thread's rows lie at fixed distances, which saves registers
        line = tl.minimum(line, width - 1 - first)
    rows = first + line
    values += (expert * LAYOUT.outputs + first) * LAYOUT.inputs
    values += line[None, :] * LAYOUT.inputs
    up_scales = _weight_scales(scales, expert, first + width, rows + width, LAYOUT, shared)
    scales = _weight_scales(scales, expert, first, rows, LAYOUT, shared)
    # Rows without a token are masked. If every processor read one token for them instead, that
    # token's lines of the L2 cache would limit the whole product.
    inputs, input_scales, live = inputs[:, None], input_scales[:, None], live[:, None]

    total = tl.zeros((inputs.shape[0], OUTPUTS), tl.float32)
    up = tl.zeros((inputs.shape[0], OUTPUTS), tl.float32)
    last: tl.constexpr = (LAYOUT.inputs - 1) // 128
    # Unless the loop names its stages, Triton prefetches the products' operands but no scales.
    for turn in tl.range(TURNS, num_stages=STAGES):
        depth = (first_turn + turn) * 128 + tl.arange(0, 128)
        within = (depth[None, :] < LAYOUT.inputs) | (not RAGGED)
        left = tl.load(inputs + depth[None, :], live & within, 0.0)
        right = _load_block(values, depth[:, None], LAYOUT.inputs, RAGGED)
        if GATED:
            up_right = _load_block(
                values + width * LAYOUT.inputs, depth[:, None], LAYOUT.inputs, RAGGED
            )
        if by_block:
            group = tl.minimum(first_turn + turn, last) if RAGGED else first_turn + turn
            input_scale = tl.load(input_scales + group * padded, live, 0.0)
            total += tl.dot(left, right) * (input_scale * tl.load(scales + group))
            if GATED:
                total = _finished(total)
                up += tl.dot(left, up_right) * (input_scale * tl.load(up_scales + group))
        else:
            total = tl.dot(left, right, total)
            if GATED:
                up = tl.dot(left, up_right, up)
    if not by_block:
        input_scale = tl.load(input_scales, live, 0.0)
        total *= input_scale * tl.load(scales)
        if GATED:
            up *= input_scale * tl.load(up_scales)
    return total, up


@triton.jit(do_not_specialize=["count"])
def _multiply_fp8(
    out, out_scales, out_padded, inputs, input_scales, padded, count, weights, tile_experts,
    tile_pairs, values, scales, bias, LAYOUT: tl.constexpr, RESULTS_PER_INPUT: tl.constexpr,
    SPLITS: tl.constexpr, ACTIVATION: tl.constexpr, STAGES: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes `count` results: one for each token, or with `tile_experts`, for each pair."""
    tl.static_assert(DEPTH == 128)
    gated: tl.constexpr = ACTIVATION is not None
    width: tl.constexpr = LAYOUT.outputs // 2 if gated else LAYOUT.outputs
    blocks: tl.constexpr = (width + OUTPUTS - 1) // OUTPUTS
    turns: tl.constexpr = (LAYOUT.inputs + SPLITS * DEPTH - 1) // (SPLITS * DEPTH)
    # Tiles that run together share their tokens and their weights in the L2 cache.
    program, split, tiles = tl.program_id(0), tl.program_id(1), tl.num_programs(0) // blocks
    tile, block = tl.swizzle2d(program // blocks, program % blocks, tiles, blocks, 8)
    result = tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    await_inputs()
    expert = tl.zeros((), tl.int64)
    if tile_experts is not None:
        expert = tl.load(tile_experts + tile).to(tl.int64)
        if tile_pairs is None:
            result = tl.where(tl.arange(0, TOKENS) == 0, tile, -1).to(tl.int64)
        else:
            result = tl.load(tile_pairs + result).to(tl.int64)
        if expert < 0:
            return
    live = (result >= 0) & (result < count)
    token = tl.where(live, result, 0) // RESULTS_PER_INPUT
    total, up = _products(
        inputs + token * LAYOUT.inputs, input_scales + token, live, padded, values, scales,
        expert, block * OUTPUTS, split * turns, turns, turns * SPLITS * DEPTH > LAYOUT.inputs,
        LAYOUT, gated, OUTPUTS, STAGES,
    )  # fmt: skip

    column = block * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    if weights is not None:
        weight = tl.load(weights + result, live, 0.0)[:, None]
        if gated:
            total, up = total * weight, up * weight
    if bias is not None:
        bias += expert * LAYOUT.outputs + column
        total += tl.where(split == 0, tl.load(bias, column < width, 0.0).to(tl.float32), 0.0)
        if gated:
            up += tl.load(bias + width, column < width, 0.0).to(tl.float32)
    if gated:
        tl.static_assert(SPLITS == 1)
        total = apply_gate(total, up, ACTIVATION)
    elif weights is not None:
        total *= weight
    if out_scales is not None:
        total, scale = round_to_fp8(tl.where(column < width, total, 0.0))
        tl.store(out_scales + block.to(tl.int64) * out_padded + result, scale, live)
    out += (result[:, None] * SPLITS + split) * width + column
    tl.store(out, total, live[:, None] & (column < width))


class Routed(NamedTuple):
    """The pairs that a stack of experts is to compute, and their weights if it applies them."""

    pairs: int
    tiles: Tiles
    weights: Tensor | None


def multiply(
    out: Activations,
    hidden: Fp8Activations,
    matrix: Matrix,
    activation: Activation | None,
    tiling: Tiling,
    splits: int = 1,
    routed: Routed | None = None,
) -> None:
    """Fills [results, splits * outputs]. `hidden` has a row for each token, or for each pair."""
    values, scales, bias, layout = operands(matrix, hidden.values.shape[1])
    if len(hidden.scales) != triton.cdiv(layout.inputs, layout.scale_columns):
        raise ValueError("the activations were not quantised in this matrix's groups")
    halves = 2 if activation else 1
    stage = (tiling.depth + 4) * (tiling.tokens + halves * tiling.outputs)  # a row has one scale
    tiling = tiling._replace(stages=min(tiling.stages, shared_memory(values.device) // stage))
    tiles = len(routed.tiles.experts) if routed else triton.cdiv(len(out), tiling.tokens)
    routing = (routed.weights, *routed.tiles) if routed else (None, None, None)
    target = (
        (out, None, 0) if isinstance(out, Tensor) else (out.values, out.scales, len(out.values))
    )
    _multiply_fp8[tiles * triton.cdiv(matrix.outputs // halves, tiling.outputs), splits](
        *target, hidden.values, hidden.scales, len(hidden.values), len(out), *routing,
        values.view(FP8), scales, bias, layout, len(out) // len(hidden), splits, activation,
        tiling.stages, **launch_options(tiling),
    )  # fmt: skip


def by_tiles(
    hidden: Fp8Activations,
    matrix: Matrix,
    activation: Activation | None,
    tiling: Tiling,
    splits: int = 1,
    routed: Routed | None = None,
) -> Tensor:
    results = routed.pairs if routed else len(hidden)
    width = matrix.outputs // 2 if activation else matrix.outputs
    dtype = hidden.dtype if splits == 1 else torch.float32
    out = hidden.scales.new_empty(results, splits, width, dtype=dtype)
    multiply(out, hidden, matrix, activation, tiling, splits, routed)
    return out[:, 0] if splits == 1 else add_up(out, None, hidden.dtype)


def gate_by_tiles(
    hidden: Fp8Activations,
    matrix: Matrix,
    activation: Activation,
    group: int,
    tiling: Tiling,
    routed: Routed | None = None,
) -> Fp8Activations:
    if group != tiling.outputs:
        return quantize(by_tiles(hidden, matrix, activation, tiling, 1, routed), group)
    results, width = routed.pairs if routed else len(hidden), matrix.outputs // 2
    out = Fp8Activations.empty(results, width, group, hidden.dtype, hidden.values.device)
    multiply(out, hidden, matrix, activation, tiling, 1, routed)
    return out


def by_library(hidden: Fp8Activations, matrix: Matrix) -> Tensor:
    assert matrix.scales is not None
    by_rows = len(hidden.scales) == 1  # blocks are always added up in float32
    scales = hidden.scales.view(-1, 1) if by_rows else hidden.scales.T
    weight_scales = matrix.scales.view(1, -1) if by_rows else matrix.scales.T
    return torch._scaled_mm(
        hidden.values, matrix.values.T, scales, weight_scales, matrix.bias,
        out_dtype=hidden.dtype, use_fast_accum=by_rows,
    )[: len(hidden)]  # fmt: skip


def library_accepts(matrix: Matrix, dtype: torch.dtype) -> bool:
    (outputs, inputs), device = matrix.values.shape, matrix.values.device
    if device.type != "cuda" or dtype == torch.float32:
        return False
    if matrix.block == (1, inputs):
        return outputs % 16 == inputs % 16 == 0 and _library_has(1, dtype, device)
    # cuBLAS takes a row of scales to be padded to a multiple of four, which torch does not check.
    whole = matrix.block == (BLOCK, BLOCK) and outputs % BLOCK == inputs % (4 * BLOCK) == 0
    return whole and matrix.bias is None and _library_has(BLOCK, dtype, device)


@functools.cache
def _library_has(block: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Tries a product, since that depends on the GPU and on the versions of torch and cuBLAS."""
    side = 4 * BLOCK
    zeros = torch.zeros(side, side, dtype=torch.uint8, device=device).view(FP8)
    scales = torch.ones((side, 1) if block == 1 else (4, 4), device=device)
    hidden = Fp8Activations(zeros, torch.ones(scales.shape[1], side, device=device), side, dtype)
    try:
        by_library(hidden, Matrix(zeros, scales, format=Format.FP8))
    except (RuntimeError, ValueError) as error:
        log.warning("large FP8 products run on Triton, since torch refuses them: %s", error)
        return False
    return True


def _suits_library(hidden: Fp8Activations, matrix: Matrix) -> bool:
    large = len(hidden) >= LIBRARY_TOKENS and len(hidden) * matrix.outputs >= LIBRARY_RESULTS
    return large and library_accepts(matrix, hidden.dtype)


def _quantized(hidden: Activations, matrix: Matrix) -> Fp8Activations:
    return quantize(hidden, matrix.block[1]) if isinstance(hidden, Tensor) else hidden


def size_class(table: dict[float, Tilings], size: float) -> float:
    return next(most for most in table if size <= most)


def project(hidden: Activations, matrix: Matrix, activation: Activation | None = None) -> Tensor:
    hidden = _quantized(hidden, matrix)
    if _suits_library(hidden, matrix):
        out = by_library(hidden, matrix)
        if activation is None:
            return out
        gates, ups = out.chunk(2, dim=1)
        return act_and_mul(gates, ups, activation)
    gated, plain, enough_warps = TILINGS[most := size_class(TILINGS, len(hidden))]
    if activation:
        return by_tiles(hidden, matrix, activation, gated)
    splits = splits_for(matrix.outputs, hidden.values.shape[1], most, plain, enough_warps)
    return by_tiles(hidden, matrix, None, plain, splits)


def gate(hidden: Activations, matrix: Matrix, activation: Activation, group: int) -> Fp8Activations:
    hidden = _quantized(hidden, matrix)
    if _suits_library(hidden, matrix):
        return quantize(by_library(hidden, matrix), group, activation)
    tiling = TILINGS[size_class(TILINGS, len(hidden))].gated
    return gate_by_tiles(hidden, matrix, activation, group, tiling)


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
    tilings: Tilings | None = None,
) -> Tensor:
    count, pairs = len(gate_up.values), ids.numel()
    if (len(down.values), down.outputs) != (count, hidden.shape[1]):
        raise ValueError("the two stacks differ in their number of experts or in their width")
    gated, plain, _ = tilings or EXPERT_TILINGS[size_class(EXPERT_TILINGS, pairs / count)]
    assert gated.tokens == plain.tokens
    tiles = sort_pairs(ids, count, gated.tokens)
    before, after = (weights, None) if weight_on_input else (None, weights)
    inputs, group = _quantized(hidden, gate_up), down.block[1]
    inner = gate_by_tiles(inputs, gate_up, activation, group, gated, Routed(pairs, tiles, before))
    outputs = by_tiles(inner, down, None, plain, 1, Routed(pairs, tiles, after))
    extra = None if shared is None else shared.contiguous()
    return add_up(outputs.unflatten(0, ids.shape), extra, hidden.dtype)


def size_classes() -> set[int]:
    """The fewest tokens that reach each compiled variant of a dense product."""
    return {1, LIBRARY_TOKENS, *(int(most) + 1 for most in TILINGS if most < math.inf)}


def expert_size_classes(count: int, top_k: int) -> set[int]:
    """The same for `experts`, whether or not it takes over from the weight-only kernel."""
    bounds = {WEIGHT_ONLY_PAIRS, *EXPERT_TILINGS} - {math.inf}
    return {1, 2, *(int(most * count) // top_k + 1 for most in bounds)}
