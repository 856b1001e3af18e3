"""Keeps the parsing of large bodies from stalling the streams.

Parsing runs on the loop. A thread would be worse: it holds the interpreter all the same, and the
loop would have to win it back after every token that it writes. So the work in one body is
bounded, and large bodies take turns, with time for the streams before each.
"""

import attrs
import trio

from bulkhead.gateway.errors import HttpError

MAX_VALUES = 2**20
"""The time goes into values, not bytes: a text of 16 MiB costs less than these do."""

LARGE_BYTES = 64 * 1024
PAUSE_S_PER_BYTE = 1 / (256 * 1024 * 1024)


@attrs.define
class Intake:
    _turn: trio.Lock = attrs.field(factory=trio.Lock)

    async def await_turn(self, body: bytearray) -> None:
        """Parse the body straight after this."""
        if len(body) <= LARGE_BYTES:
            return
        async with self._turn:
            await trio.sleep(len(body) * PAUSE_S_PER_BYTE)
        # One of these comes before each value. Those in strings count too, which spares a parse.
        if len(body) - len(body.translate(None, b",[{")) > MAX_VALUES:
            raise HttpError(413, f"the body has more than {MAX_VALUES} commas and opening brackets")
