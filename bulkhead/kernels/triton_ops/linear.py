"""Chooses the kernel for a product with one matrix, by its format and the number of tokens.

Activations keep their type here. `w8a8` has the products for which they are rounded to FP8.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.matrices import Format, Matrix
from bulkhead.kernels.triton_ops import four_bit, persistent_gemm
from bulkhead.kernels.triton_ops.gemm import (
    Tiling,
    Tilings,
    add_up,
    fp8_bits,
    multiply,
    operands,
    scale_offsets,
    splits_for,
)
from bulkhead.kernels.triton_ops.gemv import int4_times_vector, times_vector
from bulkhead.kernels.triton_ops.hardware import capability
from bulkhead.kernels.triton_ops.layers import act_and_mul
from bulkhead.kernels.types import Activation

# Each entry serves up to this many tokens. Past the last, cuBLAS wins, even with the expansion.
_FOUR_BIT = {
    16: Tilings(Tiling(16, 128, 128, 4, 5), Tiling(16, 64, 128, 4, 6), 2112),
    32: Tilings(Tiling(32, 128, 128, 4, 4), Tiling(32, 64, 128, 4, 4), 2112),
    64: Tilings(Tiling(64, 128, 128, 4, 4), Tiling(64, 64, 128, 4, 4)),
    128: Tilings.both(Tiling(128, 128, 128, 8, 3)),
    256: Tilings.both(Tiling(128, 128, 128, 8, 4)),
    512: Tilings.both(Tiling(256, 128, 128, 8, 3)),
    1024: Tilings.both(Tiling(256, 128, 128, 8, 3)),
}
TILINGS = {
    Format.PLAIN: {
        16: Tilings.both(Tiling(16, 64, 128, 4, 8), 528),
        32: Tilings.both(Tiling(32, 64, 128, 4, 7), 528),
        64: Tilings.both(Tiling(64, 64, 128, 4, 5), 528),
    },
    Format.FP8: {
        16: Tilings(Tiling(16, 64, 128, 4, 5), Tiling(16, 128, 128, 8, 5)),
        32: Tilings(Tiling(32, 64, 128, 4, 4), Tiling(32, 128, 128, 4, 4), 528),
        64: Tilings.both(Tiling(64, 128, 128, 8, 4)),
        128: Tilings.both(Tiling(128, 128, 64, 4, 4)),
        256: Tilings.both(Tiling(256, 128, 64, 8, 4)),
        512: Tilings.both(Tiling(256, 128, 64, 8, 4)),
        1024: Tilings.both(Tiling(256, 128, 64, 8, 4)),
    },
    Format.INT4: _FOUR_BIT,
    Format.NVFP4: _FOUR_BIT,
}


def project(hidden: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
    tokens, form = len(hidden), matrix.format
    if form is Format.PLAIN and not _tuned_for(hidden.device):
        return _by_cublas(hidden, matrix, activation)
    if tokens == 1 and form is Format.INT4:
        return int4_times_vector(hidden, matrix, activation)
    # Older GPUs cannot convert FP8, and NVFP4 takes too many instructions without tensor cores.
    if tokens == 1 and form is not Format.NVFP4 and capability(hidden.device) >= (8, 9):
        return times_vector(hidden, matrix, activation)
    for most in TILINGS[form]:
        if tokens <= most:
            return _by_tiles(hidden, matrix, activation, most)
    if form is not Format.PLAIN:
        matrix = _expanded(matrix, hidden)
    if activation and persistent_gemm.suits(hidden, matrix, activation):
        return persistent_gemm.multiply(hidden, matrix.values, activation)
    return _by_cublas(hidden, matrix, activation)


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies by the head, which is tall enough for cuBLAS unless there is only one token."""
    if len(hidden) == 1:
        return project(hidden, Matrix(weight, bias=bias))
    return F.linear(hidden, weight, bias)


def size_classes(form: Format) -> set[int]:
    """The fewest tokens that reach each compiled variant, and the most whose gate is stored."""
    fused = persistent_gemm.FEWEST_TOKENS
    return {1, 2, *(most + 1 for most in TILINGS[form]), fused - 1, fused}


def _tuned_for(device: torch.device) -> bool:
    """Only on Hopper have these kernels been measured against cuBLAS."""
    return capability(device)[0] == 9


def _activated(out: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return out
    gate, up = out.chunk(2, dim=1)
    return act_and_mul(gate, up, activation)


def _by_cublas(hidden: Tensor, matrix: Matrix, activation: Activation | None) -> Tensor:
    out = F.linear(hidden, matrix.values, matrix.bias)
    return _activated(out, activation)


def _by_tiles(hidden: Tensor, matrix: Matrix, activation: Activation | None, most: int) -> Tensor:
    gated, plain, enough_warps = TILINGS[matrix.format][most]
    tiling = gated if activation else plain
    splits = splits_for(matrix.outputs, hidden.shape[1], most, tiling, enough_warps)
    if splits == 1:
        return multiply(hidden, matrix, tiling, 1, hidden.dtype, activation)[:, 0]
    out = add_up(multiply(hidden, matrix, tiling, splits, torch.float32), None, hidden.dtype)
    return _activated(out, activation)


@triton.jit
def _expand(out, values, scales, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(0) * 128
    columns = start + tl.arange(0, 128)[None, :]
    at, valid = rows * LAYOUT.inputs + columns, (rows < LAYOUT.outputs) & (columns < LAYOUT.inputs)
    scales += scale_offsets(0, rows, LAYOUT) + start // LAYOUT.scale_columns
    scale = tl.load(scales, rows < LAYOUT.outputs)
    tl.store(out + at, fp8_bits(tl.load(values + at, valid)) * 2.0**120 * scale, valid)


def _expanded(matrix: Matrix, hidden: Tensor) -> Matrix:
    values, scales, bias, layout = operands(matrix, hidden.shape[1])
    weight, rows = hidden.new_empty(layout.outputs, layout.inputs), 32
    grid = triton.cdiv(layout.inputs, 128), triton.cdiv(layout.outputs, rows)
    kernel = four_bit.expand if matrix.format.four_bit else _expand
    kernel[grid](weight, values, scales, layout, rows)
    return Matrix(weight, bias=bias)
