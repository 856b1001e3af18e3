"""The only way from a thread to the host tier."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bulkhead.actors.storage.host_pages import HostPages


class LoanEnded(Exception):
    pass


class Loan:
    """The right to use the slots of one request, until it is answered.

    A backend never sees a slot, only private copies. So however long it hangs, ending a loan waits
    for no more than a copy within memory.
    """

    def __init__(self, pages: HostPages) -> None:
        self._pages = pages
        self._idle = threading.Condition()
        self._users = 0
        self.ended = False

    def read(self, slot: int, into: memoryview) -> None:
        with self.held():
            self._pages.read(slot, into)

    def write(self, slot: int, data: memoryview) -> None:
        with self.held():
            self._pages.write(slot, data)

    def end(self) -> None:
        with self._idle:
            self.ended = True
            self._idle.wait_for(lambda: not self._users)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps the loan from ending, so nothing in the block may wait."""
        with self._idle:
            if self.ended:
                raise LoanEnded
            self._users += 1
        try:
            yield
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify()
