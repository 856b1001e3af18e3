"""Every backend against the definition, across each boundary."""

import sys
from functools import partial
from unittest import mock

import attrs
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from bulkhead.gpu.runner.checks import Bucket, ImageSpan
from bulkhead.gpu.runner.graphs import GraphCapturer
from bulkhead.kernels.reference import attention as reference
from bulkhead.kernels.triton_ops import attention, tilings
from tests.kernels.paged_attention import PagedAttention, heads, latents, vision_spec
from tests.kernels.tables import assert_close

gpu = pytest.mark.gpu

DECODES = [0, 15, 16, 17, 63, 64, 200], [1] * 7
FEW_QUERIES = [0, 30, 130], [3, 3, 1]
MIXED = [31, 32, 0, 6, 16, 70, 7], [1, 1, 17, 27, 15, 70, 1]


@pytest.fixture(
    params=[
        "torch-cpu",
        "native-cpu",
        "triton-cpu",
        *(pytest.param(f"{name}-cuda", marks=gpu) for name in ("torch", "triton", "flashinfer")),
    ]
)
def paged(request):
    backend, device = request.param.split("-")
    if device == "cpu" and backend == "triton" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    torch.manual_seed(0)
    with torch.device(device):
        yield lambda model, step, **more: PagedAttention(
            backend, model, dtype, np.add(*step).tolist(), **more
        )


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """The interpreter runs programs one after another."""
    if not torch.cuda.is_available():
        split_into(monkeypatch, 16)


def split_into(monkeypatch, programs):
    for name, tiling in vars(tilings).items():
        if isinstance(tiling, tilings.Tiling):
            monkeypatch.setattr(tilings, name, attrs.evolve(tiling, programs=programs))


def small_latents(query_heads, **more):
    """FlashInfer takes only the real sizes, which are slow in the interpreter."""
    return latents(query_heads, *() if torch.cuda.is_available() else (48, 32, 16, 24), **more)


@pytest.mark.parametrize("programs", [1, 16], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("model", "step", "page_size"),
    [
        (heads(9, 3, 64), ([0, 63, 64, 300], [1] * 4), 16),
        (heads(5, 1, 128), FEW_QUERIES, 1),
        (heads(4, 2, 80), ([0, 70, 7], [70, 20, 1]), 7),
        (heads(2, 1, 256, window=24), ([40, 0], [1, 35]), 16),
        (heads(8, 1, 512), ([70, 0, 40], [1, 18, 3]), 16),
        (heads(8, 2, 512), ([70, 5], [9, 2]), 16),
    ],
    ids=["decode", "few queries", "prefill", "wide heads", "heads of 512", "few queries of 512"],
)
def test_the_triton_kernel_in_every_type(dtype, monkeypatch, model, step, page_size, programs):
    split_into(monkeypatch, programs)
    paged = PagedAttention("triton", model, dtype, np.add(*step).tolist(), page_size=page_size)
    assert_close(*paged.step(*step))


def test_latents_on_the_triton_kernels_in_every_type(dtype):
    step = [70, 9, 80], [1, 9, 40]
    paged = PagedAttention(
        "triton", small_latents(2), dtype, np.add(*step).tolist(), prefill_tokens=64
    )
    assert_close(*paged.step(*step))


@pytest.mark.parametrize("step", [DECODES, MIXED], ids=["decodes", "mixed"])
@pytest.mark.parametrize("layer", [0, 1], ids=["sliding", "global"])
def test_a_window_and_sinks(paged, step, layer):
    model = heads(2, 1, 64, window=16, sinks=True, softmax_gain=1.3)
    assert_close(*paged(model, step).step(*step, layer=layer))


@pytest.mark.parametrize("step", [DECODES, MIXED], ids=["decodes", "mixed"])
def test_a_soft_cap(paged, step):
    model = heads(4, 2, 64, sinks=True, softmax_gain=3.0, softcap=2.0)
    assert_close(*paged(model, step).step(*step))


@pytest.mark.parametrize(("layers", "layer"), [("all", 0), ("all", 1), ("windows", 1)])
def test_the_tokens_of_an_image_see_each_other(paged, layers, layer):
    """Row 1 starts inside an image, and has a second that is longer than a tile and the window."""
    pasts, counts = step = [40, 70, 0], [1, 90, 9]
    paged = paged(replace(heads(2, 1, 64, window=16), vision=vision_spec(layers)), step)
    spans = ImageSpan(None, 0, 1, 5), ImageSpan(None, 0, 10, 75), ImageSpan(None, 0, 96, 4)
    runs = {160: [(70, 75), (79, 154)], 9: [(5, 9)]} if layers == "all" else {}
    causal = paged._visible

    def visible(positions, length, layer):
        seen, key = causal(positions, length, layer), torch.arange(length)
        for start, end in runs.get(length, ()):
            inside = (start <= positions[:, None]) & (positions[:, None] < key)
            seen |= inside & (key < end)
        return seen

    queries = paged.queries(sum(counts))
    actual = paged.plan(range(3), pasts, counts, layer=layer, spans=spans)(queries)
    paged._visible = visible
    assert_close(actual, paged.by_definition(queries, range(3), pasts, counts, layer=layer))


def test_a_window_that_is_split(paged):
    step = [298, 299, 300, 700], [1, 1, 1, 3]
    assert_close(*paged(heads(2, 1, 64, window=300, sinks=True), step).step(*step))


@pytest.mark.parametrize(
    ("step", "chunk", "page_size"),
    [
        (DECODES, 16, 4),
        (MIXED, 16, 4),
        (FEW_QUERIES, 16, 16),
        (FEW_QUERIES, 16, 1),
        (([299, 150, 290], [1, 120, 20]), 150, 7),
    ],
    ids=["decodes", "mixed", "a page", "pages of one", "pages that straddle"],
)
def test_chunks(paged, step, chunk, page_size):
    assert_close(*paged(heads(2, 1, 128, chunk=chunk), step, page_size=page_size).step(*step))


@pytest.mark.parametrize(
    ("step", "slice_tokens"),
    [
        (DECODES, 1024),
        (FEW_QUERIES, 1024),
        (([0, 0], [40, 17]), 1024),
        (([5, 33, 100], [1, 20, 17]), 70),
        (([9, 4, 0, 8, 30], [1, 17, 10, 10, 2]), 4),
    ],
    ids=["decodes", "absorbed", "expanded", "slices", "both forms, interleaved"],
)
def test_latents(paged, step, slice_tokens):
    made = paged(small_latents(2), step, prefill_tokens=64)  # so 16 may be absorbed
    (backend,) = made.backend.layers
    backend.slice_tokens = slice_tokens
    assert_close(*made.step(*step))


@pytest.mark.parametrize("kind", ["heads", "latents"])
def test_an_fp8_pool(paged, kind):
    step = [70, 9, 20], [1, 3, 20]
    model = heads(4, 2, 64, window=16, sinks=True) if kind == "heads" else small_latents(2)
    assert_close(*paged(model, step, prefill_tokens=64, fp8=True).step(*step))


@pytest.mark.parametrize("kind", ["global", "window", "chunk", "latents"])
def test_blocks_beside_decodes_and_prefills_need_no_length_from_the_host(paged, kind):
    step = [60, 14, 31, 9, 0], [6, 3, 1, 20, 5]
    local = {} if kind in ("global", "latents") else {kind: 16}
    model = small_latents(2) if kind == "latents" else heads(4, 1, 64, sinks=True, **local)
    assert_close(*paged(model, step, prefill_tokens=16, block=6).step(*step, drafted=2))


@pytest.mark.parametrize("causal_layers", [(), (0,)], ids=["both ways", "causal window"])
@pytest.mark.parametrize("layer", [0, 1], ids=["sliding", "global"])
def test_a_drafts_blocks(paged, causal_layers, layer):
    step = [1, 60, 125], [10, 10, 2]  # the fp32 tile is shorter than a block
    made = paged(heads(4, 1, 64, window=16), step, block=10, causal_layers=causal_layers)
    assert_close(*made.step(*step, layer=layer, drafted=3))


@pytest.mark.parametrize("kind", ["heads", "latents"])
def test_a_chained_draft_skips_position_0(paged, kind):
    step = [1, 2, 31, 32, 33, 64, 65, 130], [1] * 8
    model = heads(4, 2, 64, first_key=1) if kind == "heads" else small_latents(2, first_key=1)
    assert_close(*paged(model, step, block=4, causal_layers=(0, 1)).step(*step))


def test_the_reference_takes_queries_with_sinks_a_few_at_a_time(monkeypatch):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(7, 4, 8), torch.randn(10, 2, 8), torch.randn(10, 2, 8)
    visible = torch.arange(10) <= torch.arange(3, 10)[:, None]
    groups = [reference.Group(torch.arange(7), torch.arange(10)[None], visible[None, None])]
    arguments = queries, keys, values, groups, 0.3, torch.randn(4)
    at_once = reference.attend(*arguments)
    monkeypatch.setattr(reference, "MAX_MASK_ELEMENTS", 3 * 4 * 10)
    torch.testing.assert_close(reference.attend(*arguments), at_once)


@pytest.mark.parametrize(("window", "block"), [(None, 1), (40, 3)])
def test_one_prefill_graph_serves_every_step_of_its_bucket(paged, monkeypatch, window, block):
    """It is captured on padding alone. Some steps split their contexts, and some do not."""
    monkeypatch.setattr(attention, "UNSPLIT_KEYS", 32)
    monkeypatch.setattr(attention, "MERGE_PROGRAMS", 7)  # so that each merges several lines
    if not torch.cuda.is_available():
        split_into(monkeypatch, 4)
    made = paged(heads(2, 1, 64, window=window, sinks=True), ([90] * 5, [20] * 5), block=block)
    bucket, queries = Bucket(tokens=20, decodes=3, prompts=3, sequences=6), made.queries(20)
    replay = partial(made.plan([], [], [], bucket=bucket), queries)
    if queries.is_cuda and made.config.executor.attention_backend != "torch":  # it has no graphs
        replay()
        replay = GraphCapturer().capture(replay)
    for *step, drafted in (
        ([3], [70], [20], 0),
        ([0, 1, 2, 4], [89, 0, 5, 40], [block, 1, 7, 2], int(block > 1)),
    ):
        made.plan(*step, drafted=drafted, bucket=bucket)
        out, tokens = replay(), sum(step[2])
        assert out.isfinite().all()
        assert_close(out[:tokens], made.by_definition(queries[:tokens], *step))


def test_a_hurried_executor_prefills_without_flashinfer_as_its_graphs_do(device, monkeypatch):
    """An import or a compilation would stall every stream for seconds."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setitem(sys.modules, "bulkhead.kernels.flashinfer", None)
    monkeypatch.setattr(attention, "attend", attend := mock.Mock(wraps=attention.attend))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    made = PagedAttention(
        "flashinfer", heads(2, 1, 64), dtype, np.add(*MIXED).tolist(), page_size=16
    )
    step, queries = (range(len(MIXED[0])), *MIXED), made.queries(sum(MIXED[1]))
    made.backend.set_hurried(True)
    assert_close(made.plan(*step)(queries), made.by_definition(queries, *step))
    assert "planned_splits" in attend.call_args.kwargs
    made.backend.set_hurried(False)
    with pytest.raises(ImportError):
        made.plan(*step)
