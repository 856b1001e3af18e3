"""After a takeover: having the new executor check every page before it is used again.

The running requests' pages come first, and their streams go on as soon as those are done. The
cached pages follow in slices between steps, so that a full cache does not lengthen the stall.
"""

from bisect import bisect_left
from collections.abc import Iterable

from bulkhead.actors.scheduler.pages import Node, Pages
from bulkhead.actors.scheduler.request import Request
from bulkhead.messages.base import Packed, pack
from bulkhead.messages.steps import Verify

SLICES = 8
EMPTY_SLOT = pack([-1])


def running_pages(requests: Iterable[Request], page_size: int) -> Verify:
    """Every slot that has been reported, partial pages included."""
    contents: dict[int, tuple[int, Packed]] = {}
    for request in requests:
        tokens = request.tokens[: request.computed].tobytes() + EMPTY_SLOT * (page_size - 1)
        # Whoever shares a page shares all before it.
        shared = bisect_left(request.lease.pages, True, key=lambda page: page not in contents)
        for position in range(shared * page_size, request.computed, page_size):
            page = request.lease.pages[position // page_size]
            contents[page] = position, tokens[4 * position : 4 * (position + page_size)]
    positions = pack([position for position, _ in contents.values()])
    return Verify(pack(contents), positions, b"".join(held for _, held in contents.values()))


class CacheAudit:
    """The cached pages that are still unverified. Nothing is admitted until it is `done`."""

    def __init__(self, pages: Pages, page_size: int) -> None:
        self._pages, self._page_size = pages, page_size
        self._pending = [(node, node.page) for node in pages.idle_nodes()]
        self._asked: dict[int, Node] | None = None

    @property
    def done(self) -> bool:
        return not self._pending and self._asked is None

    def next_slice(self) -> Verify | None:
        if self._asked is not None or not self._pending:
            return None
        size = self._pages.total // SLICES + 1
        taken, self._pending = self._pending[:size], self._pending[size:]
        self._asked = {page: node for node, page in taken if _still_holds(node, page)}
        nodes = self._asked.values()
        positions = pack([node.index * self._page_size for node in nodes])
        return Verify(pack(self._asked), positions, b"".join([node.tokens for node in nodes]))

    def answered(self, bad_pages: Iterable[int]) -> None:
        assert self._asked is not None
        for page in bad_pages:
            if _still_holds(self._asked[page], page):
                self._pages.discard(self._asked[page])
        self._asked = None


def _still_holds(node: Node, page: int) -> bool:
    """It may have been evicted, or given a fresh page, since the audit began."""
    return node.parent is not None and node.page == page
