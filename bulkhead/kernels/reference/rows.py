"""The two ends of a step: inputs out of the row tables, and samples back into them."""

import torch
from torch import Tensor

from bulkhead.kernels.tables import RowTables, Sequences


def locate(tables: RowTables, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor]:
    """The id, the position and the KV slot (int64) of each token of the step."""
    counts = sequences.offsets.diff()
    rows = sequences.rows.repeat_interleave(counts)
    within = torch.arange(sequences.token_count, dtype=torch.int32, device=rows.device)
    within -= sequences.offsets[:-1].repeat_interleave(counts)
    positions = tables.lengths[rows] + within
    pages = tables.pages[rows, positions // tables.page_size].long()
    slots = pages * tables.page_size + positions % tables.page_size
    return tables.tokens[rows, positions], positions, slots


def append(tables: RowTables, sequences: Sequences, drawn: Tensor) -> None:
    """Advances each row past the step, and gives it its drawn token if it has no next one.

    A failed draw is stored as token 0, because the step after it is already on its way.
    """
    rows = sequences.rows
    lengths = tables.lengths[rows] + sequences.offsets.diff()
    tables.lengths[rows] = lengths
    tables.tokens[rows, lengths] = torch.where(
        lengths >= tables.admitted[rows], drawn.clamp(min=0), tables.tokens[rows, lengths]
    )
