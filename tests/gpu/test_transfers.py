"""The host tier, through the real scheduler, controller and runner."""

import ctypes
import os
import random
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from bulkhead.gpu.memory import host_tier
from bulkhead.gpu.runner.checks import BadBatch
from bulkhead.gpu.runner.staging import upload
from bulkhead.gpu.runner.startup import Startup
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.config import TiersConfig
from bulkhead.messages.steps import Offloaded, StepFinished, Transfer
from bulkhead.testing import make_config
from tests.gpu.replica import Replica, configure, random_prompts

POLICIES = ["write_through", "write_through_selective", "write_back"]
SMALL = "--dtype float32 --page-size 4 --chunked-prefill-size 24 --max-running-requests 2"
TIERS = "--enable-hierarchical-cache --hicache-ratio 8"
DELAY_CYCLES = 2_000_000
"""About a millisecond."""


def converse(replica, clients, rounds, new_tokens, reply_tokens=3):
    """Returns the conversations, and the logits of every reply."""
    rng, histories, logits = random.Random(0), [[] for _ in range(clients)], []
    for _ in range(rounds):
        prompts = [each + rng.choices(range(100, 5000), k=new_tokens) for each in histories]
        replies, round_logits = replica.generate(prompts, reply_tokens)
        histories = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        logits += round_logits
    return histories, torch.cat(logits)


def host_tokens(replica):
    return sum(reply[0].host_tokens for reply in replica.replies.values())


class PageComparer:
    """Compares each page that a load restores with that page as it was offloaded."""

    def __init__(self, replica, page_size):
        self._pools, self._size = replica.prepared.runner.pools, page_size
        self._offloaded, self._differences = {}, []
        transfers, runner = replica.prepared.transfers, replica.prepared.runner
        offload, load, verify = transfers.offload, transfers.load, runner.verify
        loads = []

        def watched_offload(transfer):
            with transfers.offload_stream.current():
                for places, pages in self._contents(transfer):
                    self._offloaded |= zip(places, pages, strict=True)
            return offload(transfer)

        def watched_verify(transfer):
            if loads and transfer is loads[-1]:
                for places, pages in self._contents(transfer):
                    before = torch.stack([self._offloaded[place] for place in places])
                    self._differences.append((before != pages).any())
            return verify(transfer)

        transfers.offload, runner.verify = watched_offload, watched_verify
        transfers.load = lambda transfer: loads.append(transfer) or load(transfer)

    def compare(self):
        """Those since the last call, of which there must be some."""
        assert not torch.stack(self._differences).any()
        self._differences.clear()

    def _contents(self, transfer):
        """Without waiting for the device, which would hide a race."""
        for index, (pool, packed) in enumerate(zip(self._pools, transfer.pages, strict=True)):
            pairs = [e for e in zip(unpack(transfer.slots), unpack(packed), strict=True) if e[1]]
            pages = pool.words.unflatten(1, (-1, self._size)).transpose(0, 1)
            chosen = upload(np.array([page for _, page in pairs]), pages.device)
            yield [(index, slot) for slot, _ in pairs], pages[chosen]


def host_slots(replica, config):
    prepared = replica.prepared
    slots = prepared.memory.host_pages
    return host_tier.map_for_cpu(config, prepared.transfers.descriptor, slots).pages


@pytest.mark.parametrize(
    ("family", "policy"),
    [("qwen3", policy) for policy in POLICIES]
    + [(family, "write_back") for family in ("gpt-oss", "deepseek-v2", "llama4")],
)
def test_conversations_that_outgrow_the_device_come_back_from_the_host(checkpoint, family, policy):
    # Each client sends its turn twice, which is what the selective policy waits for.
    def talk(replica):
        prompts = [each for each in random_prompts([45, 50, 41, 62], shared=9) for _ in range(2)]
        first, _ = replica.generate(prompts, 4)
        follow_ups = [p + r + [7] * 9 for p, r in zip(prompts, first, strict=True)]
        return replica.generate(follow_ups[::2], 4)

    tokens, logits = talk(Replica(configure(checkpoint(family), f"{SMALL} --disable-radix-cache")))
    flags = f"{SMALL} {TIERS} --max-total-tokens 96 --hicache-write-policy {policy}"
    replica = Replica(configure(checkpoint(family), flags))
    comparer = PageComparer(replica, 4)
    tiered_tokens, tiered_logits = talk(replica)
    assert tiered_tokens == tokens
    torch.testing.assert_close(tiered_logits, logits, atol=1e-3, rtol=0)
    comparer.compare()
    hits = [replica.replies[request][0].cached_tokens for request in range(8, 12)]
    assert all(hit >= least for hit, least in zip(hits, [44, 48, 40, 60], strict=True))
    assert host_tokens(replica) >= 100
    assert replica.scheduler.idle
    assert replica.controller.idle


def test_a_page_damaged_on_the_host_is_computed_again(checkpoint):
    config = configure(checkpoint("qwen3"), f"{SMALL} {TIERS} --max-total-tokens 48")
    replica = Replica(config)
    prompt, other = random_prompts([41, 44])
    expected, _ = replica.generate([prompt], 4)
    replica.generate([other], 4)
    host_slots(replica, config)[3, 100] ^= 1
    assert replica.generate([prompt], 4)[0] == expected
    assert replica.replies[2][0].cached_tokens == 0
    replica.generate([other], 4)
    assert replica.generate([prompt], 4)[0] == expected
    assert replica.replies[4][0].host_tokens == 40


def test_a_page_damaged_on_the_device_reaches_no_tier_and_no_answer(checkpoint):
    # The prompt leaves two pages free, the reserve and the headroom, so it is not yet offloaded.
    flags = f"{SMALL} {TIERS} --max-total-tokens 52 --hicache-write-policy write_back"
    replica = Replica(configure(checkpoint("qwen3"), flags))
    prompt, other = random_prompts([41, 48])
    expected, _ = replica.generate([prompt], 4)
    third_page = list(replica.scheduler.cache.tree.evictable)[-3].page
    replica.prepared.runner.pools[0].words[1, 4 * third_page, 5] ^= 1
    answers = []
    replica.after_answer = answers.append
    replica.generate([other], 4)
    assert [e.bad_pages for e in answers if isinstance(e, Offloaded) and e.bad_pages] == [
        pack([third_page])
    ]
    assert replica.generate([prompt], 4)[0] == expected
    assert replica.replies[2][0].host_tokens == 8
    assert not any(each.bad_pages for each in answers if isinstance(each, StepFinished))


@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "deepseek-v2", "llama4"])
def test_takeovers_between_copies_change_no_token(checkpoint, family):
    calm = Replica(configure(checkpoint(family), SMALL))
    expected, _ = converse(calm, clients=3, rounds=3, new_tokens=14)
    replica = Replica(configure(checkpoint(family), f"{SMALL} {TIERS} --max-total-tokens 64"))
    steps = []

    def fault_now_and_then(answer):
        steps.extend([answer] if isinstance(answer, StepFinished) else [])
        if isinstance(answer, StepFinished) and len(steps) % 5 == 0:
            if len(steps) % 10 == 0:
                replica.prepared.runner.pools[-1].words[0, ::7] = 0x40404040
            replica.take_over()

    replica.after_answer = fault_now_and_then
    assert converse(replica, clients=3, rounds=3, new_tokens=14)[0] == expected
    assert host_tokens(replica) > 0


GOOD = Transfer([pack([1, 2])], pack([0, 1]), pack([0, 4]), pack([5] * 8))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"pages": [pack([1, 9])]}, "page 9 is outside"),
        ({"pages": [pack([0, 1])]}, "page 0 is outside"),
        ({"pages": [pack([2, 2])]}, "in a copy twice"),
        ({"pages": [pack([1])]}, "lacks a page"),
        ({"pages": []}, "lacks a page table"),
        ({"slots": pack([0, 16])}, "host slot 16 is outside"),
        ({"slots": pack([-1, 0])}, "host slot -1 is outside"),
        ({"tokens": pack([5] * 7)}, "misdescribed"),
    ],
)
def test_a_copy_out_of_bounds_is_refused(change, problem):
    config = make_config(executor={"max_total_tokens": 32}, tiers=TiersConfig())
    transfers = Startup(config).load().transfers
    for copy in transfers.load, transfers.offload:
        with pytest.raises(BadBatch, match=problem):
            copy(replace(GOOD, **change))


def delay(replica, stream, patch):
    """Before each copy, or each forward pass."""
    transfers, runner = replica.prepared.transfers, replica.prepared.runner
    copies = getattr(transfers, f"{stream}_stream", None)
    owner, name = (copies, "copy") if copies else (runner, "forward")
    real = getattr(owner, name)

    def delayed(*arguments):
        with copies.current() if copies else nullcontext():
            torch.cuda._sleep(DELAY_CYCLES)
        return real(*arguments)

    patch.setattr(owner, name, delayed)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "policy"),
    [("qwen3", policy) for policy in POLICIES]
    + [(family, "write_through") for family in ("gpt-oss", "deepseek-v2")],
)
def test_restored_pages_are_byte_equal_whichever_stream_is_late(checkpoint, family, policy):
    # A quarter of the conversations fit; the selective policy needs them to stay for a round.
    pool = 40960 if policy == "write_through_selective" else 13824
    flags = (
        f"--device cuda --dtype bfloat16 --attention-backend triton --page-size 64 {TIERS} "
        f"--max-running-requests 4 --max-total-tokens {pool} --hicache-write-policy {policy} "
        '--json-model-override-args {"max_position_embeddings":4096} --context-length 4096'
    )
    replica = Replica(configure(checkpoint(family), flags))
    comparer, answers, runs = PageComparer(replica, 64), [], []
    replica.after_answer = answers.append
    for stream in "load", "offload", "step":
        replica.flush()
        with pytest.MonkeyPatch.context() as patch:
            delay(replica, stream, patch)
            runs.append(converse(replica, clients=20, rounds=10, new_tokens=256, reply_tokens=4))
        comparer.compare()
        assert not any(getattr(answer, "bad_pages", b"") for answer in answers)
    # The schedule is the same each time, so a layer that ran ahead of its pages would show.
    assert all(said == runs[0][0] and torch.equal(logits, runs[0][1]) for said, logits in runs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_device_that_shares_no_memory_serves_with_a_host_tier(checkpoint, monkeypatch, device):
    flags = f"{SMALL} {TIERS} --max-total-tokens 96 --context-length 96 --device {device}"
    config = configure(
        checkpoint("qwen3"), flags + " --attention-backend triton" * (device != "cpu")
    )
    expected, _ = converse(Replica(config), clients=4, rounds=3, new_tokens=12)
    if device == "cuda":
        monkeypatch.setattr("bulkhead.gpu.memory.vmm.allocate", refuse)
    replica = Replica(replace(config, executor=replace(config.executor, holds_memory=False)))
    assert converse(replica, clients=4, rounds=3, new_tokens=12)[0] == expected
    assert host_tokens(replica) > 0
    assert os.fstat(replica.prepared.pool.descriptor).st_size == 0


def refuse(*_):
    raise RuntimeError("CUDA driver error: CUDA_ERROR_INVALID_VALUE")


def test_a_host_tier_that_the_driver_refuses_is_pinned_by_each_executor(monkeypatch, caplog):
    pinned = {}
    vmm = SimpleNamespace(allocate=refuse, Location=mock.Mock(), pin=pinned.__setitem__)
    monkeypatch.setattr("bulkhead.gpu.memory.vmm", vmm, raising=False)
    config = make_config(executor={"device": "cuda"}, tiers={})
    descriptor = host_tier.create(config, 3)
    assert "SYS_NICE" in caplog.text
    (pages := host_tier.map_for_cpu(config, descriptor, 3).pages)[:] = 7
    address = host_tier.map_for_gpu(config, descriptor, 3)
    assert ctypes.string_at(address, pinned[address]) == pages.tobytes()


@pytest.mark.gpu
def test_pages_past_2_to_the_31_elements_are_copied_and_nothing_else_is():
    config = make_config(
        model={
            "num_hidden_layers": 1,
            "num_key_value_heads": 8,
            "num_attention_heads": 8,
            "head_dim": 128,
        },
        limits={"page_size": 64},
        executor={
            "device": "cuda",
            "dtype": "bfloat16",
            "attention_backend": "triton",
            "max_total_tokens": 2_200_000,
        },
        tiers=TiersConfig(host_bytes=5 * 10**9),
    )
    prepared = Startup(config).load()
    prepared.pool.protect(writable=True)
    [pool], transfers, last_slot = (
        prepared.runner.pools,
        prepared.transfers,
        prepared.memory.host_pages - 1,
    )
    pool.words.fill_(7)
    pages = pool.words.unflatten(1, (-1, 64))
    source, target = pages.shape[1] - 1, 2**31 // 1024 // 64
    pages[:, source].random_(8, 2**31)
    torch.cuda.synchronize()
    moved = Transfer([pack([source])], pack([last_slot]), pack([0]), pack([0] * 64))
    transfers.offload(moved)
    slots = host_tier.map_for_cpu(config, transfers.descriptor, last_slot + 1).pages
    stored = slots[last_slot, : -4 * 64].view(np.int32)
    assert np.array_equal(stored, pages[:, source].cpu().numpy().ravel())
    transfers.load(replace(moved, pages=[pack([target])])).wait_for_layer(0)
    assert torch.equal(pages[:, target], pages[:, source])
    assert (pages[:, :, 0, 0] != 7).any(0).nonzero().flatten().tolist() == [target, source]
