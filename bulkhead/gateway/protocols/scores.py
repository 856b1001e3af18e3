"""Log probabilities on their way to JSON.

They are encoded as they arrive, so that a long reply is held as bytes instead of objects, and
writing it at the end is one copy.
"""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import msgspec

from bulkhead.gateway.bodies import Fields
from bulkhead.gateway.orders import Request
from bulkhead.messages.base import unpack
from bulkhead.messages.requests import Scores, Scoring

Entry: TypeAlias = tuple[float, int, bytes]
"""A log probability, with its token's id and bytes."""


@attrs.define
class JsonList:
    _items: bytearray = attrs.field(factory=bytearray)

    def extend(self, items: Sequence[object]) -> None:
        if items:
            self._items += b"," if self._items else b""
            self._items += memoryview(msgspec.json.encode(items))[1:-1]

    def clear(self) -> None:
        self._items.clear()

    def raw(self) -> msgspec.Raw:
        return msgspec.Raw(b"".join((b"[", self._items, b"]")))


def scoring_for(request: Request) -> Scoring:
    """As the client asked for it."""
    scoring = request.prompt.sampling.scoring
    assert scoring is not None
    return scoring


def entries(scores: Scores | None) -> list[Entry]:
    if scores is None:
        return []
    logprobs = array("f", scores.logprobs)
    return list(zip(logprobs, unpack(scores.token_ids), scores.pieces, strict=True))


def positions(scores: Scores | None, width: int) -> list[list[Entry]]:
    """For each position: the token that is there, then the likeliest, then those asked for."""
    flat = entries(scores)
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def token_text(piece: bytes) -> str:
    """Escapes keep parts of characters distinct, where U+FFFD would make them all alike."""
    return piece.decode(errors="backslashreplace")


def with_bytes(request: Request, scores: Scores | None) -> list[Fields]:
    """The shape that OpenAI's chat completions and responses share."""

    def described(entry: Entry) -> Fields:
        logprob, _, piece = entry
        return {"token": token_text(piece), "logprob": logprob, "bytes": list(piece)}

    return [
        {**described(there), "top_logprobs": [described(entry) for entry in likeliest]}
        for there, *likeliest in positions(scores, scoring_for(request).width)
    ]
