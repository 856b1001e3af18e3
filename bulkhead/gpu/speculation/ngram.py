import attrs

from bulkhead.gpu.batch import Batch
from bulkhead.gpu.rows import HostBatch, Rows
from bulkhead.gpu.speculation.drafter import Propose
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.tables import Sequences


@attrs.define
class NgramDrafter:
    """Copies from the request's own prompt and output, so the token table is all that it needs."""

    _kernels: Kernels
    _rows: Rows
    taps: tuple[int, ...] = ()

    def plan(self, blocks: HostBatch, sequences: Sequences) -> Propose:
        return lambda *_: self._kernels.continuations(self._rows.tables, sequences)

    def observe(self, batch: Batch) -> None:
        pass
