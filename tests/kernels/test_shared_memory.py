"""The largest tiles fit the shared memory of the GPUs on which they were not tuned.

Only the compiler knows how much a kernel takes. It needs no GPU, but a process of its own, because
this one's Triton may be the interpreter.
"""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.kernels.stand_in import compile_for

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 100: 227 << 10}


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_largest_tiles_fit(tmp_path, capability):
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    printed = subprocess.check_output([sys.executable, "-m", __name__, str(capability)], env=env)
    assert 0 < max(map(int, printed.split())) <= SHARED_BYTES[capability]


def print_instead_of_launching(capability):
    compile_for(lambda: capability)
    run = triton.JITFunction.run

    def launch(*arguments, **keywords):
        print(run(*arguments, **keywords | {"warmup": True}).metadata.shared)

    triton.JITFunction.run = launch

    from bulkhead.kernels.triton_ops import hardware

    hardware._properties = lambda _: SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=100,
        shared_memory_per_block_optin=SHARED_BYTES[capability],
    )


if __name__ == "__main__":
    print_instead_of_launching(int(sys.argv[1]))

    from bulkhead.kernels.triton_ops.linear import project
    from tests.kernels.matrices import random_matrix
    from tests.kernels.paged_attention import PagedAttention, heads, latents

    for model, queries in (latents(16), 8), (heads(16, 4, 256), 1):
        paged = PagedAttention("triton", model, torch.bfloat16, [1024], page_size=16)
        paged.plan([0], [1024 - queries], [queries])(paged.queries(queries))
    matrix = random_matrix("int4-128", (256, 2048), torch.bfloat16)
    project(torch.zeros(512, 2048, dtype=torch.bfloat16), matrix)
