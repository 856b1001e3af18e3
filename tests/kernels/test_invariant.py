"""The batch-invariant Triton kernels give a token the same bits in any step, and the right values.

The interpreter can check the order of the sums. That a tensor core rounds alike in every size of
tile is assumed there, and only the cases on a GPU can show it.
"""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import attrs
import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from bulkhead.gpu.attention import triton_backend
from bulkhead.gpu.runner.checks import Bucket
from bulkhead.kernels import lora
from bulkhead.kernels.bundle import Kernels
from bulkhead.kernels.cpu.bundle import InvariantNativeKernels
from bulkhead.kernels.lora import tiles_of
from bulkhead.kernels.matrices import Format
from bulkhead.kernels.triton_ops import (
    invariant,
    persistent_gemm,
    routing,
    striped_attention,
    tilings,
)
from bulkhead.kernels.triton_ops.bundle import InvariantTritonKernels, TritonKernels
from bulkhead.kernels.triton_ops.gemm import multiply
from bulkhead.kernels.types import GELU, SILU, Routing
from tests.kernels.matrices import random_matrix
from tests.kernels.paged_attention import PagedAttention, heads, latents
from tests.kernels.tables import lines_of, make_step
from tests.kernels.test_lora import SLOTS, random_stack

KERNELS = InvariantTritonKernels()


@pytest.fixture
def half(device, monkeypatch):
    """The 16-bit type that the device runs. The interpreter gets a tensor core's order of sums."""

    def dot(_, left, right, total, *options):
        sums = total.data
        for first in range(0, left.data.shape[1], 16):
            run = slice(first, first + 16)
            exact = left.data[:, run].astype(np.float64) @ right.data[run].astype(np.float64)
            sums = (sums + exact).astype(np.float32)
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def assert_close(found, expected):
    """By the norm, since attention's results shrink as the context grows."""
    assert (found.float() - expected.float()).norm() < 0.02 * expected.float().norm()


def is_invariant(operation, hidden, counts):
    """Whether the last tokens have the same results alone as they have after the others."""
    whole = operation(hidden)
    return all(torch.equal(operation(hidden[-n:].clone()), whole[-n:]) for n in counts)


@pytest.mark.parametrize("kind", ["plain", "fp8-blocks", "int4-64", "nvfp4"])
def test_every_tiling_of_a_product_has_the_same_sums(half, kind):
    """In float32, where no rounding hides a difference."""
    tokens, outputs, inputs = (300, 1000, 4096) if half is torch.bfloat16 else (5, 48, 384)
    matrix = random_matrix(kind, (outputs, inputs), half)
    hidden = torch.randn(tokens, inputs, dtype=half)
    first, *others = (
        multiply(hidden, matrix, tiling._replace(invariant=True), 1, torch.float32, SILU)
        for tiling in dict.fromkeys(invariant.TILINGS[matrix.format])
    )
    assert all(torch.equal(first, other) for other in others)
    assert_close(KERNELS.project(hidden, matrix, SILU), Kernels().project(hidden, matrix, SILU))


@pytest.mark.parametrize(
    ("outputs", "tokens", "fastest"),
    [
        (4096, 64, (32, 64)),
        (6144, 256, (128, 128)),
        (24576, 128, (128, 256)),
        (24576, 256, (128, 128)),
    ],
)
def test_the_chosen_tile_is_the_fastest_on_hopper(monkeypatch, outputs, tokens, fastest):
    monkeypatch.setattr(invariant, "processors", lambda _: 132)
    assert invariant.choose_tiling.__wrapped__(Format.PLAIN, outputs, tokens, None)[:2] == fastest


def test_a_product_whatever_the_number_of_tokens(half):
    on_gpu = half is torch.bfloat16
    tokens, outputs, inputs = (2100, 4096, 4096) if on_gpu else (40, 128, 1024)
    counts = [1, 2, 17, 33, 65, 129, 257, 513] if on_gpu else [1, 17]
    matrix = random_matrix("plain", (outputs, inputs), half)
    hidden = torch.randn(tokens, inputs, dtype=half)
    assert is_invariant(partial(KERNELS.project, matrix=matrix, activation=GELU), hidden, counts)
    usual = partial(TritonKernels().project, matrix=matrix, activation=GELU)
    assert not is_invariant(usual, hidden, counts)


@pytest.mark.parametrize("activation", [None, SILU, GELU], ids=["plain", "silu", "gelu"])
def test_the_persistent_kernel_has_the_same_sums_as_the_tilings(half, activation):
    on_gpu = half is torch.bfloat16
    tokens, outputs, inputs = (4100, 4112, 4104) if on_gpu else (1030, 272, 72)
    matrix = random_matrix("plain", (outputs, inputs), half, biased=False)
    hidden = torch.randn(tokens, inputs, dtype=half)
    assert persistent_gemm.suits(hidden, matrix, activation)
    product = partial(KERNELS.project, matrix=matrix, activation=activation)
    assert is_invariant(product, hidden, [1, 65, 257, 1023, 1024] if on_gpu else [1, 65])
    assert_close(product(hidden), Kernels().project(hidden, matrix, activation))


def test_a_long_product_of_columns_that_are_not_aligned(half):
    matrix = random_matrix("plain", (16, 64), half, biased=False)
    hidden = torch.randn(persistent_gemm.FEWEST_TOKENS, 72, dtype=half)[:, 4:68]
    assert torch.equal(KERNELS.project(hidden, matrix), KERNELS.project(hidden.clone(), matrix))


@pytest.mark.parametrize("kind", ["plain", "fp8-blocks", "mxfp4"])
def test_routing_and_experts(half, kind):
    on_gpu = half is torch.bfloat16
    tokens, count, width, inner = (1100, 8, 1024, 512) if on_gpu else (2, 2, 256, 64)
    shapes = (count, 2 * inner, width), (count, width, inner)
    stacks = [random_matrix(kind, shape, half) for shape in shapes]
    router = random_matrix("plain", (count, width), half).values

    def mixture(hidden, kernels=KERNELS):
        choices = kernels.route(hidden, router, None, None, Routing(2, normalize=True))
        return torch.cat([kernels.experts(hidden, *choices, *stacks, SILU), choices[1]], dim=1)

    hidden = torch.randn(tokens, width, dtype=half)
    assert is_invariant(mixture, hidden, [1, 2, 50, 100, 300] if on_gpu else [1])
    if not on_gpu:  # in bfloat16, the reference may choose other experts
        assert_close(mixture(hidden[:1]), mixture(hidden[:1], Kernels()))


def test_the_routers_sums_do_not_change_in_a_long_step(monkeypatch):
    monkeypatch.setattr(routing, "_choose", mock.MagicMock())
    monkeypatch.setattr(routing, "multiply", product := mock.Mock())
    for tokens in 1, routing.FEW_TOKENS + 1:
        KERNELS.route(torch.zeros(tokens, 512), torch.zeros(8, 512), None, None, Routing(2))
    short, long = (call.args[2:] for call in product.call_args_list)
    assert short == long


def test_adapters_in_short_and_long_tiles(half, monkeypatch):
    def holds(kernels, dtype):
        stack = random_stack(256, (64, 128), 16, dtype)

        def adapt(hidden):
            tiles = torch.as_tensor(tiles_of(np.ones(len(hidden), np.int64), SLOTS))
            return kernels.add_lora(hidden[:, :128].float().clone(), hidden, stack, tiles)

        return is_invariant(adapt, torch.randn(17, 256, dtype=dtype), [16])

    monkeypatch.setattr(lora, "SHORT_TILES_UP_TO", 16)
    assert holds(KERNELS, half) and holds(KERNELS, torch.float32)
    assert not holds(TritonKernels(), torch.float32)


def test_rows_without_edits_are_sampled_as_usual(half):
    tables, sequences, _ = make_step([3, 9], [1, 1], temperature=0.8, top_p=0.9)
    logits, indices = torch.randn(2, 1000, dtype=half) * 3, lines_of(sequences)
    expected = TritonKernels.sample(logits, tables, indices)
    assert torch.equal(KERNELS.sample(logits, tables, indices), expected)


def test_log_probabilities_at_any_address_and_from_any_type(half):
    logits = (torch.randn(3, 9001) * 4).to(half)
    assert is_invariant(KERNELS.log_softmax, logits, [1, 2])
    shifted = logits.float() - logits.amax(1, keepdim=True)  # as for a temperature of 1
    found = KERNELS.log_softmax(logits)
    assert torch.equal(KERNELS.log_softmax(shifted), found)
    torch.testing.assert_close(found, Kernels.log_softmax(logits))


@pytest.mark.parametrize("kernels", [InvariantTritonKernels, InvariantNativeKernels])
def test_the_lowest_id_wins_a_tie_among_the_likeliest(device, kernels):
    logprobs = -torch.randint(4, (3, 5000)).float()
    logprobs[:, 7] = -torch.inf
    expected = logprobs.argsort(descending=True, stable=True)
    for count in 0, 1, 20, 5000:
        assert torch.equal(kernels.likeliest(logprobs, count), expected[:, :count])


MODELS = {
    "grouped": heads(8, 2, 64),
    "sinks in a window": heads(5, 1, 128, window=150, sinks=True),
    "chunks of wide heads": heads(2, 1, 256, chunk=170),
    "FP8": heads(4, 1, 64),
    "latents": latents(2, rank=160, plain=32, rotary=16, value=32),
}


def last_query_in_each_kind_of_step(name, dtype, monkeypatch, *, invariant=True):
    """Yields its result in a prefill, a decode, a draft, a crowd and a prefill graph."""
    (shape,), length, prompt, crowd = MODELS[name].head_shapes, 9000, 2000, 300
    if dtype is not torch.bfloat16:  # the same cases, in few programs over few keys
        kv_heads, wide = shape.num_key_value_heads, shape.cached_dim > 128
        length, prompt, crowd = 270, 2 + 64 * kv_heads // shape.num_attention_heads, 1
        few = attrs.evolve(tilings.STRIPED, programs=(2 + 2 * wide) * kv_heads, splits=3)
        monkeypatch.setattr(striped_attention, "STRIPE", 64)
        monkeypatch.setattr(tilings, "STRIPED", few)
        monkeypatch.setattr(tilings, "NARROW_DECODE", attrs.evolve(few, lines=16, splits=2))
        monkeypatch.setattr(tilings, "PREFILL", attrs.evolve(tilings.PREFILL, programs=1))
    paged = PagedAttention(
        "triton", MODELS[name], dtype, [length, *[3] * crowd], prefill_tokens=2048, block=3,
        fp8=name == "FP8", invariant=invariant,
    )  # fmt: skip
    if not shape.latent:  # results in float32, where no rounding hides a difference
        unrounded = SimpleNamespace(empty_like=partial(torch.empty_like, dtype=torch.float32))
        monkeypatch.setattr(triton_backend, "torch", unrounded)
    queries = paged.queries(prompt)

    def last_of(count, others=0, padding=0, **plan):
        rows, pasts = [*range(1, others + 1), 0], [2] * others + [length - count]
        attend = paged.plan(rows, pasts, [1] * others + [count], **plan)
        own = torch.cat([paged.queries(others), queries[-count:], paged.queries(padding)])
        return attend(own)[others + count - 1]

    yield (first := last_of(prompt))
    assert_close(first, paged.by_definition(queries[-1:], [0], [length - 1], [1])[0])
    yield last_of(1)
    yield last_of(3, drafted=1)
    yield last_of(1, crowd)
    if not shape.latent:
        yield last_of(2, padding=1, bucket=Bucket(3, 1, 2, 3))


@pytest.mark.parametrize("name", MODELS)
def test_attention_in_each_kind_of_step(half, monkeypatch, name):
    first, *others = last_query_in_each_kind_of_step(name, half, monkeypatch)
    assert all(torch.equal(first, other) for other in others)


def test_the_usual_attention_differs_between_a_prefill_and_a_decode(half, monkeypatch):
    results = last_query_in_each_kind_of_step("grouped", half, monkeypatch, invariant=False)
    assert not torch.equal(next(results), next(results))
