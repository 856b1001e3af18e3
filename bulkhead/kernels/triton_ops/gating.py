"""Fuses the gate into a product. A gated matrix has the gate's rows, then as many up rows."""

import triton
import triton.language as tl

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def rows_of(
    block, line, LINES: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, RUN: tl.constexpr
):
    """Maps a block's lines to the matrix's rows. Lines past the end repeat the last row.

    Runs of gate rows alternate with runs of up rows. In a product's tile a thread holds lines n and
    n + 8, so with runs of 8 no value moves between threads.
    """
    if GATED:
        rows = block * (LINES // 2) + line // (2 * RUN) * RUN + line % RUN
        rows = tl.minimum(rows, OUTPUTS // 2 - 1) + line // RUN % 2 * (OUTPUTS // 2)
    else:
        rows = tl.minimum(block * LINES + line, OUTPUTS - 1)
    return rows


@triton.jit
def fast_sigmoid(logit):
    """Approximates the division, which would take a tenth of a long gated product's time."""
    if _COMPILED:
        sigmoid = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;",
            "=f,f", [logit * -1.4426950408889634], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        sigmoid = tl.sigmoid(logit)
    return sigmoid


@triton.jit
def apply_gate(gate, up, ACTIVATION: tl.constexpr):
    """Applies a `types.Activation`, in float32."""
    limit: tl.constexpr = ACTIVATION.limit
    if limit is not None:  # written so that a NaN stays one
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if ACTIVATION.offset != 0:
        up += ACTIVATION.offset
    if ACTIVATION.cubic != 0:
        logit = gate * (gate * gate * ACTIVATION.cubic + ACTIVATION.slope)
    else:
        logit = gate * ACTIVATION.slope
    return gate * fast_sigmoid(logit) * up


@triton.jit
def activate(both, RUN: tl.constexpr, ACTIVATION: tl.constexpr):
    """Gates [lines, tokens] to [lines / 2, tokens]."""
    lines: tl.constexpr = both.shape[0]
    tokens: tl.constexpr = both.shape[1]
    gate, up = both.reshape(lines // (2 * RUN), 2, RUN, tokens).permute(0, 2, 3, 1).split()
    return apply_gate(gate, up, ACTIVATION).reshape(lines // 2, tokens)
