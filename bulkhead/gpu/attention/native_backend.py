from torch import Tensor

from bulkhead.gpu.attention.backend import AttendHeads
from bulkhead.gpu.attention.torch_backend import TorchBackend
from bulkhead.gpu.pool import LayerKV
from bulkhead.gpu.rows import HostBatch
from bulkhead.kernels.native import attention
from bulkhead.kernels.tables import Sequences


class NativeBackend(TorchBackend):
    """The CPU's C kernel, which has nothing to plan. Latents and FP8 are left to PyTorch."""

    def _plan_heads(self, batch: HostBatch, sequences: Sequences) -> AttendHeads:
        if self._fp8_kv:
            return super()._plan_heads(batch, sequences)

        def attend(queries: Tensor, kv: LayerKV, sinks: Tensor | None) -> Tensor:
            (keys, values), sight = kv.planes, self._sights[kv.layer]
            seen = self._tables(sight), sequences, sight.local, sight.causal
            return attention.attend(queries, keys, values, sinks, *seen, self._scale)

        return attend
