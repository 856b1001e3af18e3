"""A request's page tables, and the base class of a secondary cache group.

The first group is the primary one: its pages are the radix tree's nodes, and they limit admission.
Any other full-attention group has the same page numbers, so it needs no allocator. Every other
group is secondary. It keeps pages for only some of a request's positions, and attaches them to
the tree's nodes. No more requests run than its pool has room for, so it never causes a preemption.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, TypeAlias

import attrs

from bulkhead.actors.scheduler.cache.page_pool import PagePool
from bulkhead.actors.scheduler.cache.radix_cache import TreeNode
from bulkhead.messages.cache_spec import CacheGroupSpec
from bulkhead.messages.config import Config
from bulkhead.messages.page_key import CacheKey
from bulkhead.messages.steps import RESERVED_PAGE

Released: TypeAlias = list[tuple[int, int]]
"""Pages that a request has given up, each after its index in the table."""

RECENT_SHARE = 1 / 32
"""With a scrubber, this share of a pool keeps the latest released pages for their last check."""


class BranchPoints(NamedTuple):
    """Page counts at which a later request is likely to branch off from this one."""

    matched: int = 0
    """Where this one left the radix tree."""
    prompt_end: int = 0


@attrs.define
class PageTable:
    """A request's pages in one cache group, with `RESERVED_PAGE` wherever it holds none."""

    pages: list[int] = attrs.field(factory=list)
    start: int = 0
    """The request holds no page before this index."""
    num_sent: int = 0
    """How many leading entries the executor has up to date."""


@attrs.define
class RequestPages:
    tables: list[PageTable] = attrs.field(factory=list)
    """One for each cache group. The full-attention groups share one list of pages."""
    nodes: list[TreeNode] = attrs.field(factory=list)
    """The tree nodes that the request locks. Its pages after these are its own."""
    cache_key: CacheKey = attrs.field(factory=CacheKey)
    branch_points: BranchPoints = attrs.field(factory=BranchPoints)

    @property
    def primary(self) -> list[int]:
        return self.tables[0].pages


class StepSpan(NamedTuple):
    """The positions that a request computes in one step, after any that it loads."""

    start: int
    end: int
    stepwise: bool
    """The step is a decode, which may be accepted up to any of these positions."""
    branch_points: BranchPoints


class CacheGroup(ABC):
    """A page is free, or held by requests and copies, or attached to a node and evictable."""

    def __init__(
        self, spec: CacheGroupSpec, pool: PagePool, config: Config, events: Counter[str]
    ) -> None:
        self.spec, self.pool, self._events = spec, pool, events
        self._page_size = config.limits.page_size
        self.holders: Counter[int] = Counter()
        self.num_pinned = 0
        """How many of the holders are copies."""
        self._nodes: dict[int, TreeNode] = {}
        self._pages: dict[TreeNode, int] = {}
        # Evictable pages, least recently used first. Those far from any branch point go before
        # the others, so that one long request cannot push out every useful page.
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._likely: OrderedDict[int, None] = OrderedDict()
        self._recent = int(pool.total * RECENT_SHARE) if config.scheduler.scrub_share else 0

    @property
    def usage(self) -> float:
        """The share of the group's pages that requests or copies hold."""
        return len(self.holders) / self.pool.total

    @abstractmethod
    def resumable(self, prefix: list[TreeNode]) -> int:
        """The most leading nodes of `prefix` after which the group has what a step needs."""

    @abstractmethod
    def resume(self, prefix: list[TreeNode]) -> PageTable:
        """Makes the table of a request that starts after a resumable prefix."""

    @abstractmethod
    def grow(self, table: PageTable, span: StepSpan) -> bool:
        """Extends the table for a step, or changes nothing."""

    @abstractmethod
    def advance(self, table: PageTable, computed: int, branch_points: BranchPoints) -> Released:
        """Releases the pages that no step after `computed` tokens can read, and returns them."""

    @abstractmethod
    def restart_point(self, table: PageTable, index: int) -> int:
        """The last page index, up to `index`, from which the request can be recomputed."""

    def room(self, table: PageTable) -> int:
        """The length to which the request can decode without another page."""
        return len(table.pages) * self._page_size

    def trim(self, table: PageTable, tokens: int) -> bool:
        """Releases any scarce pages beyond so many tokens. Returns whether the table changed."""
        return False

    def release(self, table: PageTable, keep: int) -> None:
        """Cuts the table down to `keep` entries."""
        for page in table.pages[max(keep, table.start) :]:
            self.drop(page)
        del table.pages[keep:]
        table.start = min(table.start, keep)

    def page_of(self, node: TreeNode) -> int:
        """The page that is attached to the node, or `RESERVED_PAGE`."""
        return self._pages.get(node, RESERVED_PAGE)

    def attach(self, node: TreeNode, page: int) -> None:
        """Caches a request's page with the node, unless the node's own page is in use."""
        if page not in (RESERVED_PAGE, own := self.page_of(node)) and own not in self.holders:
            self.detach(node)
            self._pages[node], self._nodes[page] = page, node

    def detach(self, node: TreeNode) -> None:
        """Drops the node's page from the cache. Whoever holds the page keeps it."""
        page = self._pages.pop(node, RESERVED_PAGE)
        if self._nodes.pop(page, None) and page not in self.holders:
            self._remove_evictable(page)
            self.pool.release(page)

    def evictable_nodes(self) -> Iterator[TreeNode]:
        """The nodes whose attached page nothing holds."""
        # Unlike a comprehension, this loops in C. Every stream waits for it at a takeover.
        return map(self._nodes.__getitem__, chain(self._unlikely, self._likely))

    def hold(self, page: int) -> None:
        """Keeps a page from being reused, until `drop`."""
        self._remove_evictable(page)
        self.holders[page] += 1

    def drop(self, page: int, *, likely: bool = True) -> None:
        if page == RESERVED_PAGE:
            return
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if page in self._nodes:
            (self._likely if likely else self._unlikely)[page] = None
        else:
            self.pool.release(page)

    def check(self, tables: list[PageTable]) -> None:
        """Asserts that every page is accounted for, given all the tables there are."""
        holders, problem = self.holders, f"{self.spec.name}s are not conserved"
        pages = sorted([*self.pool.free, *self._unlikely, *self._likely, *holders])
        assert pages == list(range(1, self.pool.total + 1)), f"{problem}: {pages}"
        used = Counter([page for table in tables for page in table.pages if page != RESERVED_PAGE])
        assert used <= holders and holders.total() - used.total() == self.num_pinned, (
            f"{problem}: {holders} are held, and {used} in page tables"
        )

    @property
    def _num_available(self) -> int:
        return self.pool.total - len(self.holders)

    def _take(self) -> int:
        """Holds a free page, evicting one if need be."""
        if not self.pool.free:
            self._events[f"{self.spec.name} evicted"] += 1
            spared = self._likely and len(self._unlikely) <= self._recent
            self.detach(self._nodes[next(iter(self._likely if spared else self._unlikely))])
        self.hold(page := self.pool.free.pop())
        return page

    def _remove_evictable(self, page: int) -> None:
        self._unlikely.pop(page, None)
        self._likely.pop(page, None)
