from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor

from bulkhead.gpu.attention.backend import (
    AttendAbsorbed,
    AttendHeads,
    AttendLatents,
    BaseAttentionBackend,
)
from bulkhead.gpu.memory.kv_pool import LayerKV
from bulkhead.gpu.runner.checks import Bucket, HostBatch
from bulkhead.gpu.runner.input_batch import InputBatch
from bulkhead.gpu.runner.staging import overwrite
from bulkhead.kernels.triton_ops import attention, invariant, latent, striped_attention, tilings
from bulkhead.kernels.types import Sequences
from bulkhead.messages.base import cdiv
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.model import AttentionSpec

FillHeads: TypeAlias = Callable[[Tensor, Tensor, LayerKV, Tensor | None], None]
"""Takes (out, queries, KV, sinks), and fills some sequences' part of the step's output."""


class TritonBackend(BaseAttentionBackend):
    """Runs Triton's kernels. They read lengths on the device, except in a long latent prefill."""

    _gather = staticmethod(latent.gather)
    _attend_pieces = staticmethod(latent.attend_pieces)

    def __init__(
        self, config: DeviceConfig, rows: InputBatch, spec: AttentionSpec, cache_group: int
    ) -> None:
        super().__init__(config, rows, spec, cache_group)
        self._group = self._heads.num_attention_heads // self._heads.num_key_value_heads
        self._tilings = self._choose_tilings()
        most_lines = self._limits.step_tokens * self._group
        most_tiles = self._limits.max_running_requests + most_lines // self._tilings[0].lines
        self._tile_buffers = [rows.tables.lengths.new_empty(most_tiles, 2) for _ in range(2)]
        self._launches: dict[bool, tuple[object, Callable[..., None]]] = {}
        """The launch whose tiles each buffer holds. Most steps reuse those of the step before."""
        self._padded_tiles: dict[tuple[Bucket, bool], Tensor] = {}
        """What a prefill graph's launch reads: 16 bytes of `planned_splits`, and then its tiles."""
        if self._heads.latent and self._device.type == "cuda":
            self._compile_cached_slices()

    def _choose_tilings(self) -> tuple[tilings.Tiling, ...]:
        return tilings.tilings_for(self._heads, self._dtype, self._device, fp8_kv=self._fp8_kv)

    def _plan_heads(self, batch: HostBatch, sequences: Sequences) -> AttendHeads:
        parts = {False: batch.decodes, True: len(batch.rows) - batch.decodes}
        fills = [
            self._plan_fill(batch, sequences, prefills=p) for p in parts if parts[p] or batch.bucket
        ]

        def attend(queries: Tensor, kv: LayerKV, sinks: Tensor | None) -> Tensor:
            out = torch.empty_like(queries)
            for fill in fills:
                fill(out, queries, kv, sinks)
            return out

        return attend

    def _plan_fill(self, batch: HostBatch, sequences: Sequences, *, prefills: bool) -> FillHeads:
        plan = self._plan_padded_launch if batch.bucket else self._plan_launch
        launch = plan(batch, sequences, prefills=prefills)
        lookahead = self._lookahead(batch) if prefills else None

        def fill(out: Tensor, queries: Tensor, kv: LayerKV, sinks: Tensor | None) -> None:
            launch(out, queries, *kv.planes, sinks=sinks, kv_scales=kv.scales, lookahead=lookahead)

        return fill

    def _plan_absorbed(self, batch: HostBatch, sequences: Sequences) -> AttendAbsorbed:
        parts = {False: batch.decodes, True: len(batch.rows) - batch.decodes}
        launches = [self._plan_launch(batch, sequences, prefills=p) for p in parts if parts[p]]

        def attend(absorbed: Tensor, rotary: Tensor, latents: Tensor) -> Tensor:
            out = torch.empty_like(absorbed)
            for launch in launches:
                launch(out, absorbed, latents, None, rotary_queries=rotary)
            return out

        return attend

    def _plan_launch(
        self, batch: HostBatch, sequences: Sequences, *, prefills: bool
    ) -> Callable[..., None]:
        """Plans the decodes at the front of the batch, or the rest. Each has its own tiling."""
        part = slice(batch.decodes, None) if prefills else slice(0, batch.decodes)
        counts, blocks = batch.counts[part], bool(batch.drafted) and not prefills
        key = batch.rows.tobytes(), counts.tobytes(), blocks
        last_key, launch = self._launches.get(prefills, (None, None))
        if launch is None or key != last_key:
            # A block that has shrunk keeps the tiling of a whole one, whose kernel is compiled.
            most = self._limits.num_draft_tokens if blocks else int(counts.max())
            tiling = tilings.choose_tiling(self._tilings, most * self._group)
            pasts = batch.length_upper_bounds[part] - counts
            cut = tilings.cut_tiles(counts * self._group, pasts * self._group, part.start, tiling)
            tiles = overwrite(self._tile_buffers[prefills], cut)
            launch = self._launch(tiles, tiling)
            self._launches[prefills] = key, launch
        return partial(launch, sequences=sequences)

    def _plan_padded_launch(
        self, batch: HostBatch, sequences: Sequences, *, prefills: bool
    ) -> Callable[..., None]:
        """As `_plan_launch`, but whatever the bucket does not decide is read on the device."""
        bucket, kv_heads = batch.bucket, self._heads.num_key_value_heads
        assert bucket
        most = bucket.tokens if prefills else self._limits.num_draft_tokens
        tiling = tilings.choose_tiling(self._tilings, most * self._group)
        if (buffer := self._padded_tiles.get((bucket, prefills))) is None:
            owners = bucket.prompts if prefills else bucket.decodes
            lines = min(bucket.tokens, owners * most) * self._group
            size = min(
                owners * cdiv(most * self._group, tiling.lines), owners + lines // tiling.lines
            )
            size = max(size, cdiv(tiling.programs, kv_heads))
            buffer = self._padded_tiles[bucket, prefills] = self._tables.lengths.new_empty(
                2 + size, 2
            )

        part = slice(batch.decodes, None) if prefills else slice(0, batch.decodes)
        counts, ends = batch.counts[part], batch.length_upper_bounds[part]
        cut = tilings.cut_tiles(
            counts * self._group, (ends - counts) * self._group, part.start, tiling
        )
        keys = int(ends.max(initial=0))
        keys = min(keys, self._spec.local.tokens) if self._spec.local else keys
        planned = np.full(buffer.shape, attention.EMPTY_TILE, np.int32)
        programs = len(cut) * kv_heads
        planned[0] = attention.count_splits(programs, keys, tiling), programs
        planned[2 : 2 + len(cut)] = cut
        overwrite(buffer, planned)
        sequences = attrs.evolve(sequences, longest=most)
        return partial(self._launch(buffer[2:], tiling), sequences=sequences, planned_splits=buffer)

    def _launch(self, tiles: Tensor, tiling: tilings.Tiling) -> Callable[..., None]:
        return partial(
            attention.attend, tables=self._tables, tiles=tiles, tiling=tiling, scale=self._scale,
            local=self._spec.local, causal=self._spec.causal, first_key=self._spec.first_key,
            softcap=self._heads.softcap,
        )  # fmt: skip

    def _compile_cached_slices(self) -> None:
        """Compiles the kernel for a cached prefix, which no step of the warm-up has."""
        spec = self._heads.latent
        assert spec
        heads, zeros = self._heads.num_attention_heads, partial(torch.zeros, device=self._device)
        one_token = HostBatch(*np.array([[0], [1], [1]]))
        (pieces,) = self._upload_passes(one_token)
        self._plan_pieces(pieces, cached=True)(
            zeros(1, heads, spec.v_head_dim),
            zeros(1, heads),
            zeros(1, heads, self._heads.head_dim, dtype=self._dtype),
            zeros(1, heads, spec.qk_nope_head_dim + spec.v_head_dim, dtype=self._dtype),
            zeros(1, self._heads.cached_dim, dtype=self._dtype)[:, spec.kv_lora_rank :],
        )


class InvariantTritonBackend(TritonBackend):
    """Runs decodes and prefills on one kernel, so a query's result is the same in any step."""

    _multiply_heads = staticmethod(invariant.multiply_heads)

    def _choose_tilings(self) -> tuple[tilings.Tiling, ...]:
        return (tilings.striped_tiling(self._heads, self._dtype, self._device),)

    def _plan_latents(self, batch: HostBatch, sequences: Sequences) -> AttendLatents:
        return self._absorb(batch, sequences)

    def _launch(self, tiles: Tensor, tiling: tilings.Tiling) -> Callable[..., None]:
        return partial(
            striped_attention.attend, tables=self._tables, tiles=tiles, tiling=tiling,
            scale=self._scale, local=self._spec.local,
        )  # fmt: skip

    def _compile_cached_slices(self) -> None:
        """No latent is ever expanded."""
