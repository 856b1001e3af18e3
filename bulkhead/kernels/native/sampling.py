import numpy as np
import torch
from torch import Tensor

from bulkhead.kernels.native.calls import address, kernels_in
from bulkhead.kernels.reference.sampling import cutoff
from bulkhead.kernels.tables import Lines, RowTables
from bulkhead.messages.steps import NOT_FINITE


def draw(logits: Tensor, tables: RowTables, lines: Lines) -> Tensor:
    logits, drawn = logits.float().contiguous(), torch.empty_like(lines.rows)
    assert len(logits) == len(drawn)
    columns = tables.temperature, tables.top_k, tables.top_p, tables.min_p
    temperature, top_k, top_p, min_p = (each.numpy()[lines.rows.numpy()] for each in columns)
    cutoffs = np.full(len(temperature), -np.inf, np.float32)
    for line in np.flatnonzero((temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))):
        if logits[line].max().isfinite():
            settings = (each[line].item() for each in (temperature, top_k, top_p, min_p))
            cutoffs[line] = cutoff(logits[line], *settings)
    kernels_in(None).draw(
        drawn.data_ptr(), logits.data_ptr(), cutoffs.ctypes.data,
        address(lines.rows), address(lines.ahead), address(tables.lengths),
        address(tables.temperature, torch.float32), address(tables.keys), *logits.shape, NOT_FINITE,
    )  # fmt: skip
    return drawn
