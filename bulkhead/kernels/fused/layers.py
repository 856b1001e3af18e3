import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_rms_norm(out, update, residual, weight, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    valid = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, valid).to(tl.float32)
    total = tl.load(residual + at, valid, 0.0) + tl.load(update + at, valid, 0.0)
    tl.store(residual + at, total, valid)
    total = total.to(tl.float32)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale, valid)


def add_rms_norm(update: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = update.shape
    out = torch.empty_like(update)
    block = triton.next_power_of_2(width)
    warps = min(16, max(1, block // 512))
    _add_rms_norm[(tokens,)](out, update, residual, weight, eps, width, block, num_warps=warps)
    return out


@triton.jit
def _silu_mul(out, gate_up, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    # Blocks of one token are neighbours in the grid, as they are in memory.
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    valid = column < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + column, valid).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + column, valid).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, valid)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(tokens, width)
    _silu_mul[(tokens * triton.cdiv(width, block),)](out, gate_up, width, block)
    return out


@triton.jit
def _rotate_heads(
    target, source, angles, norm, eps, first_head,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    half: tl.constexpr = DIM // 2
    head = first_head + tl.arange(0, HEAD_BLOCK)[:, None]
    column = tl.arange(0, HALF_BLOCK)[None, :]
    in_half = column < half
    valid = (head < HEADS) & in_half
    at = head * DIM + column
    low = tl.load(source + at, valid, 0.0).to(tl.float32)
    high = tl.load(source + at + half, valid, 0.0).to(tl.float32)
    cos = tl.load(angles + column, in_half)
    sin = tl.load(angles + half + column, in_half)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / DIM + eps)[:, None]
        low *= scale * tl.load(norm + column, in_half).to(tl.float32)
        high *= scale * tl.load(norm + half + column, in_half).to(tl.float32)
    tl.store(target + at, low * cos - high * sin, valid)
    tl.store(target + at + half, high * cos + low * sin, valid)


@triton.jit
def _rotate_and_store(
    queries, qkv, angles, slots, keys, values, query_norm, key_norm, eps,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes one block of one token's query heads, or of its key and value heads."""
    query_blocks: tl.constexpr = (QUERY_HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    blocks: tl.constexpr = query_blocks + (KV_HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    qkv += token * (QUERY_HEADS + 2 * KV_HEADS) * DIM
    angles += token * DIM
    if block < query_blocks:
        _rotate_heads(
            queries + token * QUERY_HEADS * DIM, qkv, angles, query_norm, eps, block * HEAD_BLOCK,
            QUERY_HEADS, DIM, HEAD_BLOCK, HALF_BLOCK,
        )  # fmt: skip
    else:
        first_head = (block - query_blocks) * HEAD_BLOCK
        slot = tl.load(slots + token) * KV_HEADS * DIM
        at = first_head * DIM + tl.arange(0, HEAD_BLOCK * HALF_BLOCK * 2)
        valid = at < tl.minimum(first_head + HEAD_BLOCK, KV_HEADS) * DIM
        value = tl.load(qkv + (QUERY_HEADS + KV_HEADS) * DIM + at, valid)
        _rotate_heads(
            keys + slot, qkv + QUERY_HEADS * DIM, angles, key_norm, eps, first_head,
            KV_HEADS, DIM, HEAD_BLOCK, HALF_BLOCK,
        )  # fmt: skip
        tl.store(values + slot + at, value, valid)


def rotate_and_store(
    qkv: Tensor,
    angles: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    norms: tuple[Tensor, Tensor] | None,
    eps: float,
) -> Tensor:
    _, kv_heads, dim = keys.shape
    tokens, query_heads, head_block = len(qkv), qkv.shape[1] // dim - 2 * kv_heads, 8
    queries = qkv.new_empty(tokens, query_heads, dim)
    blocks = triton.cdiv(query_heads, head_block) + triton.cdiv(kv_heads, head_block)
    _rotate_and_store[(tokens * blocks,)](
        queries, qkv, angles, slots, keys, values, *(norms or (None, None)), eps,
        query_heads, kv_heads, dim, head_block, triton.next_power_of_2(dim // 2), num_warps=2,
    )  # fmt: skip
    return queries
