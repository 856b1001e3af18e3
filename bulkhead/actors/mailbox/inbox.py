"""Waiting for a ZMQ socket under trio."""

from collections.abc import Callable
from typing import TypeVar

import trio
import zmq

T = TypeVar("T")

MAX_BURST = 1024
"""A flood is taken in pieces, so that the actor's other tasks still run."""


class Inbox:
    """For one task to wait on.

    `ZMQ_FD` is edge-triggered, and any call on a socket can swallow the edge. So another task that
    touches the socket must call `rouse` afterwards.
    """

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self.socket = socket
        self._waiting = trio.CancelScope()

    def has_mail(self) -> bool:
        return bool(int(self.socket.get(zmq.EVENTS)) & zmq.POLLIN)

    def rouse(self) -> None:
        if self.has_mail():
            self._waiting.cancel()

    async def receive(self) -> list[bytes]:
        """All that has arrived, at least one message. Cancellation loses nothing."""
        return await self._take(self.socket.recv)

    async def receive_multipart(self) -> list[list[bytes]]:
        return await self._take(self.socket.recv_multipart)

    async def _take(self, read: Callable[[int], T]) -> list[T]:
        await trio.lowlevel.checkpoint()
        while not self.has_mail():
            with trio.CancelScope() as self._waiting:
                await trio.lowlevel.wait_readable(self.socket.fileno())
        messages: list[T] = []
        while self.has_mail() and len(messages) < MAX_BURST:
            messages.append(read(zmq.NOBLOCK))
        return messages
