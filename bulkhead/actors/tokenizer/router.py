"""The tokenizer's core: requests go down to the scheduler, and outputs come back up with text.

It keeps nothing that the gateway cannot rebuild by submitting its requests again.
"""

from typing import Self, TypeAlias, assert_never

import attrs

from bulkhead.actors.tokenizer.detokenizers import Vocabulary
from bulkhead.actors.tokenizer.parsed import ParsedOutput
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
    Submit,
    TextOptions,
)

Routed: TypeAlias = PeerUp | PeerDown | Generate | Cancel | Sampled


@attrs.define
class _Request:
    attempt: int
    text: TextStream
    parsed: ParsedOutput | None
    scoring: Scoring | None

    @classmethod
    def resume(cls, vocabulary: Vocabulary, submit: Submit, options: TextOptions) -> Self:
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
        return cls(submit.attempt, text, parsed, submit.sampling.scoring)

    def fill(self, output: Output, vocabulary: Vocabulary) -> Output:
        output = self.text.fill(output)
        if self.parsed is not None:
            output = self.parsed.fill(output)
        if self.scoring is not None:
            output = spell_scores(output, self.scoring.width, vocabulary.piece)
        return output


@attrs.define
class Router:
    _vocabulary: Vocabulary
    gateway: Epoch | None = None
    scheduler: Epoch | None = None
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
                self._requests.pop(message.id, None)
                return [(Role.SCHEDULER, message)]
            case PeerUp():
                return self._link(message)
            case PeerDown():
                return self._unlink(message)
            case _:
                assert_never(message)

    def _submit(self, message: Generate) -> list[Outgoing]:
        submit = message.submit
        if self.scheduler is None:
            return []  # the gateway submits it again on `Linked`
        if (known := self._requests.get(submit.id)) and known.attempt >= submit.attempt:
            return []
        self._requests[submit.id] = _Request.resume(self._vocabulary, submit, message.text)
        return [(Role.SCHEDULER, submit)]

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
                    cancels.append((Role.SCHEDULER, Cancel(output.id)))
        return [(Role.GATEWAY, Decoded(decoded)), *cancels] if decoded else []

    def _link(self, peer: PeerUp) -> list[Outgoing]:
        if peer.role is Role.GATEWAY:
            self.gateway = peer.epoch
        elif peer.role is Role.SCHEDULER:
            self.scheduler = peer.epoch
        else:
            return []
        if self.gateway is None or self.scheduler is None:
            return []
        return [(Role.GATEWAY, Linked(self.scheduler))]

    def _unlink(self, peer: PeerDown) -> list[Outgoing]:
        cancels: list[Outgoing] = []
        if peer.epoch == self.gateway:
            self.gateway = None
            cancels = [(Role.SCHEDULER, Cancel(request_id)) for request_id in self._requests]
            self._requests.clear()
        elif peer.epoch == self.scheduler:
            self.scheduler = None
            self._requests.clear()
        return cancels
