"""The only ZMQ in Bulkhead.

Each incarnation binds one PULL socket, at a path named after its epoch in the server's private
directory, and opens a PUSH socket to each peer. No path is used twice, so what was queued for a
dead actor never reaches its successor. Sending never blocks and never drops: the sockets have no
high-water mark, and the protocol bounds what is outstanding.

`ZMQ_FD` is edge-triggered, and any call on a socket can swallow the edge. That cannot lose a
wake-up here, because the inbox is touched only by the one task that also waits on it.
"""

from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from types import UnionType
from typing import Generic, Self

import msgspec
import trio
import zmq

from bulkhead.actors.roster import M, Roster
from bulkhead.messages.base import Address, Epoch, Message, Outgoing
from bulkhead.messages.lifecycle import PeerDown

MAX_BURST = 1024
"""A flood is taken in pieces, so that the actor's other tasks still run."""

LAST_WORDS_MS = 500
"""How long closing waits for queued messages to leave."""


class Port(Generic[M]):
    """Sends to and receives from epochs, whoever they are."""

    def __init__(self, directory: str, epoch: Epoch, accepts: UnionType | None) -> None:
        """A port that accepts nothing only sends."""
        self.epoch = epoch
        self._directory = directory
        self._context = zmq.Context()
        self._outboxes: dict[Epoch, zmq.Socket[bytes]] = {}
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder: msgspec.msgpack.Decoder[tuple[Epoch, M]] = msgspec.msgpack.Decoder(
            tuple[Epoch, accepts]  # type: ignore[valid-type]
        )
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.rcvhwm = 0
        if accepts is not None:
            self._inbox.bind(self._address(epoch))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.destroy(linger=LAST_WORDS_MS)

    def _address(self, epoch: Epoch) -> str:
        return f"ipc://{self._directory}/{epoch}"

    def send(self, to: Epoch, message: Message) -> None:
        self.multicast([to], message)

    def multicast(self, epochs: Iterable[Epoch], message: Message) -> None:
        encoded = self._encoder.encode((self.epoch, message))
        for to in epochs:
            outbox = self._outboxes.get(to)
            if outbox is None:
                outbox = self._outboxes[to] = self._context.socket(zmq.PUSH)
                outbox.sndhwm = 0
                outbox.reconnect_ivl = 10
                outbox.connect(self._address(to))
            outbox.send(encoded, zmq.NOBLOCK)

    def forget(self, epoch: Epoch, *, unlink: bool = False) -> None:
        """Drops what is queued for a dead actor and, with `unlink`, the socket that it left."""
        if (outbox := self._outboxes.pop(epoch, None)) is not None:
            outbox.close(linger=0)
        if unlink:
            Path(self._directory, str(epoch)).unlink(missing_ok=True)

    def _has_mail(self) -> bool:
        return bool(int(self._inbox.get(zmq.EVENTS)) & zmq.POLLIN)

    async def receive(self) -> list[tuple[Epoch, M]]:
        """All that has arrived, at least one message. Cancellation loses nothing."""
        await trio.lowlevel.checkpoint()
        while not self._has_mail():
            await trio.lowlevel.wait_readable(self._inbox.fileno())
        burst: list[tuple[Epoch, M]] = []
        while len(burst) < MAX_BURST and self._has_mail():
            burst.append(self._decoder.decode(self._inbox.recv(zmq.NOBLOCK)))
        return burst


class Mailbox(Generic[M]):
    """Sends to and receives from the peers that the supervisor has introduced.

    ```
    async for burst in mailbox:
        for message in burst: ...
    ```

    The roster advances as a burst is iterated, so what is sent while handling a message goes to
    the peers as they were at that message.
    """

    def __init__(self, port: Port[M]) -> None:
        self.epoch = port.epoch
        self._port = port
        self._roster: Roster[M] = Roster()
        # Kept here, not in the iterator, so that leaving a burst early loses nothing.
        self._arrived: deque[tuple[Epoch, M]] = deque()
        self._admitted: deque[M] = deque()

    def send(self, to: Address, message: Message) -> None:
        """To every live process there, which may be none."""
        self._port.multicast(self._roster.epochs(to), message)

    def send_all(self, outgoing: Iterable[Outgoing]) -> None:
        for to, message in outgoing:
            self.send(to, message)

    def __aiter__(self) -> AsyncIterator[Iterator[M]]:
        return self

    async def __anext__(self) -> Iterator[M]:
        if not (self._arrived or self._admitted):
            self._arrived.extend(await self._port.receive())
        return self._deliver()

    def _deliver(self) -> Iterator[M]:
        while self._arrived or self._admitted:
            if not self._admitted:
                self._admit(*self._arrived.popleft())
                continue
            yield self._admitted.popleft()

    def _admit(self, sender: Epoch, message: M) -> None:
        if isinstance(message, PeerDown):
            for epoch in self._roster.epochs(message.epoch):
                self._port.forget(epoch)
        self._admitted += self._roster.admit(sender, message)
