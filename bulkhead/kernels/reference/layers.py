"""A layer's matrix products, and what lies between them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[tokens, inputs] times the transpose of [outputs, inputs]."""
    if hidden.shape[0] > 1 or not hidden.is_cpu:
        return F.linear(hidden, weight, bias)
    # oneDNN repacks the weights on every call, which for one token doubles the time.
    # Its `flags` context manager would cost a tenth of what this saves.
    torch._C._set_mkldnn_enabled(False)
    try:
        return F.linear(hidden, weight, bias)
    finally:
        torch._C._set_mkldnn_enabled(True)


def add_rms_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `update` to `residual` in place, and returns the norm of the sum. [tokens, width]"""
    residual += update
    return F.rms_norm(residual, weight.shape, weight, eps)


def silu_mul(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * width], the gate first, to [tokens, width]."""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def rotate_and_store(
    qkv: Tensor,
    angles: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
) -> Tensor:
    """Applies rope to queries and keys, stores keys and values, and returns the queries.

    qkv           [tokens, (query heads + 2 * KV heads) * dim]
    angles        [tokens, dim] in float32: the cosines, then the sines
    keys, values  [slots, KV heads, dim]
    norms         the weights of a norm over each query head and each key head, before rope
    returns       [tokens, query heads, dim]
    """
    _, kv_heads, dim = keys.shape
    heads = qkv.unflatten(1, (-1, dim))
    rotating = heads[:, :-kv_heads].float()
    if norms is not None:
        parts = rotating[:, :-kv_heads], rotating[:, -kv_heads:]
        normed = [F.rms_norm(x, (dim,), w.float(), eps) for x, w in zip(parts, norms, strict=True)]
        rotating = torch.cat(normed, dim=1)
    cos, sin = angles[:, None].chunk(2, dim=-1)
    low, high = rotating.chunk(2, dim=-1)
    halves = (low * cos).addcmul_(high, sin, value=-1), (high * cos).addcmul_(low, sin)
    rotated = torch.cat(halves, dim=-1).to(qkv.dtype)
    keys.index_copy_(0, slots, rotated[:, -kv_heads:])
    values.index_copy_(0, slots, heads[:, -kv_heads:])
    return rotated[:, :-kv_heads]
