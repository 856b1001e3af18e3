from functools import cached_property
from typing import TYPE_CHECKING, Literal

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.gpu.attention import page_lists
from bulkhead.gpu.attention.backend import AttendAbsorbed, AttendPieces
from bulkhead.gpu.attention.triton_backend import FillHeads, TritonBackend
from bulkhead.gpu.memory.kv_pool import LayerKV
from bulkhead.gpu.runner.checks import Bucket, HostBatch
from bulkhead.gpu.runner.input_batch import InputBatch
from bulkhead.gpu.runner.staging import overwrite, stage, upload
from bulkhead.kernels import support
from bulkhead.kernels.types import Pieces, Sequences
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.model import AttentionSpec

if TYPE_CHECKING:
    from bulkhead.kernels.flashinfer import ExpandedPrefill, PagedLatents, PagedPrefill


class FlashInferBackend(TritonBackend):
    """Runs FlashInfer's kernels for prefill and for latents where they apply, else Triton's.

    FlashInfer schedules on the host, so its part needs the upper bounds to be exact. Those of
    prefills are; `support.MLA` keeps it from decodes where theirs may not be. Nor can a prefill
    graph use it, since its launches differ from one plan to the next.

    FlashInfer is imported by the first step that needs it, since no fork server can do that. The
    import takes seconds, so a hurried executor prefills on Triton meanwhile.
    """

    def __init__(
        self, config: DeviceConfig, rows: InputBatch, spec: AttentionSpec, cache_group: int
    ) -> None:
        super().__init__(config, rows, spec, cache_group)
        wanted = support.AttentionConfig(
            head_shapes=[spec.heads],
            limits=config.limits,
            dtype=config.executor.dtype,
            fp8_kv=config.executor.fp8_kv,
            capability=torch.cuda.get_device_capability(),
        )
        self._assigned = support.assign(wanted, spec)
        if self._assigned.decode == "MLA":
            self._page_list = rows.tables.pages.new_empty(rows.tables.pages.numel())

    @cached_property
    def _prefill(self) -> "PagedPrefill":
        from bulkhead.kernels.flashinfer import PagedPrefill

        version: Literal["fa2", "fa3"] = "fa3" if self._assigned.prefill == "FA3" else "fa2"
        return PagedPrefill(self._heads, self._dtype, self._scale, self._limits.page_size, version)

    @cached_property
    def _latents(self) -> "PagedLatents | None":
        if self._assigned.decode != "MLA":
            return None
        from bulkhead.kernels.flashinfer import PagedLatents

        return PagedLatents(self._heads, self._dtype, self._scale, self._limits.page_size)

    @cached_property
    def _expanded(self) -> "ExpandedPrefill | None":
        if not self._heads.latent or self._assigned.prefill != "FA3":
            return None
        from bulkhead.kernels.flashinfer import ExpandedPrefill

        return ExpandedPrefill(self._heads, self._dtype, self._scale)

    def _plan_fill(self, batch: HostBatch, sequences: Sequences, *, prefills: bool) -> FillHeads:
        needs_triton = batch.bucket or self._is_bidirectional(batch)
        if needs_triton or not prefills or self._assigned.prefill == "Triton":
            return super()._plan_fill(batch, sequences, prefills=prefills)
        if self.hurried:  # as a prefill graph would, since only that variant has been compiled
            rows = self._limits.max_running_requests
            bucket = Bucket(self._limits.step_tokens, decodes=rows, prompts=rows, sequences=rows)
            return super()._plan_fill(attrs.evolve(batch, bucket=bucket), sequences, prefills=True)
        kernel = self._prefill
        rest, page_size = (
            page_lists.select(batch, slice(batch.decodes, None)),
            self._limits.page_size,
        )
        chunk = self._spec.local.tokens if self._spec.local else None
        lists = page_lists.list_pages(rest, self._host_pages, page_size, chunk)
        kernel.plan(
            self._stage(lists.query_offsets),
            self._stage(lists.page_offsets),
            upload(lists.pages, self._device),
            self._stage((lists.key_counts - 1) % page_size + 1),
        )
        first = int(batch.counts[: batch.decodes].sum())

        def fill(out: Tensor, queries: Tensor, kv: LayerKV, sinks: Tensor | None) -> None:
            keys, values = kv.planes
            kernel.run(out[first:], queries[first:], keys, values, sinks)

        return fill

    def _plan_absorbed(self, batch: HostBatch, sequences: Sequences) -> AttendAbsorbed:
        if self._latents is None:
            return super()._plan_absorbed(batch, sequences)
        lists = page_lists.list_pages(batch, self._host_pages, self._limits.page_size)
        self._latents.plan(
            self._stage(lists.query_offsets),
            self._stage(lists.page_offsets),
            overwrite(self._page_list, lists.pages),
            self._stage(lists.key_counts),
        )
        return self._latents.run

    def _plan_pieces(self, pieces: Pieces, *, cached: bool) -> AttendPieces:
        # A plan for each slice would take memory in proportion to the prefix.
        if cached or self._expanded is None:
            return super()._plan_pieces(pieces, cached=cached)
        counts = np.array([piece.queries for piece in pieces.host])
        self._expanded.plan(self._stage(page_lists.offsets_of(counts)))
        return self._expanded.run

    def _stage(self, array: NDArray[np.integer]) -> Tensor:
        return stage(array, self._device)
