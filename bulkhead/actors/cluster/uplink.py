"""A node's end of one session."""

from collections import deque

import msgspec
import trio

from bulkhead.actors.cluster.link import BEAT_S, SILENT_S, Pulse
from bulkhead.actors.mailbox.wire import Line, Trouble
from bulkhead.messages.nodes import Beat, FromNode, ToNode


class Broken(Exception):
    """The session is over."""

    def __init__(self, why: str, trouble: Trouble | None = None) -> None:
        super().__init__(why)
        self.trouble = trouble


class Uplink:
    def __init__(self, line: Line) -> None:
        self._line = line
        self._decoder: msgspec.msgpack.Decoder[ToNode] = msgspec.msgpack.Decoder(ToNode)
        self._arrived: deque[bytes] = deque()
        self._pulse = Pulse()
        self._heard = self._pulse.time

    def send(self, message: FromNode) -> None:
        self._line.send(msgspec.msgpack.encode(message))

    def hang_up(self) -> None:
        self._line.close()

    async def receive(self) -> ToNode:
        """Keeps the pulse meanwhile. A `Beat` comes several times a second, even in silence."""
        trouble = None
        if self._pulse.beat():
            self.send(Beat())
            trouble = self._line.trouble()
        if not self._arrived:
            with trio.move_on_after(BEAT_S):
                self._arrived += await self._line.receive()
        if self._arrived:
            self._heard = self._pulse.time
            return self._decode(self._arrived.popleft())
        if trouble:  # only now, after all that came before it
            raise Broken(trouble.value, trouble)
        if self._pulse.time - self._heard > SILENT_S:
            raise Broken(f"it has been silent for {SILENT_S:.0f} s")
        return Beat()

    def _decode(self, frame: bytes) -> ToNode:
        try:
            return self._decoder.decode(frame)
        except msgspec.DecodeError as error:
            raise Broken(f"it sent what cannot be read: {error}") from error
