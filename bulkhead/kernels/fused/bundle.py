from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.fused import (
    checksum,
    experts,
    layers,
    ngrams,
    quantized,
    routing,
    rows,
    sampling,
)


class FusedKernels(Kernels):
    locate = staticmethod(rows.locate)
    append = staticmethod(rows.append)
    add_rms_norm = staticmethod(layers.add_rms_norm)
    silu_mul = staticmethod(layers.silu_mul)
    rotate_and_store = staticmethod(layers.rotate_and_store)
    store_latents = staticmethod(layers.store_latents)
    fp8_linear = staticmethod(quantized.fp8_linear)
    route = staticmethod(routing.route)
    experts = staticmethod(experts.experts)
    draw = staticmethod(sampling.draw)
    continuations = staticmethod(ngrams.continuations)
    checksum = staticmethod(checksum.checksum)
