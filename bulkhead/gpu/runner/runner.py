"""Runs steps on one device, without ever waiting for it.

A step has three parts. The drafter writes its proposals into the token table, after each drafted
row's last token. The model runs over whatever the table holds. The sampler samples a token from
each vector of logits, and advances each row for as long as the samples equal its draft.

A graph pads its batch, so it sends tensors of other sizes between ranks than an eager pass would.
The choice between the two must therefore follow from the steps alone. That is why every rank keeps
every row's sampling settings, even a rank that does not sample.
"""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial

import attrs
import numpy as np
import torch
from torch import Tensor

from bulkhead.gpu import speculation
from bulkhead.gpu.attention import Attend, make_backend
from bulkhead.gpu.layers.decoder import Decoder
from bulkhead.gpu.layers.forward_batch import ForwardBatch, ImageFeatures, Model
from bulkhead.gpu.lora.batch import LoraBatch
from bulkhead.gpu.memory.kv_pool import KVPool, LayerKV
from bulkhead.gpu.runner.batch_metadata import BatchMetadata, BatchMetadataBuilder
from bulkhead.gpu.runner.checks import Bucket, HostBatch, ints, require
from bulkhead.gpu.runner.graphs import (
    CapturedStep,
    DecodeGraphs,
    GraphCapturer,
    GraphShape,
    PrefillGraphs,
    Work,
)
from bulkhead.gpu.runner.images import FeatureCache, RopeShifts
from bulkhead.gpu.runner.input_batch import InputBatch
from bulkhead.gpu.runner.pooling import WholeInputs
from bulkhead.gpu.runner.recurrent import plan_recurrence, recurrence_buffer
from bulkhead.gpu.runner.routed_experts import ExpertRecorder
from bulkhead.gpu.runner.row_images import RowImages
from bulkhead.gpu.runner.staging import DeviceTimer, Download, upload
from bulkhead.gpu.sampler.edits import Masks
from bulkhead.gpu.sampler.logprobs import PendingLogprobs
from bulkhead.gpu.sampler.output import SamplerOutput
from bulkhead.gpu.sampler.sampler import Sampler
from bulkhead.gpu.speculation.drafter import Propose
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.edits import Edited
from bulkhead.kernels.recurrent import RecurrentStep
from bulkhead.kernels.types import LogitsIndices
from bulkhead.messages.base import Packed
from bulkhead.messages.cache_spec import cache_groups, layer_groups, state_groups
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.steps import RESERVED_PAGE, Step, Transfer, Verify

LayerHook = Callable[[int], None]
"""Is called with a layer's number, just before that layer touches its KV."""

Hurried = Callable[[], bool]
"""Says between two parts of a warm-up whether to leave out the rest. All ranks get one answer."""


def never() -> bool:
    return False


_NO_ROWS = HostBatch(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64))


@attrs.frozen
class ForwardOutput:
    """A step that has been launched but not sampled. Grammar masks are built meanwhile."""

    batch: HostBatch
    logits_indices: LogitsIndices
    logits: Tensor
    """Padding may follow the batch's logits. A stage before the last has no columns."""
    drafts: Download | None
    """The input tokens of the drafted rows, if any of those rows has a grammar."""
    logprobs: list[PendingLogprobs]
    captured: CapturedStep | None
    """The graphs of a step that has only decodes."""
    timer: DeviceTimer | None
    graphed: bool


@attrs.frozen
class _Plan:
    """The result of the host's work for a step. A graph can capture everything after it."""

    metadata: BatchMetadata
    draft: Work | None
    attend: Attend
    recurrent: RecurrentStep | None


class ModelRunner:
    def __init__(
        self, config: DeviceConfig, model: Model, kernels: Kernels, pools: list[KVPool]
    ) -> None:
        self.model = model
        self.pools = pools
        self.samples = config.shard.last
        self._config, self._kernels, self._device = config, kernels, pools[0].words.device
        scales = getattr(model, "kv_scales", None)
        self._kv_scales = dict(zip(scales.layers, scales.weight, strict=True)) if scales else {}
        self._last_layer = config.model.num_hidden_layers - 1
        groups, self._group_of = cache_groups(config), layer_groups(config)
        self._kv_groups = len(groups) - len(state_groups(config))
        """How many of the pools, from the first, hold KV."""
        self._input_batch = InputBatch(config.limits, config.model.vocab_size, self._device, groups)
        self._lengths = self._input_batch.lengths
        self.backend = make_backend(config, self._input_batch)
        self.drafter = speculation.make_drafter(config, model, kernels, self._input_batch)
        self._sampler = Sampler(config, kernels, self._input_batch.tables)
        self._metadata = BatchMetadataBuilder(config.limits, self._device)
        self._graphs, self._prefill_graphs = DecodeGraphs(config), PrefillGraphs(config)
        buckets = self._prefill_graphs.buckets
        self._recurrence_buffer = recurrence_buffer(config, buckets, self._device)
        self.uncaptured: deque[GraphShape] = deque()
        """The graphs that `capture_graphs` has left for `capture_between_steps`."""
        self._logits_buffer: Tensor | None = None
        """The output of every decode graph."""
        self.lora = LoraBatch(config, model, kernels, self._device) if config.lora else None
        self._whole_inputs = None
        if config.model.needs_whole_inputs:
            self._whole_inputs = WholeInputs(config.limits, self._device)
        self._row_images = RowImages(config)
        self.features = FeatureCache(config, model.vision) if hasattr(model, "vision") else None
        self._rope_shifts = None
        if (vision := config.model.vision) and vision.mrope_section:
            assert isinstance(model, Decoder)
            self._rope_shifts = RopeShifts(config, vision.mrope_section, model.rope.frequencies)
        self._experts = None
        if config.executor.routed_experts:
            assert isinstance(model, Decoder)
            self._experts = ExpertRecorder(config, model, self._input_batch)

    def check(self, step: Step) -> HostBatch:
        """Raises `BadBatch`, or updates the row tables. `forward` must be called next."""
        require(not step.drafted or bool(self.drafter), "a step drafts, and there is no drafter")
        batch = self._input_batch.apply(step, [pool.pages for pool in self.pools])
        if step.admissions:
            self._sampler.admit(step.admissions)
            self._row_images.admit(step.admissions)
            if self._experts:
                self._experts.admit(step.admissions)
        if self.lora:
            self.lora.admit(step)
        if self._whole_inputs:
            self._whole_inputs.apply(step.admissions, batch)
        images, shifts = self._row_images, self._rope_shifts
        if shifts and images.in_use:
            shifts.write(images.rope_shifts(batch))
        elif shifts:
            shifts.clear()
        return images.locate(batch) if images.in_use else batch

    def forward(self, batch: HostBatch, before_layer: LayerHook | None = None) -> ForwardOutput:
        timer = DeviceTimer(self._device) if self.drafter else None
        logprobs = self._sampler.logprobs
        prompt_logprobs = bool(logprobs.prompt_spans(batch))
        eager = before_layer or batch.image_spans
        if not (eager or prompt_logprobs) and (shape := self._graphs.shape_for(batch)):
            indices = self._plan(self._input_batch.padded(batch, *shape)).metadata.logits_indices
            graphs = self._graphs.captured[shape]
            drafts, logits = self._start_drafts(batch, graphs.draft), graphs.forward()
            return ForwardOutput(batch, indices, logits, drafts, [], graphs, timer, graphed=True)
        graph = None
        if bucket := None if eager else self._prefill_graphs.bucket_for(batch):
            drafts = self._start_drafts(batch, self._plan_draft_alone(batch.draft_batch))
            plan = self._plan(self._input_batch.filled(batch, bucket))
            graph = self._prefill_graphs.captured[bucket]
            hidden = graph() if graph else self._run_model(plan, all_states=True)
        else:
            spans = batch.image_spans
            images = self.features.gather(spans) if self.features and spans else None
            plan, all_states = self._plan(batch), prompt_logprobs or bool(self._whole_inputs)
            drafts = self._start_drafts(batch, plan.draft)
            hidden = self._run_model(plan, before_layer, images, all_states=all_states)
        pending = logprobs.of_prompts(batch, hidden, self.model.head) if self.samples else []
        logits, indices = self._head(hidden, plan.metadata), plan.metadata.logits_indices
        return ForwardOutput(batch, indices, logits, drafts, pending, None, timer, bool(graph))

    def sample(self, forward: ForwardOutput, masks: Masks | None = None) -> SamplerOutput:
        batch, logits, pending = forward.batch, forward.logits, forward.logprobs
        sampled, edited = self._sample_tokens(forward, masks)
        if self.samples:
            pending = pending + self._sampler.logprobs.of_outputs(batch, logits, edited, sampled)
        report_runs = None
        if batch.drafted:
            report_runs = self._lengths.expect(batch.draft_batch)
        if forward.timer:
            forward.timer.stop()
        tokens = Download.start(sampled[: batch.logits_offsets[-1]])
        pools = self.samples and self._config.model.pooling
        pooled = Download.start(logits[: len(batch.rows)]) if pools else None
        experts = self._experts.report(batch, self.pools) if self._experts else dict
        return SamplerOutput(batch, tokens, pending, report_runs, forward.timer, pooled, experts)

    def verify(self, request: Verify | Transfer) -> Callable[[], Packed]:
        """Queues `find_damage`, and names the bad pages by their numbers in the first group."""
        bad_indices, pages = self.find_damage(request), np.frombuffer(request.pages[0], np.int32)
        return lambda: pages[ints(bad_indices())].tobytes()

    def find_damage(self, request: Verify | Transfer) -> Callable[[], Packed]:
        """Queues a check that each KV slot holds what the scheduler believes it does.

        Returns a function that waits for the result: the index of each page that has a bad slot.
        """
        page_size = self._config.limits.page_size

        def uploaded(packed: bytes) -> Tensor:
            return upload(np.frombuffer(packed, np.int32).copy(), self._device)

        tokens, starts = uploaded(request.tokens).view(-1, page_size), uploaded(request.positions)
        bad = torch.zeros_like(starts, dtype=torch.bool)
        for group, packed in enumerate(request.pages):
            if len(held := np.flatnonzero((pages := ints(packed)) != RESERVED_PAGE)):
                at, own = upload(np.stack([held, pages[held]]), self._device)
                bad[at] |= self._damaged(group, own, tokens[at], starts[at])
        verdicts = Download.start(bad)
        return lambda: np.flatnonzero(verdicts.array()).astype(np.int32).tobytes()

    def run_graph_shapes(self, hurried: Hurried = never) -> None:
        """Runs every graph's shape eagerly, unless `hurried` becomes true.

        Libraries load their kernels on first use, which must not happen during a capture.
        """
        shapes: list[GraphShape] = [*self._prefill_graphs.buckets, *reversed(self._graphs.shapes)]
        for shape in shapes:
            if hurried():
                break
            self._run_padding(shape)

    def capture_graphs(self, pools: list[KVPool], hurried: Hurried = never) -> None:
        """Switches to `pools` without writing to them, so a standby can map them read-only.

        Once `hurried` is true it must stay so, and the remaining graphs are left `uncaptured`.
        """
        self.run_graph_shapes(hurried)
        self.pools = pools
        if self._config.executor.cuda_graph_max_bs:
            self._prefill_graphs.captured = dict.fromkeys(buckets := self._prefill_graphs.buckets)
            decodes = self._graphs
            order: list[GraphShape] = [*decodes.covering, *reversed(buckets), *decodes.shapes]
            self.uncaptured += dict.fromkeys(order)
        while self.uncaptured and not hurried():
            self._capture_next()

    @property
    def decodes_have_graphs(self) -> bool:
        return all(shape in self._graphs.captured for shape in self._graphs.covering)

    def capture_between_steps(self) -> None:
        """Captures one more graph. Like a step's padding, that writes only to the reserved page."""
        self._run_padding(self.uncaptured[0], edits=self.samples)
        self._capture_next()

    def _run_padding(self, shape: GraphShape, *, edits: bool = False) -> None:
        if isinstance(shape, Bucket):
            self._plan_bucket(shape)()
            return
        plan = self._plan_padding(shape)
        if plan.draft:
            plan.draft()
        logits = self._head(self._run_model(plan), plan.metadata)
        sampler, indices = self._sampler, plan.metadata.logits_indices
        sampler.sample(logits, indices)
        if edits:
            sampler.edits.set_masks(None)
            sampler.sample(logits, indices, sampler.edit(logits, indices))
        if shape == self._graphs.shapes[0]:
            self._logits_buffer = logits

    @cached_property
    def _capturer(self) -> GraphCapturer:
        return GraphCapturer()

    def _capture_next(self) -> None:
        if isinstance(shape := self.uncaptured.popleft(), Bucket):
            self._prefill_graphs.captured[shape] = self._capturer.capture(self._plan_bucket(shape))
        else:
            self._graphs.captured[shape] = self._capture(self._plan_padding(shape))

    def _plan_padding(self, shape: tuple[int, int]) -> _Plan:
        return self._plan(self._input_batch.padded(_NO_ROWS, *shape))

    def _plan_bucket(self, bucket: Bucket) -> Work:
        plan = self._plan(self._input_batch.filled(_NO_ROWS, bucket))
        return partial(self._run_model, plan, all_states=True)

    def _plan_draft_alone(self, drafts: HostBatch) -> Work | None:
        """Borrows the drafter's graph from a decode step. It must run before the next plan."""
        if not drafts.drafted:
            return None
        if shape := self._graphs.shape_for(drafts):
            self._plan(self._input_batch.padded(drafts, *shape))
            return self._graphs.captured[shape].draft
        return self._plan(drafts).draft

    def _capture(self, plan: _Plan) -> CapturedStep:
        assert self._logits_buffer is not None, "the largest shape is run and captured first"
        capturer, metadata = self._capturer, plan.metadata
        out = self._logits_buffer[: metadata.sequences.token_count]
        sampler, indices = self._sampler, metadata.logits_indices

        def edit_and_sample() -> Tensor:
            return sampler.sample(out, indices, sampler.edit(out, indices))

        return CapturedStep(
            capturer.capture(plan.draft) if plan.draft else None,
            capturer.capture(lambda: out.copy_(self._head(self._run_model(plan), metadata))),
            capturer.capture(lambda: sampler.sample(out, indices)),
            capturer.capture(edit_and_sample) if self.samples else None,
        )

    def _plan(self, batch: HostBatch) -> _Plan:
        metadata, draft = self._metadata.upload(batch), None
        if self.lora:
            self.lora.plan(batch)
        if self.drafter and batch.drafted and not batch.bucket:
            propose = self.drafter.plan(batch.draft_batch, metadata.draft_sequences)
            draft = partial(self._draft, propose, metadata)
        sequences, recurrent = metadata.sequences, None
        if self._kv_groups < len(self.pools):
            itemsize, buffer = self._config.executor.itemsize, self._recurrence_buffer
            recurrent = plan_recurrence(self._input_batch, batch, sequences, itemsize, buffer)
        return _Plan(metadata, draft, self.backend.plan(batch, sequences), recurrent)

    def _start_drafts(self, batch: HostBatch, draft: Work | None) -> Download | None:
        if draft is None:
            return None
        tokens = draft()
        return Download.start(tokens) if self._sampler.grammars.among(batch.draft_batch) else None

    def _draft(self, propose: Propose, metadata: BatchMetadata) -> Tensor:
        """Writes the drafts into the token table. A drafted row has no load to wait for."""
        tables, indices = self._input_batch.tables, metadata.logits_indices
        ids, positions, slots = self._kernels.locate(tables, metadata.draft_sequences)

        def kv(layer: int) -> LayerKV:  # all full-attention groups have the same slots
            return LayerKV(layer, self.pools[self._group_of[layer]].layers[layer], slots)

        proposed = propose(ids, positions, kv)
        proposed = proposed.int().clamp(0, self._config.model.vocab_size - 1)
        tokens = torch.where(indices.ahead[: len(ids)] > 1, proposed, ids)
        tables.tokens[indices.rows[: len(ids)], positions] = tokens
        return tokens

    def _run_model(
        self,
        plan: _Plan,
        before_layer: LayerHook | None = None,
        images: ImageFeatures | None = None,
        *,
        all_states: bool = False,
    ) -> Tensor:
        """Returns the final hidden states of the tokens that need logits, or of all tokens."""
        kernels, pools, sequences = self._kernels, self.pools, plan.metadata.sequences
        located = [kernels.locate(tables, sequences) for tables in self._input_batch.group_tables]
        ids, positions, _ = located[0]
        written = [(pool, slots) for pool, (_, _, slots) in zip(pools, located, strict=True)]

        def kv(layer: int) -> LayerKV:
            if before_layer:
                before_layer(layer)
            pool, slots = written[self._group_of[layer]]
            return LayerKV(layer, pool.layers[layer], slots, self._kv_scales.get(layer))

        def state(layer: int) -> tuple[Tensor, Tensor]:
            if before_layer:
                before_layer(layer)
            snapshots, entries = pools[self._kv_groups :]
            return snapshots.layers[layer][0], entries.layers[layer][0]

        aux_layers = self.drafter.aux_layers if self.drafter else ()
        needed = plan.metadata.logits_tokens
        keep_all = all_states or len(needed) == len(ids) or self._last_layer in aux_layers
        wanted = None if keep_all or self._experts else needed
        features = dict.fromkeys(aux_layers)
        shifts = self._rope_shifts.buffer[: len(ids)] if self._rope_shifts else None
        types = self._whole_inputs.token_types[: len(ids)] if self._whole_inputs else None
        batch = ForwardBatch(
            ids, positions, kv, plan.attend, features, wanted, plan.recurrent, state,
            images=images, rope_shifts=shifts, token_types=types,
        )  # fmt: skip
        with self._experts.recording(kv) if self._experts else nullcontext():
            hidden: Tensor = self.model(batch)
        if self.drafter:
            self.drafter.observe(batch, sequences)
        if before_layer:  # checksums and a draft model's layers load with the stage's last layer
            before_layer(self._config.shard.end_layer - 1)
        for pool, slots in written[: self._kv_groups]:
            sums = kernels.checksum(pool.words, slots, ids, positions)
            pool.checksums.scatter_(0, slots, sums)
        for pool, slots in written[self._kv_groups :]:
            self._state_checksums(pool, slots, ids, positions, pool.checksums)
        return hidden

    def _damaged(self, group: int, pages: Tensor, tokens: Tensor, starts: Tensor) -> Tensor:
        """Whether each page has a slot that fails its checksum. `tokens` is [pages, page size]."""
        pool, page_size = self.pools[group], tokens.shape[1]
        within = torch.arange(page_size, dtype=torch.int32, device=self._device)
        slots = (pages[:, None] * page_size + within).flatten()
        located = slots, tokens.flatten(), (starts[:, None] + within).flatten()
        if group < self._kv_groups:
            wrong = self._kernels.checksum(pool.words, *located) != pool.checksums[slots]
            return (wrong.view_as(tokens) & (tokens >= 0)).any(dim=1)
        recorded = pool.checksums.clone()  # steps on another stream may write to other slots
        self._state_checksums(pool, *located, found := recorded.clone())
        return (found != recorded).view(pool.pages, -1).any(dim=1)[pages]

    def _state_checksums(
        self, pool: KVPool, slots: Tensor, tokens: Tensor, positions: Tensor, into: Tensor
    ) -> None:
        page_size = self._config.limits.page_size
        span = page_size // pool.page_slots
        self._kernels.record_checksums(into, pool.words, slots, tokens, positions, page_size, span)

    def _head(self, hidden: Tensor, metadata: BatchMetadata) -> Tensor:
        """Returns logits, or the embeddings or scores of a model that does not generate."""
        wanted = len(metadata.logits_tokens)
        if not self.samples:
            return hidden[:wanted, :0]
        if wanted < len(hidden) and not self._whole_inputs:
            hidden = hidden.index_select(0, metadata.logits_tokens)
        if not self._config.model.pooling:
            return self.model.head(hidden)
        pooled: Tensor = self.model.pooling(hidden, metadata.sequences.offsets[: wanted + 1])
        return pooled

    def _sample_tokens(
        self, forward: ForwardOutput, masks: Masks | None
    ) -> tuple[Tensor, Edited | None]:
        """Also returns the edited logits, unless only a graph has seen them."""
        sampler, graphs, batch = self._sampler, forward.captured, forward.batch
        logits, indices = forward.logits, forward.logits_indices
        if not (self.samples and (masks or sampler.edits.among(batch, self._lengths.lower))):
            return graphs.sample() if graphs else sampler.sample(logits, indices), None
        sampler.edits.set_masks(masks)
        if graphs and graphs.edit_and_sample and not sampler.logprobs.reads_edits(batch):
            return graphs.edit_and_sample(), None
        edited = sampler.edit(logits, indices)
        return sampler.sample(logits, indices, edited), edited
