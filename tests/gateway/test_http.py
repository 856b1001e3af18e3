"""The server beneath the routes: framing, limits, time-outs and slow readers."""

import errno
import socket

import pytest
import trio
import trio.testing

from bulkhead.gateway import exchange, server, wire
from bulkhead.gateway.protocols.choices import ChoicesFormat
from bulkhead.gateway.routes import Routes
from bulkhead.messages.lifecycle import Drained, Shutdown
from bulkhead.messages.requests import Cancel
from tests.gateway.rig import COMPLETIONS, GENERATE, LENGTH, gateway

POST = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n"
LAST_HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n"
BIG = "x" * 100_000


async def read_to_end(stream):
    return b"".join([data async for data in stream])


async def test_one_connection_serves_streams_errors_and_probes_in_turn():
    async with gateway() as rig:
        caller = await rig.post(COMPLETIONS, {"prompt": [5], "stream": True})
        rig.produce(await rig.submitted(), ["a"], LENGTH)
        assert len((await caller.answer()).events) == 1
        turns = [("GET", "/nowhere", 404), ("GET", GENERATE, 405), ("HEAD", "/status?x=1", 200)]
        for method, path, status in [*turns, ("POST", GENERATE, 400), ("GET", "/health", 200)]:
            await caller.send(method, path)
            assert (await caller.answer()).status == status


async def test_a_chunked_body_after_100_continue_with_a_request_pipelined_behind():
    async with gateway() as rig:
        stream = (await rig.connect()).stream
        await stream.send_all(POST + b"Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n")
        assert await stream.receive_some() == b"HTTP/1.1 100 Continue\r\n\r\n"
        await stream.send_all(b'9\r\n{"prompt"\r\n5\r\n:[5]}\r\n0\r\n\r\n')
        submit = await rig.submitted()
        await stream.send_all(LAST_HEALTH)
        rig.produce(submit, ["a"], LENGTH)
        nothing, first, second = (await read_to_end(stream)).split(b"HTTP/1.1 200 OK")
    assert (nothing, b'"text":"a"' in first, b"Connection: close" in second) == (b"", True, True)


async def test_a_stream_to_an_http_1_0_client_is_not_chunked():
    body = b'{"prompt": [5], "stream": true}'
    async with gateway() as rig:
        stream = (await rig.connect()).stream
        head = b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
        await stream.send_all(head + body)
        rig.produce(await rig.submitted(), ["a", "b"], LENGTH)
        events = (await read_to_end(stream)).partition(b"\r\n\r\n")[2]
    assert [line[:7] for line in events.splitlines() if line] == [b"data: {"] * 2 + [b"data: ["]


async def test_broken_or_oversized_http_is_answered_and_closed(monkeypatch):
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 1000)
    chunked = POST + b"Transfer-Encoding: chunked\r\n"
    cases = [
        (b"nonsense\r\n\r\n", 400),
        (POST + b"Content-Length: -1\r\n\r\n", 400),
        (chunked + b"Content-Length: 5\r\n\r\n", 400),
        (chunked + b"\r\nzz\r\n", 400),
        (POST + b"Content-Length: 1001\r\nExpect: 100-continue\r\n\r\n", 413),
        (POST + b"Content-Length: 500000\r\n\r\n" + b"x" * 500_000, 413),
        (chunked + b"\r\n3e9\r\n" + b"x" * 1001, 413),
        (POST + b"X: " + b"x" * 70_000 + b"\r\n\r\n", 431),
        (POST + b"X: " + b"x" * 200_000, 431),
    ]
    async with gateway() as rig:
        for data, status in cases:
            stream = (await rig.connect()).stream
            await stream.send_all(data)
            assert (await read_to_end(stream)).startswith(b"HTTP/1.1 %d " % status), data[:90]


@pytest.mark.parametrize(
    ("sent", "waited_s", "reply"),
    [
        (b"", exchange.HEAD_TIMEOUT_S, b""),
        (POST, exchange.HEAD_TIMEOUT_S + wire.LINGER_S, b"HTTP/1.1 408"),
        (
            POST + b"Content-Length: 9\r\n\r\n{",
            exchange.BODY_TIMEOUT_S + wire.LINGER_S,
            b"HTTP/1.1 408",
        ),
    ],
)
async def test_silent_clients_time_out(autojump_clock, sent, waited_s, reply):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(sent)
        with ours:
            await server.converse(ours, handler=None, door=server.Door())
        assert (trio.current_time(), theirs.recv(12)) == (waited_s, reply)


async def test_a_client_that_takes_nothing_is_dropped_in_time(autojump_clock):
    async def answer_at_length(exchange):
        exchange.respond(BIG * 20)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(LAST_HEALTH)
        await server.converse(ours, answer_at_length, server.Door())
    assert trio.current_time() == wire.WRITE_TIMEOUT_S


async def test_accepting_survives_a_lack_of_descriptors(monkeypatch):
    accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")] * 2

    def flaky(listener):
        if failures:
            raise failures.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", flaky)
    async with gateway() as rig:
        assert (await rig.ask("GET", "/health")).status == 200
    assert not failures


async def test_connections_beyond_the_limit_wait_their_turn(monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    async with gateway() as rig:
        first, second = await rig.connect(), await rig.connect()
        await second.send("GET", "/health")
        await first.send("GET", "/health")
        await first.answer()
        await trio.testing.wait_all_tasks_blocked()
        assert not second.stream.socket.is_readable()
        await first.stream.aclose()
        assert (await second.answer()).status == 200


async def test_a_bug_costs_only_its_own_request(monkeypatch):
    def broken(*_):
        raise RuntimeError("a bug")

    for owner, name in [
        (Routes, "_model_card"),
        *((ChoicesFormat, n) for n in ("whole", "event")),
    ]:
        monkeypatch.setattr(owner, name, broken)
    async with gateway() as rig:
        assert (await rig.ask("GET", "/v1/models")).status == 500

        caller = await rig.post(COMPLETIONS, {"prompt": [5]})
        rig.produce(await rig.submitted(), ["a"], LENGTH)
        assert (await caller.answer()).status == 500

        caller = await rig.post(COMPLETIONS, {"prompt": [5], "stream": True})
        rig.produce(await rig.submitted(), ["a", "b"])
        assert [event["error"]["code"] for event in (await caller.answer()).events] == [500]
        await rig.tokenizer.expect(Cancel)
        assert (await rig.ask("GET", "/health")).status == 200


@pytest.fixture
def small_buffers(monkeypatch):
    """Makes the kernel refuse bytes early, whatever this machine's defaults are."""
    converse = server.converse

    async def converse_narrowly(sock, *rest):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * 1024)
        await converse(sock, *rest)

    monkeypatch.setattr(server, "converse", converse_narrowly)


async def serve_bystander(rig):
    """Also shows that the gateway has handled all that the tokenizer sent before."""
    caller = await rig.post(GENERATE, {"input_ids": [5]})
    rig.produce(await rig.submitted(), ["fine"], LENGTH)
    assert (await caller.answer()).json["text"] == "fine"


async def test_a_slow_reader_gets_everything_in_order_and_delays_no_one(small_buffers):
    texts = [f"{number}{BIG}" for number in range(40)]
    async with gateway() as rig:
        slow = await rig.post(COMPLETIONS, {"prompt": [5], "max_tokens": 40, "stream": True})
        submit = await rig.submitted()
        rig.produce(submit, texts[:20])
        await serve_bystander(rig)
        await slow.await_events(20)  # with no new output to push them out
        rig.produce(submit, texts[20:], LENGTH, start=20)
        assert [event["choices"][0]["text"] for event in (await slow.answer()).events] == texts


async def test_a_slow_reader_of_cumulative_events_skips_some(small_buffers):
    async with gateway() as rig:
        slow = await rig.post(GENERATE, {"input_ids": [5], "stream": True})
        rig.produce(await rig.submitted(), [BIG] * 30, LENGTH)
        await serve_bystander(rig)
        events = (await slow.answer()).events
    assert len(events) < 30
    assert (events[-1]["text"], len(events[-1]["output_ids"])) == (BIG * 30, 30)


async def test_a_reader_too_far_behind_is_cancelled(small_buffers):
    async with gateway() as rig:
        slow = await rig.post(COMPLETIONS, {"prompt": [5], "max_tokens": 200, "stream": True})
        submit = await rig.submitted()
        rig.produce(submit, [BIG] * 120)
        assert await rig.tokenizer.expect(Cancel) == Cancel(submit.id)
        await serve_bystander(rig)
        assert b"[DONE]" not in await read_to_end(slow.stream)


async def test_shutdown_does_not_wait_long_for_a_slow_reader(small_buffers):
    async with gateway() as rig:
        await rig.post(COMPLETIONS, {"prompt": [5], "max_tokens": 200, "stream": True})
        rig.produce(await rig.submitted(), [BIG] * 40)
        await serve_bystander(rig)
        rig.supervisor.send(Shutdown("the drain took too long"))
        await rig.supervisor.expect(Drained)
