"""Priorities, the queue's deadline, and clients that leave a server with a key and metrics."""

import http.client
import json
from contextlib import closing

import pytest

from tests.server import tiny
from tests.server.agents import KEY, ROWS, metric
from tests.server.streams import Undisturbed

ABORTED = "sglang:num_aborted_requests_total"


def test_a_higher_priority_gets_past_a_batch_that_fills_the_server(agent_server):
    server, body = agent_server, tiny.request(1, n=ROWS, priority=-1, temperature=0)
    with server.stream(**body) as batch:
        batch.reach(1)
        with server.stream(**tiny.request(2, 4, priority=-1)) as peer:
            server.wait_for_requests(ROWS, waiting=1)
            assert peer.tokens == 0
            assert server.complete(**tiny.request(3, 4))["usage"]["completion_tokens"] == 4
        batch.advance(2)
    Undisturbed(server, body).check(batch)


def test_a_request_that_waits_too_long_gets_a_503(launch, dummy):
    server = launch(*dummy, "--standby", 0, "--max-running-requests", 1, "--queue-timeout", 0.5)
    with server.stream(**tiny.request(1)) as running:
        running.reach(1)
        answer = server.post("/v1/completions", **tiny.request(2, 4))
        assert (answer.status_code, answer.json()["error"]["retryable"]) == (503, True)
        assert answer.headers["Retry-After"]
        streamed = server.stream(**tiny.request(3, 4)).wait_for_end()
        assert (streamed.tokens, streamed.error["code"]) == (0, 503)
        running.advance(2)
    server.wait_for_idle()
    assert server.complete(**tiny.request(2, 4))["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_the_metrics_show_a_disconnect_freeing_the_work(agent_server, phase, stream):
    server, body = agent_server, tiny.request(1, n=4, stream=stream)
    others = ROWS if phase == "queued" else 1
    if phase == "prefill":
        body |= {"prompt": tiny.prompt(stream, 24_000), "max_tokens": 8000}
    begun = {
        "queued": lambda status: status["requests"]["waiting"] == 4,
        "prefill": lambda status: status["requests"]["running"] > others,
        "decode": lambda status: status["requests"]["running"] == others + 4,
    }
    aborted = metric(server, ABORTED)
    with server.stream(**tiny.request(2, n=others, temperature=0)) as bystander:
        bystander.reach(1)
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as leaver:
            leaver.request("POST", "/v1/completions", json.dumps(body), {"x-api-key": KEY})
            server.wait_for_status(begun[phase], phase)
        server.wait_for_requests(others)
        assert metric(server, "sglang:num_running_reqs") == others
        assert metric(server, "sglang:num_queue_reqs") == 0
        assert metric(server, ABORTED) == aborted + 4
        bystander.advance(2)
