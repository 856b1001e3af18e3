"""The routes that generate. Their dialects are in `protocols`, and the other routes in `ops`."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import attrs

from bulkhead.gateway import bodies
from bulkhead.gateway.exchange import Exchange
from bulkhead.gateway.ops.journal import Journal
from bulkhead.gateway.protocols.chat import ChatBody, parse_chat
from bulkhead.gateway.protocols.completions import CompletionBody, parse_completion
from bulkhead.gateway.protocols.generate import GenerateBody, parse_generate
from bulkhead.gateway.replies import Call, Reply
from bulkhead.gateway.route import Route
from bulkhead.gateway.uplink import Uplink
from bulkhead.messages.config import Config

Parse: TypeAlias = Callable[[bodies.Fields, Config, str], Call]

DIALECTS: list[tuple[str, Parse, type, str]] = [
    ("/v1/chat/completions", parse_chat, ChatBody, "OpenAI's chat completions"),
    ("/v1/completions", parse_completion, CompletionBody, "OpenAI's completions"),
    ("/generate", parse_generate, GenerateBody, "SGLang's generation"),
]
REPLY = dict[str, Any] | list[dict[str, Any]]
"""Each dialect writes its own, without a type in between."""


@attrs.define
class Generation:
    _config: Config
    _uplink: Uplink
    _journal: Journal
    _open_ids: set[str] = attrs.field(factory=set)

    def routes(self) -> list[Route]:
        def route(path: str, parse: Parse, body: type, summary: str) -> Route:
            handler = partial(self._generate, parse)
            return Route(f"POST {path}", handler, summary, body=body, reply=REPLY, streams=True)

        return [route(*dialect) for dialect in DIALECTS]

    async def _generate(self, parse: Parse, exchange: Exchange) -> None:
        default_id, ledger = exchange.given_id, self._uplink.ledger
        # Proxies give one id to a retry or a fan-out, and unlike a `rid` that is no conflict.
        if default_id and default_id in self._open_ids:
            default_id += f"-{uuid.uuid4().hex[:8]}"
        call = parse(bodies.parse(exchange.body), self._config, default_id)
        exchange.body.clear()
        order = ledger.admit(call.prompts, Reply.to(call, exchange, self._config))
        self._journal.note_order(exchange, order)
        self._open_ids.add(default_id)
        try:
            self._uplink.advance()
            await exchange.written()
        finally:
            self._open_ids.discard(default_id)
            ledger.cancel(order)
            self._uplink.advance()
