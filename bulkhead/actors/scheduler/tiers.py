"""The scheduler's link to the cache controller, which loads and offloads share.

The controller's slots are safe only if no copy that it knows nothing of is running. So nothing is
sent to it until the executor has drained an earlier scheduler's copies, and those that an earlier
controller allowed.
"""

import itertools
from collections.abc import Iterable

from bulkhead.messages.base import Message, Outgoing, Role
from bulkhead.messages.tiers import Discredit, Key


class TierLink:
    def __init__(self) -> None:
        self.up = False
        self.drained = False
        """An executor has answered this scheduler, so it runs no earlier one's copies."""
        self.discredits = 0
        self._tickets = itertools.count()
        self._copying: set[int] = set()
        self._orphaned: set[int] = set()
        self._outbox: list[Message] = []

    @property
    def idle(self) -> bool:
        return not (self.copying or self._outbox)

    @property
    def copying(self) -> bool:
        return bool(self._copying or self._orphaned)

    def ticket(self) -> int:
        return next(self._tickets)

    def send(self, message: Message) -> None:
        if self.up:
            self._outbox.append(message)

    def discredit(self, keys: Iterable[Key]) -> None:
        if self.up:
            self.discredits += 1
            self.send(Discredit(list(keys)))

    def begin_copy(self, ticket: int) -> None:
        self._copying.add(ticket)

    def end_copy(self, ticket: int, report: Message) -> None:
        """The report is for the controller that allowed the copy, and for no later one."""
        if ticket in self._copying:
            self._copying.remove(ticket)
            self.send(report)
        else:
            self._orphaned.remove(ticket)

    def lose(self) -> None:
        self.up = False
        self._orphaned |= self._copying
        self._copying.clear()
        self._outbox.clear()

    def flush(self) -> list[Outgoing]:
        if not self.drained or self._orphaned:
            return []
        messages, self._outbox = self._outbox, []
        return [(Role.CACHE_CONTROLLER, message) for message in messages]
