"""Triton's compiler accepts every kernel that a start launches. No GPU is needed to learn that.

The interpreter runs a kernel as Python, and so accepts much that the compiler does not.
"""

import itertools
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch
import triton
from msgspec.structs import replace
from triton.compiler import ASTSource

from bulkhead.actors.executor.preloads import import_gpu_kernels
from bulkhead.gpu.runner.checks import ImageSpan
from bulkhead.gpu.runner.startup import Startup
from bulkhead.kernels.triton_ops.bundle import InvariantTritonKernels, TritonKernels
from bulkhead.kernels.triton_ops.linear import project
from bulkhead.kernels.triton_ops.lora import add_lora
from bulkhead.kernels.triton_ops.precompile import Zeroed
from bulkhead.kernels.types import SILU
from bulkhead.testing import make_config
from tests.gpu.families import write_family
from tests.gpu.replica import configure, with_graphs
from tests.kernels.matrices import random_matrix
from tests.kernels.paged_attention import PagedAttention, heads, vision_spec
from tests.kernels.stand_in import compile_for
from tests.kernels.test_lora import random_stack

FAMILIES = "qwen3.5-moe-fp8", "gemma4-moe", "gpt-oss", "deepseek-v3"
FLAGS = {"qwen3.5-moe-fp8": "--fp8-activations always --kv-cache-dtype fp8_e4m3"}


def test_the_kernels_of_a_start_compile_for_hopper(tmp_path):
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    accepted = subprocess.check_output(command, env=env, text=True).split()
    expected = {
        "_attend",
        "_rotate_and_store",
        "_store_latents",
        "_edit",
        "expand",
        "_multiply_fp8",
        "_expand_and_gate",
        "_attend_stripes",
        "_merge_parts",
        "_multiply_heads",
        "_log_softmax",
    }
    assert expected <= set(accepted)


class Accepted(Exception):
    """Ends a compilation after the front end, since the rest takes seconds for each kernel."""


def compile_instead_of_launching():
    compile_for(lambda: 90)
    make_ir, run, seen = ASTSource.make_ir, triton.JITFunction.run, set()

    def front_end(source, *arguments):
        if (key := source.hash()) not in seen:
            seen.add(key)
            make_ir(source, *arguments)
            print(source.name)
        raise Accepted

    def launch(*arguments, **keywords):
        with suppress(Accepted):
            run(*arguments, **keywords)

    ASTSource.make_ir, triton.JITFunction.run = front_end, launch


def with_soft_caps(model):
    def capped(spec):
        return spec and replace(spec, heads=replace(spec.heads, softcap=50.0))

    layers = (replace(layer, attention=capped(layer.attention)) for layer in model.layers)
    return replace(model, layers=tuple(layers))


def dry_run(family, folder, *, deterministic=False):
    flags = f"--dtype bfloat16 --load-format dummy {FLAGS.get(family, '')}"
    config = configure(write_family(family, folder), flags)
    model = with_soft_caps(config.model) if family == "gemma4-moe" else config.model
    executor = with_graphs(config, tokens=32).executor
    executor = replace(executor, attention_backend="triton", cuda_graph_max_bs=1)
    executor = replace(executor, invariant_on="sm_90" * deterministic)
    kernels = InvariantTritonKernels() if deterministic else TritonKernels()
    Startup(replace(config, model=model, executor=executor), kernels).dry_run()


def attend_within_an_image():
    model = replace(heads(8, 4, 256, window=1024), vision=vision_spec("all"))
    paged = PagedAttention("triton", model, torch.bfloat16, [300])
    paged.plan([0], [0], [300], spans=(ImageSpan(None, 0, 9, 256),))(paged.queries(300))


def add_adapters():
    hidden, product = torch.zeros(1, 64, dtype=torch.bfloat16), torch.zeros(1, 96).bfloat16()
    stack, tiles = random_stack(64, (48, 96), 16, torch.bfloat16), torch.zeros(1, 17).int()
    for activation in None, SILU:
        add_lora(product, hidden, stack, tiles, activation)


def multiply_in_4_bits():
    for kind, dtype in itertools.product(["int4-64", "nvfp4"], [torch.bfloat16, torch.float16]):
        matrix = random_matrix(kind, (64, 256), dtype)
        for tokens in 1, 2, 1025:
            project(torch.zeros(tokens, 256, dtype=dtype), matrix)


if __name__ == "__main__":
    # First, since a fork server does this without a driver.
    import_gpu_kernels(make_config(executor={"device": "cuda"}))
    compile_instead_of_launching()
    with torch.inference_mode(), Zeroed():
        for family in FAMILIES:
            dry_run(family, Path(sys.argv[1], family))
        for family in "gpt-oss", "deepseek-v3":
            dry_run(family, Path(sys.argv[1], f"invariant {family}"), deterministic=True)
        multiply_in_4_bits()
        add_adapters()
        attend_within_an_image()
