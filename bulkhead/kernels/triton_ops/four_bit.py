"""Decodes the 4-bit formats, in the layout that `kernels.matrices` gives them.

A row's block of 128 inputs is 32 words of 16 bits, and each word has one value from each of the
block's four runs. Two neighbouring words fill a register, so a shift and a mask leave two
neighbouring inputs where a pair of 16-bit floats keeps its bits, and nothing moves between threads.
"""

import triton
import triton.language as tl

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def decode(words, scales, at, RUN: tl.constexpr, LAYOUT: tl.constexpr, dtype: tl.constexpr):
    """Returns one run of a block, [rows, 32], which `rescale` must still be applied to.

    `at` counts the rows of all earlier blocks too.
    """
    if LAYOUT.format == "int4":
        groups: tl.constexpr = 128 // LAYOUT.scale_columns
        group = tl.load(scales + at * groups + RUN * groups // 4)
        weights = _int4(words, group[:, None], RUN, dtype)
    elif LAYOUT.format == "nvfp4":
        pair = tl.load(scales + at * 2 + RUN // 2) >> RUN % 2 * 16
        # A choice by `arange` instead of this join would send the weights through shared memory.
        codes = tl.join(pair, pair >> 8)[:, :, None].broadcast_to(at.shape[0], 2, 16)
        codes = codes.reshape(at.shape[0], 32)
        # These are E4M3 without a sign, and read as floats that are 2^120 times too small.
        factor = ((codes & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
        if dtype == tl.bfloat16:
            factor = (factor * 2.0**118).to(tl.int32, bitcast=True) >> 16
        weights = _fp4(words, factor, RUN, dtype)
    else:
        exponent = tl.load(scales + at)[:, None] >> 8 * RUN & 255
        if dtype == tl.bfloat16:
            factor = tl.minimum(exponent + 94, 255) << 7
        else:
            factor = (exponent << 23).to(tl.float32, bitcast=True)
        weights = _fp4(words, factor, RUN, dtype)
    return weights


@triton.jit
def rescale(total, scales, rows, LAYOUT: tl.constexpr, dtype: tl.constexpr):
    """Multiplies [rows, any] in float32 by what `decode` left out. `scales` is one matrix's."""
    if LAYOUT.format == "nvfp4":
        blocks: tl.constexpr = (LAYOUT.inputs + 127) // 128
        bits = tl.load(scales + (blocks * LAYOUT.outputs + rows) * 2)
        total *= bits.to(tl.float32, bitcast=True)[:, None]
    if dtype == tl.bfloat16 and LAYOUT.format != "int4":
        total *= 2.0**8 if LAYOUT.format == "nvfp4" else 2.0**32
    return total


@triton.jit
def scale_and_zero(group):
    """Takes an INT4 group's word apart, into two float32."""
    return (group & -16).to(tl.float32, bitcast=True), (group & 15).to(tl.float32)


@triton.jit
def _int4(words, group, RUN: tl.constexpr, dtype: tl.constexpr):
    """A code in the mantissa of 128 in bfloat16, or 1024 in float16, is added to that number.

    The zero point is subtracted in the same form, which is exact.
    """
    scale, zero = scale_and_zero(group)
    if _COMPILED and dtype != tl.float32:
        kind: tl.constexpr = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
        base: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
        one: tl.constexpr = 0x3F80 if dtype == tl.bfloat16 else 0x3C00
        offset, scale = (group & 15 | (0x8000 + base)).to(tl.int16), scale.to(dtype)
        weights = tl.inline_asm_elementwise(
            "{" + f"""
            .reg .b32 bits, one, zero;
            mov.b32 one, {one * 0x10001};
            mov.b32 zero, 0x80008000;
            shr.b32 bits, $1, {4 * RUN};
            lop3.b32 bits, bits, 0x000F000F, {base * 0x10001}, 0xEA;
            fma.rn.{kind} bits, bits, one, $2;
            fma.rn.{kind} $0, bits, $3, zero;
            """ + "}",
            "=r,r,r,r", [words, offset, scale], scale.dtype, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        weights = (((words >> 4 * RUN & 15).to(tl.float32) - zero) * scale).to(dtype)
    return weights


@triton.jit
def _fp4(words, factor, RUN: tl.constexpr, dtype: tl.constexpr):
    """A code's bits read as a bfloat16 that is 2^126 times too small.

    For bfloat16, `factor` is the bits of one, with as much of that power as it can hold.
    """
    if dtype == tl.bfloat16:
        whole: tl.constexpr = f"shl.b32 bits, $1, {3 * RUN}; and.b32 bits, bits, 0x81C081C0;"
        scattered: tl.constexpr = """
            shl.b32 bits, $1, 1; and.b32 bits, bits, 0x80008000;
            shr.b32 part, $1, 3; lop3.b32 bits, part, 0x01800180, bits, 0xEA;
            shr.b32 part, $1, 7; lop3.b32 bits, part, 0x00400040, bits, 0xEA;"""
        gather: tl.constexpr = whole if RUN < 3 else scattered
        weights = tl.inline_asm_elementwise(
            "{ .reg .b32 bits, part, zero; mov.b32 zero, 0x80008000;"
            + gather + "fma.rn.bf16x2 $0, bits, $2, zero; }",
            "=r,r,r", [words, factor.to(tl.int16)], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        words = words.to(tl.int32)
        if RUN < 3:
            bits = words << 3 * RUN & 0x81C0
        else:
            bits = words << 1 & 0x8000 | words >> 3 & 0x0180 | words >> 7 & 0x0040
        weights = ((bits << 16).to(tl.float32, bitcast=True) * 2.0**126 * factor).to(dtype)
    return weights


@triton.jit
def _side_by_side(left, right):
    """Joins two runs to [rows, 64]. No value leaves its register."""
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 64)


@triton.jit
def product(
    inputs, live, values, scales, expert, rows, first_turn,
    TURNS: tl.constexpr, LAYOUT: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """`gemm.product` for these formats. A turn is one block.

    It has two products, so that the tensor cores work on one half while the other is decoded.
    """
    dtype: tl.constexpr = inputs.dtype.element_ty
    blocks: tl.constexpr = (LAYOUT.inputs + 127) // 128
    values += expert * (blocks * LAYOUT.outputs * 32)
    if LAYOUT.format == "nvfp4":
        scales += expert * ((blocks + 1) * LAYOUT.outputs * 2)
    else:
        scales += expert * (blocks * LAYOUT.outputs * (128 // LAYOUT.scale_columns))
    total = tl.zeros((rows.shape[0], inputs.shape[0]), tl.float32)
    inputs, live, column = inputs[None, :], live[None, :], tl.arange(0, 32)
    for turn in range(TURNS):
        block = first_turn + turn
        at = (tl.minimum(block, blocks - 1) if RAGGED else block) * LAYOUT.outputs + rows
        words = tl.load(values + at[:, None] * 32 + column[None, :])
        for run in tl.static_range(0, 4, 2):
            depth = block * 128 + run * 32 + tl.arange(0, 64)[:, None]
            right = tl.load(inputs + depth, live & ((depth < LAYOUT.inputs) | (not RAGGED)), 0)
            left = _side_by_side(
                decode(words, scales, at, run, LAYOUT, dtype),
                decode(words, scales, at, run + 1, LAYOUT, dtype),
            )
            total = tl.dot(left, right, total, input_precision="ieee")
    return rescale(total, scales, rows, LAYOUT, dtype)


@triton.jit
def expand(out, values, scales, LAYOUT: tl.constexpr, ROWS: tl.constexpr):
    """A program decodes one block of some rows."""
    dtype: tl.constexpr = out.dtype.element_ty
    block, column = tl.program_id(0), tl.arange(0, 32)[None, :]
    lines = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(lines, LAYOUT.outputs - 1)
    at = block * LAYOUT.outputs + rows
    words = tl.load(values + at[:, None] * 32 + column)
    for run in tl.static_range(4):
        weights = decode(words, scales, at, run, LAYOUT, dtype)
        weights = rescale(weights.to(tl.float32), scales, rows, LAYOUT, dtype)
        depth = block * 128 + run * 32 + column
        valid = (lines[:, None] < LAYOUT.outputs) & (depth < LAYOUT.inputs)
        tl.store(out + rows[:, None] * LAYOUT.inputs + depth, weights, valid)
