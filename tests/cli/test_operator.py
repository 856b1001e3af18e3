"""What the operator's commands refuse, and how a drill judges. tests/server has them succeed."""

import argparse
import json
import socket
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import attrs
import msgspec
import pytest
from msgspec.structs import replace

from bulkhead.bench.client import Reply, Request
from bulkhead.bench.drill import Plan, longest_gap_ms, loss_of, stalled_ms, target_of
from bulkhead.bench.remote import Status
from bulkhead.cli import control
from bulkhead.cli.drill import _faults
from bulkhead.cli.main import main
from bulkhead.messages.config import StartError
from bulkhead.messages.faults import Incident

COMMANDS = [["status"], ["incidents"], ["restart", "executor"], ["stop"], ["drill"]]


def actor(name, state="ready"):
    role = name.partition("-")[0]
    known = {"name": name, "role": role, "state": state, "restarts": 0, "restarts_left": 20}
    return known | dict.fromkeys(["rank", "replica", "pid"])


@pytest.fixture
def status(tmp_path):
    """As a server in another container might give it: the directory is here, the processes not."""
    names = ["supervisor", "gateway", "tokenizer", "executor-0", "standby-0", "standby-1"]
    return {
        "state": "ready",
        "actors": [*map(actor, names), actor("scheduler", "starting")],
        "requests": {"running": 0, "waiting": 0},
        "pages": {"total": 1, "free": 1, "cached": 0, "in_use": 0},
        "degraded": ["cuda_graphs"],
        "standbys": 2,
        "fault_injection": True,
        "control": str(tmp_path),
    }


@pytest.fixture
def port(status):
    """Of a server that answers every GET with the status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(status).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def refusal(port, capsys):
    def refusal(*words, port=port):
        assert main([*words, "--port", str(port)]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return refusal


@pytest.mark.parametrize("words", COMMANDS)
def test_a_server_that_is_absent_or_no_bulkhead_is_named(refusal, status, port, words):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        absent = unused.getsockname()[1]
        assert f"cannot reach http://127.0.0.1:{absent}" in refusal(*words, port=absent)
    status.clear()
    assert f"127.0.0.1:{port} does not answer" in refusal(*words)
    assert "leave one out" in refusal(*words, "--url", f"127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("stop", "only the user who started the server can"),
        ("restart executor", "only the user who started the server can"),
        ("restart engine", "no actor engine; the server has gateway, tokenizer, executor-0"),
        ("restart cache_controller", "started without --enable-hierarchical-cache"),
        ("restart storage", "started without --enable-hierarchical-cache"),
        ("restart supervisor", "the server itself"),
        ("restart standby-1", "that is standby-0"),
        ("restart scheduler", "scheduler is still starting"),
        ("drill --faults nan stop", "stop sends a signal"),
        ("drill --faults restart_gateway", "restart_gateway sends a signal or an order"),
        ("drill --timeout 0.5", "gave up waiting for every actor to be ready"),
    ],
)
def test_refusals(refusal, line, reason):
    assert reason in refusal(*line.split())


def test_a_drill_needs_the_servers_consent(refusal, status):
    status["fault_injection"] = False
    assert "--enable-fault-injection" in refusal("drill", "--faults", "kill_tokenizer")


def test_a_poison_drill_needs_the_restarts_that_a_conviction_takes(refusal, status):
    status["actors"][3]["restarts_left"] = 1
    assert "poison needs 2 restarts" in refusal("drill", "--faults", "poison")


@pytest.mark.parametrize("lost", [[], ["a", "b"]])
async def test_a_restart_of_the_gateway_fails_if_its_record_shows_a_loss(lost, autojump_clock):
    told = dict.fromkeys(["time", "error", "likely_cause", "action"], "")
    old = Incident(id="old", actor="gateway", rank=None, kind="kill", lost=["c"], **told)
    filed = replace(old, id="new", kind="restart", lost=[])
    polls = [[old], [old, filed], [old, replace(filed, lost=lost, stall_ms=9.0)]]

    class Server:
        async def incidents(self):
            return polls.pop(0)

    with pytest.raises(StartError, match=r"2 of its replies .* new") if lost else nullcontext():
        await control._check_handover(Server(), {"old"}, 60)
    assert not polls


def test_status_says_what_is_switched_off(port, capsys):
    assert main(["status", "--url", f"http://127.0.0.1:{port}/v1"]) == 0
    said = capsys.readouterr().out
    assert "cuda_graphs, until `bulkhead restart executor`" in said
    assert "host tier" not in said


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"version": "step-3"}, "weight version step-3"),
        ({"paused": True}, "generation paused, until POST /continue_generation"),
        (
            {"released": True, "paused": True},
            "memory released, until POST /resume_memory_occupation",
        ),
        ({"needs_update": "their folder is gone"}, "needs an update their folder is gone"),
    ],
)
def test_status_says_what_a_trainer_has_changed(port, status, capsys, change, line):
    def lines(weights):
        status["weights"] = weights
        assert main(["status", "--port", str(port)]) == 0
        return {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}

    untouched = {"version": "default", "paused": False, "released": False, "needs_update": None}
    assert lines(untouched | change) - lines(untouched) == {line}


@pytest.fixture
def fleet(status):
    """Two replicas of 16 ranks, each on two nodes, and a third that is lost."""
    status["actors"] = [actor("gateway")]
    for role, count in [("scheduler", 1), ("executor", 16), ("standby", 16)]:
        for number in range(2 * count):
            (replica, rank), ranked = divmod(number, count), count > 1
            place = {"replica": replica, "rank": rank if ranked else None, "node": number // 8}
            status["actors"].append(actor(f"{role}-{number}") | place | {"pid": 100 + number})
    loads = {key: status[key] for key in ("requests", "pages")}
    status["replicas"] = [{"state": "ready", **loads}] * 2
    status["replicas"].append({"state": "lost", "reason": "node 4 cannot be reached", **loads})
    speculation = {"algorithm": "DFLASH", "block": 16, "rounds": 9, "accept_length": 3.456}
    status |= {"ranks": 16, "nodes": 6, "speculation": speculation | {"active": False}}
    status |= {"standbys": 1, "state": "recovering"}
    return status


def test_status_gives_a_group_one_row_for_each_node(port, fleet, capsys):
    assert main(["status", "--port", str(port)]) == 0
    said = capsys.readouterr().out.splitlines()
    assert len(said) < 25 and max(map(len, said)) <= 100
    assert {
        "speculation DFLASH, blocks of 16, backed off; acceptance length 3.46 over 9 rounds",
        "2 lost 0 0 0 node 4 cannot be reached",
        "scheduler-1 1 0 - ready 0 20 101",
        "executor-24..31 1 3 8..15 ready 0 20 124 125 126 127 ...",
    } <= {" ".join(line.split()) for line in said}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("restart executor-17", "of every replica is restarted together"),
        ("drill --rank 16", "--rank must be from 0 to 15"),
        ("drill --replica 3", "--replica must be from 0 to 2"),
        ("drill --replica 2", "replica 2 is lost: node 4"),
    ],
)
def test_refusals_with_replicas(refusal, fleet, line, reason):
    assert reason in refusal(*line.split())


def test_a_drill_strikes_the_first_replica_that_is_not_lost(fleet):
    fleet["replicas"].reverse()
    flags = argparse.Namespace(replica=None, rank=0, faults=None)
    assert "second_fault" in _faults(flags, msgspec.convert(fleet, Status))
    assert flags.replica == 1


def test_a_drill_waits_for_whole_groups_and_signals_only_this_node(fleet):
    status = msgspec.convert(fleet, Status)
    assert status.all_ready
    assert [target_of("stop", status, 0, rank) for rank in (7, 8)] == [107, None]
    assert target_of("kill_scheduler", status, 1, 3) == 101
    del fleet["actors"][-16:]
    assert not msgspec.convert(fleet, Status).all_ready


TIERS = {
    "page_bytes": 10**7,
    "prompt_tokens": 200,
    "cached_tokens": {"device": 100, "host": 50, "storage": 1},
    "host": {"total_pages": 7000, "used_pages": 12},
    "storage": None,
}


def test_status_shows_the_tiers(port, status, capsys):
    storage = {"backend": "file", "available": False, "fetched_pages": 3, "stored_pages": 9}
    status["tiers"] = TIERS | {"storage": storage | {"failures": {"full": 2, "timeout": 1}}}
    assert main(["status", "--port", str(port)]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[3:7]] == [
        "host tier 12 of 7000 pages in use, 70 GB in all",
        "storage file, unavailable, 3 pages read, 9 written",
        "storage failures 2 full, 1 timeout",
        "cache hits 50.0% device, 25.0% host, 0.5% storage",
    ]


def test_restart_says_why_a_tiers_actor_is_absent(refusal, status):
    status |= {"tiers": TIERS, "degraded": ["cache_tiers"]}
    assert "without --hicache-storage-backend" in refusal("restart", "storage")
    assert "switched the cache tiers off" in refusal("restart", "cache_controller")


WHOLE = Reply(
    Request.of({"prompt": [1], "max_tokens": 3, "ignore_eos": True}),
    pieces=["a", "b"],
    finish_reason="length",
    output_tokens=3,
    event_times=[1.0, 1.1, 1.2],
)


@pytest.mark.parametrize(
    ("change", "loss"),
    [
        ({}, None),
        ({"finish_reason": None}, "the stream ended without a finish reason"),
        ({"event_times": [1.0, 1.1]}, "2 events arrived for 3 tokens"),
        ({"event_times": [1.0, 1.1, 1.2, 1.3]}, "4 events arrived for 3 tokens"),
        ({"event_times": [1.0, 1.1], "accepted_tokens": 1}, None),
        ({"accepted_tokens": 1}, "3 events arrived for 3 tokens, 1 of them drafted"),
        ({"pieces": ["a", "c"]}, "the text differs from an undisturbed run's"),
    ],
)
def test_a_drill_notices_what_is_lost_repeated_or_changed(change, loss):
    assert loss_of(attrs.evolve(WHOLE, **change), WHOLE) == loss


def test_gaps_before_the_fault_and_waits_for_a_first_token_do_not_count():
    early = attrs.evolve(WHOLE, event_times=[1, 4, 4.25, 4.3])
    late = attrs.evolve(WHOLE, event_times=[9, 9.1])
    assert longest_gap_ms([early, late], since=4.1) == 250
    assert longest_gap_ms([early, late], since=10) is None


def test_a_clients_stalls_add_up_and_its_usual_gaps_do_not():
    twice = attrs.evolve(WHOLE, event_times=[0, 1, 2, 12, 13, 14, 20, 21, 23])
    once = attrs.evolve(WHOLE, event_times=[0, 1, 2, 5, 6])
    assert (stalled_ms([twice, once], since=1.5), stalled_ms([once], since=1.5)) == (16000, 3000)
    assert stalled_ms([twice], since=30) is None


def test_only_a_poison_request_holds_the_poison():
    plan = Plan(1, 200, 1, vocab_size=3, temperature=0, seed=0, in_prefill=False, compare=False)
    assert plan.request("a") == plan.request("a") != plan.request("b")
    assert set(json.loads(plan.request("a").body)["prompt"]) == {0, 1}
    assert json.loads(plan.request("a", poisoned=True).body)["prompt"][-1] == 2
