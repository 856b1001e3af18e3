"""Turns `Engine`'s arguments into the calls of the HTTP routes, and their replies into Python."""

import base64
import io
import itertools
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cached_property
from http import HTTPStatus
from typing import Any, NoReturn, TypeAlias

import attrs
import msgspec
import PIL.Image
import PIL.ImageOps

from bulkhead.engine.gateway import Update
from bulkhead.gateway.api.common.unsupported import WITH_MESSAGES, WITH_PROMPT
from bulkhead.gateway.api.lora import parse_call
from bulkhead.gateway.api.openai.chat import ChatBody, parse_chat
from bulkhead.gateway.api.reply import DONE, Call
from bulkhead.gateway.api.sglang.generate import GenerateBody, parse_generate
from bulkhead.gateway.core.models import ServedModels
from bulkhead.gateway.http import body
from bulkhead.gateway.http.errors import HttpError, spelling_hint

log = logging.getLogger(__name__)

Fields: TypeAlias = dict[str, Any]

_GENERATE_FIELDS = frozenset({*GenerateBody.__struct_fields__, *WITH_PROMPT})
_CHAT_FIELDS = frozenset({*ChatBody.__struct_fields__, *WITH_MESSAGES})


@attrs.frozen
class Request:
    """One prompt or one conversation, parsed for its route, or the reason why it is refused."""

    call: Call | HttpError
    is_chat: bool

    @property
    def choices(self) -> int:
        return self.call.prompts[0].choices if isinstance(self.call, Call) else 1

    def result(self, update: Update) -> Any:
        """The route's reply. A failure is a result too, so that it costs a batch nothing else."""
        if update.error is None:
            return msgspec.json.decode(update.data)
        if self.is_chat:
            return msgspec.to_builtins(update.error.body)
        name = self.call.prompts[0].name if isinstance(self.call, Call) else None
        reason = {"type": "abort", "message": str(update.error), "status_code": update.status}
        failed = {"text": "", "output_ids": [], "meta_info": {"id": name, "finish_reason": reason}}
        return failed if self.choices == 1 else [deepcopy(failed) for _ in range(self.choices)]

    def events(self, update: Update) -> list[Fields]:
        if update.error is None:
            lines = filter(None, update.data.removesuffix(DONE).split(b"\n"))
            return [msgspec.json.decode(line.removeprefix(b"data: ")) for line in lines]
        if isinstance(failed := self.result(update), list):
            return [choice | {"index": index} for index, choice in enumerate(failed)]
        return [failed]

    def raise_for(self, update: Update) -> None:
        """Raises for a failure, but not for an abort that the route's result can show."""
        if update.error is None or (update.status == HTTPStatus.GONE and not self.is_chat):
            return
        invalid = update.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT)
        raise (ValueError if invalid else RuntimeError)(str(update.error))


@attrs.frozen
class Requests:
    """The requests of one call of `generate` or `chat`."""

    members: list[Request]
    is_batch: bool
    is_streamed: bool

    @property
    def calls(self) -> list[Call | HttpError]:
        return [member.call for member in self.members]

    def results(self, updates: list[Update]) -> Any:
        """Takes the members' replies in any order."""
        if not self.is_batch:
            self.members[0].raise_for(updates[0])
            return self.members[0].result(updates[0])
        updates = sorted(updates, key=lambda update: update.index)
        if failed := [update for update in updates if update.error]:
            summary = f"{len(failed)} of {len(updates)} prompts failed and have no text"
            log.warning("%s; prompt %d: %s", summary, failed[0].index, failed[0].error)
        results = map(Request.result, self.members, updates)
        return [one for each in results for one in (each if isinstance(each, list) else [each])]

    def events(self, update: Update) -> list[Fields]:
        """In a batch, an event's `index` is the place that its result would have."""
        member = self.members[update.index]
        if not self.is_batch:
            member.raise_for(update)
            return member.events(update)
        first = self._first_places[update.index]
        return [event | {"index": first + event.get("index", 0)} for event in member.events(update)]

    @cached_property
    def _first_places(self) -> list[int]:
        return list(itertools.accumulate((member.choices for member in self.members), initial=0))


def generation(fields: Fields, models: ServedModels) -> Requests:
    """Takes `/generate`'s fields. Raises `ValueError`."""
    fields = plain(fields)
    source = "text" if fields.get("input_ids") is None else "input_ids"
    given = fields.get(source)
    if not isinstance(given, list | tuple) or any(isinstance(item, int) for item in given):
        return _single(fields, models)
    return _batch(_split(fields, len(given)), fields, models)


def conversations(fields: Fields, models: ServedModels) -> Requests:
    """Takes the fields of a chat completion, and `sampling_params`. Raises `ValueError`."""
    fields = plain(fields)
    given = fields["messages"]
    if not isinstance(given, list | tuple) or any(isinstance(item, dict) for item in given):
        return _single(fields, models)
    if fields.get("stream"):
        raise ValueError("stream: one conversation can be streamed, not a batch")
    each = {name: fields.get(name) for name in ("messages", "sampling_params", "rid", "lora_path")}
    singles = (fields | own for own in _split(each, len(given)))
    return _batch(singles, fields, models)


def from_items(items: Iterable[object], shared: Fields, models: ServedModels) -> Iterator[Request]:
    """Parses each item as it is read. Raises `ValueError` at once if `shared` would fail all."""
    shared = plain(shared)
    if isinstance(_parse(shared | {"messages": [{"role": "user"}]}, models).call, HttpError):
        _checked(_parse(shared | {"text": ""}, models))
    return (_from_item(item, shared, models) for item in items)


def _from_item(item: object, shared: Fields, models: ServedModels) -> Request:
    """Takes a text, token ids, or a mapping of fields, whose settings override the shared ones."""
    if not isinstance(item, Mapping):
        item = {"text" if isinstance(item, str) else "input_ids": item}
    try:
        own = plain(dict(item))
    except ValueError as error:
        return Request(HttpError(HTTPStatus.BAD_REQUEST, str(error)), "messages" in item)
    if isinstance(settings := own.get("sampling_params"), dict):
        own["sampling_params"] = (shared.get("sampling_params") or {}) | settings
    return _parse(shared | own | {"stream": False}, models)


def _parse(fields: Fields, models: ServedModels) -> Request:
    """Parses plain fields, as a conversation if they have `messages`, and otherwise as a prompt."""
    is_chat = "messages" in fields
    try:
        fields = as_body(fields)
        if is_chat:
            if not isinstance(settings := fields.pop("sampling_params", None) or {}, dict):
                raise HttpError.invalid("sampling_params", "must be a mapping")
            fields = settings | fields
        check_names(fields, _CHAT_FIELDS if is_chat else _GENERATE_FIELDS)
        call = parse_call(parse_chat if is_chat else parse_generate, fields, models)
        if len(call.prompts) > 1:
            raise HttpError.invalid(call.prompts[0].fields.prompt, "expected one prompt")
    except HttpError as error:
        return Request(error, is_chat)
    except ValueError as error:
        return Request(HttpError(HTTPStatus.BAD_REQUEST, str(error)), is_chat)
    return Request(call, is_chat)


def _checked(request: Request, place: str = "") -> Request:
    if isinstance(request.call, HttpError):
        raise ValueError(f"{place}{request.call}")
    return request


def _single(fields: Fields, models: ServedModels) -> Requests:
    return Requests([_checked(_parse(fields, models))], False, bool(fields.get("stream")))


def _batch(singles: Iterable[Fields], whole: Fields, models: ServedModels) -> Requests:
    """As on `/generate`, one `rid` names the whole batch, and its members are numbered."""
    members, rid = [], whole.get("rid")
    for index, fields in enumerate(singles):
        member = _checked(_parse(fields, models), f"prompt {index}: ")
        if rid and isinstance(rid, str) and isinstance(call := member.call, Call):
            call.prompts[0] = attrs.evolve(call.prompts[0], name=f"{rid}_{index}", batch=rid)
        members.append(member)
    return Requests(members, True, bool(whole.get("stream")))


def _split(fields: Fields, count: int) -> Iterator[Fields]:
    """Yields the fields of each prompt of a batch. A list has one entry for each prompt."""
    lists = {name: given for name, given in fields.items() if isinstance(given, list | tuple)}
    if all(isinstance(token, int) for token in lists.get("token_ids_logprob", ())):
        lists.pop("token_ids_logprob", None)  # a flat list of ids is for every prompt
    for name, given in lists.items():
        if len(given) != count:
            raise ValueError(f"{name}: has {len(given)} entries for {count} prompts")
    for index in range(count):
        yield fields | {name: given[index] for name, given in lists.items()}


def as_body(fields: Fields) -> Fields:
    """Returns plain fields as a route would read them. Raises `HttpError` or `ValueError`."""
    # Not msgspec, which would write a NaN as null and so as "the default".
    return body.parse(json.dumps(fields, default=_refuse).encode())


def check_names(fields: Fields, known: Collection[str]) -> None:
    """A route ignores unknown fields, but an unknown keyword is a mistake in the program."""
    for name in fields:
        if name not in known:
            hint = spelling_hint(name, known)
            raise HttpError.invalid(name, f"there is no such field{hint}")


def plain(fields: Fields) -> Fields:
    """Converts a caller's values to JSON's types, and uses up iterators. Raises `ValueError`."""
    if "image_data" in fields:
        fields = fields | {"image_data": _files_in_base64(fields["image_data"])}
    try:
        # Bytes are kept for `_refuse`, since msgspec would make text of them, in base64.
        converted: Fields = msgspec.to_builtins(
            fields, builtin_types=[bytes, bytearray], enc_hook=_as_builtin
        )
    except TypeError as error:
        raise ValueError(str(error)) from None
    return converted


def _files_in_base64(given: object) -> object:
    if isinstance(given, list | tuple):
        return list(map(_files_in_base64, given))
    return base64.b64encode(given).decode() if isinstance(given, bytes | bytearray) else given


def _as_builtin(value: Any) -> object:
    """Converts NumPy's arrays and numbers, tensors, images and iterators to plain Python."""
    if isinstance(value, PIL.Image.Image):
        upright = PIL.ImageOps.exif_transpose(value).convert("RGB")
        upright.save(file := io.BytesIO(), "PNG", compress_level=1)
        return _files_in_base64(file.getvalue())
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    return _refuse(value)


def _refuse(value: object) -> NoReturn:
    raise ValueError(f"a {type(value).__name__} is not a prompt or a setting")
