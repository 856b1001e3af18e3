import asyncio
import itertools
import signal

import pytest
import trio

from bulkhead import Engine
from tests.engine.conftest import FLAGS, GREEDY

LONG = GREEDY | {"max_new_tokens": 500}
HELLO = [{"role": "user", "content": "Hello"}]
WAIT_S = 60


def is_idle(engine):
    return engine.flush_cache(timeout=WAIT_S)


def test_a_stream_grows_to_the_whole_result(engine):
    whole = engine.generate("a", GREEDY)
    events = list(engine.generate("a", GREEDY, stream=True))
    assert all(whole["text"].startswith(event["text"]) for event in events)
    assert events[-1]["output_ids"] == whole["output_ids"]
    assert events[-1]["meta_info"]["finish_reason"]["type"] == "length"
    many = engine.generate(["a"] * 100, LONG, stream=True)
    assert any(event["meta_info"]["finish_reason"] is None for event in many)


def test_a_batchs_events_have_the_places_of_their_results(engine):
    batch = ["a", "long " * 600, "b"], [GREEDY | {"n": 2}, GREEDY | {"n": 2}, GREEDY]
    last = {event["index"]: event for event in engine.generate(*batch, stream=True)}
    expected = [result["output_ids"] for result in engine.generate(*batch)]
    assert [last[index]["output_ids"] for index in range(5)] == expected
    assert list(map(len, expected)) == [6, 6, 0, 0, 6]


def test_a_single_stream_that_fails_raises(engine):
    with pytest.raises(ValueError, match="512"):
        list(engine.generate("long " * 600, stream=True))


async def last_of_stream(engine, prompt):
    return [event async for event in await engine.async_generate(prompt, GREEDY, stream=True)][-1]


def test_asyncio_tasks_share_the_engine(engine):
    async def main():
        whole = (engine.async_generate(text, GREEDY) for text in "ab")
        return await asyncio.gather(*whole, last_of_stream(engine, "c"))

    expected = [result["text"] for result in engine.generate(iter("abc"), GREEDY)]
    assert [result["text"] for result in asyncio.run(main())] == expected


async def test_trio_may_cancel_a_call(engine):
    assert await last_of_stream(engine, "c") is not None
    with trio.CancelScope() as scope:
        scope.cancel()
        await engine.async_generate(["a"] * 5000, LONG)  # it would outlast the test's timeout
    assert scope.cancelled_caught
    assert is_idle(engine)
    reply = await engine.async_chat(HELLO, GREEDY)
    assert reply["usage"]["completion_tokens"] == 6


def test_results_come_as_they_finish_from_an_endless_source(engine):
    read = itertools.count()
    own = {"text": "a", "sampling_params": {"max_new_tokens": 2}}
    prompts = ([5, 6] if index else own for index in read)
    taken = dict(itertools.islice(engine.as_completed(prompts, GREEDY), 8))
    lengths = {index: len(result["output_ids"]) for index, result in taken.items()}
    assert lengths == {index: 6 if index else 2 for index in taken}
    assert len(taken) == 8
    assert next(read) <= 8 + FLAGS["max_running_requests"] + FLAGS["max_queued_requests"]
    assert is_idle(engine)


def test_a_bad_prompt_has_a_result_among_the_others(engine):
    prompts = ["a", None, {"messages": HELLO}, {"text": "b", "rd": 1}, {"messages": []}, ["a", "b"]]
    results = dict(engine.as_completed(prompts, GREEDY))
    assert next(iter(results)) == 1, "the first to finish comes first"
    assert results[0]["text"] == engine.generate("a", GREEDY)["text"]
    assert results[2]["choices"] == engine.chat(HELLO, GREEDY)["choices"]
    assert results[4]["error"]["param"] == "messages"
    reasons = [results[index]["meta_info"]["finish_reason"] for index in (1, 3, 5)]
    assert [reason["status_code"] for reason in reasons] == [400] * 3
    assert "did you mean `rid`" in reasons[1]["message"]


def test_shared_settings_are_converted_once_and_a_prompts_own_fail_it_alone(engine):
    [first, *_] = engine.generate("a", GREEDY)["output_ids"]
    shared = GREEDY | {"stop_token_ids": iter([first])}
    results = dict(engine.as_completed(["a", {"text": object()}, "a"], shared))
    reasons = [results[index]["meta_info"]["finish_reason"]["type"] for index in range(3)]
    assert reasons == ["stop", "abort", "stop"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(("abc",), "not one prompt"), ((["a"], {"temprature": 0}), "did you mean `temperature`")],
)
def test_a_job_that_cannot_work_is_refused_at_once(engine, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        engine.as_completed(*arguments)


def test_what_was_begun_is_kept_when_the_source_fails(engine):
    def prompts():
        yield from "abc"
        raise OSError("the file has gone")

    kept = {}
    with pytest.raises(OSError, match="has gone"):
        kept.update(engine.as_completed(prompts(), GREEDY))
    assert sorted(kept) == [0, 1, 2]


def test_an_interrupt_keeps_the_results_so_far(engine, interruptible):
    def checkpoint():
        for index, result in engine.as_completed(itertools.repeat("a"), GREEDY):
            kept[index] = result
            signal.raise_signal(signal.SIGINT)

    kept = {}
    with pytest.raises(KeyboardInterrupt):
        checkpoint()
    assert len(kept) == 1
    assert is_idle(engine)


def test_an_engines_end_is_an_error_and_no_result(folder):
    with Engine(folder, state_dir=folder / "state", standby=0, **FLAGS) as engine:
        job = engine.as_completed(itertools.repeat("a"), GREEDY)
        kept = [next(job)]
    with pytest.raises(RuntimeError, match="has been shut down"):
        kept += job
    assert {len(result["output_ids"]) for _, result in kept} == {6}
    with pytest.raises(RuntimeError, match="has been shut down"):
        engine.flush_cache()


def test_a_chat_is_the_routes(engine):
    reply = engine.chat(HELLO, GREEDY)
    assert (reply["object"], reply["usage"]["completion_tokens"]) == ("chat.completion", 6)
    assert reply["usage"]["prompt_tokens"] > 10, "the template was applied"
    events = engine.chat(HELLO, stream=True, temperature=0, max_tokens=6, ignore_eos=True)
    text = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    assert text == reply["choices"][0]["message"]["content"]

    too_long = [{"role": "user", "content": "long " * 600}]
    good, bad = engine.chat([HELLO, too_long], GREEDY, stop=["never", "ever", "so"])
    assert good["choices"] == reply["choices"]
    assert bad["error"]["code"] == "context_length_exceeded"
    with pytest.raises(ValueError, match="512"):
        engine.chat(too_long)
    with pytest.raises(ValueError, match="did you mean `max_tokens`"):
        engine.chat(HELLO, max_token=3)


def test_an_abort_ends_its_own_batch_running_or_not(engine):
    doomed = engine.generate(["a"] * 500, LONG, stream=True, rid="job-1")
    first = next(doomed)
    assert first["meta_info"]["id"] == f"job-1_{first['index']}"
    assert not engine.flush_cache()
    engine.abort_request("job-10")
    engine.abort_request("job-1")
    last = {event["index"]: event for event in (first, *doomed)}
    assert len(last) == 500
    assert last[499]["meta_info"]["finish_reason"]["type"] == "abort"
    assert last[first["index"]]["output_ids"]
    assert len(engine.generate("a", GREEDY, rid="job-1")["output_ids"]) == 6


def test_a_flush_empties_the_prefix_cache(engine):
    def cached():
        return engine.generate(None, GREEDY, [7] * 100)["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    assert is_idle(engine)
    assert cached() == 0
