"""SGLang's `/generate`."""

import time
import uuid
from typing import TypeVar

import attrs
import msgspec
from msgspec.json import encode

from bulkhead.gateway.bodies import Fields, Unsupported, convert
from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.orders import Request
from bulkhead.gateway.protocols import settings
from bulkhead.gateway.protocols.settings import Length, Name, Seed, Settings, split_prompts
from bulkhead.gateway.replies import Call, event
from bulkhead.messages.config import Config
from bulkhead.messages.requests import Output

T = TypeVar("T")

DEFAULT_NEW_TOKENS = 128

UNSUPPORTED: Unsupported = {
    **settings.UNSUPPORTED,
    "return_logprob": (False,),
    "top_logprobs_num": (0,),
    "token_ids_logprob": ([],),
    "input_embeds": (),
    "image_data": ([],),
    "video_data": ([],),
    "audio_data": ([],),
    "session_params": ({},),
}


class SamplingParams(Settings, kw_only=True):
    max_new_tokens: Length | None = None
    sampling_seed: Seed | None = None

    def __post_init__(self) -> None:
        if self.sampling_seed is not None:
            self.seed = self.sampling_seed


class GenerateBody(msgspec.Struct):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: Fields | list[Fields] = msgspec.field(default_factory=dict)
    rid: Name | list[Name] = ""
    stream: bool = False


def parse_generate(fields: Fields, config: Config, default_id: str = "") -> Call:
    body = convert(fields, GenerateBody, UNSUPPORTED)
    field, given = _input(body)
    sources = split_prompts(given, config.model, field)
    batch = isinstance(given, list) and not all(isinstance(item, int) for item in given)
    names = _names(body.rid or default_id, len(sources), batch=batch)
    prompts = []
    for name, source, (path, params) in zip(
        names, sources, _params(body, len(sources)), strict=True
    ):
        length = ("max_new_tokens", params.max_new_tokens)
        prompts.append(
            params.prompt_from(config.model, name, source, length, DEFAULT_NEW_TOKENS, path)
        )
    return Call(prompts, GenerateFormat(many=batch or prompts[0].choices > 1), body.stream)


def _input(body: GenerateBody) -> tuple[str, str | list[str] | list[int | list[int]]]:
    if body.text is not None and body.input_ids is None:
        return "text", body.text
    if body.input_ids is not None and body.text is None:
        return "input_ids", body.input_ids
    raise HttpError.invalid("text", "give exactly one of `text` and `input_ids`")


def _params(body: GenerateBody, count: int) -> list[tuple[str, SamplingParams]]:
    def read(fields: Fields, path: str) -> tuple[str, SamplingParams]:
        return path, convert(fields, SamplingParams, settings.UNSUPPORTED, path)

    if isinstance(body.sampling_params, dict):
        return [read(body.sampling_params, "sampling_params")] * count
    each = _one_each(body.sampling_params, count, "sampling_params")
    return [read(fields, f"sampling_params[{index}]") for index, fields in enumerate(each)]


def _names(rid: str | list[str], count: int, *, batch: bool) -> list[str]:
    if isinstance(rid, str):
        stem = rid or uuid.uuid4().hex
        return [f"{stem}_{index}" for index in range(count)] if batch else [stem]
    names = [name or uuid.uuid4().hex for name in _one_each(rid, count, "rid")]
    if len(set(names)) < count:
        raise HttpError.invalid("rid", "the ids of a batch must differ")
    return names


def _one_each(items: list[T], count: int, field: str) -> list[T]:
    if len(items) != count:
        raise HttpError.invalid(field, f"has {len(items)} entries for {count} prompts")
    return items


@attrs.define
class _Transcript:
    """A choice's output so far. Each event repeats it, so it is kept as JSON."""

    name: bytes
    index: bytes
    text: bytes = b""
    ids: bytes = b""


_EVENT = (
    b'data: {"text":"%b","output_ids":[%b],"meta_info":{"id":%b,"finish_reason":null,'
    b'"prompt_tokens":%d,"completion_tokens":%d,"cached_tokens":%d}%b}\n\n'
)


@attrs.define
class GenerateFormat:
    _many: bool
    """The reply is a list, and each event has an `index`."""
    _arrived: float = attrs.field(factory=time.monotonic)
    _transcripts: list[_Transcript] = attrs.field(factory=list)

    def whole(self, requests: list[Request], texts: list[str]) -> object:
        results = [self._result(*pair) for pair in zip(requests, texts, strict=True)]
        return results if self._many else results[0]

    def begin(self, requests: list[Request]) -> None:
        for request in requests:
            index = b',"index":%d' % request.index if self._many else b""
            self._transcripts.append(_Transcript(encode(request.prompt.name), index))

    def event(self, request: Request, output: Output, congested: bool) -> bytes:
        so_far = self._transcripts[request.index]
        so_far.text += encode(output.text)[1:-1]
        for token in output.tokens:
            so_far.ids += b",%d" % token if so_far.ids else b"%d" % token
        if output.finish is not None:
            result = self._result(request, msgspec.Raw(b'"%b"' % so_far.text))
            return event({**result, "index": request.index} if self._many else result)
        if congested:
            return b""
        counts = (request.prompt_tokens, len(request.output), request.cached_tokens)
        return _EVENT % (so_far.text, so_far.ids, so_far.name, *counts, so_far.index)

    def end(self, requests: list[Request]) -> bytes:
        return b""

    def _result(self, request: Request, text: str | msgspec.Raw) -> Fields:
        assert request.finish is not None
        return {
            "text": text,
            "output_ids": request.output.tolist(),
            "meta_info": {
                "id": request.prompt.name,
                "finish_reason": {"type": "stop", "matched": request.finish.matched}
                if request.finish.reason == "stop"
                else {"type": "length", "length": len(request.output)},
                "prompt_tokens": request.prompt_tokens,
                "completion_tokens": len(request.output),
                "cached_tokens": request.cached_tokens,
                "e2e_latency": time.monotonic() - self._arrived,
            },
        }
