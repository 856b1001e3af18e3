"""A gateway is replaced under its clients, whose replies must be what they would have been."""

import itertools
import math
import re
import time
from functools import partial

import attrs
import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from bulkhead.gateway import actor
from bulkhead.gateway.api.admin import AdminRoutes
from bulkhead.gateway.api.openai.choices import ChoicesFormat
from bulkhead.gateway.http import body as bodies
from bulkhead.gateway.http import connection
from bulkhead.messages.base import Message, pack
from bulkhead.messages.faults import CallsLost, Inject, Resumed, Verdict
from bulkhead.messages.lifecycle import Drained, HandedOver, HandOver
from bulkhead.messages.requests import Encode, QueueStats
from bulkhead.messages.stats import SchedulerStats
from tests.gateway.api.script import THINK_SAY_CALL, play
from tests.gateway.harness import (
    CHAT,
    COMPLETIONS,
    DEAD,
    GENERATE,
    HELLO,
    LENGTH,
    MESSAGES,
    RESPONSES,
    Killed,
    gateway,
)

BIG = "x" * 100_000
STREAM = {"prompt": [5], "max_tokens": 40, "stream": True}
BODIES = {
    CHAT: {"messages": HELLO, "temperature": 1, "stream_options": {"include_usage": True}},
    COMPLETIONS: {"prompt": "hello"},
    GENERATE: {"text": "hello"},
    RESPONSES: {"input": "hello"},
    MESSAGES: {"model": "m", "messages": HELLO, "max_tokens": 9},
}


@pytest.fixture(params=["the kernel counts", "the journal counts"])
def either_count(request, monkeypatch):
    if request.param == "the journal counts":
        monkeypatch.setattr(connection, "written_by_kernel", lambda _: None)


async def caught_up(gw):
    """Returns once the gateway has handled all that the tokenizer has sent."""
    caller = await gw.post("/tokenize", {"prompt": "a"})
    await gw.encode([1])
    await caller.answer()
    await caller.stream.aclose()


def pattern_of(answer):
    """The reply, with a number for each of its ids and creation times, and without latencies."""
    numbers = {}
    text = re.sub(
        r'(latency": ?)[\d.e-]+', r"\1", f"{answer.headers['x-request-id']} {answer.body}"
    )
    return re.sub(
        r"[0-9a-f]{24,}|\d{10}", lambda m: str(numbers.setdefault(m[0], len(numbers))), text
    )


@pytest.mark.parametrize("stream", [True, False])
async def test_every_route_goes_on_from_every_point(monkeypatch, stream):
    monkeypatch.setattr(time, "time", itertools.count(1_800_000_000).__next__)
    steps = [{"queue_stats": QueueStats(0.25, 1)}, *THINK_SAY_CALL[1:]]

    async def converse(disturb):
        callers = []
        for path, body in BODIES.items():
            callers.append(await gw.post(path, body | {"stream": stream}))
            await gw.tokenizer.expect(Encode)
        await gw.replace()
        for _ in callers:
            await gw.encode([5, 6, 7])
        first = submits = [await gw.submitted() for _ in callers]
        for position, step in enumerate(steps):
            if disturb:
                await caught_up(gw)
                await gw.replace()
                submits = [await gw.submitted() for _ in callers]
                assert {submit.output for submit in submits} == {pack(range(100, 100 + position))}
                assert [(s.name, s.sampling) for s in submits] == [
                    (s.name, s.sampling) for s in first
                ]
            for submit in submits:
                play(gw, submit, [step], position)
        return [pattern_of(await caller.answer()) for caller in callers]

    async with gateway() as gw:
        assert await converse(disturb=True) == await converse(disturb=False)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_slow_reader_is_continued_in_mid_event(small_buffers, either_count, stream):
    texts = [f"{number}{BIG}" for number in range(40)]
    async with gateway() as gw:
        slow = await gw.post(COMPLETIONS, STREAM | {"stream": stream})
        gw.produce(await gw.submitted(), texts[:20])
        await caught_up(gw)
        await gw.replace()
        gw.produce(await gw.submitted(), texts[20:], LENGTH, start=20)
        await slow.await_bytes(300_000)
        await caught_up(gw)
        await gw.replace()
        answer = await slow.answer()
        replies = answer.events if stream else [answer.json]
        assert "".join(reply["choices"][0]["text"] for reply in replies) == "".join(texts)
        await slow.send("GET", "/health")
        assert (await slow.answer()).status == 200


async def test_the_events_that_a_slow_reader_skipped_stay_skipped(small_buffers):
    async with gateway() as gw:
        slow = await gw.post(GENERATE, {"input_ids": [5], "stream": True})
        gw.produce(await gw.submitted(), [BIG] * 20)
        await caught_up(gw)
        await gw.replace()
        gw.produce(await gw.submitted(), ["end"], LENGTH, start=20)
        events = (await slow.answer()).events
    assert len(events) < 20 and events[-1]["text"] == BIG * 20 + "end"
    assert all(event["text"] == BIG * len(event["output_ids"]) for event in events[:-1])


async def test_idle_half_sent_and_pipelined_requests_go_on(either_count):
    body = b'{"input_ids": [5]}'
    head = b"POST /generate HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n" % len(body)
    async with gateway() as gw:
        idle, uploading, pipelining = [await gw.connect() for _ in range(3)]
        await idle.send("GET", "/health")
        await idle.answer()
        await uploading.stream.send_all(head + b"Expect: 100-continue\r\n\r\n" + body[:5])
        assert (await uploading.stream.receive_some()) == b"HTTP/1.1 100 Continue\r\n\r\n"
        await pipelining.stream.send_all((head + b"\r\n" + body) * 2)
        await gw.submitted()
        for text in "first", "second":
            await gw.replace()
            gw.produce(await gw.submitted(), [text], LENGTH)
            reply = await pipelining.stream.receive_some()
            assert reply.startswith(b"HTTP/1.1 200") and text.encode() in reply

        await uploading.stream.send_all(body[5:])
        gw.produce(await gw.submitted(), ["late"], LENGTH)
        assert (await uploading.stream.receive_some()).startswith(b"HTTP/1.1 200")
        await idle.send("GET", "/health")
        assert (await idle.answer()).status == 200


async def test_no_pause_for_one_request_delays_the_resumption_of_others(monkeypatch):
    async with gateway() as gw:
        large = await gw.post(GENERATE, {"input_ids": [5], "padding": BIG})
        await gw.submitted()
        body = b'{"input_ids": [6]}' + b" " * 2000
        await (await gw.connect()).stream.send_all(
            b"POST /generate HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n"
            + b"".join(b"1\r\n%c\r\n" % byte for byte in body)
            + b"0\r\n\r\n"
        )
        await gw.submitted()
        small = await gw.post(GENERATE, {"input_ids": [7]})
        await gw.submitted()
        monkeypatch.setattr(bodies, "PAUSE_S_PER_BYTE", math.inf)
        monkeypatch.setattr(connection, "PAUSE_S_PER_UNIT", math.inf)
        await gw.replace()
        for caller in large, small:
            gw.produce(await gw.submitted(), "a", LENGTH)
            assert (await caller.answer()).json["text"] == "a"


async def test_clients_come_and_go_while_there_is_no_gateway():
    async with gateway() as gw:
        leaver = await gw.post(COMPLETIONS, STREAM)
        await gw.submitted()
        await gw.kill()
        await leaver.stream.aclose()
        await (prober := await gw.connect()).send("GET", "/health")
        await gw.succeed()
        assert (await prober.answer()).status == 200  # even before the verdict
        gw.supervisor.send(Verdict(DEAD))
        await gw.supervisor.expect(Resumed)
        await gw.until("/status", lambda answer: not answer.json["requests"]["waiting"])


async def test_an_abort_finds_an_inherited_request_and_outlives_its_gateway():
    async with gateway() as gw:
        caller = await gw.post(GENERATE, {"text": "a", "rid": "mine"})
        await gw.tokenizer.expect(Encode)
        await gw.kill()
        aborter = await gw.post("/abort_request", {"rid": "mine"})
        await gw.succeed()
        gw.supervisor.send(Verdict(DEAD))
        assert (await aborter.answer()).status == 200
        await gw.replace()
        await gw.encode([5])
        assert (await caller.answer()).json["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("planned", [True, False])
async def test_an_admin_call_never_runs_twice(monkeypatch, planned):
    entered, may_finish, routes = trio.Event(), trio.Event(), AdminRoutes.routes

    async def slowly(handler, exchange):
        entered.set()
        await may_finish.wait()
        await handler(exchange)

    def slow_routes(admin):
        return [attrs.evolve(each, handler=partial(slowly, each.handler)) for each in routes(admin)]

    monkeypatch.setattr(AdminRoutes, "routes", slow_routes)
    async with gateway(gateway={"fault_injection": True}) as gw:
        caller = await gw.post("/faults", {"kind": "nan"})
        await entered.wait()
        if planned:
            gw.supervisor.send(HandOver())
            await gw.enter("recovering")
            may_finish.set()
            assert isinstance(await gw.supervisor.expect(Message), Inject)
            await gw.supervisor.expect(HandedOver)
        await gw.replace()
        answer = await caller.answer()
        assert answer.status == (200 if planned else 500)
        assert planned or "may have taken effect" in answer.error["message"]


async def test_a_request_that_kills_gateways_runs_alone_and_is_failed(monkeypatch):
    event = ChoicesFormat.event

    def event_or_death(format, request, output, congested):
        if output.text == "fatal":
            raise Killed
        return event(format, request, output, congested)

    monkeypatch.setattr(ChoicesFormat, "event", event_or_death)
    async with gateway() as gw:
        bystander = await gw.post(COMPLETIONS, STREAM | {"prompt": [6]})
        gw.produce(await gw.submitted(), "a")
        killer = await gw.post(COMPLETIONS, STREAM)
        gw.produce(await gw.submitted(), ["b", "fatal"])
        await gw.dead.wait()
        report = await gw.succeed()
        assert (len(report.requests), report.isolated) == (2, None)
        gw.supervisor.send(Verdict(DEAD, isolate=[call.id for call in report.requests]))
        await gw.dead.wait()

        last = await gw.succeed()
        [suspect] = last.requests
        assert (suspect.id, last.isolated) == (report.requests[1].id, "suspect")
        gw.supervisor.send(Verdict(DEAD, "0003", convicted=[suspect.id]))
        first, error = (await killer.answer()).events
        assert first["choices"][0]["text"] == "b" and "0003" in error["error"]["message"]
        gw.produce(await gw.submitted(), "c", LENGTH, start=1)
        assert [e["choices"][0]["text"] for e in (await bystander.answer()).events] == ["a", "c"]

        await gw.enter("recovering", refusals={suspect.fingerprint: "0003"})
        again = await gw.ask("POST", COMPLETIONS, STREAM)
        assert again.status == 400 and "0003" in again.error["message"]


async def test_a_reply_without_a_whole_journal_is_cut_and_reported(monkeypatch):
    monkeypatch.setattr(actor, "JOURNAL_BLOCKS", actor.RESERVED_BLOCKS + 16)
    async with gateway() as gw:
        caller = await gw.connect()
        await caller.send("POST", COMPLETIONS, STREAM, [("X-Request-Id", "long")])
        gw.produce(await gw.submitted(), [BIG])
        await caller.await_events(1)
        await gw.replace()
        assert await gw.supervisor.expect(CallsLost) == CallsLost(DEAD, ["long"])
        assert await caller.stream.receive_some() == b""


async def test_a_successor_finishes_a_drain():
    async with gateway() as gw:
        caller = await gw.post(COMPLETIONS, STREAM)
        await gw.submitted()
        await gw.replace("draining")
        gw.produce(await gw.submitted(), "a", LENGTH)
        await gw.supervisor.expect(Resumed)
        await gw.supervisor.expect(Drained)
        assert len((await caller.answer()).events) == 1


async def test_counters_neither_fall_back_nor_count_twice():
    async def counters():
        families = text_string_to_metric_families((await gw.ask("GET", "/metrics")).body.decode())
        kept = (family for family in families if family.type != "gauge")
        return {(s.name, *s.labels.values()): s.value for f in kept for s in f.samples}

    async with gateway() as gw:
        await gw.post(COMPLETIONS, STREAM)
        gw.produce(await gw.submitted(), "abc")
        await gw.ask("POST", COMPLETIONS, {})
        gw.scheduler.send(report := SchedulerStats(preemptions=3, running=1))
        await gw.until("/status", lambda answer: answer.json["requests"]["running"])
        await caught_up(gw)
        before = await counters()
        await gw.replace()
        await gw.submitted()
        gw.scheduler.send(report)
        await gw.until("/status", lambda answer: answer.json["requests"]["running"])
        assert await counters() == before
    totals = {name: value for (name, *_), value in before.items()}
    assert totals["sglang:generation_tokens_total"] == 3
    assert totals["sglang:num_retracted_requests_total"] == 3
