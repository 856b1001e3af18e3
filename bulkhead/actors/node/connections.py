"""Accepts and holds the clients' sockets in the supervisor, so that they outlive a gateway.

The gateway is lent a duplicate of each, and says when it has finished with one. If it accepted them
itself, it could die between accepting a connection and handing it over. The supervisor never reads
or writes a client's socket.
"""

import itertools
import logging
import os
import resource
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bulkhead.memfd import memfd_create

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16_384
MAX_REFUSING = 64
"""How many connections past the limit can be sent their 503 at one time."""

CLIENTS_SHARE = 0.75
"""The share of the limit on descriptors that clients may take. A takeover needs some too."""

ACCEPT_PAUSE_S = 0.1
JOURNALS_NAME = "bulkhead-journals"

LOAN = struct.Struct("Q?")
"""Comes with a socket: the connection's number, and whether it is within the limit."""
RELEASE = struct.Struct("Q")
END_OF_INHERITED = 0
"""Follows, without a socket, the connections that were open before this gateway started."""


def claim_descriptors() -> int:
    """Raises the soft limit on descriptors, and returns how many connections it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(soft, min(hard, 2 * (MAX_CONNECTIONS + MAX_REFUSING)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(1, min(MAX_CONNECTIONS, int(allowed * CLIENTS_SHARE) - MAX_REFUSING))


class ConnectionKeeper:
    """Works on a thread of its own, so that a busy supervisor does not delay new connections."""

    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener, self._limit = listener, claim_descriptors()
        self._journals = memfd_create(JOURNALS_NAME)
        self._held: dict[int, socket.socket] = {}
        self._refused: set[int] = set()
        self._numbers = itertools.count(END_OF_INHERITED + 1)
        self._lender: tuple[threading.Thread, socket.socket] | None = None

    @contextmanager
    def attach(self) -> Iterator[tuple[int, int]]:
        """Yields a new gateway's descriptors: its channel, and the memory for its journals."""
        self._detach()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.setblocking(False)
        thread = threading.Thread(target=self._lend, args=[ours], name="keeper", daemon=True)
        with theirs:
            thread.start()
            self._lender = thread, ours
            yield theirs.fileno(), self._journals

    def close(self) -> None:
        self._detach()
        for sock in self._held.values():
            sock.close()
        os.close(self._journals)

    def _detach(self) -> None:
        """Waits until all that the last gateway released is closed."""
        if self._lender is not None:
            (thread, channel), self._lender = self._lender, None
            with channel:
                with suppress(OSError):
                    channel.shutdown(socket.SHUT_RDWR)
                thread.join()

    def _lend(self, channel: socket.socket) -> None:
        unsent, poll = deque([*self._held, END_OF_INHERITED]), select.poll()
        while self._take_releases(channel):
            self._send(channel, unsent)
            has_room = not unsent and len(self._held) < self._limit + MAX_REFUSING
            poll.register(channel, select.POLLIN | (select.POLLOUT if unsent else 0))
            poll.register(self._listener, select.POLLIN if has_room else 0)
            if self._listener.fileno() in dict(poll.poll()):
                unsent += self._accept()

    def _take_releases(self, channel: socket.socket) -> bool:
        """Returns False once the gateway has gone."""
        while True:
            try:
                message = channel.recv(RELEASE.size)
            except BlockingIOError:
                return True
            except ConnectionResetError:  # it left loans unread; its own messages follow this
                continue
            if not message:
                return False
            [number] = RELEASE.unpack(message)
            self._held.pop(number).close()
            self._refused.discard(number)

    def _send(self, channel: socket.socket, unsent: deque[int]) -> None:
        try:
            while unsent:
                number = unsent[0]
                lent = [] if number == END_OF_INHERITED else [self._held[number].fileno()]
                socket.send_fds(channel, [LOAN.pack(number, number not in self._refused)], lent)
                unsent.popleft()
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:  # the kernel limits the descriptors in transit
            log.warning("cannot pass a connection to the gateway: %s", error)
            time.sleep(ACCEPT_PAUSE_S)

    def _accept(self) -> list[int]:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return []
        except OSError as error:
            log.warning("cannot accept a connection: %s", error)
            time.sleep(ACCEPT_PAUSE_S)
            return []
        number = next(self._numbers)
        if len(self._held) - len(self._refused) >= self._limit:
            self._refused.add(number)
        self._held[number] = sock
        return [number]
