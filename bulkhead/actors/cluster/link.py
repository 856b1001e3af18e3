"""What both ends of a session do: find each other, keep a pulse, and relay actors' messages."""

import os
import socket
from collections.abc import Callable, Collection

import trio

from bulkhead.actors.fair_clock import FairClock
from bulkhead.actors.mailbox import Port
from bulkhead.messages.base import Epoch
from bulkhead.messages.inboxes import ToSupervisor
from bulkhead.messages.nodes import Relayed

BEAT_S = 0.1
SILENT_S = 15.0
"""For a supervisor that does not run, on a machine that does. The wire notices the rest sooner."""


def resolve(host: str) -> str:
    """IPv4 if there is a choice, so that all nodes make the same one. Raises `OSError`."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"not a host name: {error}") from error
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def own_address(ip: str, port: int) -> str:
    """On the route to that one. Nothing is sent."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, socket.SOCK_DGRAM) as udp:
        udp.connect((ip, port))
        return str(udp.getsockname()[0])


class Pulse:
    """Its time stands still while this process does not run, and so cannot hear the other end."""

    def __init__(self) -> None:
        self.time = 0.0
        self.next_beat = trio.current_time()
        self._clock = FairClock(os.getpid(), self.next_beat)

    def beat(self) -> bool:
        """Whether one is due."""
        if (now := trio.current_time()) < self.next_beat:
            return False
        self.time += self._clock.tick(now)
        self.next_beat = now + BEAT_S
        return True


class Relay:
    """Stands in for processes on the other side, and passes on what is sent to them."""

    def __init__(
        self, port: Port[ToSupervisor], send: Callable[[Relayed], None], nursery: trio.Nursery
    ) -> None:
        self._port, self._send, self._nursery = port, send, nursery
        self._scopes: dict[Epoch, trio.CancelScope] = {}

    def cover(self, epochs: Collection[Epoch]) -> None:
        """These, and no others."""
        for epoch in self._scopes.keys() - epochs:
            self._scopes.pop(epoch).cancel()
        for epoch in set(epochs) - self._scopes.keys():
            self._scopes[epoch] = scope = trio.CancelScope()
            self._nursery.start_soon(self._pass_on, epoch, scope)

    async def _pass_on(self, epoch: Epoch, scope: trio.CancelScope) -> None:
        with scope, self._port.standing_in(epoch) as inbox:
            while True:
                self._send(Relayed(epoch, await inbox.receive()))
