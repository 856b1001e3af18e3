"""The descriptors that keep each rank's memory alive between its executors."""

import errno
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeAlias

Owner: TypeAlias = tuple[int, int]
"""A replica, and a rank of it."""

HOST_TIER = 2
"""Its place among a rank's descriptors, after the weights and the pool. It may be absent."""


class Holdings:
    def __init__(self) -> None:
        self._held: dict[Owner, list[int]] = {}
        self._handovers: dict[Owner, socket.socket] = {}
        """Descriptors on their way through a socket keep their memory alive just as well."""
        # Closing the last descriptor frees the memory, which takes seconds for a large host tier.
        self._dropped: SimpleQueue[int | None] = SimpleQueue()
        self._closer = threading.Thread(target=self._close_dropped, daemon=True)
        self._closer.start()

    @contextmanager
    def renewing(self, owner: Owner) -> Iterator[tuple[int, int]]:
        """Lets go of what is held. Gives the socket into which to send what replaces it, and a pipe
        that ends once all that has been let go is free."""
        self._drop(owner)
        self._handovers[owner], theirs = socket.socketpair()
        with theirs:
            freed, last = os.pipe()
            self._dropped.put(last)
            try:
                yield theirs.fileno(), freed
            finally:
                os.close(freed)

    def of(self, owner: Owner) -> list[int]:
        if handover := self._handovers.pop(owner, None):
            with handover:
                _, self._held[owner], _, _ = socket.recv_fds(handover, 1, HOST_TIER + 1)
        if not self._held.get(owner):
            raise OSError(errno.EBADF, f"no memory is held for rank {owner[1]}")
        return self._held[owner]

    def release(self, replica: int | None = None) -> None:
        """That replica's, or everything."""
        for owner in [*self._held, *self._handovers]:
            if replica in (None, owner[0]):
                self._drop(owner)

    def close(self) -> None:
        """Returns when everything is free."""
        self.release()
        self._dropped.put(None)
        self._closer.join()

    def _drop(self, owner: Owner) -> None:
        if handover := self._handovers.pop(owner, None):
            self._dropped.put(handover.detach())
        for descriptor in self._held.pop(owner, []):
            self._dropped.put(descriptor)

    def _close_dropped(self) -> None:
        while (descriptor := self._dropped.get()) is not None:
            os.close(descriptor)
