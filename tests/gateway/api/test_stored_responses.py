"""`--enable-response-store`, through the `openai` client wherever it has a way to ask."""

import json
import re
import time
from functools import partial

import openai
import pydantic
import pytest
import trio
from openai.types.responses import ResponseItemList, ResponseStreamEvent

from bulkhead.gateway.api.openai.responses_reply import ResponsesFormat
from bulkhead.gateway.api.stored import store
from bulkhead.gateway.http import exchange
from bulkhead.messages.config import ResponseStoreConfig, key_digest
from bulkhead.messages.faults import Inject, Verdict
from bulkhead.messages.lifecycle import Drained, ServerStatus
from bulkhead.messages.requests import Cancel, Encode, Finish
from tests.gateway.api.script import CALLS, SAID, STOP, THINK_SAY_CALL, answering, play, with_openai
from tests.gateway.harness import DEAD, RESPONSES, Killed, gateway
from tests.gateway.test_takeover import caught_up

MIB = 2**20
BACKGROUND = {"input": "hi", "background": True}


def with_store(**fields):
    limits = ResponseStoreConfig(size_bytes=MIB, ttl_s=3600)
    return gateway(gateway={"response_store": limits, **fields})


async def sdk(gw, call, script=trio.lowlevel.checkpoint):
    return await with_openai(gw, lambda client: call(client.responses), script)


async def create(gw, text="hi", steps=({"text": "ok", "finish": STOP},), headers=(), **fields):
    caller = await gw.connect()
    await caller.send("POST", RESPONSES, {"input": text, **fields}, headers)
    await answering(gw, steps)()
    return (await caller.answer()).json


async def start(gw, **fields):
    """Returns a background response's path and its submission."""
    caller = await gw.post(RESPONSES, BACKGROUND | fields)
    await gw.encode([5, 6, 7])
    queued = (await caller.answer()).json
    assert queued["status"] == "queued"
    return f"{RESPONSES}/{queued['id']}", await gw.submitted()


def events_of(answer):
    found = re.findall(rb"id: (\d+)\nevent: \S+\ndata: (.*)\n\n", answer.body)
    events = [json.loads(data) for _, data in found]
    assert [int(number) for number, _ in found] == [event["sequence_number"] for event in events]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    return events


@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_is_continued_listed_and_deleted(stream):
    def first_turn(responses):
        reply = responses.create(model="toy", input="hi", instructions="Be brief.", stream=stream)
        return list(reply)[-1].response if stream else reply

    async def hear():
        chats.append(await gw.encode([5]))
        gw.produce(await gw.submitted(), ["ok"], STOP)

    chats = []
    async with with_store() as gw:
        first = await sdk(gw, first_turn, answering(gw, THINK_SAY_CALL))
        await gw.replace()
        assert (await sdk(gw, lambda r: r.retrieve(first.id))).to_dict() == first.to_dict()
        result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "9"}
        asked = {"model": "toy", "input": [result], "previous_response_id": first.id}
        second = await sdk(gw, lambda r: r.create(**asked), hear)
        await sdk(gw, lambda r: r.delete(first.id))
        with pytest.RaisesGroup(openai.NotFoundError):
            await sdk(gw, lambda r: r.retrieve(first.id))
        items = await sdk(gw, lambda r: list(r.input_items.list(second.id, limit=2, order="asc")))
        newest = (await gw.ask("GET", f"{RESPONSES}/{second.id}/input_items?limit=1")).json

    user, assistant, tool = chats[0].messages
    assert (user.content, assistant.content, assistant.reasoning) == ("hi", SAID, "Hmm.")
    assert [(call.name, call.arguments) for call in assistant.tool_calls] == CALLS
    assert tool.tool_call_id == assistant.tool_calls[0].id
    assert (second.previous_response_id, second.output_text) == (first.id, "ok")
    assert [item.type for item in items[:3]] == ["message", "reasoning", "message"]
    assert len({item.id for item in items}) == 6 and items[0].content[0].text == "hi"
    page = ResponseItemList.model_validate(newest)
    assert (page.first_id, page.has_more) == (items[-1].id, True)


async def test_a_dropped_stream_is_resumed_from_another_gateway():
    def drop(responses):
        with responses.create(model="toy", stream=True, **BACKGROUND) as events:
            return [next(events) for _ in range(5)]

    async with with_store() as gw:
        seen = await sdk(gw, drop, answering(gw, THINK_SAY_CALL[:3]))
        await caught_up(gw)
        id, last = seen[0].response.id, seen[-1].sequence_number
        assert (await sdk(gw, lambda r: r.retrieve(id))).status == "in_progress"
        await gw.replace()

        async def finish():
            play(gw, await gw.submitted(), THINK_SAY_CALL[3:], start=3)

        resume = lambda r: list(r.retrieve(id, stream=True, starting_after=last))  # noqa: E731
        seen += await sdk(gw, resume, finish)

        def helper(responses):
            with responses.stream(response_id=id, starting_after=last) as events:
                return events.get_final_response()

        assert (await sdk(gw, helper)).output_text == SAID
        path = f"{RESPONSES}/{id}?stream=true&starting_after=-1"
        whole = await gw.ask("GET", path)
        rest = await gw.ask("GET", path, headers=[("Last-Event-ID", "6")])
    assert [event.to_dict() for event in seen] == events_of(whole)
    kinds = [event.type.removeprefix("response.") for event in (*seen[:3], seen[-1])]
    assert kinds == ["created", "queued", "in_progress", "completed"]
    assert rest.body.startswith(b"id: 7\n") and whole.body.endswith(rest.body)


async def test_a_background_stream_keeps_its_connection_through_takeovers():
    async with with_store() as gw:
        caller = await gw.post(RESPONSES, BACKGROUND | {"stream": True})
        await gw.encode([5, 6, 7])
        await caller.await_events(2)
        for position, step in enumerate(THINK_SAY_CALL):
            await caught_up(gw)
            await gw.replace()
            play(gw, await gw.submitted(), [step], position)
        await caught_up(gw)
        await gw.replace()
        answer = await caller.answer()
        id = events_of(answer)[0]["response"]["id"]
        assert (await gw.ask("GET", f"{RESPONSES}/{id}?stream=true")).body == answer.body


async def test_a_cancelled_response_keeps_its_output_and_a_failed_one_its_error():
    async with with_store() as gw:
        path, submit = await start(gw)
        await (follower := await gw.connect()).send("GET", f"{path}?stream=true")
        gw.produce(submit, ["so far"])
        await follower.await_events(4)
        early = await gw.ask("POST", RESPONSES, {"previous_response_id": submit.name})
        assert (early.status, "in_progress" in early.error["message"]) == (400, True)
        for _ in range(2):
            cancelled = await sdk(gw, lambda r: r.cancel(submit.name))
            assert (cancelled.status, cancelled.output_text) == ("cancelled", "so far")
        await gw.tokenizer.expect(Cancel)
        assert events_of(await follower.answer())[-1]["response"]["status"] == "cancelled"

        path, failing = await start(gw)
        gw.produce(failing, [""], Finish("error", error="it broke"))
        assert (
            events_of(await gw.ask("GET", f"{path}?stream=true"))[-1]["type"] == "response.failed"
        )
        assert (await gw.ask("GET", path)).json["error"]["message"] == "it broke"

        path, deleted = await start(gw)
        assert (await gw.ask("DELETE", path)).json["deleted"]
        await gw.tokenizer.expect(Cancel, lambda cancel: cancel.id == deleted.id)
        assert (await gw.ask("GET", path)).status == 404


async def test_a_response_opens_only_to_its_own_key():
    keys = {
        "api_key_digests": (key_digest(b"a"), key_digest(b"b")),
        "admin_key_digest": key_digest(b"c"),
    }
    limits = ResponseStoreConfig(size_bytes=MIB, ttl_s=60)
    async with gateway(None, gateway={"response_store": limits, **keys}) as gw:
        gw.supervisor.send(ServerStatus("ready", pool_tokens=1024))
        own = [("x-api-key", "a"), ("X-Request-Id", "guessable")]
        ended = await create(gw, headers=own, rid="mine")
        live = await create(gw, steps=[], headers=own, background=True)
        for id in ended["id"], live["id"]:
            assert re.fullmatch("resp_[0-9a-f]{32}", id)
            for other in "bc":
                ask = partial(gw.ask, headers=[("x-api-key", other)])
                for method, end in (
                    ("GET", ""),
                    ("GET", "/input_items"),
                    ("POST", "/cancel"),
                    ("DELETE", ""),
                ):
                    assert (await ask(method, f"{RESPONSES}/{id}{end}")).status == 404
                next_turn = await ask("POST", RESPONSES, {"previous_response_id": id})
                assert "no such response" in next_turn.error["message"]
            assert (await gw.ask("GET", f"{RESPONSES}/{id}", headers=own)).status == 200


async def test_the_store_is_bounded_in_bytes_and_age(monkeypatch):
    async def status(response):
        return (await gw.ask("GET", f"{RESPONSES}/{response['id']}")).json.get("status")

    async with with_store() as gw:
        unstored = await create(gw, store=False)
        kept = [await create(gw, "x" * 200_000) for _ in range(4)]
        await gw.replace()
        kept += [await create(gw, "x" * 200_000) for _ in range(3)]
        huge = await create(gw, "x" * 300_000)
        found = [await status(response) for response in (unstored, *kept, huge)]
        assert found == [None] * 3 + ["completed"] * 5 + ["failed"]

        later = time.monotonic() + 3601
        monkeypatch.setattr(store, "monotonic", lambda: later)
        assert await status(kept[-1]) is None


async def test_one_key_cannot_push_out_anothers_responses():
    limits = ResponseStoreConfig(size_bytes=MIB, ttl_s=3600)
    keys = {"api_key_digests": (key_digest(b"a"), key_digest(b"b"))}
    modest, greedy = [("x-api-key", "a")], [("x-api-key", "b")]
    async with gateway(None, gateway={"response_store": limits, **keys}) as gw:
        gw.supervisor.send(ServerStatus("ready", pool_tokens=1024))
        made = [(await create(gw, headers=modest), modest)]
        for _ in range(2):
            made += [(await create(gw, "x" * 200_000, headers=greedy), greedy) for _ in range(3)]
            await gw.replace()
        found = [await gw.ask("GET", f"{RESPONSES}/{r['id']}", headers=key) for r, key in made]
    assert [answer.status for answer in found] == [200, 404, *[200] * 5]


async def test_stored_and_background_conversations_count_as_bodies(monkeypatch):
    async def refused(*call):
        return (await gw.ask(*call)).status == 503

    monkeypatch.setattr(exchange, "MAX_HELD_BYTES", 250_000)
    async with with_store() as gw:
        id = (await create(gw, "x" * 100_000))["id"]
        more = {"input": "more", "previous_response_id": id}
        path, _ = await start(gw, **more)
        await gw.post(RESPONSES, more)
        await gw.encode([5])
        await gw.submitted()
        for _ in range(2):
            assert await refused("POST", RESPONSES, more)
            assert await refused("GET", f"{RESPONSES}/{id}/input_items")
            await gw.replace()
        await gw.ask("POST", f"{path}/cancel")
        assert not await refused("GET", f"{RESPONSES}/{id}/input_items")


async def test_a_request_keeps_its_history_though_that_is_deleted():
    async with with_store() as gw:
        first = await create(gw)
        caller = await gw.post(RESPONSES, {"input": "more", "previous_response_id": first["id"]})
        chat = (await gw.tokenizer.expect(Encode)).prompt
        await gw.ask("DELETE", f"{RESPONSES}/{first['id']}")
        await gw.replace()
        assert await gw.encode([5]) == chat
        gw.produce(await gw.submitted(), "a", STOP)
        assert (await caller.answer()).status == 200


async def test_a_background_response_that_kills_gateways_is_failed(monkeypatch):
    event = ResponsesFormat.event

    def event_or_death(format, request, output, congested):
        if output.text == "fatal":
            raise Killed
        return event(format, request, output, congested)

    monkeypatch.setattr(ResponsesFormat, "event", event_or_death)
    async with with_store() as gw:
        path, submit = await start(gw)
        gw.produce(submit, ["a", "fatal"])
        await gw.dead.wait()
        [suspect] = (call for call in (await gw.succeed()).requests if call.name == submit.name)
        gw.supervisor.send(Verdict(DEAD, "0003", convicted=[suspect.id]))
        response = (await gw.ask("GET", path)).json
        assert response["status"] == "failed" and "0003" in response["error"]["message"]


async def test_a_drain_waits_for_background_responses():
    async with with_store(fault_injection=True) as gw:
        _, submit = await start(gw)
        await gw.enter("draining")
        await gw.ask("POST", "/faults", {"kind": "nan"})
        await gw.supervisor.expect(Inject)
        assert gw.supervisor.unread == []
        gw.produce(submit, "a", STOP)
        await gw.supervisor.expect(Drained)


async def test_bad_input_is_named():
    async with with_store() as gw:
        id = (await create(gw))["id"]
        path = f"{RESPONSES}/{id}"
        for body, field in [
            (BACKGROUND | {"store": False}, "background"),
            (BACKGROUND | {"temperature": -1}, "temperature"),
            ({"input": "a", "x": json.loads("[" * 300 + "]" * 300)}, "body"),
            ({"input": "a", "store": "yes"}, "store"),
            ({"input": "a", "previous_response_id": "resp_0"}, "previous_response_id"),
            ({"input": 5, "previous_response_id": id}, "input"),
        ]:
            answer = await gw.ask("POST", RESPONSES, body)
            assert (answer.status, answer.error["param"]) == (400, field)
        for query, field in [
            ("?stream=true", "stream"),
            ("?stream=maybe", "stream"),
            ("?starting_after=3", "starting_after"),
            ("?stream=true&starting_after=x", "starting_after"),
            ("/input_items?limit=0", "limit"),
            ("/input_items?after=nothing", "after"),
        ]:
            answer = await gw.ask("GET", path + query)
            assert (answer.status, answer.error["param"]) == (400, field)
        assert (await gw.ask("POST", f"{path}/cancel")).status == 400
        assert f"{RESPONSES}/{{id}}/cancel" in (await gw.ask("GET", "/openapi.json")).json["paths"]

        too_long = await gw.post(RESPONSES, BACKGROUND)
        await gw.encode([5] * 2000)
        assert (await too_long.answer()).error["code"] == "context_length_exceeded"
