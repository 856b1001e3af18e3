"""Keeps the parsing of large bodies from stalling the streams.

Parsing runs on the loop. A thread would be worse: it holds the interpreter all the same, and the
loop would have to win it back after every token that it writes. So the work in one body is
bounded, and large bodies take turns, with time for the streams before each.

The time goes into values, not bytes: 16 MiB of text costs less than either limit here.
"""

import attrs
import trio

from bulkhead.gateway.errors import HttpError

MAX_VALUES = 2**19
"""Beyond the ids of one prompt of the full context length."""

MAX_STRUCTURES = 2**17
"""Arrays, objects and keys, which cost several times what a number does."""

SLICE_BYTES = 64 * 1024
"""A body that is no larger is parsed at once."""

PAUSE_S_PER_BYTE = 1 / (64 * 1024 * 1024)


@attrs.define
class Intake:
    _context_tokens: int
    _turn: trio.Lock = attrs.field(factory=trio.Lock)

    async def await_turn(self, body: bytearray) -> None:
        """Parse the body straight after this."""
        if len(body) <= SLICE_BYTES:
            return
        commas, structures = await survey(body)
        if commas >= (most := MAX_VALUES + self._context_tokens):
            raise HttpError(413, f"the body has more than {most} values")
        if structures > MAX_STRUCTURES:
            raise HttpError(413, f"the body has over {MAX_STRUCTURES} arrays, objects and keys")
        async with self._turn:
            await trio.sleep(len(body) * PAUSE_S_PER_BYTE)


async def survey(body: bytes | bytearray) -> tuple[int, int]:
    """Counts JSON's commas, and its structures, a slice at a time."""
    commas = structures = 0
    quoted, escape = False, b""
    for start in range(0, len(body), SLICE_BYTES):
        piece = (escape + body[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        # With the escaped quotes gone, every other run between quotes is a string.
        runs = piece.replace(b'\\"', b"").split(b'"')
        syntax = b"".join(runs[quoted::2])
        quoted ^= len(runs) % 2 == 0
        commas += syntax.count(b",")
        structures += sum(map(syntax.count, b"[{:"))
        await trio.lowlevel.checkpoint()
    return commas, structures
