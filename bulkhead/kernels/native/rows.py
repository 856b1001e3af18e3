import torch
from torch import Tensor

from bulkhead.kernels.native.calls import address, kernels_in
from bulkhead.kernels.tables import REJECTED, Lines, RowTables, Sequences


def locate(tables: RowTables, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor]:
    ids = torch.empty(sequences.token_count, dtype=torch.int32)
    positions, slots = torch.empty_like(ids), torch.empty_like(ids, dtype=torch.int64)
    read = tables.tokens, tables.pages, tables.lengths, sequences.rows, sequences.offsets
    kernels_in(None).locate(
        ids.data_ptr(), positions.data_ptr(), slots.data_ptr(), *map(address, read),
        sequences.rows.numel(), tables.tokens.shape[1], tables.pages.shape[1], tables.page_size,
    )  # fmt: skip
    return ids, positions, slots


def append(tables: RowTables, lines: Lines, drawn: Tensor) -> None:
    kernels_in(None).append(
        *map(address, (drawn, tables.tokens, tables.lengths, tables.admitted)),
        *map(address, (lines.rows, lines.ahead, lines.offsets)),
        lines.offsets.numel() - 1, tables.tokens.shape[1], REJECTED,
    )  # fmt: skip
