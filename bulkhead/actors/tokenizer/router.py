"""The tokenizer's core: requests go down to their schedulers, and outputs come back up with text.

It keeps nothing that the gateway cannot rebuild by submitting its requests again.
"""

from typing import Self, TypeAlias, assert_never

import attrs

from bulkhead.actors.tokenizer.detokenizers import Vocabulary
from bulkhead.actors.tokenizer.parsed import ParsedOutput
from bulkhead.actors.tokenizer.runs import fill_by_token
from bulkhead.actors.tokenizer.scores import spell_scores
from bulkhead.actors.tokenizer.text import TextStream
from bulkhead.messages.base import Epoch, Outgoing, Role, unpack
from bulkhead.messages.lifecycle import PeerDown, PeerUp
from bulkhead.messages.requests import (
    Cancel,
    Decoded,
    Generate,
    Linked,
    Output,
    RequestId,
    Sampled,
    Scoring,
)

Routed: TypeAlias = PeerUp | PeerDown | Generate | Cancel | Sampled


@attrs.define
class _Request:
    scheduler: Epoch
    attempt: int
    text: TextStream
    parsed: ParsedOutput | None
    scoring: Scoring | None

    @classmethod
    def resume(cls, vocabulary: Vocabulary, order: Generate) -> Self:
        submit, options = order.submit, order.text
        prompt, skip_special = unpack(submit.prompt), options.skip_special_tokens
        parsed = None
        if options.parsing is not None:
            parsed = ParsedOutput.open(vocabulary, prompt, options.parsing, skip_special)
        detokenizer = parsed or vocabulary.open(prompt, skip_special)
        text = TextStream.open(detokenizer, options, submit.sampling.min_tokens)
        for token in unpack(submit.output):
            text.push(token)  # the client already has what this releases
            if parsed is not None:
                parsed.forget()
        return cls(order.scheduler, submit.attempt, text, parsed, submit.sampling.scoring)

    def fill(self, output: Output, vocabulary: Vocabulary) -> Output:
        if len(output.tokens) > 1 and (self.parsed or self.scoring):
            output = fill_by_token(output, self._read)
        else:
            output = self._read(output)
        if self.scoring is not None:
            output = spell_scores(output, self.scoring.width, vocabulary.piece)
        return output

    def _read(self, output: Output) -> Output:
        output = self.text.fill(output)
        return output if self.parsed is None else self.parsed.fill(output)


@attrs.define
class Router:
    _vocabulary: Vocabulary
    gateway: Epoch | None = None
    _schedulers: set[Epoch] = attrs.field(factory=set)
    _requests: dict[RequestId, _Request] = attrs.field(factory=dict)

    @property
    def live_requests(self) -> int:
        return len(self._requests)

    def receive(self, message: Routed) -> list[Outgoing]:
        match message:
            case Sampled():
                return self._decode(message.outputs)
            case Generate():
                return self._submit(message)
            case Cancel():
                return self._cancel(message.id)
            case PeerUp():
                return self._link(message)
            case PeerDown():
                return self._unlink(message)
            case _:
                assert_never(message)

    def _submit(self, message: Generate) -> list[Outgoing]:
        submit = message.submit
        if (known := self._requests.get(submit.id)) and known.attempt >= submit.attempt:
            return []
        moved = self._cancel(submit.id) if known and known.scheduler != message.scheduler else []
        if message.scheduler not in self._schedulers:
            return moved  # the gateway will hear of that death too, and submit it again
        self._requests[submit.id] = _Request.resume(self._vocabulary, message)
        return [*moved, (message.scheduler, submit)]

    def _cancel(self, request_id: RequestId) -> list[Outgoing]:
        request = self._requests.pop(request_id, None)
        return [(request.scheduler, Cancel(request_id))] if request else []

    def _decode(self, outputs: list[Output]) -> list[Outgoing]:
        decoded: list[Output] = []
        cancels: list[Outgoing] = []
        for output in outputs:
            request = self._requests.get(output.id)
            if request is None or request.attempt != output.attempt:
                continue
            decoded.append(filled := request.fill(output, self._vocabulary))
            if filled.finish is not None:
                del self._requests[output.id]
                if request.text.matched is not None:
                    cancels.append((request.scheduler, Cancel(output.id)))
        return [(Role.GATEWAY, Decoded(decoded)), *cancels] if decoded else []

    def _link(self, peer: PeerUp) -> list[Outgoing]:
        if peer.role is Role.GATEWAY:
            self.gateway = peer.epoch
            return [(Role.GATEWAY, Linked(each)) for each in sorted(self._schedulers)]
        if peer.role is not Role.SCHEDULER:
            return []
        self._schedulers.add(peer.epoch)
        return [] if self.gateway is None else [(Role.GATEWAY, Linked(peer.epoch))]

    def _unlink(self, peer: PeerDown) -> list[Outgoing]:
        if peer.epoch == self.gateway:
            self.gateway = None
            return [cancel for each in list(self._requests) for cancel in self._cancel(each)]
        self._schedulers.discard(peer.epoch)
        self._requests = {
            each: request
            for each, request in self._requests.items()
            if request.scheduler != peer.epoch
        }
        return []
