"""Waiting for a ZMQ socket under trio."""

import trio
import zmq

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
        """The frames of all that has arrived, at least one message. Cancellation loses nothing."""
        await trio.lowlevel.checkpoint()
        while not self.has_mail():
            with trio.CancelScope() as self._waiting:
                await trio.lowlevel.wait_readable(self.socket.fileno())
        frames: list[bytes] = []
        while self.has_mail() and (len(frames) < MAX_BURST or self.socket.get(zmq.RCVMORE)):
            frames.append(self.socket.recv(zmq.NOBLOCK))
        return frames
