"""When the ledger may hand work over, and what it owes the supervisor after a peer's death."""

import attrs

from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.faults import Involved, Resumed, Verdict
from bulkhead.messages.lifecycle import PeerDown, PeerUp
from bulkhead.messages.requests import Linked, RequestId


@attrs.define
class Witness:
    suspects: list[RequestId] = attrs.field(factory=list)
    """While there are any, only the first may be at the peers."""
    withdrawn: list[Involved] = attrs.field(factory=list)
    """Suspects cancelled while at the peers, who have shown no sign of life since. One of these
    may yet be the cause of a death, for which the next suspect must not be convicted."""
    _scheduler: Epoch | None = None
    _linked_to: Epoch | None = None
    """The scheduler that the current tokenizer last said it reaches."""
    _unjudged: set[Epoch] = attrs.field(factory=set)
    _stalled_since: dict[Epoch, float] = attrs.field(factory=dict)
    _last_output: float = 0.0

    @property
    def may_hand_over(self) -> bool:
        linked = self._scheduler is not None and self._scheduler == self._linked_to
        return linked and not self._unjudged

    @property
    def idle(self) -> bool:
        return self.may_hand_over and not (self.suspects or self._stalled_since)

    def saw_link(self, message: PeerUp | Linked) -> None:
        # The two come from different senders, so either may be first.
        if isinstance(message, Linked):
            self._linked_to = message.scheduler
        elif message.role is Role.SCHEDULER:
            self._scheduler = message.epoch

    def saw_death(self, death: PeerDown, now: float, *, flowing: bool) -> None:
        if death.role is Role.TOKENIZER:
            self._linked_to = None
        elif death.epoch == self._scheduler:
            self._scheduler = None
        self._unjudged.add(death.epoch)
        self.withdrawn.clear()
        # A hang is noticed late, and the clients have been waiting since their last token.
        self._stalled_since[death.epoch] = self._last_output if flowing else now

    def saw_verdict(self, verdict: Verdict) -> None:
        self._unjudged.discard(verdict.dead)
        # Earlier suspects stay: a death during isolation says nothing about those still held.
        self.suspects = list(dict.fromkeys([*self.suspects, *verdict.isolate]))

    def saw_output(self, now: float) -> list[Resumed]:
        self._last_output = now
        self.withdrawn.clear()
        return self.end_stalls(now)

    def end_stalls(self, now: float) -> list[Resumed]:
        stalls, self._stalled_since = self._stalled_since, {}
        return [Resumed(dead, (now - since) * 1000) for dead, since in stalls.items()]
