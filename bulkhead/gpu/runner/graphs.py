"""Steps as CUDA graphs: decodes for each of a few batch sizes, and prefills for a few token counts.

A decode graph holds the whole step. A prefill graph holds the model's layers, for any mix of
decodes, drafts and prompts that fits its bucket. The head and the sampler then run eagerly, on
just the rows that there are, and are launched while the device is still busy with the layers.
"""

import bisect
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import attrs
import torch
from torch import Tensor

from bulkhead.gpu.runner.checks import Bucket, HostBatch
from bulkhead.messages.config import DeviceConfig

Work: TypeAlias = Callable[[], Tensor]
"""Launches kernels without waiting for the device, and returns their output."""

GraphShape: TypeAlias = Bucket | tuple[int, int]
"""A prefill graph's bucket, or a decode graph's batch size and tokens per row."""

MAX_PROMPTS = 8
"""A prefill graph launches some work for each prompt that it could hold."""

MAX_PAIRS = 1 << 22
"""With more pairs of a query and a key, a step hides its launches, and FlashInfer is faster."""

_CAPTURING = threading.Lock()


def graph_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return _up_to(sizes, largest)


def draft_graph_sizes(largest: int) -> list[int]:
    """Steps with drafts get fewer graphs, since each one also captures the draft model."""
    return _up_to([1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128], largest)


def prefill_graph_sizes(largest: int) -> list[int]:
    """Padding is cheap while reading the weights takes longer, and within a GEMM's last tile."""
    return _up_to([32, 64, *range(128, 1024, 128), *range(1024, largest, 256)], largest)


def _up_to(sizes: list[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest] if largest else []


@attrs.frozen
class CapturedStep:
    """A step as a few graphs, between which the host may do work of its own.

    All graphs share one memory pool, so a graph's output must be read before the next replay.
    """

    draft: Work | None
    forward: Work
    """The logits that this returns stay valid until the next forward pass."""
    sample: Work
    edit_and_sample: Work | None
    """Takes the place of `sample` if a row has a penalty, a bias or a mask."""


class DecodeGraphs:
    """A graph serves a batch whose rows all compute one token, or all have a full draft."""

    def __init__(self, config: DeviceConfig) -> None:
        limits = config.limits
        largest = 0 if config.model.pooling else config.executor.cuda_graph_max_bs
        self._sizes = {1: graph_sizes(largest)}
        if 1 < config.num_draft_tokens <= limits.context_length:
            most = min(largest, limits.decode_tokens // config.num_draft_tokens)
            self._sizes[config.num_draft_tokens] = draft_graph_sizes(most)
        self.captured: dict[tuple[int, int], CapturedStep] = {}
        """The graphs, by (batch size, tokens per row)."""

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The shapes to capture, largest first, so that the others fit in its memory."""
        shapes = [(size, count) for count, sizes in self._sizes.items() for size in sizes]
        return sorted(shapes, key=lambda shape: -shape[0] * shape[1])

    @property
    def covering(self) -> list[tuple[int, int]]:
        """The largest shape of each kind. With padding, they serve all that any graph does."""
        return [(size, count) for size, count in self.shapes if size == self._sizes[count][-1]]

    def shape_for(self, batch: HostBatch) -> tuple[int, int] | None:
        """The shape of the smallest captured graph that can run the batch, if there is one."""
        if not self.captured:
            return None
        count, rows = int(batch.counts[0]), len(batch.rows)
        if batch.drafted != (rows if count > 1 else 0) or (batch.counts != count).any():
            return None
        sizes = self._sizes.get(count, [])
        fitting = ((size, count) for size in sizes[bisect.bisect_left(sizes, rows) :])
        return next((shape for shape in fitting if shape in self.captured), None)


class PrefillGraphs:
    """A graph serves any batch of up to its number of tokens, unless it has too many sequences."""

    def __init__(self, config: DeviceConfig) -> None:
        executor, limits = config.executor, config.limits
        # The padding is one prompt, which must fit in a row's tables.
        largest = min(executor.cuda_graph_max_tokens, limits.step_tokens, limits.context_length)
        self.buckets: list[Bucket] = []
        for tokens in prefill_graph_sizes(largest):
            decodes = min(tokens, executor.cuda_graph_max_bs)
            sequences = min(decodes + MAX_PROMPTS, limits.max_running_requests)
            self.buckets.append(Bucket(tokens, decodes + 1, MAX_PROMPTS + 1, sequences + 1))
        self.captured: dict[Bucket, Work | None] = {}
        """Each graph returns the final hidden states of all its tokens. Until it has been captured,
        its steps are padded all the same, and so need no other kernels than it does."""

    def bucket_for(self, batch: HostBatch) -> Bucket | None:
        """The smallest that can run the batch. No length that drafts leave uncertain is read."""
        if not self.captured:
            return None
        tokens, decodes = int(batch.counts.sum()), batch.decodes
        bucket = next((each for each in self.buckets if tokens <= each.tokens), None)
        counts, ends = batch.counts[decodes:], batch.length_upper_bounds[decodes:]
        if bucket is None or decodes >= bucket.decodes or len(counts) >= bucket.prompts:
            return None
        return bucket if (counts * (counts > 1)) @ ends <= MAX_PAIRS else None


class GraphCapturer:
    def __init__(self) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Work) -> Work:
        """Captures `work` without running it. Each replay returns the same tensor."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with _CAPTURING, _without_collection(), torch.cuda.stream(self._stream):
            # Between steps, other threads wait for results and copy pages meanwhile.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            result = work()
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector could destroy an unreachable graph, and CUDA forbids that during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release_scratch() -> None:
    """Waits for the device and frees torch's cached memory. Any thread may call it.

    CUDA invalidates a capture if another thread waits for the whole device meanwhile.
    """
    with _CAPTURING:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
