"""The gateway's link to the other actors: it runs the ledger, and calls that await one reply.

A call is any message with a `ticket`, answered by a message with the same ticket. When its peer
dies, a call to the tokenizer or a scheduler is sent again to the successor, and any other fails.

A call could thus kill one tokenizer after another. It is therefore reported among the requests of
a dead tokenizer, and is isolated and convicted as they are.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import attrs
import trio
from msgspec.structs import replace

from bulkhead.actors.runtime.backlog import join_steps
from bulkhead.actors.runtime.isolation import Isolation, RecentlyCancelled
from bulkhead.actors.runtime.mailbox import Mailbox
from bulkhead.actors.runtime.process import HEARTBEAT_INTERVAL_S
from bulkhead.gateway.core.ledger import CANARY_TEXT, COUNTER_BITS, Ledger, ToLedger
from bulkhead.gateway.core.request import Cause, Failure, fingerprint_of
from bulkhead.messages.base import SUPERVISOR_EPOCH, Epoch, Role
from bulkhead.messages.faults import CANARY_NAME, Interrupted, Involved, Verdict
from bulkhead.messages.inboxes import ToGateway
from bulkhead.messages.lifecycle import Heartbeat, PeerDown, PeerUp, ServerStatus, Shutdown
from bulkhead.messages.requests import (
    CacheFlushed,
    Cancel,
    Detokenize,
    Detokenized,
    Encode,
    Encoded,
    EncodeRefused,
    FlushCache,
)
from bulkhead.messages.stats import SchedulerStats
from bulkhead.messages.tiers import ClearStorage, StorageCleared
from bulkhead.messages.updates import Control, Controlled

CallMessage: TypeAlias = Encode | Detokenize | FlushCache | ClearStorage | Control
CallReply: TypeAlias = (
    Encoded | EncodeRefused | Detokenized | CacheFlushed | StorageCleared | Controlled
)
_Outcome: TypeAlias = CallReply | Failure | None


class Address(NamedTuple):
    role: Role
    replica: int = 0


TOKENIZER, SUPERVISOR = Address(Role.TOKENIZER), Address(Role.SUPERVISOR)


@attrs.define(eq=False)
class PendingCall:
    to: Address
    message: CallMessage
    name: str
    """The id that the client knows, for incident records."""
    on_done: Callable[[_Outcome], None]
    suspected: bool = False
    """A tokenizer died while it had this call, which can therefore no longer be cancelled."""


class ActorClient:
    def __init__(self, mailbox: Mailbox[ToGateway], ledger: Ledger) -> None:
        self.mailbox = mailbox
        self.ledger = ledger
        """Call `advance` after changing the ledger."""
        self.peers: dict[Address, Epoch] = {SUPERVISOR: SUPERVISOR_EPOCH}
        """The peers that are running."""
        # The ledger's ids, which are tickets too, are positive.
        self._tickets = itertools.count(-(mailbox.epoch << COUNTER_BITS), -1)
        self._calls: dict[int, PendingCall] = {}
        self._unsent: set[int] = set()
        self._cancelled: RecentlyCancelled[PendingCall] = RecentlyCancelled()
        self._isolation = Isolation(self._calls.__contains__, self._start_canary)
        self._unjudged: dict[Epoch, list[Involved]] = {}
        """The calls of each dead tokenizer on which the supervisor has given no verdict yet."""
        self._next_beat = 0.0
        ledger.on_finish = self._beat

    async def run(
        self,
        on_message: Callable[[ToGateway], None],
        after_burst: Callable[[], None] = lambda: None,
    ) -> None:
        """Reads the inbox for ever. `on_message` sees each message before the ledger does."""
        async for burst in self.mailbox:
            now = trio.current_time()
            for message in join_steps(burst, independent=SchedulerStats | Encoded):
                on_message(message)
                if isinstance(message, ToLedger):
                    self.ledger.receive(message, now)
                self._receive(message)
            after_burst()
            self.advance()

    def advance(self) -> None:
        """Sends all that is due. A suspect, request or call, has the tokenizer to itself."""
        now = trio.current_time()
        self._cancelled.expire(now)
        self._isolation.advance()
        if self._unjudged or not self._isolation:
            outgoing = self.ledger.advance(now)
            with self.mailbox.batching():
                for role, message in outgoing:
                    if isinstance(message, Interrupted):
                        message = self._with_calls(message)
                    self.mailbox.send(role, message)
        for ticket in sorted(self._unsent, reverse=True):
            call = self._calls[ticket]
            if call.to in self.peers and (call.to != TOKENIZER or self._may_tokenize(ticket)):
                self._unsent.remove(ticket)
                self.mailbox.send(self.peers[call.to], call.message)

    async def call(
        self, calls: Sequence[tuple[Address, CallMessage]], name: str = ""
    ) -> list[CallReply | None] | Failure:
        """Sends each message under a new ticket, and returns all replies or the first failure.

        The reply of a scheduler whose replica is lost is None.
        """
        if refusals := self.ledger.status.refusals:
            for _, message in calls:
                if incident := refusals.get(_fingerprint(message)):
                    return Failure.quarantined(incident)
        send, receive = trio.open_memory_channel[tuple[int, _Outcome]](len(calls))

        def on_done(index: int, outcome: _Outcome) -> None:
            send.send_nowait((index, outcome))

        tickets = [self._add(*call, name, partial(on_done, i)) for i, call in enumerate(calls)]
        replies: list[CallReply | None] = [None] * len(calls)
        try:
            self.advance()
            for _ in calls:
                index, outcome = await receive.receive()
                if isinstance(outcome, Failure):
                    return outcome
                replies[index] = outcome
            return replies
        finally:
            for ticket in tickets:
                self._cancel(ticket)
            self.advance()

    def _beat(self) -> None:
        """Sends a heartbeat if one is due.

        An abort can finish every request without a return to the event loop, and to write all their
        replies may take longer than the supervisor waits.
        """
        if (now := trio.current_time()) >= self._next_beat:
            self._next_beat = now + HEARTBEAT_INTERVAL_S
            self.mailbox.send(Role.SUPERVISOR, Heartbeat())

    def _receive(self, message: ToGateway) -> None:
        match message:
            case _ if isinstance(message, CallReply):
                self._end(message.ticket, message)
            case PeerUp():
                self.peers[Address(message.role, message.replica)] = message.epoch
            case PeerDown():
                for address, epoch in list(self.peers.items()):
                    if epoch == message.epoch:
                        self._on_peer_down(address)
            case Verdict() if message.dead in self._unjudged:
                del self._unjudged[message.dead]
                for ticket in message.convicted:
                    self._end(ticket, Failure(Cause.FAULT, message.error))
                self._isolation.add(message.isolate)
            case ServerStatus():
                for replica in self.ledger.replicas.all:
                    if replica.lost:
                        self._end_all(Address(Role.SCHEDULER, replica.index), None)
            case Shutdown():
                for ticket in list(self._calls):
                    self._end(ticket, Failure(Cause.UNAVAILABLE, message.error))

    def _on_peer_down(self, peer: Address) -> None:
        dead = self.peers.pop(peer)
        if peer == TOKENIZER:
            self._calls |= {call.message.ticket: call for call in self._cancelled.take_all()}
            self._unjudged[dead] = []
        elif peer.role is not Role.SCHEDULER:
            error = f"the {peer.role} actor ended before it had finished"
            self._end_all(peer, Failure(Cause.UNAVAILABLE, error))
        for ticket, call in self._calls.items():
            if call.to == peer and ticket not in self._unsent:
                self._unsent.add(ticket)
                if peer == TOKENIZER:
                    call.suspected = True
                    involved = Involved(ticket, call.name, _fingerprint(call.message), 0, 1)
                    self._unjudged[dead].append(involved)

    def _may_tokenize(self, ticket: int) -> bool:
        if self._unjudged:
            return False
        return ticket == self._isolation.queue[0] if self._isolation else not self.ledger.isolating

    def _with_calls(self, report: Interrupted) -> Interrupted:
        """Adds a dead tokenizer's calls to the ledger's report of its requests."""
        if not (calls := self._unjudged.get(report.dead)):
            return report
        involved = report.requests + calls
        isolated = self._isolation.ran_alone([work.id for work in involved])
        return replace(report, requests=involved, isolated=isolated)

    def _start_canary(self) -> int:
        return self._add(TOKENIZER, Encode(0, CANARY_TEXT), CANARY_NAME, lambda _: None)

    def _add(
        self, to: Address, message: CallMessage, name: str, on_done: Callable[[_Outcome], None]
    ) -> int:
        ticket = next(self._tickets)
        self._calls[ticket] = PendingCall(to, replace(message, ticket=ticket), name, on_done)
        self._unsent.add(ticket)
        return ticket

    def _cancel(self, ticket: int) -> None:
        if (call := self._calls.get(ticket)) is None or call.suspected:
            return
        del self._calls[ticket]
        if ticket in self._unsent:
            self._unsent.remove(ticket)
        elif call.to == TOKENIZER:
            self.mailbox.send(Role.TOKENIZER, Cancel(ticket))
            self._cancelled.add(call, call.message, trio.current_time())

    def _end(self, ticket: int, outcome: _Outcome) -> None:
        if call := self._calls.pop(ticket, None):
            self._unsent.discard(ticket)
            call.on_done(outcome)

    def _end_all(self, peer: Address, outcome: _Outcome) -> None:
        for ticket in [ticket for ticket, call in self._calls.items() if call.to == peer]:
            self._end(ticket, outcome)


def _fingerprint(message: CallMessage) -> str:
    return fingerprint_of(replace(message, ticket=0))
