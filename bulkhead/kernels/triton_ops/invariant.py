"""Operations for the GPU in which a token's result has the same bits in any step.

A tensor core adds 16 products at a time to its accumulator, from the first input to the last. The
size of a tile changes neither that order nor the rounding, so it may still follow the number of
tokens. What changes the bits is left out: cuBLAS, the GEMV, and any split along the inputs that
depends on the step. The norms, rope and the edits take one token in a program, so they are shared.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.edits import Edited
from bulkhead.kernels.matrices import Format, Matrix
from bulkhead.kernels.triton_ops import experts as fused
from bulkhead.kernels.triton_ops import linear as tuned
from bulkhead.kernels.triton_ops import lora, persistent_gemm, routing, sampling
from bulkhead.kernels.triton_ops.gemm import Tiling, multiply
from bulkhead.kernels.triton_ops.hardware import processors
from bulkhead.kernels.types import Activation, LogitsIndices, RowTables

TOKEN_CLASSES = (16, 32, 64, 128, 256, 512, 1024)
"""Steps of up to each of these numbers of tokens share their tilings, and so do all longer ones."""

TILINGS = {form: [each.plain for each in table.values()] for form, table in tuned.TILINGS.items()}
TILINGS[Format.PLAIN] += [
    Tiling(128, 64, 128, 4, 4),
    Tiling(128, 128, 64, 8, 5),
    Tiling(128, 256, 64, 8, 4),
]
"""From the smallest tile to the largest. `benchmarks/determinism.py` times them."""

BUSY_SHARE = 0.7
"""A matrix takes the largest tile that gives a program to this share of the processors."""

TAIL_WAVES = 1.5
"""The largest tile takes twice as long as the next, so it loses between one wave and this many."""


@functools.cache
def choose_tiling(form: Format, outputs: int, tokens: int, device: torch.device) -> Tiling:
    smallest, *larger = TILINGS[form]
    for tiling in reversed(larger):
        waves = tokens // tiling.tokens * triton.cdiv(outputs, tiling.outputs) / processors(device)
        if waves >= BUSY_SHARE and not (tiling == larger[-1] and 1 < waves < TAIL_WAVES):
            return tiling._replace(invariant=True)
    return smallest._replace(invariant=True)


def project(hidden: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
    if persistent_gemm.suits(hidden, matrix, activation):
        return persistent_gemm.multiply(hidden, matrix.values, activation)
    tokens = next((most for most in TOKEN_CLASSES if len(hidden) <= most), 2 * TOKEN_CLASSES[-1])
    tiling = choose_tiling(matrix.format, matrix.outputs, tokens, hidden.device)
    return multiply(hidden, matrix, tiling, 1, hidden.dtype, activation)[:, 0]


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return project(hidden, Matrix(weight, bias=bias))


def size_classes() -> set[int]:
    """The fewest tokens that reach each compiled variant of `project`."""
    return {1, persistent_gemm.FEWEST_TOKENS, *(most + 1 for most in TOKEN_CLASSES)}


route = functools.partial(routing.route, few_tokens=math.inf)
add_lora = functools.partial(lora.add_lora, invariant=True)
experts = functools.partial(
    fused.experts,
    tilings={
        form: {most: tiling._replace(invariant=True) for most, tiling in tilings.items()}
        for form, tilings in fused.TILINGS.items()
    },
)


@triton.jit(do_not_specialize=["tokens"])
def _multiply_heads(
    out, heads, matrices, tokens, HEAD_STRIDES: tl.constexpr, MATRIX_STRIDES: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane, head = tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    token = tl.program_id(0).to(tl.int64) * BLOCK + lane[:, None]
    output = tl.program_id(2) * BLOCK + lane[None, :]
    heads += token * HEAD_STRIDES[0] + head * HEAD_STRIDES[1]
    matrices += head * MATRIX_STRIDES[0] + output * MATRIX_STRIDES[2]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        across, down = start + lane[None, :], start + lane[:, None]
        left = tl.load(heads + across * HEAD_STRIDES[2], (token < tokens) & (across < INPUTS), 0)
        valid = (down < INPUTS) & (output < OUTPUTS)
        right = tl.load(matrices + down * MATRIX_STRIDES[1], valid, 0)
        total = tl.dot(left, right, total, input_precision="ieee")
    out += (token * tl.num_programs(1) + head) * OUTPUTS + output
    tl.store(out, total, (token < tokens) & (output < OUTPUTS))


def multiply_heads(heads: Tensor, matrices: Tensor) -> Tensor:
    (tokens, count, inputs), outputs, block = heads.shape, matrices.shape[2], 64
    out = heads.new_empty(tokens, count, outputs)
    _multiply_heads[triton.cdiv(tokens, block), count, triton.cdiv(outputs, block)](
        out, heads, matrices, tokens, heads.stride(), matrices.stride(), inputs, outputs, block
    )
    return out


def sample(
    logits: Tensor, tables: RowTables, indices: LogitsIndices, edited: Edited | None = None
) -> Tensor:
    """Takes the kernels for edited logits whether or not any row has edits."""
    unread = logits.new_empty(1, dtype=torch.float32)
    edited = edited or Edited(unread, torch.zeros_like(indices.rows))
    return sampling.sample(logits, tables, indices, edited)


@triton.jit
def _log_softmax(values, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    values += tl.program_id(0).to(tl.int64) * VOCABULARY
    lane = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        logits = tl.load(values + first + lane, first + lane < VOCABULARY, -float("inf"))
        peaks = tl.maximum(peaks, logits)
    peak, totals = tl.max(peaks), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        logits = tl.load(values + first + lane, first + lane < VOCABULARY, -float("inf"))
        totals += tl.exp(logits - peak)
    log_total = tl.log(tl.sum(totals))
    for first in range(0, VOCABULARY, BLOCK):
        at, valid = values + first + lane, first + lane < VOCABULARY
        tl.store(at, tl.load(at, valid) - peak - log_total, valid)


def log_softmax(logits: Tensor) -> Tensor:
    """PyTorch's order of sums depends on a row's address, unless the vocabulary is aligned."""
    values = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    positions, vocabulary = values.shape
    _log_softmax[(positions,)](values, vocabulary, 8192, num_warps=16)
    return values
