"""The whole layer for sequences of one or a few tokens, in one launch.

A program takes one value head of one sequence. The state is formed only at the end of a page. Until
then its product with a vector is the snapshot's product plus a term for each entry, so a token
reads the snapshot once and writes a few kilobytes.
"""

import triton
import triton.language as tl
from torch import Tensor

from bulkhead.kernels.recurrent import DeltaWeights, Layout, RecurrentStep
from bulkhead.kernels.triton_ops.gated_delta.common import (
    ENTRIES,
    KEY_EPS,
    RESERVED,
    decays_since,
    earlier_input,
    gates,
    holds,
    load_entries,
    restore,
    silu,
    slot_of,
    state_in,
)
from bulkhead.kernels.triton_ops.pdl import await_inputs, overlapping

LAUNCH = {"ROWS": 32, "num_warps": 2, "maxnreg": 255}
"""A snapshot is read `ROWS` at a time, so that four programs fit on a processor, and memory stays
busy while one of them computes. `benchmarks/gated_delta.py` times other values."""


@triton.jit
def _weigh(rows, weights):
    """Sums the weighted rows down to eight, which moves no values between threads."""
    return tl.sum((rows * weights[:, None]).reshape(rows.shape[0] // 8, 8, rows.shape[1]), 0)


@triton.jit
def _read_entries(q, k, keys, corrected, log_decays, since):
    """Returns the entries' terms of S^T q and S^T k, and the log of the decay over them."""
    decays = decays_since(log_decays, since)
    from_q = _weigh(corrected, decays * tl.sum(keys * q[None, :], 1))
    from_k = _weigh(corrected, decays * tl.sum(keys * k[None, :], 1))
    return from_q, from_k, since + tl.sum(log_decays)


@triton.jit
def _convolve_past(
    conv, snapshots, entries, snapshot, page, within, channel, L: tl.constexpr,
    SNAPSHOT_BYTES: tl.constexpr, ENTRY_BYTES: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Returns the sum over the earlier tokens' taps, and the weight of the token's own."""
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(L.taps - 1):
        past = earlier_input(
            snapshots, entries, snapshot, page, within + tap + 1 - L.taps, channel, True,
            L, SNAPSHOT_BYTES, ENTRY_BYTES, PAGE, conv.dtype.element_ty,
        )  # fmt: skip
        total += past.to(tl.float32) * tl.load(conv + channel * L.taps + tap).to(tl.float32)
    return total, tl.load(conv + channel * L.taps + L.taps - 1).to(tl.float32)


@triton.jit
def _save_history(
    target, snapshots, entries, snapshot, page, channel, newest, L: tl.constexpr,
    SNAPSHOT_BYTES: tl.constexpr, ENTRY_BYTES: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    tl.store(target + L.history_at + (L.taps - 2) * L.channels + channel, newest)
    for tap in tl.static_range(L.taps - 2):
        past = earlier_input(
            snapshots, entries, snapshot, page, tl.full((), PAGE + tap + 1 - L.taps, tl.int32),
            channel, True, L, SNAPSHOT_BYTES, ENTRY_BYTES, PAGE, target.dtype.element_ty,
        )  # fmt: skip
        tl.store(target + L.history_at + tap * L.channels + channel, past)


@triton.jit
def _decode(
    out, qkvz, ba, conv, a_logs, dt_biases, norm, snapshots, entries,
    rows, offsets, lengths, snapshot_pages, entry_pages, eps,
    L: tl.constexpr, QKVZ_STRIDE: tl.constexpr, BA_STRIDE: tl.constexpr,
    SNAPSHOT_BYTES: tl.constexpr, ENTRY_BYTES: tl.constexpr, PAGES_STRIDE: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """The heads that share a key all write it, with the same values, and read their own copy."""
    dtype: tl.constexpr = qkvz.dtype.element_ty
    height: tl.constexpr = ROWS if L.key_dim > ROWS else L.key_dim
    sequence, head = tl.program_id(0) // L.value_heads, tl.program_id(0) % L.value_heads
    key, value, line = tl.arange(0, L.key_dim), tl.arange(0, L.value_dim), tl.arange(0, height)
    q_channel = head // (L.value_heads // L.key_heads) * L.key_dim + key
    k_channel = L.key_heads * L.key_dim + q_channel
    column = head * L.value_dim + value
    v_channel = 2 * L.key_heads * L.key_dim + column

    # The tables and pools are read early, like weights. Their writers ended before the embedding's
    # kernel, which does not overlap with others.
    row = tl.load(rows + sequence).to(tl.int64)
    first, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    position = tl.load(lengths + row)
    snapshot_pages += row * PAGES_STRIDE
    entry_pages += row * PAGES_STRIDE
    a_log, dt_bias = tl.load(a_logs + head), tl.load(dt_biases + head)
    scale = tl.load(norm + value).to(tl.float32)

    for token in tl.range(first, end, num_stages=1, disable_licm=True):
        snapshot = tl.load(snapshot_pages + position // PAGE - 1, position >= PAGE, RESERVED)
        page, within = tl.load(entry_pages + position // PAGE), position % PAGE
        q, q_tap = _convolve_past(
            conv, snapshots, entries, snapshot, page, within, q_channel,
            L, SNAPSHOT_BYTES, ENTRY_BYTES, PAGE,
        )  # fmt: skip
        k, k_tap = _convolve_past(
            conv, snapshots, entries, snapshot, page, within, k_channel,
            L, SNAPSHOT_BYTES, ENTRY_BYTES, PAGE,
        )  # fmt: skip
        v, v_tap = _convolve_past(
            conv, snapshots, entries, snapshot, page, within, v_channel,
            L, SNAPSHOT_BYTES, ENTRY_BYTES, PAGE,
        )  # fmt: skip
        keys, corrected, log_decays = load_entries(
            entries, page, within, head, key, value, L, ENTRY_BYTES, PAGE
        )
        saved = state_in(snapshots, snapshot, head, line, value, L, SNAPSHOT_BYTES)
        following = tl.load(saved, holds(snapshot), 0.0)

        await_inputs()
        index = tl.cast(token, tl.int64)
        given = qkvz + index * QKVZ_STRIDE
        q_input, k_input = tl.load(given + q_channel), tl.load(given + k_channel)
        v_input, z = tl.load(given + v_channel), tl.load(given + L.channels + column)
        beta, log_decay = gates(ba + index * BA_STRIDE, a_log, dt_bias, head, True, L)
        q = silu(q + q_tap * q_input.to(tl.float32))
        k = silu(k + k_tap * k_input.to(tl.float32))
        v = silu(v + v_tap * v_input.to(tl.float32))
        q *= tl.rsqrt((tl.sum(q * q) + KEY_EPS) * L.key_dim)
        k *= tl.rsqrt(tl.sum(k * k) + KEY_EPS)

        from_q, from_k, since = _read_entries(q, k, keys, corrected, log_decays, log_decay)
        if PAGE > ENTRIES + 1:
            for older in range(within - ENTRIES, 0, -ENTRIES):
                block = load_entries(entries, page, older, head, key, value, L, ENTRY_BYTES, PAGE)
                more_q, more_k, since = _read_entries(q, k, block[0], block[1], block[2], since)
                from_q += more_q
                from_k += more_k
        decayed_q, decayed_k = q * tl.exp(since), k * tl.exp(since)
        for top in tl.static_range(0, tl.constexpr(L.key_dim), height):
            state = following
            if top + height < L.key_dim:
                following = tl.load(saved + (top + height) * L.value_dim, holds(snapshot), 0.0)
            from_q += _weigh(state, tl.gather(decayed_q, top + line, 0))
            from_k += _weigh(state, tl.gather(decayed_k, top + line, 0))
        own = beta * (v - tl.sum(from_k, 0))
        result = tl.sum(from_q, 0) + tl.sum(q * k) * own
        result *= tl.rsqrt(tl.sum(result * result) / L.value_dim + eps) * scale
        result *= silu(z.to(tl.float32))
        tl.store(out + index * L.value_heads * L.value_dim + column, result)

        if page != RESERVED:
            floats = slot_of(entries, page * PAGE + within, ENTRY_BYTES, tl.float32)
            inputs = slot_of(entries, page * PAGE + within, ENTRY_BYTES, dtype) + L.input_at
            tl.store(floats + q_channel, k)
            tl.store(floats + L.corrected_at + column, own)
            tl.store(floats + L.decay_at + head, log_decay)
            tl.store(inputs + q_channel, q_input)
            tl.store(inputs + k_channel, k_input)
            tl.store(inputs + v_channel, v_input)
        filled = tl.load(snapshot_pages + position // PAGE, within == PAGE - 1, RESERVED)
        if filled != RESERVED:
            target = slot_of(snapshots, filled, SNAPSHOT_BYTES, dtype)
            for part in tl.static_range(3):
                _save_history(
                    target, snapshots, entries, snapshot, page,
                    (q_channel, k_channel, v_channel)[part], (q_input, k_input, v_input)[part],
                    L, SNAPSHOT_BYTES, ENTRY_BYTES, PAGE,
                )  # fmt: skip
            for start in tl.range(0, L.key_dim, height, num_stages=1):
                formed = restore(
                    snapshots, entries, snapshot, page, within, head, start + line, value,
                    L, SNAPSHOT_BYTES, ENTRY_BYTES, PAGE,
                )  # fmt: skip
                formed = formed * tl.exp(log_decay) + tl.gather(k, start + line, 0)[:, None] * own
                place = state_in(snapshots, filled, head, start + line, value, L, SNAPSHOT_BYTES)
                tl.store(place, formed)
        tl.debug_barrier()  # for the next token, other threads read what this one wrote
        position += 1
    await_inputs()  # or a launch without tokens could end before the kernel ahead of it


def decode(
    out: Tensor,
    qkvz: Tensor,
    ba: Tensor,
    weights: DeltaWeights,
    snapshots: Tensor,
    entries: Tensor,
    step: RecurrentStep,
    layout: Layout,
) -> None:
    """Fills the decodes' tokens of `out`. Every position is read on the device."""
    sequences, tables = step.sequences, step.entry_tables
    _decode[(step.decodes * layout.value_heads,)](
        out, qkvz, ba, weights.conv, weights.a_log, weights.dt_bias, weights.norm,
        snapshots, entries, sequences.rows, step.decode_offsets, tables.lengths,
        step.snapshot_tables.pages, tables.pages, weights.eps,
        layout, qkvz.stride(0), ba.stride(0), snapshots.stride(0), entries.stride(0),
        tables.pages.stride(0), tables.page_size, launch_pdl=overlapping(), **LAUNCH,
    )  # fmt: skip
