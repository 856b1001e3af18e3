"""The largest tiles compile for the GPUs on which they were not tuned, and fit their shared memory.

Only the compiler knows how much a kernel takes. It needs no GPU, but a process of its own, because
this one's Triton may be the interpreter.
"""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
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
    print_instead_of_launching(capability := int(sys.argv[1]))

    from bulkhead.kernels.lora import tiles_of
    from bulkhead.kernels.triton_ops import experts, invariant, linear, lora, w8a8
    from bulkhead.kernels.types import SILU
    from tests.kernels.matrices import random_matrix
    from tests.kernels.paged_attention import PagedAttention, heads, latents
    from tests.kernels.test_experts import make_experts, make_tokens
    from tests.kernels.test_lora import SLOTS, random_stack

    for model, queries in (latents(16), 8), (heads(16, 4, 256), 1):
        paged = PagedAttention("triton", model, torch.bfloat16, [1024], page_size=16)
        paged.plan([0], [1024 - queries], [queries])(paged.queries(queries))

    hidden, *routed = make_tokens(512, 2048, 2, 2, torch.bfloat16)
    for kind in "int4-128", "nvfp4", "fp8-blocks":
        matrix = random_matrix(kind, (256, 2048), torch.bfloat16)
        stacks = make_experts(kind, 2, 2048, 512, torch.bfloat16)
        linear.project(hidden, matrix)
        linear.project(hidden[:1], matrix)
        experts.experts(hidden, *routed, *stacks, SILU)
    if capability >= 89:  # older GPUs have no FP8 products
        w8a8.gate(hidden, matrix, SILU, 128)
        w8a8.experts(hidden, *routed, *stacks, SILU)

    invariant.project(hidden, random_matrix("plain", (8192, 2048), torch.bfloat16))
    stack = random_stack(2048, (256, 512), 64, torch.bfloat16)
    tiles = torch.tensor(tiles_of(np.zeros(512, np.int64), SLOTS))
    lora.add_lora(hidden[:, :512], hidden, stack, tiles, SILU)
