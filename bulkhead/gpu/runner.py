"""Runs steps on one device, without ever waiting for it."""

from collections.abc import Callable

import attrs
import numpy as np
import torch
from torch import Tensor

from bulkhead.gpu.attention import make_backend
from bulkhead.gpu.batch import Batch, Model
from bulkhead.gpu.graphs import Graphs, graph_sizes
from bulkhead.gpu.pool import KVPool, LayerKV
from bulkhead.gpu.rows import HostBatch, Rows
from bulkhead.gpu.sampler.edits import Biases, Masks, Penalties
from bulkhead.gpu.sampler.scores import PendingScores, Scorer
from bulkhead.gpu.staging import Download, overwrite, upload
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.tables import Sequences
from bulkhead.messages.base import Packed
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.layout import window_tokens
from bulkhead.messages.steps import RESERVED_PAGE, Step, StepFinished, Transfer, Verify

LayerHook = Callable[[int], None]
"""Called just before a layer touches its KV."""


@attrs.frozen
class Forward:
    """A step between its two halves. There is time here to compute grammar masks."""

    batch: HostBatch
    sequences: Sequences
    logits: Tensor
    """They have no columns on a stage before the last."""
    scores: list[PendingScores]


@attrs.frozen
class Drawn:
    """A step's results, on their way to the host."""

    tokens: Download
    scores: list[PendingScores]

    def wait(self, number: int) -> StepFinished:
        scored = [each for table in self.scores for each in table.wait()]
        return StepFinished(number, self.tokens.wait(), scored)


class Runner:
    def __init__(
        self, config: DeviceConfig, model: Model, kernels: Kernels, pools: list[KVPool]
    ) -> None:
        self.model = model
        self.pools = pools
        self.draws = config.shard.last
        self._config, self._kernels, self._device = config, kernels, pools[0].words.device
        window = window_tokens(config.model)
        self._rows = Rows(config.limits, config.model.vocab_size, self._device, window)
        self.backend = make_backend(config, self._rows)
        self._graphs = Graphs()
        self._edits = Penalties(self._rows.tables), Biases()
        self._scorer = Scorer(self._rows.tables)
        self._row_buffer = pools[0].checksums.new_zeros(config.limits.rows)
        self._offset_buffer = pools[0].checksums.new_zeros(config.limits.rows + 1)

    def check(self, step: Step) -> HostBatch:
        """Raises `BadBatch`, or brings the row tables up to date. `forward` must follow."""
        page_size = self._config.limits.page_size
        batch = self._rows.apply(step, *(pool.slots // page_size for pool in self.pools))
        for admission in step.admissions if self.draws else ():
            for feature in *self._edits, self._scorer:
                feature.admit(admission)
        return batch

    def forward(self, batch: HostBatch, before_layer: LayerHook | None = None) -> Forward:
        size = len(batch.rows)
        only_decodes = batch.decodes == size and not self._scorer.prompt_spans(batch)
        if only_decodes and not before_layer and (graph_size := self._graphs.size_for(size)):
            self._plan(self._rows.padded(batch, graph_size))
            return Forward(
                batch, self._sequences(batch), self._graphs.replay(graph_size)[:size], []
            )
        hidden, sequences = self._plan(batch)(before_layer), self._sequences(batch)
        scores = self._scorer.score_prompts(batch, hidden, self.model.head)
        logits = self._head(hidden.index_select(0, sequences.offsets[1:] - 1))
        return Forward(batch, sequences, logits, scores)

    def sample(self, forward: Forward, masks: Masks | None = None) -> Drawn:
        """Draws a token for each row, and leaves it on the device as the next step's input."""
        batch, logits, tables = forward.batch, forward.logits, self._rows.tables
        if not self.draws:  # the next step's inputs replace these zeros
            self._kernels.append(
                tables, forward.sequences, torch.zeros_like(forward.sequences.rows)
            )
            return Drawn(Download.start(tables.lengths[:0]), [])
        edits = [edit for edit in self._edits if edit.rows.among(batch)]
        if edits or masks:
            logits = logits.to(torch.float32, copy=True)
        for edit in edits:
            edit.apply(logits, batch)
        if masks:
            masks.apply(logits)
        drawn = self._kernels.draw(logits, tables, forward.sequences)
        self._kernels.append(tables, forward.sequences, drawn)
        scores = self._scorer.score_outputs(batch, forward.logits, drawn)
        return Drawn(Download.start(drawn), forward.scores + scores)

    def verify(self, request: Verify | Transfer) -> Callable[[], Packed]:
        """Queues a check that each slot holds what the scheduler believes.

        What is returned waits for the pages in which one does not.
        """
        page_size = self._config.limits.page_size

        def uploaded(packed: bytes) -> Tensor:
            return upload(np.frombuffer(packed, np.int32).copy(), self._device)

        tokens, starts = uploaded(request.tokens), uploaded(request.positions)
        bad = torch.zeros_like(starts, dtype=torch.bool)
        within = torch.arange(page_size, dtype=torch.int32, device=self._device)
        positions = (starts[:, None] + within).flatten()
        for pool, packed in zip(self.pools, (request.pages, request.window_pages), strict=False):
            if packed:
                pages = uploaded(packed)
                slots = (pages[:, None].long() * page_size + within).flatten()
                found = self._kernels.checksum(pool.words, slots, tokens, positions)
                wrong = (found != pool.checksums[slots]) & (tokens >= 0)
                bad |= wrong.view(-1, page_size).any(dim=1) & (pages != RESERVED_PAGE)
        verdicts = Download.start(bad)
        return lambda: np.frombuffer(request.pages, np.int32)[verdicts.array()].tobytes()

    def capture_graphs(self, pools: list[KVPool]) -> None:
        """Moves to `pools` without touching them, so a standby can have them read-only."""
        sizes = graph_sizes(self._config.executor.graph_rows)
        none = np.zeros(0, np.int64)
        nobody = HostBatch(none, none, none)

        def plan(size: int) -> Callable[[], Tensor]:
            hidden = self._plan(self._rows.padded(nobody, size))
            return lambda: self._head(hidden(None))

        # Libraries choose and load their kernels on first use, which a capture cannot include.
        for size in sizes:
            logits = plan(size)()
        self.pools = pools
        if sizes:
            self._graphs.capture(sizes, plan, out=logits)

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.head(hidden) if self.draws else hidden[:, :0]

    def _plan(self, batch: HostBatch) -> Callable[[LayerHook | None], Tensor]:
        """Uploads the batch. What is left, and returned, is device work that a graph can hold."""
        overwrite(self._row_buffer, batch.rows.astype(np.int32))
        overwrite(self._offset_buffer[1:], batch.counts.cumsum(dtype=np.int32))
        sequences, kernels, pools = self._sequences(batch), self._kernels, self.pools
        attend = self.backend.plan(batch, sequences)

        def forward(before_layer: LayerHook | None) -> Tensor:
            ids, positions, main_slots = kernels.locate(self._rows.tables, sequences)
            written = [(pools[0], main_slots)]
            for pool in pools[1:]:
                written.append((pool, kernels.locate(self._rows.window_tables, sequences)[2]))

            def kv(layer: int) -> LayerKV:
                if before_layer:
                    before_layer(layer)
                pool, slots = written[0 if layer in pools[0].layers else 1]
                return LayerKV(layer, pool.layers[layer], slots)

            hidden: Tensor = self.model(Batch(ids, positions, kv, attend))
            for pool, slots in written:
                sums = kernels.checksum(pool.words, slots, ids, positions)
                pool.checksums.scatter_(0, slots, sums)
            return hidden

        return forward

    def _sequences(self, batch: HostBatch) -> Sequences:
        size = len(batch.rows)
        return Sequences(
            self._row_buffer[:size],
            self._offset_buffer[: size + 1],
            token_count=int(batch.counts.sum()),
            longest=int(batch.counts.max()),
        )
