"""What the ledger is asked for, and how it answers.

An order is all that one client call asks for: some prompts, each with some choices. A request is
one choice of one prompt. An order is accepted, refused and failed as a whole.
"""

import enum
from array import array
from typing import Protocol

import attrs

from bulkhead.messages.base import Packed
from bulkhead.messages.requests import Chat, Finish, Output, RequestId, Sampling, TextOptions


@attrs.frozen
class Prompt:
    name: str
    """The id that the client knows. Two live orders never share one."""
    source: str | Chat | Packed
    sampling: Sampling
    text: TextOptions = attrs.field(factory=TextOptions)
    choices: int = 1
    fingerprint: str = ""
    clip: bool = False
    """`max_tokens` is only a default, so it shrinks to the room that the prompt leaves."""
    source_field: str = "prompt"
    length_field: str = "max_tokens"
    """What the client calls the prompt and its `max_tokens`, for error messages."""


class Cause(enum.Enum):
    INVALID = enum.auto()
    NAME_IN_USE = enum.auto()
    UNAVAILABLE = enum.auto()
    """The same order may succeed later."""
    FAULT = enum.auto()


@attrs.frozen
class Failure:
    cause: Cause
    message: str
    field: str | None = None


@attrs.define(eq=False)
class Request:
    """Written by the ledger alone."""

    id: RequestId
    order: "Order" = attrs.field(repr=False)
    index: int
    """Its place in the order: the choices of the first prompt, then those of the second."""
    prompt: Prompt
    sampling: Sampling
    tokens: Packed = b""
    """The prompt's. Empty until it has been encoded."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output: "array[int]" = attrs.field(factory=lambda: array("i"))
    finish: Finish | None = None
    attempt: int = -1
    """The latest that was submitted."""
    handed_over: bool = False
    """The peers are working on it, as far as the gateway knows."""

    @property
    def progress(self) -> int:
        return len(self.output) if self.tokens else -1


class Client(Protocol):
    """Unless it cancels, a client hears exactly one of `completed` and `failed`, and that last.

    It must not call the ledger from these.
    """

    def accepted(self, requests: list[Request]) -> None:
        """Every prompt is encoded and fits."""

    def produced(self, request: Request, output: Output) -> None:
        """`request` already includes the output."""

    def completed(self) -> None: ...

    def failed(self, failure: Failure) -> None: ...


@attrs.define(eq=False)
class Order:
    client: Client
    names: frozenset[str]
    requests: list[Request] = attrs.field(factory=list)
    unencoded: int = 0
    """Prompts."""
    unfinished: int = 0
    """Requests. 0 once the order has ended, in whatever way."""
