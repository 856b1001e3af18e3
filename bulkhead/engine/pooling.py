"""Turns the arguments of `Engine.encode`, `rerank` and `score` into calls, and reads replies."""

import base64
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

import attrs
import msgspec
from msgspec.structs import replace

from bulkhead.engine.calls import Fields, as_body, check_names, plain
from bulkhead.engine.gateway import Update
from bulkhead.gateway.api.common.settings import split_prompts
from bulkhead.gateway.api.lora import Parse, parse_call
from bulkhead.gateway.api.pooling.embeddings import EncodeBody, read_vector_body, with_meta_info
from bulkhead.gateway.api.pooling.inputs import UNSUPPORTED, PoolingBody
from bulkhead.gateway.api.reply import Call
from bulkhead.gateway.core.models import ServedModels
from bulkhead.gateway.http.errors import HttpError
from bulkhead.messages.config import Config

INPUTS_PER_CALL = 64


@attrs.frozen
class Encoding:
    """One call of `encode`. It is cut into the ledger's groups, so that it may be of any size."""

    calls: list[Call]
    _is_batch: bool
    _as_floats: bool

    @classmethod
    def of(cls, fields: Fields, config: Config) -> "Encoding":
        """Takes the fields of `/encode`. Raises `ValueError`."""
        with _as_value_error():
            body = read_vector_body(_checked(fields, EncodeBody), config, EncodeBody)
            if body.rid:
                raise HttpError.invalid("rid", "is not taken by encode")
            field, given = body.given()
            is_batch = isinstance(given, list) and not any(isinstance(each, int) for each in given)
            named = [(f"{field}[{n}]", each) for n, each in enumerate(given)] if is_batch else []
            sources = [
                source
                for name, each in (named if is_batch else [(field, given)])
                for source in split_prompts(each, config.model, name)
            ]
            # Replies pass through JSON, in which base64 costs far less than floats.
            packed, calls = replace(body, encoding_format="base64"), []
            size = min(INPUTS_PER_CALL, config.limits.max_running_requests)
            for start in range(0, len(sources), size):
                calls.append(
                    packed.embed(config, "", sources[start : start + size], with_meta_info)
                )
        return cls(calls, is_batch, body.encoding_format == "float")

    def read(self, update: Update) -> list[Fields]:
        results: list[Fields] = reply_of(update)
        for result in results if self._as_floats else ():
            result["embedding"] = array("f", base64.b64decode(result["embedding"])).tolist()
        return results

    def join(self, parts: dict[int, list[Fields]]) -> Any:
        results = [result for index in sorted(parts) for result in parts[index]]
        return results if self._is_batch else results[0]


def scoring(parse: Parse, shape: type[PoolingBody], fields: Fields, models: ServedModels) -> Call:
    """Raises `ValueError`."""
    with _as_value_error():
        return parse_call(parse, _checked(fields, shape), models)


def reply_of(update: Update) -> Any:
    if update.error is not None:
        invalid = update.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.CONFLICT)
        raise (ValueError if invalid else RuntimeError)(str(update.error))
    return msgspec.json.decode(update.data)


def _checked(fields: Fields, shape: type[PoolingBody]) -> Fields:
    check_names(fields, {*shape.__struct_fields__, *UNSUPPORTED})
    return as_body(plain(fields))


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except HttpError as error:
        raise ValueError(str(error)) from None
