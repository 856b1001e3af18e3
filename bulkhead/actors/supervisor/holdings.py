"""The descriptors that keep each rank's memory alive between its executors."""

import errno
import os
import socket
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

    def renew(self, owner: Owner) -> socket.socket:
        """Lets go of what is held, and returns the socket into which to send what replaces it."""
        self._drop(owner)
        self._handovers[owner], theirs = socket.socketpair()
        return theirs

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

    def _drop(self, owner: Owner) -> None:
        if handover := self._handovers.pop(owner, None):
            handover.close()
        for descriptor in self._held.pop(owner, []):
            os.close(descriptor)
