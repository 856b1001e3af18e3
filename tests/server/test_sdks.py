"""The `openai` and `anthropic` SDKs, with their own helpers for streams and typed replies."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.server.agents import HELLO, anthropic_client, openai_client, thinking

THOUGHTFUL = {"extra_body": thinking("<think>Hmm.</think>Hi there")}
SEEDED = {"model": "tiny", "extra_body": {"seed": 1}}


class Trip(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Bergen"]
    by_sea: bool


@pytest.fixture
def gpt(agent_server):
    with openai_client(agent_server) as client:
        yield client


@pytest.fixture
def claude(agent_server):
    with anthropic_client(agent_server) as client:
        yield client


@pytest.mark.filterwarnings("ignore:deprecated")  # by OpenAI, and still what benchmarks use
def test_completions(gpt):
    [model] = gpt.models.list()
    body = {"model": model.id, "prompt": ["one", "two"], "n": 2, "max_tokens": 5, "seed": 1}
    answer, texts = gpt.completions.create(**body, logprobs=2), [""] * 4
    for chunk in gpt.completions.create(**body, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in answer.choices]
    assert [len(choice.logprobs.tokens) for choice in answer.choices] == [5] * 4
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2, 20)


def test_a_chat_that_reasons_or_follows_a_schema(gpt):
    with gpt.chat.completions.stream(model="tiny", messages=HELLO, **THOUGHTFUL) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm.", "Hi there")
    answer = gpt.chat.completions.parse(**SEEDED, messages=HELLO, response_format=Trip)
    assert isinstance(answer.choices[0].message.parsed, Trip)


def test_a_chat_with_a_tool(gpt):
    body = {**SEEDED, "tools": [openai.pydantic_function_tool(Trip)], "parallel_tool_calls": False}
    asked = {**body, "messages": HELLO, "tool_choice": "required"}
    [choice] = gpt.chat.completions.create(**asked).choices
    with gpt.chat.completions.stream(**asked) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Trip")
    assert streamed.function.parsed_arguments == Trip.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked"}
    answer = gpt.chat.completions.create(
        **body, messages=[*HELLO, choice.message, result], max_tokens=2
    )
    assert answer.choices[0].finish_reason == "length"


def test_a_response_that_reasons_or_follows_a_schema(gpt):
    with gpt.responses.stream(model="tiny", input="Hello", **THOUGHTFUL) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert "".join(deltas) == response.output_text == "Hi there"
    assert (response.status, response.output[0].content[0].text) == ("completed", "Hmm.")
    response = gpt.responses.parse(**SEEDED, input="Hello", text_format=Trip)
    assert isinstance(response.output_parsed, Trip)


def test_a_response_with_a_tool(gpt):
    tool = {"type": "function", "name": "book", "parameters": Trip.model_json_schema()}
    asked = {**SEEDED, "tools": [tool], "tool_choice": {"type": "function", "name": "book"}}
    [call] = gpt.responses.create(**asked, input=HELLO).output
    with gpt.responses.stream(**asked, input=HELLO) as stream:
        [streamed] = stream.get_final_response().output
    assert (streamed.name, streamed.arguments) == ("book", call.arguments)
    Trip.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Booked"}
    response = gpt.responses.create(
        **SEEDED, tools=[tool], input=[*HELLO, call, result], max_output_tokens=2
    )
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_message_that_reasons(claude):
    body = {"model": "tiny", "system": "Be brief.", "messages": HELLO}
    with claude.messages.stream(**body, max_tokens=100, **THOUGHTFUL) as stream:
        assert "".join(stream.text_stream) == "Hi there"
        message = stream.get_final_message()
    assert (message.content[0].thinking, message.stop_reason) == ("Hmm.", "end_turn")
    prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert claude.messages.count_tokens(**body, **THOUGHTFUL).input_tokens == prompt_tokens


def test_a_message_with_a_tool(claude):
    body = {**SEEDED, "tools": [{"name": "book", "input_schema": Trip.model_json_schema()}]}
    asked = {**body, "messages": HELLO, "tool_choice": {"type": "tool", "name": "book"}}
    message = claude.messages.create(**asked, max_tokens=500)
    with claude.messages.stream(**asked, max_tokens=500) as stream:
        [streamed] = stream.get_final_message().content
    [use] = message.content
    assert (message.stop_reason, streamed.name, streamed.input) == ("tool_use", "book", use.input)
    Trip.model_validate(use.input)

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Booked"}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    message = claude.messages.create(**body, messages=[*HELLO, *turns], max_tokens=2)
    assert message.stop_reason == "max_tokens"


def test_refusals_become_the_sdks_own_errors(gpt, claude):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 10**6}
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        gpt.chat.completions.create(**body, stream=True)
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        claude.messages.create(**body, stream=True)
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").chat.completions.create(**body)
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**body)
