"""The inner loop of a matrix product, for every format.

Weights are the left operand, which tensor cores take from registers, so they are decoded on their
way there. Decoding moves a value's bits to where a wider float keeps its own, and then multiplies
by the difference between the two exponent biases. That needs no FP8 or FP4 hardware. For bfloat16
it is done in PTX, two values at a time; other types go through float32.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.matrices import BLOCK, Format, Matrix
from bulkhead.kernels.triton_ops import four_bit
from bulkhead.kernels.triton_ops.gating import activate, rows_of
from bulkhead.kernels.triton_ops.hardware import capability, shared_memory
from bulkhead.kernels.triton_ops.pdl import await_inputs, overlapping
from bulkhead.kernels.types import Activation

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_SCALE_WORDS = {Format.MXFP4: (1,), Format.NVFP4: (2,), Format.INT4: (1, 2, 4)}
"""How many 32-bit words of scales a row's block may have."""

ENOUGH_WARPS = 1056
"""A short matrix is split along its inputs until about so many warps work on it."""


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    depth: int  # inputs in one iteration of the loop
    warps: int
    stages: int
    invariant: bool = False
    """Whether the result must have the same bits as that of any other such tiling."""


class Tilings(NamedTuple):
    """The tilings for one size of step: for the gate and up projection, and for the others."""

    gated: Tiling
    plain: Tiling
    enough_warps: int = ENOUGH_WARPS

    @classmethod
    def both(cls, tiling: Tiling, enough_warps: int = ENOUGH_WARPS) -> "Tilings":
        return cls(tiling, tiling, enough_warps)


class Layout(NamedTuple):
    """The format and shape of a matrix, for which a kernel is compiled."""

    format: str
    outputs: int
    inputs: int
    scale_rows: int = 1
    scale_columns: int = 1


def operands(matrix: Matrix, inputs: int) -> tuple[Tensor, Tensor | None, Tensor | None, Layout]:
    """Returns a kernel's arguments. Raises `ValueError` if it would read out of bounds."""
    values, scales, outputs = matrix.values, matrix.scales, matrix.outputs
    layout = Layout(matrix.format.value, outputs, inputs)
    if not all(part is None or part.is_contiguous() for part in (values, scales, matrix.bias)):
        raise ValueError("a matrix's tensors must be contiguous")
    if matrix.format.four_bit:
        assert scales is not None
        values, scales = values.view(torch.int16), scales.view(torch.int32)
        blocks, words = triton.cdiv(inputs, BLOCK), scales.shape[-1]
        planes = blocks + (matrix.format is Format.NVFP4)
        fits = values.shape[-3:] == (blocks, outputs, 32) and words in _SCALE_WORDS[matrix.format]
        fits = fits and scales.shape[-3:-1] == (planes, outputs)
        layout = layout._replace(scale_columns=BLOCK // words)
    else:
        fits = values.shape[-1] == inputs
    if not fits:
        raise ValueError(f"a matrix of shape {tuple(matrix.values.shape)} has not {inputs} inputs")
    if matrix.format is Format.FP8:
        values, layout = values.view(torch.int8), Layout(*layout[:3], *matrix.block)
    return values, scales, matrix.bias, layout


def fit(tiling: Tiling, matrix: Matrix, hidden: Tensor) -> Tiling:
    """Shrinks a tiling, chosen for bfloat16 on an H100, to suit the type and the device."""
    if hidden.dtype == torch.float32:  # no tensor cores, and large tiles take minutes to compile
        depth = BLOCK if matrix.format.four_bit else 32
        return tiling._replace(outputs=32, depth=depth, warps=4, stages=2)
    if tiling.invariant and hidden.shape[1] <= BLOCK:
        # Where the loop has one turn, the compiler may add the bias first instead of last.
        tiling = tiling._replace(depth=BLOCK)
    if matrix.format.four_bit and capability(hidden.device)[0] != 9:  # or registers would spill
        tiling = tiling._replace(tokens=min(tiling.tokens, 128))
    if matrix.format.four_bit and tiling.tokens > 64 and capability(hidden.device)[0] in (10, 11):
        # Each of a turn's products gets an accumulator of its own in tensor memory.
        tiling = tiling._replace(outputs=64, warps=4)
    weight_bits = {Format.PLAIN: 16, Format.FP8: 9}.get(matrix.format, 5)
    stage = tiling.depth * (tiling.tokens * 16 + tiling.outputs * weight_bits) // 8
    if tiling.outputs > 128 and 2 * stage > shared_memory(hidden.device):
        return fit(tiling._replace(outputs=128), matrix, hidden)
    return tiling._replace(stages=min(tiling.stages, shared_memory(hidden.device) // stage))


def splits_for(outputs: int, inputs: int, tokens: float, tiling: Tiling, enough_warps: int) -> int:
    """Returns the split-K factor. Equal parts need no masks, so they are preferred."""
    programs = max(1, tokens / tiling.tokens) * triton.cdiv(outputs, tiling.outputs)
    most = max(1, min(int(enough_warps / (programs * tiling.warps)), inputs // 512))
    turns = triton.cdiv(inputs, tiling.depth)
    equal = max(splits for splits in range(1, most + 1) if turns % splits == 0)
    return equal if 2 * equal > most else most


def launch_options(tiling: Tiling) -> dict[str, Any]:
    sizes = {"TOKENS": tiling.tokens, "OUTPUTS": tiling.outputs, "DEPTH": tiling.depth}
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "launch_pdl": overlapping()}
    if tiling.invariant:  # or each tiling's compilation would choose which roundings to skip
        options["enable_fp_fusion"] = False
    return sizes | options


@triton.jit
def fp8_bits(codes):
    """Decodes signed bytes to float32 values that are 2^120 times too small."""
    return (codes.to(tl.int32) << 20 & -0x78100000).to(tl.float32, bitcast=True)  # 0x87F00000


@triton.jit
def _decode_fp8(codes, scale, dtype: tl.constexpr):
    if dtype == tl.bfloat16:
        # Rounding a block's scale costs about as much as rounding each weight to bfloat16.
        factor = (scale * 2.0**120).to(tl.bfloat16)
        weights = tl.inline_asm_elementwise(
            """{
            .reg .b32 bits, zero;
            mov.b32 zero, 0x80008000;
            cvt.u32.u16 bits, $1;
            prmt.b32 bits, bits, 0, 0x9180;  // extends each byte's sign
            shl.b32 bits, bits, 4;
            and.b32 bits, bits, 0x87F087F0;
            fma.rn.bf16x2 $0, bits, $2, zero;
            }""",
            "=r,h,r", [codes, factor], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        weights = (fp8_bits(codes) * 2.0**120 * scale).to(dtype)
    return weights


@triton.jit
def _settled(total):
    """Makes an iteration wait for its product, by seeming to use it.

    Otherwise, on Hopper, the next turn decodes into registers that tensor cores may not have read
    yet: https://github.com/triton-lang/triton/issues/9433. A turn of two products needs no help:
    each has registers of its own, and the compiler waits between them.
    """
    if _COMPILED:
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=True, pack=1)
    return total


@triton.jit
def scale_offsets(expert, rows, LAYOUT: tl.constexpr):
    """Returns where each row's FP8 scales begin."""
    down: tl.constexpr = (LAYOUT.outputs + LAYOUT.scale_rows - 1) // LAYOUT.scale_rows
    across: tl.constexpr = (LAYOUT.inputs + LAYOUT.scale_columns - 1) // LAYOUT.scale_columns
    return (expert * down + rows // LAYOUT.scale_rows) * across


@triton.jit
def product(
    inputs, live, values, scales, expert, rows, first_turn,
    TURNS: tl.constexpr, DEPTH: tl.constexpr, LAYOUT: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """Returns [rows, tokens] in float32, summed over TURNS * DEPTH inputs.

    `inputs` points at each token's first, unless the token is not `live`. `expert` is 64 bits wide,
    and `rows` all exist. If RAGGED, the turns pass the last input.
    """
    if LAYOUT.format != "plain" and LAYOUT.format != "fp8":
        tl.static_assert(DEPTH == 128)
        total = four_bit.product(
            inputs, live, values, scales, expert, rows, first_turn, TURNS, LAYOUT, RAGGED
        )
    else:
        dtype: tl.constexpr = inputs.dtype.element_ty
        total = tl.zeros((rows.shape[0], inputs.shape[0]), tl.float32)
        inputs, live = inputs[None, :], live[None, :]
        by_block: tl.constexpr = LAYOUT.format == "fp8" and LAYOUT.scale_columns < LAYOUT.inputs
        tl.static_assert(DEPTH <= 128 or not by_block)
        values += (expert * LAYOUT.outputs + rows)[:, None] * LAYOUT.inputs
        if LAYOUT.format == "fp8":
            scales += scale_offsets(expert, rows, LAYOUT)
        for turn in range(TURNS):
            start = (first_turn + turn) * DEPTH
            depth = start + tl.arange(0, DEPTH)
            if RAGGED:
                left = tl.load(values + depth[None, :], depth[None, :] < LAYOUT.inputs, 0)
                right = tl.load(inputs + depth[:, None], live & (depth[:, None] < LAYOUT.inputs), 0)
            else:
                left = tl.load(values + depth[None, :])
                right = tl.load(inputs + depth[:, None], live, 0)
            if by_block:
                scale = tl.load(scales + tl.minimum(start, LAYOUT.inputs - 1) // 128)
                left = _decode_fp8(left, scale[:, None], dtype)
            elif LAYOUT.format == "fp8":
                left = _decode_fp8(left, tl.full((1, 1), 1.0, tl.float32), dtype)
            total = tl.dot(left, right, total, input_precision="ieee")
            if LAYOUT.format == "fp8":
                total = _settled(total)
        if LAYOUT.format == "fp8" and not by_block:
            total *= tl.load(scales)[:, None]
    return total


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    out, hidden, tokens, stride, values, scales, bias, LAYOUT: tl.constexpr, SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    gated: tl.constexpr = ACTIVATION is not None
    turns: tl.constexpr = (LAYOUT.inputs + SPLITS * DEPTH - 1) // (SPLITS * DEPTH)
    tile, block, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if TOKENS >= 128:  # tiles that run together should share their tokens in the L2 cache
        tiles, blocks = tl.num_programs(0), tl.num_programs(1)
        program = block * tiles + tile
        tile, block = tl.swizzle2d(program // blocks, program % blocks, tiles, blocks, 16)
    token = tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    live = token < tokens
    rows = rows_of(block, tl.arange(0, OUTPUTS), OUTPUTS, LAYOUT.outputs, gated, 8)
    await_inputs()
    total = product(
        hidden + token * stride, live, values, scales, tl.zeros((), tl.int64), rows, split * turns,
        turns, DEPTH, LAYOUT, turns * SPLITS * DEPTH > LAYOUT.inputs,
    )  # fmt: skip
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
    if gated:
        tl.static_assert(SPLITS == 1)
        total = activate(total, 8, ACTIVATION)
    width: tl.constexpr = LAYOUT.outputs // 2 if gated else LAYOUT.outputs
    output = block * total.shape[0] + tl.arange(0, total.shape[0])[:, None]
    out += (token[None, :] * SPLITS + split) * width + output
    tl.store(out, total, live[None, :] & (output < width))


def multiply(
    hidden: Tensor,
    matrix: Matrix,
    tiling: Tiling,
    splits: int,
    dtype: torch.dtype,
    activation: Activation | None = None,
) -> Tensor:
    """Returns [tokens, splits, outputs]: partial products with one matrix."""
    (tokens, inputs), tiling = hidden.shape, fit(tiling, matrix, hidden)
    width = matrix.outputs // 2 if activation else matrix.outputs
    out = hidden.new_empty(tokens, splits, width, dtype=dtype)
    grid = triton.cdiv(tokens, tiling.tokens), triton.cdiv(matrix.outputs, tiling.outputs), splits
    _multiply[grid](
        out, hidden, tokens, hidden.stride(0), *operands(matrix, inputs), splits, activation,
        **launch_options(tiling),
    )  # fmt: skip
    return out


@triton.jit
def _add_up(out, parts, extra, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    valid = column < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    await_inputs()
    for part in tl.static_range(COUNT):
        total += tl.load(parts + (token * COUNT + part) * WIDTH + column, valid).to(tl.float32)
    if extra is not None:
        total += tl.load(extra + token * WIDTH + column, valid).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, valid)


def add_up(parts: Tensor, extra: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Sums [tokens, parts, width] over its parts, in a fixed order, and adds `extra`."""
    (tokens, count, width), block = parts.shape, 512
    out = parts.new_empty(tokens, width, dtype=dtype)
    grid = (tokens * triton.cdiv(width, block),)
    _add_up[grid](out, parts, extra, count, width, block, num_warps=2, launch_pdl=overlapping())
    return out
