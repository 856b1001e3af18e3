"""The scrubber on a real runner: no false alarm, and the repair of KV and of weights."""

import math
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from bulkhead.actors.executor.worker import Job
from bulkhead.actors.scheduler import scrubber
from bulkhead.gpu.faults.injection import Injector
from bulkhead.gpu.memory.held_weights import WeightsDamaged
from bulkhead.gpu.runner.startup import Startup
from bulkhead.messages.faults import Inject
from bulkhead.messages.lifecycle import LoadWeights
from bulkhead.messages.requests import SamplingParams
from bulkhead.messages.steps import Scrub, Scrubbed, Verify
from tests.gpu.drafts import write_llama
from tests.gpu.families import write_for_ranks
from tests.gpu.replica import Replica, configure, random_prompts, tokens_of
from tests.gpu.test_chained_drafts import write_pair

SMALL = (
    "--dtype float32 --page-size 4 --chunked-prefill-size 13 --max-running-requests 3 "
    "--context-length 56 --max-total-tokens 56"
)
TIERS = "--enable-hierarchical-cache --hicache-ratio 8"
PROMPTS = random_prompts([30, 21, 1, 16, 33], shared=9)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def flags(request):
    backend = "--attention-backend triton" * (request.param == "cuda")
    return f"{SMALL} --device {request.param} {backend}"


def generate(replica, prompts=PROMPTS, *, scrubbing):
    """With `scrubbing`, a slice is due whenever the last has been answered, until the end."""

    def hurry(answer):
        if scrubbing and not replica.scheduler.scrubber.resting:
            replica.scheduler.scrubber.due_at = 0

    replica.after_answer = hurry
    return list(map(tokens_of, replica.run(prompts, [SamplingParams(6)] * len(prompts))))


@pytest.mark.parametrize("kind", ["windows", "recurrent", "drafts"])
def test_every_pool_is_scrubbed_with_no_false_alarm(tmp_path, flags, kind):
    if kind == "drafts":
        flags += " " + write_pair(tmp_path, "eagle3")[1]
    else:
        write_for_ranks("gpt-oss" if kind == "windows" else "qwen3.5", tmp_path)
    replica = Replica(configure(tmp_path, f"{flags} {TIERS}"))
    events, pools = replica.scheduler.events, replica.prepared.runner.pools
    expected = generate(replica, scrubbing=True)
    generate(replica, [a + b + [7] for a, b in zip(PROMPTS, expected, strict=True)], scrubbing=True)
    assert any(reply[0].host_tokens for reply in replica.replies.values())
    assert events["scrub pass"] > 10 and not events["damaged page"]

    for pool in pools[: 2 if kind == "recurrent" else None]:  # inputs are never cached
        before = events["damaged page"]
        pool.words[-1, :, -1].bitwise_xor_(1)
        replica.scheduler.scrubber.due_at = 0
        replica.run([], [])
        assert events["damaged page"] > before
        assert generate(replica, scrubbing=False) == expected


@pytest.mark.parametrize(
    ("family", "more", "group"),
    [
        ("gpt-oss", "", 1),
        ("qwen3.5", "", 1),
        ("qwen3.5", "", 2),
        ("qwen3-moe", "--enable-return-routed-experts --disable-radix-cache", 1),
    ],
    ids=["window", "snapshot", "inputs", "routed experts"],
)
def test_a_page_is_checked_before_its_reuse_though_no_pass_is_due(
    tmp_path, monkeypatch, flags, family, more, group
):
    # The replica's clock stands still, so a slow device would spend any finite budget.
    monkeypatch.setattr(scrubber, "BURST_S", math.inf)
    write_for_ranks(family, tmp_path)
    replica = Replica(configure(tmp_path, f"{flags} {more}"))
    scheduler, pool = replica.scheduler, replica.prepared.runner.pools[group]
    scheduler.scrubber.out_of_turn_at, events = 0, scheduler.events
    expected = generate(replica, scrubbing=False)
    assert events["slice out of turn"] and not (events["damaged page"] or events["scrub pass"])

    def damage(_):
        for request in scheduler.admission.running:
            if len(request.tokens) == request.prompt_length + 1 and request.prompt_length == 33:
                page = request.pages.tables[group].pages[request.pages.tables[group].start]
                pool.words[-1, page * pool.page_slots, -1].bitwise_xor_(1)
                replica.after_answer = lambda _: None

    replica.flush()
    replica.after_answer = damage
    replies = replica.run(PROMPTS[::-1], [SamplingParams(6)] * len(PROMPTS))
    assert events["damaged page"] == 1 and list(map(tokens_of, replies)) == expected[::-1]


def test_a_running_request_is_recomputed_without_a_prefix_cache(tmp_path, flags):
    replica = Replica(configure(write_llama(tmp_path), f"{flags} --disable-radix-cache"))
    scheduler, samplings = replica.scheduler, [SamplingParams(20)]
    [expected] = map(tokens_of, replica.run(PROMPTS[:1], samplings))

    def damage(answer):
        if len(replica.replies[1]) == 5 and not isinstance(answer, Scrubbed):
            Injector(replica.prepared).inject(Inject("damage_kv"))
            scheduler.scrubber.start(0)
            scheduler.scrubber.due_at, replica.after_answer = 0, lambda _: None

    replica.after_answer, before = damage, replica.admissions
    assert list(map(tokens_of, replica.run(PROMPTS[:1], samplings))) == [expected]
    assert scheduler.events["damaged page"] and replica.admissions == before + 2


def scrub_weights(replica):
    everything = Scrub(0, Verify([], b"", b""), 0, 1 << 40)
    return replica._worker.launch(Job(everything))()


@pytest.mark.parametrize("more", ["", "--load-format dummy", "--quantization fp8"])
def test_one_wrong_bit_in_the_weights_is_found_and_reloaded(tmp_path, flags, more):
    config = configure(write_llama(tmp_path), f"{flags} {more}")
    replica = Replica(config)
    held, memory = replica.prepared.weights, replica.prepared.memory
    intact = held.region.data.clone()
    assert scrub_weights(replica).bad_indices == b""
    Injector(replica.prepared).inject(Inject("damage_weights"))
    with pytest.raises(WeightsDamaged, match="1 blocks"):
        scrub_weights(replica)
    successor = Startup(config).attach(memory, *replica.prepared.descriptors)
    order = LoadWeights(fingerprint=memory.fingerprint)
    assert successor.load_weights(order) == memory.fingerprint
    assert torch.equal(held.region.data, intact)


def test_a_reload_takes_other_weights_only_when_asked_to(tmp_path, flags):
    (folder := tmp_path / "first").mkdir()
    config = configure(write_llama(folder), flags)
    other = shutil.copytree(folder, tmp_path / "other")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.down_proj.weight"] *= -3
    save_file(tensors, other / "model.safetensors")
    replica = Replica(config)
    prepared, first = replica.prepared, generate(replica, scrubbing=False)
    gone = LoadWeights(str(tmp_path / "gone"), prepared.memory.fingerprint)
    assert prepared.load_weights(gone) == gone.fingerprint, "intact weights need no checkpoint"

    Injector(prepared).inject(Inject("damage_weights"))
    with pytest.raises(WeightsDamaged, match="cannot be loaded again"):
        prepared.load_weights(gone)
    with pytest.raises(WeightsDamaged, match="no longer those"):
        prepared.load_weights(replace(gone, folder=str(other)))

    fresh = Replica(configure(other, flags))
    assert prepared.load_weights(LoadWeights(str(other))) == fresh.prepared.memory.fingerprint
    replica.flush()
    assert generate(replica, scrubbing=True) == generate(fresh, scrubbing=False) != first
