"""Questions for the tokenizer that belong to no request. Like the ledger, this does no I/O.

An errand outlives a tokenizer by being asked again, and so it could kill one after another. It is
therefore named among the requests when a tokenizer dies, and is isolated and convicted as they are.
"""

import hashlib
import itertools
from collections.abc import Callable
from typing import TypeAlias

import attrs
import msgspec
from msgspec.structs import replace

from bulkhead.gateway.ledger import COUNTER_BITS
from bulkhead.gateway.orders import Cause, Failure
from bulkhead.messages.base import Epoch, Outgoing, Role
from bulkhead.messages.faults import Interrupted, Involved, Verdict
from bulkhead.messages.lifecycle import PeerDown, PeerUp, Shutdown
from bulkhead.messages.requests import Detokenize, Detokenized, Encode, Encoded, EncodeRefused

Question: TypeAlias = Encode | Detokenize
Answer: TypeAlias = Encoded | EncodeRefused | Detokenized
ToErrands: TypeAlias = Answer | PeerUp | PeerDown | Verdict | Shutdown


def fingerprint(question: Question) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(replace(question, ticket=0))).hexdigest()[:32]


@attrs.frozen
class _Errand:
    name: str
    question: Question
    tell: Callable[[Answer | Failure], None]


class Errands:
    def __init__(self, epoch: Epoch) -> None:
        self._tickets = itertools.count(-(epoch << COUNTER_BITS), -1)  # the ledger's are positive
        self._open: dict[int, _Errand] = {}
        self._unasked: set[int] = set()
        self._suspects: list[int] = []
        self._tokenizer_up = False
        self._unjudged: dict[Epoch, list[Involved]] = {}

    @property
    def isolating(self) -> bool:
        """A suspect is to have the tokenizer to itself, so the ledger must hand nothing over."""
        return bool(self._suspects) and not self._unjudged

    def add(self, name: str, question: Question, tell: Callable[[Answer | Failure], None]) -> None:
        """The question is given a ticket here. `tell` is called exactly once."""
        ticket = next(self._tickets)
        self._open[ticket] = _Errand(name, replace(question, ticket=ticket), tell)
        self._unasked.add(ticket)

    def receive(self, message: ToErrands) -> None:
        match message:
            case Encoded() | EncodeRefused() | Detokenized():
                self._end(message.ticket, message)
            case PeerUp(role=Role.TOKENIZER):
                self._tokenizer_up = True
            case PeerDown(role=Role.TOKENIZER):
                asked = [ticket for ticket in self._open if ticket not in self._unasked]
                self._unjudged[message.epoch] = [self._involved(ticket) for ticket in asked]
                self._unasked.update(asked)
                self._tokenizer_up = False
            case Verdict():
                self._unjudged.pop(message.dead, None)
                for ticket in message.convicted:
                    self._end(ticket, Failure(Cause.FAULT, message.error))
                suspects = dict.fromkeys([*self._suspects, *message.isolate])
                self._suspects = [ticket for ticket in suspects if ticket in self._open]
            case Shutdown():
                for ticket in list(self._open):
                    self._end(ticket, Failure(Cause.UNAVAILABLE, message.error))

    def advance(self) -> list[Outgoing]:
        if not self._tokenizer_up or self._unjudged:
            return []
        due = self._unasked.intersection(self._suspects[:1] or self._unasked)
        self._unasked -= due
        return [(Role.TOKENIZER, self._open[each].question) for each in sorted(due, reverse=True)]

    def complete(self, account: Interrupted) -> Interrupted:
        """Adds the errands to the ledger's account of a death."""
        return replace(account, requests=account.requests + self._unjudged.get(account.dead, []))

    def _involved(self, ticket: int) -> Involved:
        errand = self._open[ticket]
        return Involved(ticket, errand.name, fingerprint(errand.question), reached=0, goal=1)

    def _end(self, ticket: int, outcome: Answer | Failure) -> None:
        if errand := self._open.pop(ticket, None):
            self._unasked.discard(ticket)
            if ticket in self._suspects:
                self._suspects.remove(ticket)
            errand.tell(outcome)
