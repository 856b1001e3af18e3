import itertools
import os
import subprocess
import sys
from collections import Counter

import pytest
from msgspec.structs import replace

from bulkhead.testing import simulate
from bulkhead.testing.simulation import scenario
from tests.cache_groups import regroup

SEEDS, SHARDS = 800, 8

COVERING_SEEDS = [
    *(1, 13, 27, 31, 73, 116, 122, 124, 193, 202, 237, 269, 298, 329),
    *(482, 486, 529, 619, 730, 760, 764),
]
"""Together these reach every path. A change to a core changes every run, and then the search goes
on through other seeds. Put the ones that it needed here to make the test quick again."""

TIERS = ["cache_controller", "storage"]
PATHS = [
    *(f"death: {role}" for role in ["gateway", "tokenizer", "scheduler", "executor", "standby"]),
    *(f"death: {role}, starting" for role in ["tokenizer", "scheduler", "standby"]),
    *(f"restart: {role}" for role in ["gateway", "tokenizer", "scheduler", "executor", "standby"]),
    *(f"client: {ending}" for ending in ["completed", "cancelled", "not finite"]),
    *(f"client: {ending}" for ending in ["convicted", "refused again", "turned away", "shut out"]),
    *(f"exit: {cause}" for cause in ["drained", "budget spent", "no executor", "could not start"]),
    *("call resumed", "call resumed alone", "death: gateway, starting"),
    *("death during verification", "write by a dying executor", "bad pages found", "isolation"),
    *("death during isolation", "death before a verdict", "suspect was waiting"),
    *("feature off", "feature back on", "failing", "transient NaN", "crash dump", "hurried"),
    *("preemption", "eviction", "prefix hit", "wait for a shared prefill", "displaced page"),
    *(f"{event}: {role}" for event in ["death", "restart"] for role in TIERS),
    *(f"death in mid-transfer: {role}" for role in ["gateway", "tokenizer", "scheduler", *TIERS]),
    *("death in mid-transfer: executor", "copy by a dying executor", "hit: host", "hit: storage"),
    *("copy by a dying storage actor", "bad pages loaded", "bad pages kept from the host tier"),
    *("damaged slot kept from storage", "page lost from storage", "prefetch timed out"),
    *("tiers back on", "host eviction", "pinned page evicted", "copies outlive their controller"),
    *("bad window page found", "window page evicted", "match backs off"),
    *("draft rejected", "whole block accepted", "no room for a draft", "draft pages reclaimed"),
    *("late mask", "mask built between steps"),
    *("drafts given up", "ranks disagree", "a later rank is named", "replica lost for good"),
    *(f"node {fate}" for fate in ["stalled", "cut off", "killed", "overdue"]),
    *(f"node back {when}" for when in ["unmissed", "early", "late"]),
    *("client: waited for a node", "a replica serves beside a fault", "lost: budget spent"),
]
SCRUBBED_PATHS = [
    *(f"damaged {name} scrubbed" for name in ["page", "window page", "snapshot", "input page"]),
    *("repair inherited", "no damage missed"),
    *("weights reloaded", "death during a reload", "exit: no checkpoint", "hit: storage"),
]
TRAINED_PATHS = [
    *(
        f"{command} {end}"
        for command in ["UpdateFromDisk", "EndUpdate"]
        for end in ["done", "failed"]
    ),
    *("ResumeDevice done", "weights restored", "needs an update", "death during Commit"),
    *("hit: host", "hit: storage"),
]
RECURRENT_PATHS = [
    *("state torn", "bad snapshot found", "bad input page found", "snapshot evicted"),
    *("prefix hit", "match backs off", "snapshot loaded", "hit: host", "hit: storage"),
    *("secondary group is full", "preemption", "draft rejected", "late mask"),
]


@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(shard, marks=pytest.mark.slow) for shard in range(1, SHARDS))]
)
def test_every_seed_holds(shard):
    size = SEEDS // SHARDS
    seen = sum(map(simulate, range(shard * size, (shard + 1) * size)), Counter())
    assert seen["client: completed"] > 2 * size


def test_the_seeds_reach_every_path():
    missing = set(PATHS)
    for seed in itertools.chain(COVERING_SEEDS, range(6000)):
        events = Counter()
        if reached := missing.intersection(simulate(seed, events=events) + events):
            print(f"seed {seed} reaches {sorted(reached)}")
        if not (missing := missing - reached):
            break
    assert not missing


def test_seeds_hold_with_three_cache_groups(monkeypatch):
    monkeypatch.setattr(scenario, "WINDOW_SHARE", 1)
    regroup(monkeypatch, lambda groups: [*groups, replace(groups[1], layers=(), lookback=6)])
    seen = sum(map(simulate, range(40)), Counter())
    assert seen["hit: host"] and seen["hit: storage"] and seen["bad window page found"]


def test_seeds_hold_with_two_full_attention_groups(monkeypatch):
    regroup(monkeypatch, lambda groups: [groups[0], replace(groups[0], layers=()), *groups[1:]])
    events = Counter()
    seen = sum((simulate(seed, events=events) for seed in range(40)), Counter())
    assert seen["hit: host"] and seen["hit: storage"] and events["displaced page"]


def test_seeds_hold_with_recurrent_layers():
    seen, first = Counter(), scenario.FIRST_RECURRENT_SEED
    for seed in range(first, first + 120):
        seen += simulate(seed, events=seen)
    assert not [path for path in RECURRENT_PATHS if not seen[path]]


def test_seeds_hold_with_silent_damage():
    seen, first = Counter(), scenario.FIRST_SCRUBBED_SEED
    for seed in range(first, first + 1000):
        seen += simulate(seed)
        if seed >= first + 60 and all(seen[path] for path in SCRUBBED_PATHS):
            return
    pytest.fail(f"no seed reaches {[path for path in SCRUBBED_PATHS if not seen[path]]}")


def test_seeds_hold_with_more_adapters_than_slots():
    first = scenario.FIRST_LORA_SEED
    seen = sum(map(simulate, range(first, first + 60)), Counter())
    assert seen["adapter evicted"] > 20 and seen["client: completed"] > 120


def test_seeds_hold_with_images():
    seen = sum(map(simulate, scenario.IMAGE_SEEDS[:20]), Counter())
    assert all(seen[path] for path in ["whole image", "part of an image", "hit: host"])


def test_seeds_hold_with_a_model_that_embeds():
    seen = sum(map(simulate, scenario.POOLING_SEEDS[:30]), Counter())
    assert seen["client: completed"] > 60 and seen["client: convicted"] and seen["hit: device"]


def test_seeds_hold_with_a_trainer():
    seen, first = Counter(), scenario.FIRST_TRAINED_SEED
    for seed in range(first, first + 1000):
        seen += simulate(seed)
        if seed >= first + 30 and all(seen[path] for path in TRAINED_PATHS):
            return
    pytest.fail(f"no seed reaches {[path for path in TRAINED_PATHS if not seen[path]]}")


def test_a_seed_replays_exactly_in_another_process():
    lines = []
    for seed in range(5):
        simulate(seed, trace=lines.append)
    command = [sys.executable, "-m", "bulkhead.testing.simulation", "--seeds", "0", "5", "--trace"]
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines()[: len(lines)] == lines
    assert "0 of 5 seeds failed" in printed.stdout
