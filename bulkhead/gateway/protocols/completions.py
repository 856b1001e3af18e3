"""OpenAI's `/v1/completions` and `/v1/chat/completions`."""

import time
import uuid
from typing import Annotated, ClassVar, Literal

import attrs
import msgspec
from msgspec.json import encode

from bulkhead.gateway.bodies import Fields, Unsupported, convert
from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.orders import Request
from bulkhead.gateway.protocols import settings
from bulkhead.gateway.protocols.settings import Length, Name, Settings, split_prompts
from bulkhead.gateway.replies import Call, event
from bulkhead.messages.config import Config
from bulkhead.messages.requests import Chat, ChatMessage, Finish, Output

DEFAULT_COMPLETION_TOKENS = 16
MAX_MESSAGES = 16_384

UNSUPPORTED: Unsupported = {
    **settings.UNSUPPORTED,
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "response_format": ({}, {"type": "text"}),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "add_generation_prompt": (True,),
    # vLLM's, which clients written for it send to any compatible server.
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "structured_outputs": ({},),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
}
UNSUPPORTED_IN_MESSAGE: Unsupported = {"tool_calls": ([],), "function_call": (), "audio": ()}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(Settings, kw_only=True):
    model: str = ""
    rid: Name = ""
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    @property
    def length(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is not None:
            return "max_completion_tokens", self.max_completion_tokens
        return "max_tokens", self.max_tokens


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Fields], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]


class Part(msgspec.Struct):
    type: str
    text: str | None = None


class Turn(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] = ""
    name: str | None = None


def parse_completion(fields: Fields, config: Config, default_id: str = "") -> Call:
    body = convert(fields, CompletionBody, UNSUPPORTED)
    name = body.rid or default_id or f"cmpl-{uuid.uuid4().hex}"
    prompts = [
        body.prompt_from(config.model, name, source, body.length, DEFAULT_COMPLETION_TOKENS)
        for source in split_prompts(body.prompt, config.model, "prompt")
    ]
    usage = bool(body.stream_options.include_usage)
    return Call(prompts, CompletionFormat(name, config.gateway.model_name, usage), body.stream)


def parse_chat(fields: Fields, config: Config, default_id: str = "") -> Call:
    body = convert(fields, ChatBody, UNSUPPORTED)
    name = body.rid or default_id or f"chatcmpl-{uuid.uuid4().hex}"
    chat = Chat(tuple(_message(turn, f"messages[{i}]") for i, turn in enumerate(body.messages)))
    context = config.limits.context_tokens
    prompt = body.prompt_from(config.model, name, ("messages", chat), body.length, context)
    usage = bool(body.stream_options.include_usage)
    return Call([prompt], ChatFormat(name, config.gateway.model_name, usage), body.stream)


def _message(fields: Fields, path: str) -> ChatMessage:
    turn = convert(fields, Turn, UNSUPPORTED_IN_MESSAGE, path)
    role = "system" if turn.role == "developer" else turn.role  # few templates know the newer name
    if isinstance(turn.content, str):
        return ChatMessage(role, turn.content, turn.name)
    texts = []
    for index, part in enumerate(turn.content):
        if part.type != "text" or part.text is None:
            reason = f"only text parts with a `text` are supported, and this is {part.type[:40]!r}"
            raise HttpError.invalid(f"{path}.content[{index}]", reason)
        texts.append(part.text)
    return ChatMessage(role, "".join(texts), turn.name)


@attrs.define
class CompletionFormat:
    WHOLE_OBJECT: ClassVar[str] = "text_completion"
    EVENT_OBJECT: ClassVar[str] = "text_completion"

    _name: str
    _model: str
    _include_usage: bool
    _created: int = attrs.field(factory=lambda: int(time.time()))
    _around_text: list[tuple[bytes, bytes]] = attrs.field(factory=list)
    """For each choice, the bytes of an ordinary event before and after its text."""

    def _whole_content(self, text: str) -> Fields:
        return {"text": text}

    def _event_content(self, text: str, *, first: bool) -> Fields:
        return {"text": text}

    def whole(self, requests: list[Request], texts: list[str]) -> object:
        choices = [
            _choice(request.index, self._whole_content(text), request.finish)
            for request, text in zip(requests, texts, strict=True)
        ]
        return self._envelope(self.WHOLE_OBJECT, choices, _usage(requests))

    def begin(self, requests: list[Request]) -> None:
        for request in requests:
            # The text is the last string in an event, so nothing else can be taken for it.
            before, _, after = self._event(request.index, "", first=False).rpartition(b'""')
            self._around_text.append((before, after))

    def event(self, request: Request, output: Output, congested: bool) -> bytes:
        if output.position and output.finish is None:
            return encode(output.text).join(self._around_text[request.index])
        return self._event(request.index, output.text, output.finish, first=not output.position)

    def end(self, requests: list[Request]) -> bytes:
        if not self._include_usage:
            return b""
        return event(self._envelope(self.EVENT_OBJECT, [], _usage(requests)))

    def _event(self, index: int, text: str, finish: Finish | None = None, *, first: bool) -> bytes:
        choice = _choice(index, self._event_content(text, first=first), finish)
        return event(self._envelope(self.EVENT_OBJECT, [choice], None))

    def _envelope(self, kind: str, choices: list[Fields], usage: Fields | None) -> Fields:
        return {
            "id": self._name,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
            "usage": usage,
        }


class ChatFormat(CompletionFormat):
    WHOLE_OBJECT = "chat.completion"
    EVENT_OBJECT = "chat.completion.chunk"

    def _whole_content(self, text: str) -> Fields:
        return {"message": {"role": "assistant", "content": text}}

    def _event_content(self, text: str, *, first: bool) -> Fields:
        # The role rides with the first token: an event of its own would be timed as one.
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}


def _choice(index: int, content: Fields, finish: Finish | None) -> Fields:
    choice: Fields = {"index": index, **content, "logprobs": None, "finish_reason": None}
    if finish is not None:
        choice.update(finish_reason=finish.reason, matched_stop=finish.matched)
    return choice


def _usage(requests: list[Request]) -> Fields:
    """A prompt counts once, however many choices it has."""
    firsts = [request for request in requests if request.sampling.choice == 0]
    prompt_tokens = sum(request.prompt_tokens for request in firsts)
    completion_tokens = sum(len(request.output) for request in requests)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
    }
