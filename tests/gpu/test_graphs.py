"""Graphs change no token: steps with prompts, drafts and edits, against a replica without any."""

import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from bulkhead.actors.executor import late_warm_up
from bulkhead.gpu.models.transformers_backend import config as backend
from bulkhead.gpu.models.transformers_backend import trace
from bulkhead.gpu.runner.checks import HostBatch
from bulkhead.gpu.runner.graphs import GraphCapturer, PrefillGraphs, release_scratch
from bulkhead.gpu.sampler.sampler import Sampler
from bulkhead.messages.requests import LogprobOptions, SamplingParams
from bulkhead.testing import make_config
from tests.gpu.definitions import write_definition
from tests.gpu.families import write_family
from tests.gpu.recording import recorded_graphs
from tests.gpu.replica import Replica, configure, random_prompts, tokens_of, with_graphs
from tests.gpu.test_chained_drafts import write_pair
from tests.gpu.test_recurrent import assert_same
from tests.gpu.test_speculation import SOMETIMES, Prophet, scores_of
from tests.gpu.watched import LIMITS, watch

CROWDED = (
    "--dtype float32 --page-size 4 --chunked-prefill-size 64 --max-running-requests 4 "
    "--context-length 128 --max-total-tokens 512"
)
PROMPTS = random_prompts([64, 3, 1, 100, 21, 33, 2], shared=9)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def on_device(device):
    return "--device cuda --attention-backend triton --steps-in-flight 2" * (device == "cuda")


@pytest.fixture
def graphed(device):
    """Makes a replica that has graphs."""
    if device == "cuda":
        yield lambda config, **more: Replica(with_graphs(config), **more)
        return
    with recorded_graphs() as give_graphs:
        yield lambda config, **more: give_graphs(Replica(with_graphs(config), **more))


def count_steps(replica):
    """Counts steps by whether they have drafts, have prompts and were graphs."""
    counts = Counter()

    def note(forward):
        batch = forward.batch
        counts[batch.drafted > 0, batch.decodes < len(batch.rows), forward.graphed] += 1

    replica.before_sample = note
    return counts


def cases(on_both, on_gpu):
    on_gpu = (pytest.param("cuda", name, marks=pytest.mark.gpu) for name in (*on_both, *on_gpu))
    return [*(("cpu", name) for name in on_both), *on_gpu]


@pytest.mark.parametrize(
    ("device", "family"), cases(["qwen3.5", "gemma4-small", "mistral"], ["gpt-oss-bf16", "llama4"])
)
def test_steps_with_prompts(tmp_path, monkeypatch, on_device, graphed, family):
    """The steps fill a bucket, fall short of one and exceed the largest."""
    monkeypatch.setattr(backend, "describe", trace.describe)
    (write_definition if family == "mistral" else write_family)(family, tmp_path)
    config = configure(tmp_path, f"{CROWDED} {on_device} --disable-cuda-graph")
    eager = Replica(config)
    replica, lengths = graphed(config), [9, 2, 5, 3, 7, 4, 4]
    steps, verdicts = count_steps(replica), []

    def interrupt_once(answer):
        verdicts.append(getattr(answer, "bad_pages", b""))
        if len(verdicts) == 6:
            replica.take_over()

    replica.after_answer = interrupt_once
    assert_same(replica.generate(PROMPTS, lengths), eager.generate(PROMPTS, lengths))
    assert steps[False, True, True] > 3 and steps[False, True, False] and not any(verdicts)
    assert replica.scheduler.stats.graphed_prefill_steps > 2


@pytest.mark.parametrize(("device", "family"), cases(["qwen3.5", "gemma4-small"], ["deepseek-v3"]))
def test_a_hurried_successor_captures_its_graphs_between_steps(
    tmp_path, on_device, graphed, family, monkeypatch
):
    monkeypatch.setattr(late_warm_up, "STEPS_PER_CAPTURE", 2)
    write_family(family, tmp_path)
    eager = Replica(configure(tmp_path, f"{CROWDED} {on_device} --disable-cuda-graph"))
    drafting = "--speculative-algorithm NGRAM --disable-speculative-backoff" * (family != "qwen3.5")
    config = configure(tmp_path, f"{CROWDED} {on_device} --disable-cuda-graph {drafting}")
    replica, left = graphed(config), []

    def interrupt_once(_):
        if len(left) == 2:
            replica.take_over(with_graphs(config), hurried=lambda: True)
        left.append(len(replica.prepared.runner.uncaptured))

    replica.after_answer = interrupt_once
    steps = count_steps(replica)
    samplings = [SamplingParams(14, presence_penalty=n % 2) for n in range(len(PROMPTS))]
    replies, expected = (each.run(PROMPTS, samplings) for each in (replica, eager))
    assert list(map(tokens_of, replies)) == list(map(tokens_of, expected))
    assert left[2] >= 3 and left[2:] == sorted(left[2:], reverse=True) and left[-1] == 0
    assert {was_graph for *_, was_graph in steps} == {False, True}


def test_a_hurried_successor_decodes_in_a_graph_long_before_it_has_captured_all(
    tmp_path, on_device, graphed
):
    write_family("qwen2-tied", tmp_path)
    config = configure(tmp_path, f"{CROWDED} {on_device} --disable-cuda-graph")
    replica = graphed(config)
    replica.take_over(with_graphs(config), hurried=lambda: True)
    left = replica.prepared.runner.uncaptured
    before = len(left)
    replica.generate(PROMPTS[:1], 20)
    assert len(left) == before - 1 > 1
    stats = replica.scheduler.stats
    assert stats.graphed_decode_steps >= 20 - late_warm_up.FIRST_STEPS > stats.eager_decode_steps


@pytest.mark.gpu
def test_weights_that_load_on_another_thread_leave_a_capture_intact():
    ones, releases = torch.ones(4, device="cuda"), []

    def work():
        releases.append(updater.submit(release_scratch))
        wait(releases, timeout=0.5)  # its chance to interrupt
        return ones + 1

    expected = ones + 1
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=[0]) as updater:
        replay = GraphCapturer().capture(work)
    releases[0].result()
    assert torch.equal(replay(), expected)


@pytest.mark.gpu
def test_an_unreachable_graph_leaves_a_capture_intact():
    ones = torch.ones(4, device="cuda")
    expected, graphs = ones + 1, [GraphCapturer().capture(lambda: ones + 1)]

    def work():
        cycle = [graphs.pop()]
        cycle.append(cycle)
        del cycle
        graphs.extend([] for _ in range(2 * gc.get_threshold()[0]))  # enough for a collection
        return ones + 1

    assert torch.equal(GraphCapturer().capture(work)(), expected)


@pytest.mark.parametrize(("device", "pair"), cases(["eagle3"], ["qwen3.5"]))
def test_a_draft_model_sees_the_prompts_of_a_graph(tmp_path, monkeypatch, on_device, graphed, pair):
    draft, flags = write_pair(tmp_path, pair)
    watched, outputs, expected = watch(monkeypatch, tmp_path, f"{flags} {on_device}", graphed)
    assert outputs == expected
    watched.assert_equals(draft)
    assert watched.replica.scheduler.stats.graphed_prefill_steps > 2


def test_edits_stay_in_the_graph_and_keep_drafts_exact(checkpoint, monkeypatch, on_device, graphed):
    digits = LLMatcher.grammar_from_regex("[0-9]{99}")
    liked = tuple((token, 9.0) for token in (2, 700, 701, 702))
    samplings = [
        SamplingParams(20, logit_bias=liked, frequency_penalty=0.4, repetition_penalty=1.2),
        SamplingParams(16, temperature=0.8, grammar=digits, presence_penalty=1.0),
        SamplingParams(12, logit_bias=((2, 99.0),), stop_token_ids=(2,), min_tokens=7),
        SamplingParams(9, temperature=0.8, top_p=0.9),
        SamplingParams(9, logprobs=LogprobOptions(1, prompt_from=1)),
        SamplingParams(9, logit_bias=liked, presence_penalty=2.0),
    ]
    prompts, flags = random_prompts([9, 3, 1, 20, 21, 5]), f"{LIMITS} {on_device}"
    eager = Replica(configure(checkpoint("qwen3"), f"{flags} --disable-cuda-graph"))
    expected = eager.run(prompts, samplings)

    drafting = "--speculative-algorithm NGRAM --disable-speculative-backoff"
    config = configure(checkpoint("qwen3"), f"{flags} {drafting} --speculative-num-draft-tokens 4")
    replica = graphed(config, make_drafter=(prophet := Prophet(config)))
    prophet.learn([p + tokens_of(r) for p, r in zip(prompts, expected, strict=True)], SOMETIMES)
    steps, edits, edit = count_steps(replica), [], Sampler.edit
    monkeypatch.setattr(Sampler, "edit", lambda *given: edits.append(given) or edit(*given))
    decodes, note = [], replica.before_sample
    replica.before_sample = lambda forward: decodes.append(forward.captured) or note(forward)
    replies = replica.run(prompts, samplings)

    assert list(map(tokens_of, replies)) == list(map(tokens_of, expected))
    np.testing.assert_allclose(scores_of(replies[4])[1], scores_of(expected[4])[1], atol=1e-3)
    assert steps[True, True, True] and steps[True, False, True]
    assert all(was_graph for *_, was_graph in steps)
    assert len(edits) <= decodes.count(None) < len(decodes) - 3


@pytest.mark.parametrize(
    ("counts", "past", "tokens"),
    [
        ([128], 0, 128),
        ([1, 128], 0, 256),
        ([1] * 16 + [2] * 8, 0, 32),
        ([1] * 17 + [2], 0, None),
        ([2] * 9, 0, None),
        ([600], 0, 600),
        ([601], 0, None),
        ([1, 20], 100_000, 32),
        ([500], 100_000, None),
    ],
)
def test_the_choice_of_a_bucket(counts, past, tokens):
    limits = {"context_length": 1 << 17, "prefill_tokens": 1024, "max_running_requests": 32}
    executor = {"cuda_graph_max_bs": 16, "cuda_graph_max_tokens": 600}
    graphs = PrefillGraphs(make_config(limits=limits, executor=executor))
    graphs.captured = dict.fromkeys(graphs.buckets, torch.zeros)
    counts = np.array(counts)
    bucket = graphs.bucket_for(HostBatch(np.arange(len(counts)), counts, past + counts))
    assert (bucket and bucket.tokens) == tokens
