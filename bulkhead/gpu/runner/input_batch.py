"""The device's row tables: each running request's tokens, pages and sampling settings."""

import copy
import hashlib
import itertools
import math
import struct
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np
import torch

from bulkhead.gpu.runner.checks import Bucket, HostBatch, Ints, StepChecker, ints
from bulkhead.gpu.runner.staging import upload
from bulkhead.kernels.types import RowTables
from bulkhead.messages.base import Packed, cdiv, count
from bulkhead.messages.cache_spec import CacheGroupSpec
from bulkhead.messages.config import Limits
from bulkhead.messages.steps import Admission, Step

_FLOATS = ("temperature", "top_p", "min_p")
_SCALARS = ("lengths", "admitted", "top_k", *_FLOATS)


class InputBatch:
    def __init__(
        self,
        limits: Limits,
        vocab_size: int,
        device: torch.device,
        groups: Sequence[CacheGroupSpec],
    ) -> None:
        self._limits = limits
        self._padding_row = limits.max_running_requests
        """This row is never admitted, so it stays at position 0 of the reserved page."""
        self._checker = StepChecker(limits, vocab_size, groups)
        self.lengths = self._checker.lengths
        self.host_pages = [table.pages for table in self._checker.page_tables]
        """The host's copy of each cache group's page table."""

        # The tables share one tensor, so that many small edits are a single scatter.
        rows = limits.max_running_requests + 1
        shapes: dict[str | int, tuple[int, ...]] = dict.fromkeys(_SCALARS, (rows,))
        shapes["keys"] = rows, 2
        shapes |= {group: table.shape for group, table in enumerate(self.host_pages)}
        shapes["tokens"] = rows, limits.context_length + 1
        sizes = [cdiv(math.prod(shape), 4) * 4 for shape in shapes.values()]
        self._starts = dict(zip(shapes, itertools.accumulate([0, *sizes]), strict=False))
        self._flat = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        views = {
            name: self._flat[self._starts[name] :][: math.prod(shape)].view(shape)
            for name, shape in shapes.items()
        }
        views |= {name: views[name].view(torch.float32) for name in _FLOATS}
        shared = {name: view for name, view in views.items() if isinstance(name, str)}
        self.tables = RowTables(**shared, pages=views[0], page_size=limits.page_size)
        """The tables, with the pages of the full-attention group."""
        self.group_tables = [attrs.evolve(self.tables, pages=views[n]) for n in range(len(groups))]
        """The tables with each group's pages. A page that no step reads may be another row's."""

    def apply(self, step: Step, pool_pages: Sequence[int]) -> HostBatch:
        """Checks the step, and queues its edits on the device."""
        batch, changes = self._checker.check(step, pool_pages)
        if step.admissions:
            self._admit(step.admissions)
        if changes:
            self._scatter(*((self._starts[name] + at, values) for name, at, values in changes))
        return batch

    def padded(self, batch: HostBatch, size: int, count: int = 1) -> HostBatch:
        """Pads the batch to `size` sequences. With a `count` above 1, all of them are drafted."""
        if size == len(batch.rows):
            return batch
        counts = np.full(size - len(batch.rows), count)
        return HostBatch(
            np.concatenate([batch.rows, np.full_like(counts, self._padding_row)]),
            np.concatenate([batch.counts, counts]),
            np.concatenate([batch.length_upper_bounds, counts]),
            size if count > 1 else 0,
        )

    def filled(self, batch: HostBatch, bucket: Bucket) -> HostBatch:
        """Pads the batch to the bucket's tokens, with one prompt in the reserved page."""
        columns = [batch.rows, batch.counts, batch.length_upper_bounds]
        if short := bucket.tokens - int(batch.counts.sum()):
            columns = list(map(np.append, columns, (self._padding_row, short, short)))
        rows, counts, ends = columns
        return HostBatch(rows, counts, ends, batch.drafted, bucket)

    def with_lengths(self, lengths: torch.Tensor) -> Self:
        """A view of the same tables with other lengths, which are the caller's to set."""
        view = copy.copy(self)
        view.group_tables = [attrs.evolve(tables, lengths=lengths) for tables in self.group_tables]
        view.tables = view.group_tables[0]
        return view

    def _scatter(self, *edits: tuple[Ints, Ints]) -> None:
        """Each edit is places in the flat tensor, and their values."""
        places, values = upload(np.concatenate(edits, axis=1), self._flat.device)
        self._flat[places] = values.int()

    def _admit(self, admissions: Sequence[Admission]) -> None:
        """One scatter has the fewest launches. Long rows are copied, which takes less memory."""
        runs = (run for admission in admissions for run in self._runs(admission))
        starts, packed = zip(*runs, strict=True)
        values, sizes = np.frombuffer(bytearray().join(packed), np.int32), [*map(count, packed)]
        edits = [self._settings(admissions)]
        if len(values) <= 2 * self._limits.step_tokens:
            shifts = np.subtract(starts, np.cumsum(sizes) - sizes).repeat(sizes)
            edits.append((shifts + np.arange(len(values)), values.astype(np.int64)))
        else:
            parts = upload(values, self._flat.device).split(sizes)
            for start, part in zip(starts, parts, strict=True):
                self._flat[start : start + len(part)] = part
        self._scatter(*edits)

    def _runs(self, admission: Admission) -> list[tuple[int, Packed]]:
        """The row's tokens and page tables, each with where it starts in the flat tensor."""
        row, limits, first = admission.row, self._limits, self._checker.first_read(admission)
        start = self._starts["tokens"] + row * (limits.context_length + 1) + first
        return [
            (start, admission.tokens[4 * first :]),
            *(
                (self._starts[group] + row * limits.row_pages, pages)
                for group, pages in enumerate(admission.pages)
            ),
        ]

    def _settings(self, admissions: Sequence[Admission]) -> tuple[Ints, Ints]:
        """The rows' scalars and random keys, as an edit for `_scatter`."""
        rows = np.array([admission.row for admission in admissions])[:, None]
        scalars = rows + [self._starts[name] for name in _SCALARS]
        places = np.hstack([scalars, self._starts["keys"] + 2 * rows + (0, 1)])
        return places.ravel(), ints(b"".join(map(_packed_settings, admissions)))


def _packed_settings(admission: Admission) -> bytes:
    sampling = admission.sampling
    scalars = struct.pack(
        "3i3f",
        *(admission.computed, count(admission.tokens), sampling.top_k),
        *(sampling.temperature, sampling.top_p, sampling.min_p),
    )
    key = hashlib.blake2b(struct.pack("<qq", sampling.seed, sampling.choice), digest_size=8)
    return scalars + key.digest()
