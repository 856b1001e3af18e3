"""The free list of one cache group's pages."""

from collections import Counter, deque
from collections.abc import Iterable

from bulkhead.messages.steps import RESERVED_PAGE


class PagePool:
    def __init__(self, total: int, events: Counter[str], *, fifo: bool = False) -> None:
        """With `fifo`, a released page is reused last, so the scrubber has time to check it."""
        self.total = total
        self.free = deque(range(RESERVED_PAGE + 1, RESERVED_PAGE + 1 + total))
        """Allocated from the end, so an offset that overflows shows on the first request."""
        self.pinned: set[int] = set()
        """Pages that a copy to the host tier is reading."""
        self.deferred: set[int] = set()
        """Pinned pages that have been released. They become free when their copy ends."""
        self._events, self._fifo = events, fifo

    def add_free(self, pages: Iterable[int]) -> None:
        (self.free.extendleft if self._fifo else self.free.extend)(pages)

    def release(self, page: int, *, checked: bool = False) -> None:
        """A page that the scrubber has `checked` since its last use is reused first."""
        if page in self.pinned:
            self._events["pinned page evicted"] += 1
            self.deferred.add(page)
        elif checked:
            self.free.append(page)
        else:
            self.add_free([page])

    def unpin(self, page: int) -> None:
        self.pinned.remove(page)
        if page in self.deferred:
            self.deferred.remove(page)
            self.add_free([page])
