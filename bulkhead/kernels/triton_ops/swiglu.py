"""Multiplies many tokens by a gated matrix on Hopper, and stores only the gated result.

One program stays on each processor and takes tile after tile, so that the copy engine loads the
next while the last is activated.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bulkhead.kernels.matrices import Matrix
from bulkhead.kernels.triton_ops.gating import apply_gate
from bulkhead.kernels.triton_ops.hardware import processors
from bulkhead.kernels.types import Activation

TOKENS, OUTPUTS, DEPTH = 128, 128, 64


@triton.jit
def _corner(tile, down, across, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr):
    """Tiles that run together share their tokens and their weights in the L2 cache."""
    row, column = tl.swizzle2d(tile // across, tile % across, down, across, 16)
    return row * TOKENS, column * OUTPUTS


@triton.jit(do_not_specialize=["tokens"])
def _swiglu(
    out, hidden, weight, tokens, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr,
    INPUTS: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    down, across, programs = tl.cdiv(tokens, TOKENS), tl.cdiv(WIDTH, OUTPUTS), tl.num_programs(0)
    stored = tl.program_id(0)  # a count of its own, so that the next tile's loads need not wait
    for tile in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        token, output = _corner(tile, down, across, TOKENS, OUTPUTS)
        both = tl.zeros((TOKENS, 2 * OUTPUTS), tl.float32)
        for turn in range(tl.cdiv(INPUTS, DEPTH)):
            left = hidden.load([token, turn * DEPTH])
            right = weight.load([0, output, turn * DEPTH]).reshape(2 * OUTPUTS, DEPTH)
            both = tl.dot(left, right.T, both)
        gate, up = both.reshape(TOKENS, 2, OUTPUTS).permute(0, 2, 1).split()
        token, output = _corner(stored, down, across, TOKENS, OUTPUTS)
        out.store([token, output], apply_gate(gate, up, ACTIVATION).to(out.dtype))
        stored += programs


def accepts(hidden: Tensor, matrix: Matrix) -> bool:
    """The copy engine takes rows that start on multiples of 16 bytes."""
    aligned = not any(size % 8 for size in (hidden.shape[1], hidden.stride(0), matrix.outputs // 2))
    return aligned and hidden.itemsize == 2 and matrix.bias is None


def swiglu(hidden: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    (tokens, inputs), width = hidden.shape, len(weight) // 2
    out, describe = hidden.new_empty(tokens, width), TensorDescriptor.from_tensor
    tiles = triton.cdiv(tokens, TOKENS) * triton.cdiv(width, OUTPUTS)
    _swiglu[(min(tiles, processors(hidden.device)),)](
        describe(out, [TOKENS, OUTPUTS]), describe(hidden, [TOKENS, DEPTH]),
        describe(weight.view(2, width, inputs), [2, OUTPUTS, DEPTH]),
        tokens, activation, width, inputs, TOKENS, OUTPUTS, DEPTH, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out
