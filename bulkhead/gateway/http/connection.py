"""A client's socket, which any task can write to without waiting.

A task switch for every token would cost more than all else the gateway does. So the task that
reads the inbox writes straight to the kernel, and the connection's own task sleeps until the
kernel refuses some bytes.

All input is journaled. A successor reads the request from the journal and writes the reply again
from its first byte, and the connection leaves out as many bytes as the kernel already has.
"""

import contextlib
import socket
from collections.abc import Callable, Iterator

import attrs
import trio

from bulkhead.gateway.core.history import Entry
from bulkhead.gateway.held.journal import Journal, Kind
from bulkhead.gateway.held.socket_counts import READ_BYTES, CountedIo, Send, written_by_kernel
from bulkhead.gateway.http.records import Closed, Congested, Counted, Overrun, Past, Received

SEND_BYTES = 1024 * 1024
MAX_BACKLOG_BYTES = 8 * 1024 * 1024
WRITE_TIMEOUT_S = 60.0
"""How long a client may read nothing while bytes wait for it."""

LINGER_S = 2.0

READ_COST = 8
PIPELINED_REQUEST_COST = 256
ALLOWANCE = 1024
BODY_BYTES_PER_UNIT = 128
"""A body restores the allowance at this rate, so a large one in large pieces is never slowed."""

UNITS_PER_TURN = 32
PAUSE_S_PER_UNIT = 100e-6


@attrs.define
class Throttle:
    """Limits the share of the event loop that one connection's request framing takes.

    Every read, chunk and pipelined request costs time, however few bytes it carries. An ordinary
    request stays within a free allowance. Connections that exceed theirs take turns, with a pause
    after each, so together they get about a tenth of the loop. The unit of work is one parser
    event, which takes about 10 microseconds.
    """

    _turn: trio.Lock
    """Shared by all connections."""
    _on_pause: Callable[[], None]
    _allowance: float = ALLOWANCE
    _unsettled: int = 0

    def reset(self) -> None:
        self._allowance = ALLOWANCE

    def credit(self, body_bytes: int) -> None:
        self._allowance = min(self._allowance + body_bytes / BODY_BYTES_PER_UNIT, ALLOWANCE)

    async def charge(self, units: int) -> None:
        """Lets other tasks run after every few units, and waits if the allowance is used up."""
        self._unsettled += units
        if self._unsettled < UNITS_PER_TURN:
            return
        units, self._unsettled = self._unsettled, 0
        if units <= self._allowance:
            self._allowance -= units
            await trio.lowlevel.checkpoint()
        else:
            self._on_pause()
            async with self._turn:
                await trio.sleep(units * PAUSE_S_PER_UNIT)


class Connection:
    def __init__(
        self, sock: socket.socket, throttled_turn: trio.Lock, io: CountedIo, journal: Journal
    ) -> None:
        sock.setblocking(False)
        self.scope = trio.CancelScope()
        """The connection's task runs in this, and is cancelled when the client is dropped."""
        self.waiting = trio.Event()
        """Set once the connection has nothing left to do but wait, or has ended."""
        self.throttle = Throttle(throttled_turn, on_pause=self.waiting.set)
        self.lost = False
        """The reply that a predecessor began could not be continued."""
        self._socket, self._io = sock, io
        self._backlog = bytearray()
        self._sleeper = trio.lowlevel.ParkingLot()
        self._dropped = self._replaying = False
        self._begin(journal, Past.of(journal) if journal.count else Past())

    def _begin(self, journal: Journal, past: Past) -> None:
        self.journal, self.past = journal, past
        self.unread = self.past.input.copy()
        """Input that has been received, and that `read` has not yet returned."""
        self.received_bytes = len(self.unread)
        self.overrun = Overrun in self.past.flags
        """Further input is discarded."""
        self.congested = False
        self.already_sent = journal.number
        """How many of the next bytes to be written the client has from a predecessor."""
        self._send: Send = self._first_send
        if (counted := self.past.counted) is not None:
            self._send = self._socket.send
            if (written := written_by_kernel(self._socket)) is None:
                self.lose()
            else:
                self.already_sent = written - counted.written
        elif journal.number:
            self._send = self._io.sender(self._socket, journal)
        self._direct = not (self.already_sent or self._dropped)
        """Whether `write` may go straight to the kernel."""

    def addresses(self) -> tuple[str, str] | None:
        """The client's IP address and the one that it connected to. None after a reset."""
        try:
            return self._socket.getpeername()[0], self._socket.getsockname()[0]
        except OSError:
            return None

    def begin_next_request(self, read_ahead: bytes) -> None:
        """Replaces the journal by one that has only the input that is left over."""
        rest = read_ahead + self.unread
        journal = self._replace_journal(Received(rest)) if rest else self._replace_journal()
        self._begin(journal, Past(bytearray(rest)))

    def _replace_journal(self, *records: object) -> Journal:
        old = self.journal
        self.journal = old.arena.create(Kind.CONNECTION, old.key, *records)
        old.delete()
        return self.journal

    def replay(self) -> Iterator[Entry]:
        """Yields the ledger's entries, with `congested` as it was at each. Sends nothing yet."""
        self._replaying, self._direct = True, False
        records, self.past.replay = self.past.replay, []
        conviction = records[-1] if self.past.conviction else None
        for record in records:
            if isinstance(record, Congested):
                self.congested = record.congested
                continue
            if record is conviction and self.already_sent:
                self.lose()  # the error would take the place of bytes that the client has
            yield record
        self._replaying = False
        if self.already_sent:
            self.lose()
        self._push()

    def lose(self) -> None:
        self.lost = True
        self.drop()

    def drop(self) -> None:
        self._dropped, self._direct = True, False
        self._backlog.clear()
        self.scope.cancel()

    def discard_input(self) -> None:
        self.overrun = True
        self.journal.append(Overrun())

    async def read(self, most: int) -> bytes:
        """Returns the next input, or nothing once the client has gone."""
        if not self.unread:
            await self.receive()
        data = bytes(self.unread[:most])
        del self.unread[:most]
        return data

    async def receive(self) -> bool:
        """Adds input from the socket to `unread`. Returns False once the client has gone."""
        self.waiting.set()
        await self.throttle.charge(READ_COST)
        await trio.lowlevel.checkpoint()
        while True:
            try:
                if self.overrun:
                    return bool(self._socket.recv(READ_BYTES))
                if data := self._io.receive(self._socket, self.journal):
                    self.journal.append(Received(data))
                    self.unread += data
                    self.received_bytes += len(data)
                return bool(data)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._socket)
            except OSError:
                return False

    def write(self, data: bytes) -> None:
        """Never blocks and never raises. A client that is gone, or too far behind, is dropped."""
        if self._direct:
            try:
                if (sent := self._send(data)) == len(data):
                    return
            except BlockingIOError:
                sent = 0
            except OSError:
                self.drop()
                return
            self._backlog += data[sent:]
            self._note_backlog()
        elif self.already_sent >= len(data):
            self.already_sent -= len(data)
        elif len(self._backlog) > MAX_BACKLOG_BYTES and not self._replaying:
            self.drop()  # checked before adding, to allow one large reply
        elif not self._dropped:
            self._backlog += data[self.already_sent :]
            self.already_sent = 0
            if not (self.congested or self._replaying):
                self._push()

    def _first_send(self, data: bytes) -> int:
        """Decides how a successor will learn what has been sent of this reply."""
        if (written := written_by_kernel(self._socket)) is None:
            self._send = self._io.sender(self._socket, self.journal)
        else:
            self.journal.append(Counted(written))
            self._send = self._socket.send
        return self._send(data)

    def _push(self) -> None:
        try:
            if self._backlog:
                del self._backlog[: self._send(bytes(self._backlog[:SEND_BYTES]))]
        except BlockingIOError:
            pass
        except OSError:
            self.drop()
        self._note_backlog()

    def _note_backlog(self) -> None:
        if self.congested != bool(self._backlog):
            self.congested = not self.congested
            self.journal.append(Congested(self.congested))
        self._direct = not (self.congested or self._dropped)
        self.wake()

    async def flush(self) -> None:
        while self._backlog:
            self.waiting.set()
            with trio.move_on_after(WRITE_TIMEOUT_S) as timeout:
                await trio.lowlevel.wait_writable(self._socket)
            if timeout.cancelled_caught:
                self.drop()
            else:
                self._push()

    async def sleep(self) -> None:
        """Waits until there is something to flush, or `wake` is called."""
        await self._sleeper.park()

    def wake(self) -> None:
        self._sleeper.unpark()

    async def linger(self) -> None:
        """Drains the input before a close. Closing with unread input sends a reset, which can
        destroy the reply on its way."""
        self._replace_journal(Closed())
        self.overrun = True
        with contextlib.suppress(OSError), trio.move_on_after(LINGER_S):
            self._socket.shutdown(socket.SHUT_WR)
            while await self.receive():
                pass
