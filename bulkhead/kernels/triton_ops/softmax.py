"""The loop inside every attention kernel."""

import triton
import triton.language as tl


def block_for(dim: int) -> int:
    block: int = triton.next_power_of_2(dim)
    return max(16, block)


@triton.jit
def load_lines(starts, exists, DIM: tl.constexpr, BLOCK: tl.constexpr):
    """Loads [lines, BLOCK], with zeros past DIM and in the lines that do not exist."""
    column = tl.arange(0, BLOCK)[None, :]
    valid = column < DIM
    if exists is not None:
        valid = valid & exists[:, None]
    return tl.load(starts[:, None] + column, valid, 0.0)


@triton.jit
def _widened(cached, dtype: tl.constexpr):
    """From FP8 straight to bfloat16, each value would queue for the special function units."""
    if cached.dtype == tl.float8e4nv and dtype == tl.bfloat16:
        cached = cached.to(tl.float32)
    return cached.to(dtype)


@triton.jit
def accumulate(
    result, peak, total, query, rotary_query, keys, rotary_keys, values, pages,
    begin, end, first_seen, last_seen, scale,
    KEY_STRIDE: tl.constexpr, ROTARY_STRIDE: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
    CAP: tl.constexpr = 0, first_held=None,
):  # fmt: skip
    """The online softmax, in base 2, over the context from `begin` to `end`.

    Each of these may be None:
    rotary_query, rotary_keys  a second part of each score
    values                     if the keys are the values too
    pages                      if the context is contiguous
    first_seen, last_seen      each line's bounds; without the last, the context is whole blocks
    first_held                 no key before this one is read. It needs both bounds

    `CAP`, unless it is 0, is the soft cap of a score that has not been scaled yet.
    """
    for first in range(begin, end, KEYS):
        context = first + tl.arange(0, KEYS)
        exists = None if last_seen is None else context < end
        if first_held is not None:
            exists &= context >= first_held
        if pages is None:
            slot = context.to(tl.int64)
        elif last_seen is None:
            slot = tl.load(pages + context // PAGE).to(tl.int64) * PAGE + context % PAGE
        else:
            slot = tl.load(pages + context // PAGE, exists, 0).to(tl.int64) * PAGE + context % PAGE
        key = load_lines(keys + slot * KEY_STRIDE, exists, DIM, query.shape[1])
        key = _widened(key, query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if rotary_query is not None:
            rotary_key = load_lines(
                rotary_keys + slot * ROTARY_STRIDE, exists, ROTARY, rotary_query.shape[1]
            )
            rotary_key = _widened(rotary_key, query.dtype)
            scores = tl.dot(rotary_query, tl.trans(rotary_key), scores, input_precision="ieee")
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # tanh
        if last_seen is not None:
            scores = tl.where(context[None, :] <= last_seen[:, None], scores, -float("inf"))
        if first_seen is not None:
            scores = tl.where(context[None, :] >= first_seen[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        if values is None:
            value = key
        else:
            value = load_lines(values + slot * KEY_STRIDE, exists, VALUE, result.shape[1])
            value = _widened(value, query.dtype)
        result *= decay[:, None]
        result = tl.dot(weights.to(query.dtype), value, result, input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return result, peak, total
