"""How the attention kernels cut their work. Tuned on Hopper by `benchmarks/attention.py`."""

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from bulkhead.kernels.triton_ops.hardware import capability, shared_memory
from bulkhead.kernels.triton_ops.softmax import block_for
from bulkhead.messages.model import HeadSpec


@attrs.frozen
class Tiling:
    lines: int
    """How many query lines a tile has. A line is one head of one token."""
    keys: int
    """How many keys one iteration of the loop takes."""
    warps: int
    stages: int
    programs: int
    """The context is split until there are about this many programs."""
    splits: int = 32
    """The most parts into which the context is split."""
    value_parts: int = 1
    """So many programs share a tile. Each computes all its scores, and a part of its result."""


DECODE = Tiling(lines=16, keys=64, warps=4, stages=2, programs=512)
NARROW_DECODE = Tiling(lines=16, keys=64, warps=2, stages=2, programs=512)
FP8_DECODE = Tiling(lines=16, keys=64, warps=2, stages=2, programs=512)
EXTEND = Tiling(lines=64, keys=64, warps=4, stages=2, programs=256, splits=16)
PREFILL = Tiling(lines=128, keys=64, warps=8, stages=5, programs=128)

# For heads of more than 128.
WIDE_DECODE = Tiling(lines=16, keys=32, warps=4, stages=5, programs=256)
WIDE_EXTEND = Tiling(lines=64, keys=32, warps=4, stages=2, programs=256, splits=16)
WIDE_PREFILL = Tiling(lines=128, keys=32, warps=8, stages=5, programs=128)

# For heads of 512. Registers hold the results of 128 lines only if the values are halved.
DECODE_512 = Tiling(lines=16, keys=32, warps=4, stages=2, programs=256, splits=64)
EXTEND_512 = Tiling(lines=64, keys=32, warps=8, stages=3, programs=128, splits=16)
PREFILL_512 = Tiling(lines=128, keys=32, warps=8, stages=2, programs=64, value_parts=2)

ABSORBED = Tiling(lines=16, keys=64, warps=4, stages=2, programs=128)
FP8_ABSORBED = Tiling(lines=16, keys=32, warps=4, stages=2, programs=256)
WIDE_ABSORBED = Tiling(lines=64, keys=64, warps=8, stages=2, programs=128)
EXPANDED = Tiling(lines=128, keys=64, warps=8, stages=3, programs=1)

STRIPED = Tiling(lines=64, keys=32, warps=4, stages=5, programs=256, splits=16)
"""For `striped_attention`. Its `splits` is part of what decides the bits."""
STRIPED_COLUMNS = 128
"""A program there keeps two results in registers, which have room for so many columns."""

LARGEST_TILE = 128 * 512
"""The most lines times the width of a key and its value. Past this, registers spill."""


def tilings_for(
    heads: HeadSpec, dtype: torch.dtype, device: torch.device, *, fp8_kv: bool
) -> tuple[Tiling, ...]:
    """Returns the tilings for attention over the pool, from decode to prefill."""
    if heads.latent:
        tuned = [FP8_ABSORBED if fp8_kv else ABSORBED, WIDE_ABSORBED]
        if capability(device)[0] >= 10:  # where Triton 3.6 would take 345 KiB of shared memory
            tuned[1] = attrs.evolve(WIDE_ABSORBED, keys=16)
        widths = heads.cached_dim, heads.cached_dim
    elif heads.head_dim == 512:
        tuned, widths = [DECODE_512, EXTEND_512, PREFILL_512], (512, 1024)
    elif heads.head_dim > 128:
        tuned = [WIDE_DECODE, WIDE_EXTEND, WIDE_PREFILL]
        widths = heads.head_dim, 2 * heads.head_dim
    else:
        decode = FP8_DECODE if fp8_kv else NARROW_DECODE if heads.head_dim <= 64 else DECODE
        tuned, widths = [decode, EXTEND, PREFILL], (heads.head_dim, 2 * heads.head_dim)
    # Every other stage loads page ids, and needs no buffer.
    return tuple(_fitted(t, t.stages // 2 + 1, *widths, dtype, device) for t in tuned)


def striped_tiling(heads: HeadSpec, dtype: torch.dtype, device: torch.device) -> Tiling:
    """Returns the one tiling with which `striped_attention` serves these heads."""
    width = block_for(heads.latent.kv_lora_rank if heads.latent else heads.head_dim)
    tiling, parts = STRIPED, max(1, width // STRIPED_COLUMNS)
    if parts > 1:
        programs = tiling.programs // parts
        tiling = attrs.evolve(tiling, stages=3, programs=programs, value_parts=parts)
    key_width = max(width, heads.cached_dim)
    fitted = _fitted(tiling, tiling.stages // 2 + 1, key_width, key_width + width, dtype, device)
    return attrs.evolve(fitted, value_parts=parts)


def expanded_tiling(dim: int, value_dim: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    return _fitted(EXPANDED, EXPANDED.stages, dim, dim + value_dim, dtype, device)


def _fitted(
    tiling: Tiling,
    buffers: int,
    query_width: int,
    kv_width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tiling:
    """Returns `tiling`, with fewer stages or else a small tile if it does not fit the device."""
    parts = tiling.value_parts
    loaded = query_width + (kv_width - query_width) // parts
    needed = dtype.itemsize * (tiling.lines * query_width + tiling.keys * loaded * buffers)
    in_registers = dtype.itemsize == 2 and tiling.lines * kv_width <= LARGEST_TILE * parts
    if in_registers and needed <= shared_memory(device):
        return tiling
    if in_registers and buffers > 2:  # with one buffer, a tile takes more than is estimated here
        shorter = attrs.evolve(tiling, stages=tiling.stages * (buffers - 1) // buffers)
        return _fitted(shorter, buffers - 1, query_width, kv_width, dtype, device)
    most = 32 if query_width <= 256 else 16
    lines = min(tiling.lines, most)
    return attrs.evolve(tiling, lines=lines, keys=most, warps=4, stages=1, value_parts=1)


def choose_tiling(tilings: tuple[Tiling, ...], lines: int) -> Tiling:
    """Picks the tiling for sequences of at most `lines` query lines."""
    return next((tiling for tiling in tilings if lines <= tiling.lines), tilings[-1])


def cut_tiles(
    lines: NDArray[np.int64], past_lines: NDArray[np.int64], first_sequence: int, tiling: Tiling
) -> NDArray[np.int32]:
    """Returns [tiles, 2]: each tile's sequence and first line.

    Tiles with the most keys go first, so that no long one is left to run alone at the end.
    """
    counts = -(-lines // tiling.lines)
    sequence = np.repeat(np.arange(len(lines)), counts)
    first_line = (np.arange(len(sequence)) - (counts.cumsum() - counts)[sequence]) * tiling.lines
    tiles = np.stack([first_sequence + sequence, first_line], axis=1).astype(np.int32)
    return tiles[np.argsort(-past_lines[sequence] - first_line, kind="stable")]
