"""From a request's bytes to a typed struct, or to a 400 that names the field at fault."""

import json
import math
import re
from collections.abc import Mapping
from typing import TypeAlias, TypeVar

import msgspec

from bulkhead.gateway.errors import HttpError

S = TypeVar("S", bound=msgspec.Struct)

Fields: TypeAlias = dict[str, object]
Unsupported: TypeAlias = Mapping[str, tuple[object, ...]]
"""Fields that would change the answer but are not implemented, with the values that would not."""

MAX_DIAGNOSED_BYTES = 512 * 1024
"""Finding a flaw's field is slow, and every stream waits meanwhile."""

_SURROGATE = re.compile("[\ud800-\udfff]")


def parse(body: bytes | bytearray) -> Fields:
    try:
        fields = msgspec.json.decode(body)
    except RecursionError:
        raise HttpError(400, "the body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _diagnose(body) or HttpError(400, f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "the body must be a JSON object")
    return fields


def convert(fields: Fields, shape: type[S], unsupported: Unsupported, path: str = "") -> S:
    """Null stands for a field's default, and unknown fields are ignored."""
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        if name in unsupported and not any(_same(value, ok) for ok in unsupported[name]):
            raise HttpError.invalid(join(path, name), "not supported by this server")
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).rpartition(" - at `$.")
        if missing := re.fullmatch("Object missing required field `(.*)`", place):
            raise HttpError.invalid(join(path, missing[1]), "required") from None
        raise HttpError.invalid(join(path, place.rstrip("`")), reason[:200]) from None


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _same(value: object, other: object) -> bool:
    """To Python 0 is False, but `logprobs: 0` asks for something and `logprobs: false` does not."""
    return isinstance(value, bool) == isinstance(other, bool) and value == other


def _diagnose(body: bytes | bytearray) -> HttpError | None:
    """msgspec gives only an offset for what a laxer parser accepts. That one can find the field."""
    if len(body) > MAX_DIAGNOSED_BYTES:
        return None
    try:
        return _find_flaw(json.loads(body.decode(errors="surrogateescape"), parse_int=float), "")
    except (ValueError, RecursionError):
        return None


def _find_flaw(value: object, path: str) -> HttpError | None:
    match value:
        case str() if _SURROGATE.search(value):
            return HttpError.invalid(path or "body", "not valid Unicode")
        case float() if not math.isfinite(value):
            return HttpError.invalid(path or "body", "not a finite number")
        case list():
            for index, item in enumerate(value):
                if flaw := _find_flaw(item, f"{path}[{index}]"):
                    return flaw
        case dict():
            for name, item in value.items():
                if flaw := _find_flaw(name, path) or _find_flaw(item, join(path, name[:100])):
                    return flaw
    return None
