"""Turns what the ledger says about an order into an HTTP reply, whatever the route."""

import logging
from typing import Protocol

import attrs
import msgspec

from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.exchange import Exchange
from bulkhead.gateway.orders import Failure, Prompt, Request
from bulkhead.messages.requests import Output

logger = logging.getLogger(__name__)

DONE = b"data: [DONE]\n\n"


def event(content: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


class Format(Protocol):
    """A route's way of writing results."""

    def whole(self, requests: list[Request], texts: list[str]) -> object:
        """The reply that is not streamed."""

    def begin(self, requests: list[Request]) -> None:
        """A stream starts: encode now what all its events will share."""

    def event(self, request: Request, output: Output, congested: bool) -> bytes:
        """May be empty if the client is behind and a later event makes up for this one."""

    def end(self, requests: list[Request]) -> bytes:
        """The events that follow the last output."""


@attrs.frozen
class Call:
    """A generation request, parsed and checked."""

    prompts: list[Prompt]
    format: Format
    stream: bool


@attrs.define
class Reply:
    """The ledger's `Client`. It runs in the task that reads the inbox, so it must not raise."""

    _exchange: Exchange
    _format: Format
    _stream: bool
    _requests: list[Request] = attrs.field(factory=list)
    _texts: list[list[str]] = attrs.field(factory=list)

    def accepted(self, requests: list[Request]) -> None:
        self._requests = requests
        if not self._stream:
            self._texts = [[] for _ in requests]
            return
        try:
            self._format.begin(requests)
            self._exchange.begin_stream()
        except Exception:
            self._give_up()

    def produced(self, request: Request, output: Output) -> None:
        exchange = self._exchange
        if not self._stream:
            self._texts[request.index].append(output.text)
        elif not exchange.ended:
            try:
                if data := self._format.event(request, output, exchange.congested):
                    exchange.stream(data)
            except Exception:
                self._give_up()

    def completed(self) -> None:
        if self._exchange.ended:
            return
        try:
            if self._stream:
                self._exchange.end_stream(self._format.end(self._requests) + DONE)
            else:
                texts = ["".join(pieces) for pieces in self._texts]
                self._exchange.respond(self._format.whole(self._requests, texts))
        except Exception:
            self._give_up()

    def failed(self, failure: Failure) -> None:
        self._end_with(HttpError.of(failure))

    def _give_up(self) -> None:
        logger.exception("cannot write a reply to %s", self._exchange.path)
        self._end_with(HttpError.internal())

    def _end_with(self, error: HttpError) -> None:
        if not self._exchange.begun:
            self._exchange.refuse(error)
        elif not self._exchange.ended:
            self._exchange.end_stream(event(error.body) + DONE)
