"""A persistent GEMM for many tokens and 16-bit weights on Hopper, which can fuse the activation.

One program stays on each processor and takes tile after tile, so that the copy engine (TMA) loads
the next while the last is stored. The result has the same bits as an invariant tiling's in `gemm`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bulkhead.kernels.matrices import Format, Matrix
from bulkhead.kernels.triton_ops.gating import apply_gate
from bulkhead.kernels.triton_ops.hardware import capability, processors
from bulkhead.kernels.types import Activation

TOKENS, ROWS, DEPTH = 128, 256, 64
"""A tile's tokens, weight rows and inputs. With an activation, half of the rows are the gate's."""

FEWEST_TOKENS = 1024
"""With fewer tokens, the tiles fill the GPU too unevenly."""


@triton.jit
def _corner(tile, down, across, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr):
    """Tiles that run together share their tokens and their weights in the L2 cache."""
    row, column = tl.swizzle2d(tile // across, tile % across, down, across, 16)
    return row * TOKENS, column * OUTPUTS


@triton.jit(do_not_specialize=["tokens"])
def _multiply_persistently(
    out, hidden, weight, tokens, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr,
    INPUTS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    outputs: tl.constexpr = ROWS if ACTIVATION is None else ROWS // 2
    down, across, programs = tl.cdiv(tokens, TOKENS), tl.cdiv(WIDTH, outputs), tl.num_programs(0)
    stored = tl.program_id(0)  # a count of its own, so that the next tile's loads need not wait
    for tile in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        token, output = _corner(tile, down, across, TOKENS, outputs)
        total = tl.zeros((TOKENS, ROWS), tl.float32)
        for turn in range(tl.cdiv(INPUTS, DEPTH)):
            left = hidden.load([token, turn * DEPTH])
            right = weight.load([0, output, turn * DEPTH]).reshape(ROWS, DEPTH)
            total = tl.dot(left, right.T, total)
        first, second = total.reshape(TOKENS, 2, ROWS // 2).permute(0, 2, 1).split()
        token, output = _corner(stored, down, across, TOKENS, outputs)
        if ACTIVATION is None:  # in halves, since shared memory has no room for the whole tile
            out.store([token, output], first.to(out.dtype))
            out.store([token, output + ROWS // 2], second.to(out.dtype))
        else:
            out.store([token, output], apply_gate(first, second, ACTIVATION).to(out.dtype))
        stored += programs


def suits(hidden: Tensor, matrix: Matrix, activation: Activation | None) -> bool:
    """Whether the kernel can do this product, and the tokens are enough to make it worthwhile."""
    if len(hidden) < FEWEST_TOKENS or capability(hidden.device)[0] != 9:
        return False
    if matrix.format is not Format.PLAIN or hidden.itemsize != 2 or matrix.bias is not None:
        return False
    # The copy engine takes rows that start on multiples of 16 bytes.
    starts = hidden.data_ptr(), matrix.values.data_ptr()
    strides = hidden.stride(0), hidden.shape[1], matrix.outputs // (2 if activation else 1)
    return all(start % 16 == 0 for start in starts) and all(size % 8 == 0 for size in strides)


def multiply(hidden: Tensor, weight: Tensor, activation: Activation | None) -> Tensor:
    (tokens, inputs), parts = hidden.shape, 2 if activation else 1
    width, outputs = len(weight) // parts, ROWS // parts
    out, describe = hidden.new_empty(tokens, width), TensorDescriptor.from_tensor
    tiles = triton.cdiv(tokens, TOKENS) * triton.cdiv(width, outputs)
    # Fused multiply-adds would round the activation differently from `gemm`'s invariant tilings.
    _multiply_persistently[(min(tiles, processors(hidden.device)),)](
        describe(out, [TOKENS, ROWS // 2]), describe(hidden, [TOKENS, DEPTH]),
        describe(weight.view(parts, width, inputs), [parts, outputs, DEPTH]),
        tokens, activation, width, inputs, TOKENS, ROWS, DEPTH,
        num_warps=8, num_stages=4, enable_fp_fusion=False,
    )  # fmt: skip
    return out
