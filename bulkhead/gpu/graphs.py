"""Decode steps as CUDA graphs, one for each of a few batch sizes."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor


def graph_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return [*(size for size in sizes if size < largest), largest] if largest else []


class Graphs:
    def __init__(self) -> None:
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._sizes: list[int] = []
        self._logits = torch.empty(0)

    def size_for(self, decodes: int) -> int | None:
        """The size of the smallest graph that holds them."""
        index = bisect.bisect_left(self._sizes, decodes)
        return self._sizes[index] if index < len(self._sizes) else None

    def capture(
        self, sizes: list[int], plan: Callable[[int], Callable[[], Tensor]], out: Tensor
    ) -> None:
        """Records, and does not run, the forward pass that `plan` returns for each size."""
        self._logits = out
        memory = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        for size in reversed(sizes):  # the smaller ones fit in the memory of the largest
            forward = plan(size)
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                graph.capture_begin(memory)
                out[:size] = forward()
                graph.capture_end()
        self._sizes = sizes

    def replay(self, size: int) -> Tensor:
        """The logits, which the next replay overwrites."""
        self._graphs[size].replay()
        return self._logits[:size]
