"""Drafters: they propose a row's next tokens, which the model then checks in one pass."""

from bulkhead.gpu.batch import Model
from bulkhead.gpu.rows import Rows
from bulkhead.gpu.speculation.drafter import Drafter
from bulkhead.gpu.speculation.ngram import NgramDrafter
from bulkhead.kernels.bundle import Kernels
from bulkhead.messages.config import DeviceConfig


def make_drafter(
    config: DeviceConfig, model: Model, kernels: Kernels, rows: Rows
) -> Drafter | None:
    if config.block == 1:
        return None
    if config.draft is None:
        return NgramDrafter(kernels, rows)
    # Imported on demand, as building a model imports this package for the draft's weights.
    from bulkhead.gpu.speculation.dflash import DFlashDrafter

    return DFlashDrafter(config, model, kernels, rows)
