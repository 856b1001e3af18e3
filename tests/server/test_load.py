"""Clients that leave, crowd or send long prompts. None of it restarts an actor or leaks a page."""

import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.server import tiny
from tests.server.harness import serving

ROWS, QUEUE = 4, 8


def send(server, body):
    """Returns the connection, without reading from it."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, dummy):
    limits = ("--max-running-requests", ROWS, "--max-queued-requests", QUEUE, "--standby", 0)
    with serving(tmp_path_factory.mktemp("server"), *dummy, *limits) as server:
        yield server
        assert server.incidents() == []


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_disconnect_frees_the_work(server, phase, stream):
    body = tiny.request(1, n=4, stream=stream)
    if phase == "prefill":  # many steps' worth, and never all in the cache
        body |= {"prompt": tiny.prompt(stream, 24_000), "max_tokens": 8000}
    with ExitStack() as others:
        if phase == "queued":
            blocker = others.enter_context(server.stream(**tiny.request(2, n=ROWS))).reach(1)
        with closing(send(server, body)):
            if phase == "queued":
                server.wait_for_requests(ROWS, waiting=4)
            elif phase == "prefill":
                server.wait_for_status(lambda status: status["requests"]["running"], "a prefill")
            else:  # the prompt takes three pages, at most, in each choice
                server.wait_for_status(lambda status: status["pages"]["in_use"] > 12, "decodes")
        if phase == "queued":
            server.wait_for_requests(ROWS)
            blocker.advance(2)
    server.wait_for_idle()


def test_a_full_queue_refuses_at_once_and_the_accepted_finish(server):
    with server.stream(**tiny.request(3, n=ROWS)) as blocker:
        blocker.reach(1)
        streams = [server.stream(**tiny.request(seed, 10)) for seed in range(50)]
        server.wait_for_requests(ROWS, waiting=QUEUE)
    assert [stream.response.status for stream in streams] == [200] * QUEUE + [503] * (50 - QUEUE)
    assert all(stream.response.headers["Retry-After"] for stream in streams[QUEUE:])
    assert [stream.finish().tokens for stream in streams[:QUEUE]] == [10] * QUEUE
    server.wait_for_idle()


def test_long_prefills_are_not_taken_for_a_hang(server):
    actors, answers = server.status()["actors"], set()
    streams = [
        server.stream(**tiny.request(seed, 1, prompt=tiny.prompt(f"long {seed}", 8000)))
        for seed in range(8)
    ]

    def probe():
        answers.add(server.get("/health").status_code)
        return all(stream.done for stream in streams)

    server.until(probe, "the prefills")
    assert [stream.finish().usage["prompt_tokens"] for stream in streams] == [8000] * 8
    assert (answers, server.status()["actors"], server.incidents()) == ({200}, actors, [])


def test_pages_add_up_after_sharing_preemption_and_aborts(launch, dummy):
    small = ("--max-total-tokens", 2048, "--page-size", 16, "--chunked-prefill-size", 64)
    server = launch(*dummy, *small, "--standby", 0)
    # Together these outgrow the pool, so some are preempted.
    growing = [tiny.request(seed, 150, prompt=tiny.prompt(seed, 150)) for seed in range(10)]
    expected = [server.complete(**body)["choices"][0]["text"] for body in growing[-2:]]

    def come_and_go(client):
        draw = random.Random(client)
        for turn in range(25):
            prompt = tiny.prompt(draw.randrange(3), 100) + tiny.prompt(draw.random(), 30)
            body = tiny.request(turn, 20, prompt=prompt, rid=f"{client}-{turn}")
            with server.stream(**body) as stream:
                stream.reach(draw.randrange(4))

    streams = [server.stream(**body) for body in growing]
    with ThreadPoolExecutor(8) as clients:
        list(clients.map(come_and_go, range(8)))
    texts = ["".join(stream.finish().pieces[0]) for stream in streams]
    assert texts[-2:] == expected
    server.wait_for_idle()
    assert server.status()["pages"]["total"] == 2048 // 16

    names = [f"{client}-{turn}" for client in range(8) for turn in range(25)]
    reuse = {"input_ids": [[5]] * 200, "rid": names, "sampling_params": {"max_new_tokens": 1}}
    assert server.post("/generate", **reuse).status_code == 200
    assert server.incidents() == []
