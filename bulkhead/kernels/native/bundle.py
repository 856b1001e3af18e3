import torch

from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.native import checksum, layers, rows, sampling
from bulkhead.kernels.native.calls import kernels_in


class NativeKernels(Kernels):
    locate = staticmethod(rows.locate)
    append = staticmethod(rows.append)
    linear = staticmethod(layers.linear)
    add_rms_norm = staticmethod(layers.add_rms_norm)
    silu_mul = staticmethod(layers.silu_mul)
    rotate_and_store = staticmethod(layers.rotate_and_store)
    draw = staticmethod(sampling.draw)
    checksum = staticmethod(checksum.checksum)

    def __init__(self, dtype: torch.dtype) -> None:
        """Compiles now, so that a failure does not wait for the weights."""
        kernels_in(None)
        kernels_in(dtype)
