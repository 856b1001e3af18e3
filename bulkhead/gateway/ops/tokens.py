"""`/tokenize` and `/detokenize`, in SGLang's shapes."""

from typing import Annotated

import attrs
import msgspec

from bulkhead.gateway import bodies
from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.exchange import Exchange
from bulkhead.gateway.protocols.settings import MAX_PROMPTS, split_prompts
from bulkhead.gateway.route import Route
from bulkhead.gateway.uplink import Uplink
from bulkhead.messages.base import unpack
from bulkhead.messages.config import Config
from bulkhead.messages.requests import Detokenize, Detokenized, Encode, Encoded, EncodeRefused

MAX_CHARACTERS = 4 * 1024 * 1024
"""In all. The ids are written out on the loop."""


class TokenizeBody(msgspec.Struct):
    prompt: str | Annotated[list[str], msgspec.Meta(max_length=MAX_PROMPTS)]
    add_special_tokens: bool = True


class TokenizeReply(msgspec.Struct):
    tokens: list[int | list[int]]
    count: int | list[int]
    max_model_len: int


class DetokenizeBody(msgspec.Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


class DetokenizeReply(msgspec.Struct):
    text: str | list[str]


@attrs.frozen
class Tokens:
    _config: Config
    _uplink: Uplink

    # fmt: off
    def routes(self) -> list[Route]:
        return [
            Route("POST /tokenize /v1/tokenize", self._tokenize, "Token ids of a text, or a batch",
                  body=TokenizeBody, reply=TokenizeReply),
            Route("POST /detokenize /v1/detokenize", self._detokenize,
                  "The text of token ids, or of a batch", body=DetokenizeBody,
                  reply=DetokenizeReply),
        ]
    # fmt: on

    async def _tokenize(self, exchange: Exchange) -> None:
        body = bodies.convert(bodies.parse(exchange.body), TokenizeBody, {"messages": ()})
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise HttpError.invalid("prompt", f"has more than {MAX_CHARACTERS} characters")
        questions = [Encode(0, text, add_special_tokens=body.add_special_tokens) for text in texts]
        batch = []
        for answer in await self._uplink.ask_tokenizer(exchange.request_id, questions):
            if isinstance(answer, EncodeRefused):
                raise HttpError.invalid("prompt", answer.reason)
            assert isinstance(answer, Encoded)
            batch.append(unpack(answer.tokens).tolist())
        capacity = self._uplink.ledger.capacity_tokens
        if isinstance(body.prompt, str):
            exchange.respond(TokenizeReply([*batch[0]], len(batch[0]), capacity))
        else:
            exchange.respond(TokenizeReply([*batch], [*map(len, batch)], capacity))

    async def _detokenize(self, exchange: Exchange) -> None:
        questions, many = self._read_ids(exchange)
        texts = []
        for answer in await self._uplink.ask_tokenizer(exchange.request_id, questions):
            assert isinstance(answer, Detokenized)
            texts.append(answer.text)
        exchange.respond(DetokenizeReply(texts if many else texts[0]))

    def _read_ids(self, exchange: Exchange) -> tuple[list[Detokenize], bool]:
        """Apart from the wait, which the unpacked ids are too large to sit through."""
        body = bodies.convert(bodies.parse(exchange.body), DetokenizeBody, unsupported={})
        questions = []
        for _, ids in split_prompts(body.tokens, self._config.model, "tokens"):
            assert isinstance(ids, bytes)
            questions.append(Detokenize(0, ids, body.skip_special_tokens))
        return questions, bool(body.tokens) and isinstance(body.tokens[0], list)
