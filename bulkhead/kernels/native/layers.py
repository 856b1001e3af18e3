"""What the C kernels do not take is left to the references."""

import functools

import torch
from torch import Tensor

from bulkhead.kernels.native import library
from bulkhead.kernels.native.calls import address, kernels_in
from bulkhead.kernels.reference import layers as reference

MANY_TOKENS = 32
"""From here on repacking the weights pays, and torch wins if the processor multiplies the type."""


@functools.cache
def _processor_multiplies(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or bool({"avx512_bf16", "bf16"} & library.processor_features())


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    (tokens, inputs), (outputs, width), dtype = hidden.shape, weight.shape, hidden.dtype
    if (tokens >= MANY_TOKENS and _processor_multiplies(dtype)) or not weight.is_contiguous():
        return reference.linear(hidden, weight, bias)
    assert inputs == width
    hidden, out = hidden.contiguous(), torch.empty(tokens, outputs, dtype=dtype)
    kernels_in(dtype).linear(
        out.data_ptr(), hidden.data_ptr(), address(weight, dtype), address(bias, dtype),
        tokens, inputs, outputs,
    )  # fmt: skip
    return out


def add_rms_norm(update: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    update, dtype = update.contiguous(), update.dtype
    out = torch.empty_like(update)
    kernels_in(dtype).add_rms_norm(
        out.data_ptr(), update.data_ptr(), address(residual, dtype), address(weight, dtype),
        *update.shape, eps,
    )  # fmt: skip
    return out


def silu_mul(gate_up: Tensor) -> Tensor:
    (tokens, both), dtype = gate_up.shape, gate_up.dtype
    out = torch.empty(tokens, both // 2, dtype=dtype)
    kernels_in(dtype).silu_mul(out.data_ptr(), address(gate_up, dtype), tokens, both // 2)
    return out


def rotate_and_store(
    qkv: Tensor,
    angles: Tensor | None,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
    *,
    adjacent: bool = False,
    norm_after: bool = False,
    query_scales: Tensor | None = None,
) -> Tensor:
    dtype = qkv.dtype
    like_llama = angles is not None and query_scales is None and not (adjacent or norm_after)
    if not like_llama or keys.dtype is not dtype:
        return reference.rotate_and_store(
            qkv, angles, slots, keys, values, norms, eps,
            adjacent=adjacent, norm_after=norm_after, query_scales=query_scales,
        )  # fmt: skip
    qkv, (tokens, width), (_, kv_heads, dim) = qkv.contiguous(), qkv.shape, keys.shape
    heads, (query_norm, key_norm) = width // dim - 2 * kv_heads, norms or (None, None)
    queries = torch.empty(tokens, heads, dim, dtype=dtype)
    kernels_in(dtype).rotate_and_store(
        queries.data_ptr(), qkv.data_ptr(), address(angles, torch.float32),
        address(slots, torch.int64), address(keys, dtype), address(values, dtype),
        address(query_norm, dtype), address(key_norm, dtype),
        tokens, heads, kv_heads, dim, eps,
    )  # fmt: skip
    return queries
