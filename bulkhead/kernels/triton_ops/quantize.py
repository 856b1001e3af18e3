"""Rounds activations to FP8. The norm and the products do it with `round_to_fp8` as they end."""

import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.activations import SMALLEST_PEAK, Fp8Activations
from bulkhead.kernels.matrices import FP8_MAX
from bulkhead.kernels.triton_ops.gating import apply_gate
from bulkhead.kernels.triton_ops.pdl import await_inputs, overlapping
from bulkhead.kernels.types import Activation

_FP8_MAX, _SMALLEST_PEAK = tl.constexpr(FP8_MAX), tl.constexpr(SMALLEST_PEAK)


@triton.jit
def round_to_fp8(groups):
    """Turns [groups, values] in float32 into FP8, and a scale for each group."""
    scales = tl.maximum(tl.max(tl.abs(groups), axis=1), _SMALLEST_PEAK) / _FP8_MAX
    return (groups * (1 / scales)[:, None]).to(tl.float8e4nv), scales


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    values, scales, source, tokens, padded, STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one group of several tokens, whose scales are neighbours."""
    groups: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    group = (tl.program_id(0) % groups).to(tl.int64)
    token = (tl.program_id(0) // groups).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    column = group * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    valid = (token[:, None] < tokens) & (column < WIDTH)
    source += token[:, None] * STRIDE + column
    await_inputs()
    hidden = tl.load(source, valid, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        up = tl.load(source + WIDTH, valid, 0.0).to(tl.float32)
        hidden = apply_gate(hidden, up, ACTIVATION)
    rounded, scale = round_to_fp8(hidden)
    tl.store(values + token[:, None] * WIDTH + column, rounded, valid)
    tl.store(scales + group * padded + token, scale, token < tokens)


def quantize(hidden: Tensor, group: int, activation: Activation | None = None) -> Fp8Activations:
    """With an activation, the first half of `hidden` gates the second beforehand."""
    tokens, width = len(hidden), hidden.shape[1] // (2 if activation else 1)
    out = Fp8Activations.empty(tokens, width, group, hidden.dtype, hidden.device)
    columns = triton.next_power_of_2(group)
    at_once = max(1, 2048 // columns)
    _quantize[(triton.cdiv(tokens, at_once) * len(out.scales),)](
        out.values, out.scales, hidden, tokens, len(out.values), hidden.stride(0), width,
        activation, at_once, columns,
        num_warps=min(16, at_once * columns // 512), launch_pdl=overlapping(),
    )  # fmt: skip
    return out
