"""A stream's grammar, penalties, scores, parser and draws outlive the actors that hold them."""

import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.server import tiny
from tests.server.agents import END_TOKEN, HELLO, ROWS, metric, openai_client
from tests.server.chats import Reply, whole
from tests.server.streams import Undisturbed

TOKENS = 150
DIGITS = {"type": "array", "items": {"enum": [*range(10)]}, "minItems": 50, "maxItems": 50}
SCHEMA = {"properties": {"digits": DIGITS}, "required": ["digits"], "additionalProperties": False}
SCHEMA["type"] = "object"
FEW_TOKENS = {"logit_bias": dict.fromkeys(range(1000, 1020), 20), "max_tokens": TOKENS}
"""Among which tokens repeat, so that penalties matter."""

REQUESTS = {
    "schema": {"json_schema": SCHEMA},
    "penalties": {
        **FEW_TOKENS,
        "frequency_penalty": 0.5,
        "presence_penalty": 1,
        "repetition_penalty": 1.1,
    },
    "min_tokens": {"min_tokens": TOKENS, "logit_bias": {END_TOKEN: 100}},
    "logprobs": {"logprobs": True, "max_tokens": TOKENS},
    "call": {
        "tools": [{"type": "function", "function": {"name": "dial", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "dial"}},
    },
}


@pytest.fixture(scope="module")
def references(shared_agent_server):
    return {name: whole(shared_agent_server, **body) for name, body in REQUESTS.items()}


def stream_through_a_kill(server, role):
    """The replies, or None if one of them was over before the kill."""
    victim = server.wait_for_full_strength() and server.actor(role)["pid"]
    replies = {name: Reply() for name in REQUESTS}
    with openai_client(server) as client, ExitStack() as stack, server.recording() as incidents:

        def begin(name):
            stream = client.chat.completions.create(
                model="tiny",
                messages=HELLO,
                seed=1,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={**REQUESTS[name], "rid": name},
            )
            return (chunk.to_dict() for chunk in stack.enter_context(stream))

        streams = {name: begin(name) for name in REQUESTS}
        while not any("," in arguments for _, arguments in replies["call"].calls):
            for name, events in streams.items():
                replies[name].take(next(events))
        os.kill(victim, signal.SIGKILL)
        for name, events in streams.items():
            for event in events:
                replies[name].take(event)
    [incident] = incidents
    return replies if set(incident["requests"]) >= REQUESTS.keys() else None


def test_the_requests_use_what_they_are_meant_to(agent_server, references):
    assert len(json.loads(references["schema"].content)["digits"]) == 50
    assert len(json.loads(references["call"].calls[0][1])["digits"]) == 50
    assert references["penalties"].content != whole(agent_server, **FEW_TOKENS).content
    assert references["min_tokens"].usage[1] == TOKENS + 1
    finishes = [reply.finish for reply in references.values()]
    assert finishes == ["stop", "length", "stop", "length", "tool_calls"]


@pytest.mark.parametrize("role", ["executor", "tokenizer", "scheduler"])
def test_a_kill_changes_no_text_usage_or_finish(agent_server, references, role):
    alone = Undisturbed(agent_server, tiny.request(1, temperature=0))
    with agent_server.stream(**alone.body) as bystander:
        replies = agent_server.until(lambda: stream_through_a_kill(agent_server, role), "a hit")
        bystander.advance(2)
    assert replies == references
    assert replies["logprobs"].logprobs == pytest.approx(references["logprobs"].logprobs, abs=1e-4)
    alone.check(bystander)


def test_draws_depend_on_neither_neighbours_nor_the_cache_nor_preemption(agent_server):
    server, body = agent_server, tiny.request(7, temperature=1, prompt=tiny.prompt("draws"))
    alone_and_cold = Undisturbed(server, body).run(32)
    preemptions = metric(server, "sglang:num_retracted_requests_total")
    with (
        server.stream(**tiny.request(1, n=ROWS - 1, priority=1, temperature=0)),
        server.stream(**body) as stream,
    ):
        stream.reach(8)
        server.complete(**tiny.request(2, 4, priority=1))
        stream.advance(8)
    server.wait_for_idle()
    assert metric(server, "sglang:num_retracted_requests_total") > preemptions
    alone_and_cold.check(stream)


def test_nothing_is_unpickled_and_a_dump_is_json(agent_server):
    with agent_server.stream(**tiny.request(1)) as stream:
        with agent_server.recording() as incidents:
            stream.reach(1)
            agent_server.inject("exception")
        stream.advance(2)
    [incident] = incidents
    assert json.loads(Path(incident["crash_dump"]).read_text())
    pids = {actor["pid"] for actor in agent_server.wait_for_full_strength()["actors"]}
    patched = {int(path.stem) for path in agent_server.state_dir.parent.glob("*.patched")}
    assert pids <= patched
