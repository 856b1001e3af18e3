"""Message passing between the actors of one machine, over ZMQ.

Each process binds one PULL socket, at a path named after its epoch in the server's private
directory, and opens a PUSH socket to each peer. No path is used twice, so messages queued for a
dead actor never reach its successor. Sending never blocks and never drops: the sockets have no
high-water mark, and the protocol bounds what is outstanding.
"""

from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from types import UnionType
from typing import Generic, Self, TypeVar

import msgspec
import trio
import zmq

from bulkhead.actors.runtime.peers import M, PeerTable
from bulkhead.messages.base import Address, Epoch, Message, Outgoing
from bulkhead.messages.lifecycle import PeerDown

T = TypeVar("T")

MAX_BURST = 1024
"""The most messages handled at once, so that the actor's other tasks still run."""

MAX_BATCH = 64
"""The most messages in a frame, so that the receiver starts while the sender goes on."""


class Inbox:
    """Lets one trio task wait for a ZMQ socket.

    `ZMQ_FD` is edge-triggered, and any call on a socket can consume the edge. Another task that
    touches the socket must therefore call `wake` afterwards.
    """

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self.socket = socket
        self._waiting = trio.CancelScope()

    def readable(self) -> bool:
        return bool(int(self.socket.get(zmq.EVENTS)) & zmq.POLLIN)

    def wake(self) -> None:
        if self.readable():
            self._waiting.cancel()

    async def receive(self) -> list[bytes]:
        """Waits for a message and returns all that have arrived. Cancellation loses nothing."""
        return await self._take(self.socket.recv)

    async def receive_multipart(self) -> list[list[bytes]]:
        return await self._take(self.socket.recv_multipart)

    async def _take(self, read: Callable[[int], T]) -> list[T]:
        await trio.lowlevel.checkpoint()
        while not self.readable():
            with trio.CancelScope() as self._waiting:
                await trio.lowlevel.wait_readable(self.socket.fileno())
        messages: list[T] = []
        while self.readable() and len(messages) < MAX_BURST:
            messages.append(read(zmq.NOBLOCK))
        return messages


CLOSE_LINGER_MS = 500
"""How long closing waits for queued messages to leave."""


class Frame(msgspec.Struct, Generic[M], array_like=True):
    """What one ZMQ message holds.

    An empty `rest` is left out, so that an upgraded `bulkhead stop` reaches an older server.
    """

    sender: Epoch
    first: M
    rest: Sequence[M] = ()


class Port(Generic[M]):
    """Sends to and receives from any process by its epoch, without checking that it is a peer."""

    def __init__(self, directory: str, epoch: Epoch, accepts: UnionType | None) -> None:
        """With `accepts` None, the port only sends."""
        self.epoch = epoch
        self._directory = directory
        self._context = zmq.Context()
        self._outboxes: dict[Epoch, zmq.Socket[bytes]] = {}
        self._encoder = msgspec.msgpack.Encoder()
        self._batches: defaultdict[Epoch, list[msgspec.Raw]] | None = None
        self._decoder: msgspec.msgpack.Decoder[Frame[M]] = msgspec.msgpack.Decoder(
            Frame[accepts]  # type: ignore[valid-type]
        )
        self._inbox = self._open_inbox(None if accepts is None else epoch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.destroy(linger=CLOSE_LINGER_MS)

    def _address(self, epoch: Epoch) -> str:
        return f"ipc://{self._directory}/{epoch}"

    def _open_inbox(self, epoch: Epoch | None) -> Inbox:
        socket = self._context.socket(zmq.PULL)
        socket.rcvhwm = 0
        if epoch is not None:
            socket.bind(self._address(epoch))
        return Inbox(socket)

    @contextmanager
    def proxy_inbox(self, epoch: Epoch) -> Iterator[Inbox]:
        """Binds the address of a process on another node, so that its messages can be relayed."""
        inbox = self._open_inbox(epoch)
        try:
            yield inbox
        finally:
            inbox.socket.close(linger=0)
            self.forget(epoch, unlink=True)

    def send(self, to: Epoch, message: Message) -> None:
        self.multicast([to], message)

    def multicast(self, epochs: Iterable[Epoch], message: Message) -> None:
        if (batches := self._batches) is None:
            frame = self.frame(message)
            for to in epochs:
                self.deliver(to, frame)
            return
        encoded = msgspec.Raw(self._encoder.encode(message))
        for to in epochs:
            batches[to].append(encoded)
            if len(batches[to]) == MAX_BATCH:
                self.deliver(to, self.frame(*batches.pop(to)))

    @contextmanager
    def batching(self) -> Iterator[None]:
        """Joins what the block sends to each process into few frames. The block must not await.

        Each frame wakes three threads, which costs more than a small message's handling does.
        """
        if self._batches is not None:  # the enclosing block sends them
            yield
            return
        self._batches = batches = defaultdict[Epoch, list[msgspec.Raw]](list)
        try:
            yield
        finally:
            self._batches = None
            for to, batch in batches.items():
                self.deliver(to, self.frame(*batch))

    def frame(self, first: Message | msgspec.Raw, *rest: Message | msgspec.Raw) -> bytes:
        return self._encoder.encode((self.epoch, first, rest) if rest else (self.epoch, first))

    def deliver(self, to: Epoch, frame: bytes) -> None:
        outbox = self._outboxes.get(to)
        if outbox is None:
            outbox = self._outboxes[to] = self._context.socket(zmq.PUSH)
            outbox.sndhwm = 0
            outbox.reconnect_ivl = 10
            outbox.connect(self._address(to))
        outbox.send(frame, zmq.NOBLOCK)

    def forget(self, epoch: Epoch, *, unlink: bool = False) -> None:
        """Drops the messages queued for a dead actor and, with `unlink`, its socket file."""
        if self._batches:
            self._batches.pop(epoch, None)
        if (outbox := self._outboxes.pop(epoch, None)) is not None:
            outbox.close(linger=0)
        if unlink:
            Path(self._directory, str(epoch)).unlink(missing_ok=True)

    async def receive(self) -> list[tuple[Epoch, M]]:
        """Waits for a message and returns all that have arrived. Cancellation loses nothing."""
        frames = map(self._decoder.decode, await self._inbox.receive())
        return [(each.sender, message) for each in frames for message in (each.first, *each.rest)]


class Mailbox(Generic[M]):
    """Sends to and receives from the peers that the supervisor has introduced.

    ```
    async for burst in mailbox:
        for message in burst: ...
    ```

    The peer table advances as a burst is iterated, so what is sent while handling a message goes to
    the peers as they were at that message.
    """

    def __init__(self, port: Port[M]) -> None:
        self.epoch = port.epoch
        self._port = port
        self._peer_table: PeerTable[M] = PeerTable()
        # Kept here, not in the iterator, so that leaving a burst early loses nothing.
        self._arrived: deque[tuple[Epoch, M]] = deque()
        self._admitted: deque[M] = deque()

    def send(self, to: Address, message: Message) -> None:
        """Sends to every live process at the address, of which there may be none."""
        self._port.multicast(self._peer_table.epochs(to), message)

    def send_all(self, outgoing: Iterable[Outgoing]) -> None:
        for to, message in outgoing:
            self.send(to, message)

    def batching(self) -> AbstractContextManager[None]:
        """See `Port.batching`."""
        return self._port.batching()

    def __aiter__(self) -> AsyncIterator[Iterator[M]]:
        return self

    async def __anext__(self) -> Iterator[M]:
        if self._arrived or self._admitted:
            await trio.lowlevel.checkpoint()
        else:
            self._arrived.extend(await self._port.receive())
        return islice(self._deliver(), MAX_BURST)

    def _deliver(self) -> Iterator[M]:
        while self._arrived or self._admitted:
            if not self._admitted:
                self._admit(*self._arrived.popleft())
                continue
            yield self._admitted.popleft()

    def _admit(self, sender: Epoch, message: M) -> None:
        if isinstance(message, PeerDown):
            for epoch in self._peer_table.epochs(message.epoch):
                self._port.forget(epoch)
        self._admitted += self._peer_table.admit(sender, message)
