"""Requests of the kinds that end other servers. Each is answered, and disturbs no one."""

import json
import re

import httpx
import pytest

from tests.server import tiny
from tests.server.agents import HELLO, KEY, ROWS, undisturbed
from tests.server.chats import CHAT, events_of
from tests.server.streams import PATIENCE_S

HALF = "\ud83d"


def generate(sampling=None, **fields):
    prompt = {} if "input_ids" in fields else {"text": "Hello"}
    params = {"max_new_tokens": 4, **(sampling or {})}
    return "/generate", {**prompt, "sampling_params": params, **fields}


def complete(**fields):
    return "/v1/completions", {"prompt": "Hello", "max_tokens": 4, **fields}


def chat(**fields):
    return CHAT, {"messages": HELLO, "max_tokens": 4, **fields}


def strict(schema):
    named = {"name": "reply", "strict": True, "schema": schema}
    return chat(response_format={"type": "json_schema", "json_schema": named})


# fmt: off
REFUSED = {
    "token ids": [
        *((generate(input_ids=[bad]), "input_ids") for bad in (-1, tiny.VOCAB, True, 1.5)),
        (complete(prompt=[-1]), "prompt"),
    ],
    "biases": [
        (chat(logit_bias=bias), "logit_bias") for bias in ({tiny.VOCAB: 1}, {"x": 1}, {5: 1e300})
    ],
    "alternatives": [
        (chat(logprobs=True, top_logprobs=1_000_000), "top_logprobs.* 20"),
        (generate(return_logprob=True, top_logprobs_num=-1), "top_logprobs_num.* 0"),
    ],
    "prompts of no tokens": [(complete(prompt=each), "prompt") for each in ("", [""], [], "\x04")],
    "half a surrogate pair": [
        (complete(prompt=HALF), "prompt"),
        (chat(messages=[{"role": "user", "content": HALF}]), "content"),
        (complete(stop=[HALF]), "stop"),
        (generate(rid=HALF), "rid"),
        (strict({"properties": {HALF: {}}}), "response_format"),
    ],
    "choices": [(complete(n=100_000_000), "^n: .*128")],
    "grammars": [
        (generate({"regex": "(["}), "regex"),
        *((generate({"json_schema": json.dumps(schema)}), "json_schema")
          for schema in ({"type": "nope"}, {"$ref": "#"}, {"enum": []})),
        (strict({"type": "string", "pattern": "(?<=a)b"}), "response_format"),
    ],
}
# fmt: on


def send(server, path, body):
    """In ASCII, which can spell half a pair."""
    content, headers = json.dumps(body), {"Authorization": f"Bearer {KEY}"}
    return httpx.post(
        server.url + path, content=content, headers=headers, timeout=PATIENCE_S, trust_env=False
    )


@pytest.mark.parametrize("kind", REFUSED)
def test_a_bad_request_gets_a_400_that_names_the_field(calm, kind):
    for (path, body), naming in REFUSED[kind]:
        for stream in (False, True):
            answer = send(calm, path, {**body, "stream": stream})
            assert answer.status_code == 400, (body, answer.text)
            assert re.search(naming, answer.json()["error"]["message"]), (body, answer.text)


@pytest.mark.parametrize("regex", ["\U0006a352", "ab{1,2}\x04c"])
def test_a_grammar_that_needs_a_byte_with_no_token_is_the_clients_error(calm, regex):
    path, body = generate({"regex": regex, "max_new_tokens": 16})
    answer = send(calm, path, body)
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (400, "sampling_params.regex")
    assert list(events_of(send(calm, path, {**body, "stream": True})))[-1] == {"error": error}


def test_a_prompt_is_scored_with_no_new_tokens(calm):
    for prompt in ([5], [5, 6, 7]):
        answer = calm.complete(prompt=prompt, echo=True, max_tokens=0, logprobs=1)
        first, *rest = answer["choices"][0]["logprobs"]["token_logprobs"]
        assert (first, len(rest)) == (None, len(prompt) - 1)
        assert answer["usage"]["completion_tokens"] == 0


def test_more_choices_than_rows_all_finish(calm):
    answer = calm.complete(**tiny.request(1, 4, n=ROWS + 1))
    assert [choice["index"] for choice in answer["choices"]] == list(range(ROWS + 1))
    assert answer["usage"]["completion_tokens"] == 4 * (ROWS + 1)


def test_an_id_is_refused_only_while_it_is_live(agent_server):
    with undisturbed(agent_server), agent_server.stream(**tiny.request(1, rid="a")) as first:
        assert send(agent_server, *generate(rid="a")).status_code == 409
        first.advance(2)
    agent_server.wait_for_idle()
    assert send(agent_server, *generate(rid="a")).json()["meta_info"]["id"] == "a"
