"""Which incarnations of its peers an actor listens to.

The supervisor introduces each peer with `PeerUp` and retires it with `PeerDown`. Those travel on
another link than the peer's own messages, so they can be overtaken. The roster restores the order:
an actor sees `PeerUp`, then the peer's messages, then `PeerDown`, then nothing more of it.

A peer may be a group of processes, such as the ranks of an executor. To an actor it is still one.
"""

from typing import Generic, TypeVar, cast

import attrs

from bulkhead.actors.quorum import Quorum
from bulkhead.messages.base import SUPERVISOR_EPOCH, Address, Epoch, Message, Role
from bulkhead.messages.lifecycle import PeerDown, PeerUp

M = TypeVar("M", bound=Message)


@attrs.define
class Roster(Generic[M]):
    _peers: dict[Epoch, PeerUp] = attrs.field(
        factory=lambda: {SUPERVISOR_EPOCH: PeerUp(Role.SUPERVISOR, SUPERVISOR_EPOCH)}
    )
    _live: dict[Epoch, Quorum] = attrs.field(factory=lambda: {SUPERVISOR_EPOCH: Quorum(1)})
    """By process."""
    _retired: set[Epoch] = attrs.field(factory=set)
    _early: dict[Epoch, list[M]] = attrs.field(factory=dict)

    @property
    def waiting(self) -> int:
        """Messages held until their senders are introduced, or the rest of their group answers."""
        partial = sum(self._live[peer].waiting for peer in self._peers)
        return partial + sum(map(len, self._early.values()))

    def epochs(self, address: Address) -> list[Epoch]:
        """Of the live processes there."""
        peers = (each for each in self._peers.values() if address in (each.role, each.epoch))
        return [epoch for peer in peers for epoch in range(peer.epoch, peer.epoch + peer.size)]

    def admit(self, sender: Epoch, message: M) -> list[M]:
        """The messages to deliver now that this one has arrived."""
        if (quorum := self._live.get(sender)) is None:
            if sender not in self._retired:
                self._early.setdefault(sender, []).append(message)
            return []
        if isinstance(message, PeerUp):
            self._peers[message.epoch] = message
            members = self.epochs(message.epoch)
            self._live |= dict.fromkeys(members, Quorum(message.size))
            early = [(epoch, each) for epoch in members for each in self._early.pop(epoch, [])]
            return [message, *(admitted for each in early for admitted in self.admit(*each))]
        if isinstance(message, PeerDown):
            for epoch in self.epochs(message.epoch):
                del self._live[epoch]
                self._retired.add(epoch)
            del self._peers[message.epoch]
        whole = quorum.hear(message)
        return [] if whole is None else [cast(M, whole)]
