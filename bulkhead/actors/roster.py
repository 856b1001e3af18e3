"""Which incarnations of its peers an actor listens to.

The supervisor introduces each peer with `PeerUp` and retires it with `PeerDown`. Those travel on
another link than the peer's own messages, so they can be overtaken. The roster restores the order:
an actor sees `PeerUp`, then the peer's messages, then `PeerDown`, then nothing more of it.
"""

from typing import Generic, TypeVar

import attrs

from bulkhead.messages.base import SUPERVISOR_EPOCH, Epoch, Message, Role
from bulkhead.messages.lifecycle import PeerDown, PeerUp

M = TypeVar("M", bound=Message)


@attrs.define
class Roster(Generic[M]):
    _live: dict[Epoch, Role] = attrs.field(factory=lambda: {SUPERVISOR_EPOCH: Role.SUPERVISOR})
    _retired: set[Epoch] = attrs.field(factory=set)
    _early: dict[Epoch, list[M]] = attrs.field(factory=dict)

    @property
    def waiting(self) -> int:
        """Messages whose senders have not been introduced yet."""
        return sum(map(len, self._early.values()))

    def epochs(self, role: Role) -> list[Epoch]:
        return [epoch for epoch, held in self._live.items() if held is role]

    def admit(self, sender: Epoch, message: M) -> list[M]:
        """The messages to deliver now that this one has arrived."""
        if sender not in self._live:
            if sender not in self._retired:
                self._early.setdefault(sender, []).append(message)
            return []
        if isinstance(message, PeerUp):
            self._live[message.epoch] = message.role
            return [message, *self._early.pop(message.epoch, [])]
        if isinstance(message, PeerDown):
            del self._live[message.epoch]
            self._retired.add(message.epoch)
        return [message]
