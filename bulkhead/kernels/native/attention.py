import torch
from torch import Tensor

from bulkhead.kernels.native.calls import address, kernels_in
from bulkhead.kernels.tables import RowTables, Sequences
from bulkhead.messages.model import LocalAttention


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    tables: RowTables,
    sequences: Sequences,
    local: LocalAttention | None,
    causal: bool,
    scale: float,
) -> Tensor:
    """`reference.attention.attend`, straight from the tables."""
    queries, dtype = queries.contiguous(), queries.dtype
    out, (_, heads, dim) = torch.empty_like(queries), queries.shape
    window = local.tokens if local and local.kind == "window" else 0
    chunk = local.tokens if local and local.kind == "chunk" else 0
    kernels_in(dtype).attend(
        out.data_ptr(), queries.data_ptr(), address(keys, dtype), address(values, dtype),
        address(sinks, dtype), address(tables.pages), address(tables.lengths),
        address(sequences.rows), address(sequences.offsets),
        sequences.rows.numel(), tables.pages.shape[1], tables.page_size,
        heads, keys.shape[1], dim, window, chunk, causal, scale,
    )  # fmt: skip
    return out
