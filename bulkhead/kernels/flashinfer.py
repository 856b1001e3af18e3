"""FlashInfer's paged attention. Its reference is `reference.attention`."""

from typing import Literal

import flashinfer
import torch
from torch import Tensor

SCHEDULE_BYTES = 1 << 20
"""A decode graph's schedule takes a few dozen bytes a row; FlashInfer would set aside 8 MiB."""


def make_workspace(heads: tuple[int, int, int], graph_sequences: int) -> Tensor:
    """Room for the partial results of split contexts. Kernels on one stream may share it."""
    query_heads, kv_heads, dim = heads
    processors = torch.cuda.get_device_properties().multi_processor_count
    # FlashInfer splits into two tiles a processor, of up to 128 lines, and a graph always splits.
    group = query_heads // kv_heads
    decode_lines = (graph_sequences + 1) * ((16 if group <= 16 else 64) + group)
    lines = max((2 * processors // kv_heads + 1) * 128, decode_lines)
    return torch.zeros(query_heads * lines * (dim + 4) * 4, dtype=torch.uint8, device="cuda")


class PagedAttention:
    """Causal attention for 16-bit heads of 64, 128 or 256; every sequence has at least one key."""

    def __init__(
        self,
        scratch: Tensor,
        version: Literal["fa2", "fa3"],
        *,
        heads: tuple[int, int, int],
        page_size: int,
        dtype: torch.dtype,
        graph: tuple[int, Tensor] | None = None,
    ) -> None:
        """`heads` is (query heads, KV heads, dim); `graph`, (sequences, the buffer of page ids)."""
        self._heads, self._page_size, self._dtype = heads, page_size, dtype
        self._uploaded = torch.cuda.Event()
        if graph is None:
            self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch, backend=version)
            return
        sequences, pages = graph
        self._wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            scratch,
            backend=version,
            use_cuda_graph=True,
            qo_indptr_buf=pages.new_zeros(sequences + 1),
            paged_kv_indptr_buf=pages.new_zeros(sequences + 1),
            paged_kv_indices_buf=pages,
            paged_kv_last_page_len_buf=pages.new_zeros(sequences),
        )
        self._wrapper.reset_workspace_buffer(scratch, scratch.new_zeros(SCHEDULE_BYTES))

    def plan(
        self,
        query_offsets: Tensor,
        page_offsets: Tensor,
        pages: Tensor,
        last_page_lengths: Tensor,
        longest_query: int,
    ) -> None:
        """`pages` is on the device, and the others on the host; else FlashInfer synchronises."""
        # The schedule is uploaded from one pinned buffer, which the last plan may still need.
        self._uploaded.synchronize()
        self._wrapper.plan(
            query_offsets,
            page_offsets,
            pages,
            last_page_lengths,
            *self._heads,
            self._page_size,
            causal=True,
            q_data_type=self._dtype,
            max_token_per_sequence=longest_query,
        )
        self._uploaded.record()

    def run(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        paged = (-1, self._page_size, *keys.shape[1:])
        self._wrapper.run(queries, (keys.view(paged), values.view(paged)), out=out)
