"""The base of all backends, with the two forms of latent attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor

from bulkhead.gpu.attention import page_lists
from bulkhead.gpu.memory.kv_pool import LayerKV
from bulkhead.gpu.runner.checks import HostBatch
from bulkhead.gpu.runner.input_batch import InputBatch
from bulkhead.gpu.runner.staging import upload
from bulkhead.kernels.reference import latent
from bulkhead.kernels.types import Pieces, Sequences
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.model import AttentionSpec

FEWEST_SLICE_TOKENS = 1024


class Attend(Protocol):
    def __call__(
        self, queries: Tensor, kv: LayerKV, *, sinks: Tensor | None = None, up: Tensor | None = None
    ) -> Tensor:
        """Runs one layer's attention. The step's own keys and values must be in the pool.

        queries  [tokens, heads, dim], after rope
        sinks    [heads]
        up       [heads, plain + value, rank]: projects a latent to each head's key and value
        returns  [tokens, heads, dim], or [tokens, heads, value] for latents
        """


AttendHeads: TypeAlias = Callable[[Tensor, LayerKV, Tensor | None], Tensor]
"""Maps (queries, KV, sinks) to the output."""

AttendAbsorbed: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
"""([tokens, heads, rank], [tokens, heads, rotary], the pool's latents) to [tokens, heads, rank]."""

AttendPieces: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
"""Takes the tensors of `kernels.reference.latent.attend_pieces`."""

AttendLatents: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (queries, the pool's latents, up) to the output."""


class AttentionBackend(Protocol):
    def plan(self, batch: HostBatch, sequences: Sequences) -> Attend:
        """Does the host's work for one step.

        Decode batches with the same counts are planned into the same device addresses, so that a
        graph captured under one plan replays under the next. So are all batches with the same
        bucket, which no model with latent attention has. Under speculation, a decode's length is
        read on the device.
        """

    def set_hurried(self, hurried: bool) -> None:
        """While hurried, a prefill takes a slower kernel rather than wait for a library to load."""


@attrs.frozen
class LayerBackends:
    """Implements `AttentionBackend` for a whole model."""

    layers: dict["BaseAttentionBackend", list[int]]
    """Each backend's layers, by their numbers in the pools."""

    def plan(self, batch: HostBatch, sequences: Sequences) -> Attend:
        plans: dict[int, Attend] = {}
        for backend, layers in self.layers.items():
            plans |= dict.fromkeys(layers, backend.plan(batch, sequences))

        def attend(queries: Tensor, kv: LayerKV, **weights: Tensor | None) -> Tensor:
            return plans[kv.layer](queries, kv, **weights)

        return attend

    def set_hurried(self, hurried: bool) -> None:
        for backend in self.layers:
            backend.hurried = hurried


class BaseAttentionBackend(ABC):
    """Serves one kind of layer.

    Decodes are planned alike in and out of graphs, so there is no second path to go stale.
    """

    _gather = staticmethod(latent.gather)
    _attend_pieces = staticmethod(latent.attend_pieces)
    _multiply_heads = staticmethod(latent.multiply_heads)

    def __init__(
        self, config: DeviceConfig, rows: InputBatch, spec: AttentionSpec, cache_group: int
    ) -> None:
        """`spec` has this rank's heads."""
        self.hurried = False
        self._spec, self._heads = spec, spec.heads
        self._tables, self._host_pages = (
            rows.group_tables[cache_group],
            rows.host_pages[cache_group],
        )
        self._limits = config.limits
        self._device = rows.tables.pages.device
        self._dtype: torch.dtype = getattr(torch, config.executor.dtype)
        self._fp8_kv = config.executor.fp8_kv
        self._scale = self._heads.scale
        layers = config.model.vision and config.model.vision.bidirectional
        self._sees_whole_images = layers == "all" or (layers == "windows" and bool(spec.local))
        self.slice_tokens = max(FEWEST_SLICE_TOKENS, config.limits.prefill_tokens // 2)
        """How many cached latents are expanded at once. They reuse the memory of the step's own."""

    def plan(self, batch: HostBatch, sequences: Sequences) -> Attend:
        if self._heads.latent is None:
            attend_heads = self._plan_heads(batch, sequences)
        else:
            attend_latents = self._plan_latents(batch, sequences)

        def attend(
            queries: Tensor, kv: LayerKV, *, sinks: Tensor | None = None, up: Tensor | None = None
        ) -> Tensor:
            if up is None:
                return attend_heads(queries, kv, sinks)
            return attend_latents(queries, kv.planes[0], up)

        return attend

    @abstractmethod
    def _plan_heads(self, batch: HostBatch, sequences: Sequences) -> AttendHeads: ...

    @abstractmethod
    def _plan_absorbed(self, batch: HostBatch, sequences: Sequences) -> AttendAbsorbed: ...

    def _is_bidirectional(self, batch: HostBatch) -> bool:
        return self._sees_whole_images and bool(batch.image_spans)

    def _lookahead(self, batch: HostBatch) -> Tensor | None:
        """How many later tokens each of the step's tokens sees, unless none sees any."""
        if not self._is_bidirectional(batch):
            return None
        later = np.zeros(batch.counts.sum(), np.int32)
        for span in batch.image_spans:
            later[span.first_token :][: span.length] = np.arange(span.length)[::-1]
        return upload(later, self._device)

    def _plan_pieces(self, pieces: Pieces, *, cached: bool) -> AttendPieces:
        return partial(self._attend_pieces, pieces=pieces, scale=self._scale, cached=cached)

    def _plan_latents(self, batch: HostBatch, sequences: Sequences) -> AttendLatents:
        absorbed = page_lists.choose_absorbed(batch, self._limits)
        if absorbed.all():
            return self._absorb(batch, sequences)
        attend_long = self._expand(page_lists.select(batch, ~absorbed))
        if not absorbed.any():
            return attend_long
        short = page_lists.select(batch, absorbed)
        attend_short = self._absorb(short, self._sequences(short))
        # Copied even where a slice would do, so that the order of a batch cannot change its memory.
        short_tokens, long_tokens = (
            upload(np.flatnonzero(chosen.repeat(batch.counts)), self._device)
            for chosen in (absorbed, ~absorbed)
        )

        def attend(queries: Tensor, latents: Tensor, up: Tensor) -> Tensor:
            long = attend_long(queries.index_select(0, long_tokens), latents, up)
            out = long.new_empty(len(queries), *long.shape[1:]).index_copy_(0, long_tokens, long)
            del long  # the short sequences need its memory
            rest = attend_short(queries.index_select(0, short_tokens), latents, up)
            return out.index_copy_(0, short_tokens, rest)

        return attend

    def _absorb(self, batch: HostBatch, sequences: Sequences) -> AttendLatents:
        """Plans the absorbed form: queries are projected down to the latents, and results up."""
        assert self._heads.latent
        plain = self._heads.latent.qk_nope_head_dim
        attend_absorbed = self._plan_absorbed(batch, sequences)

        def attend(queries: Tensor, latents: Tensor, up: Tensor) -> Tensor:
            absorbed = self._multiply_heads(queries[..., :plain], up[:, :plain])
            mixed = attend_absorbed(absorbed, queries[..., plain:], latents)
            return self._multiply_heads(mixed, up[:, plain:].mT)

        return attend

    def _expand(self, batch: HostBatch) -> AttendLatents:
        """Plans the expanded form: latents are projected to keys and values, a slice at a time."""
        assert self._heads.latent
        rank, value = self._heads.latent.kv_lora_rank, self._heads.latent.v_head_dim
        own, *cached = self._upload_passes(batch)
        attend_own = self._plan_pieces(own, cached=False)
        slices = [(pieces, self._plan_pieces(pieces, cached=True)) for pieces in cached]

        def attend(queries: Tensor, latents: Tensor, up: Tensor) -> Tensor:
            def expand(pieces: Pieces) -> tuple[Tensor, Tensor]:
                found = self._gather(latents, self._tables, pieces, queries.dtype)
                expanded = found[:, :rank] @ up.flatten(0, 1).mT
                return expanded.unflatten(1, up.shape[:2]), found[:, rank:]

            out = queries.new_empty(*queries.shape[:2], value)
            lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
            attend_own(out, lse, queries, *expand(own))
            for pieces, attend_slice in slices:
                out = out.float()  # or each slice would round it again
                attend_slice(out, lse, queries, *expand(pieces))
            return out.to(queries.dtype)

        return attend

    def _upload_passes(self, batch: HostBatch) -> list[Pieces]:
        passes = page_lists.cut_passes(batch, self.slice_tokens)
        table = upload(np.concatenate(passes, dtype=np.int32), self._device)
        return list(map(Pieces, passes, table.split([len(pieces) for pieces in passes])))

    def _sequences(self, batch: HostBatch) -> Sequences:
        return Sequences(
            upload(batch.rows.astype(np.int32), self._device),
            upload(page_lists.offsets_of(batch.counts), self._device),
            token_count=int(batch.counts.sum()),
            longest=int(batch.counts.max()),
        )
