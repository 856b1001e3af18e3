"""Allocates the device's pages to requests, in every cache group, and caches their prefixes.

A page of the primary group is always exactly one of: free; cached (in the tree and not locked); or
in use (in a request's table, or kept until a step or a copy has finished with it).
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from itertools import chain, filterfalse

from bulkhead.actors.scheduler.cache.group import (
    RECENT_SHARE,
    CacheGroup,
    PageTable,
    RequestPages,
    StepSpan,
)
from bulkhead.actors.scheduler.cache.page_pool import PagePool
from bulkhead.actors.scheduler.cache.radix_cache import RadixCache, Tokens, TreeNode
from bulkhead.actors.scheduler.cache.recurrent import RecurrenceInputGroup, SnapshotGroup
from bulkhead.actors.scheduler.cache.sliding_window import SlidingWindowGroup
from bulkhead.messages.base import pack
from bulkhead.messages.cache_spec import (
    CacheGroupSpec,
    FullAttentionSpec,
    RecurrenceInputSpec,
    SlidingWindowSpec,
    SnapshotSpec,
    StateSpec,
    cache_groups,
    pool_pages,
)
from bulkhead.messages.config import Config
from bulkhead.messages.page_key import CacheKey
from bulkhead.messages.steps import RESERVED_PAGE, Verify

SECONDARY_GROUPS: dict[type[CacheGroupSpec], type[CacheGroup]] = {
    SlidingWindowSpec: SlidingWindowGroup,
    SnapshotSpec: SnapshotGroup,
    RecurrenceInputSpec: RecurrenceInputGroup,
}


class KVCacheManager:
    def __init__(self, config: Config, events: Counter[str]) -> None:
        """The pools are empty until `open`, because the first executor decides their size."""
        self.page_size, self.caching = config.limits.page_size, config.scheduler.prefix_cache
        self.tree = RadixCache(self.page_size, keyed=config.tiers is not None)
        self.pool = PagePool(0, events)
        """The primary group's pool."""
        self.secondary: dict[int, CacheGroup] = {}
        """The secondary groups, by their place in the list of cache groups."""
        self.snapshots: SnapshotGroup | None = None
        self.num_groups = len(cache_groups(config))
        self.groups: list[CacheGroup | None] = [None] * self.num_groups
        """Each cache group's allocator, or None if the group has the primary group's pages."""
        self.on_unchecked_freed: Callable[[TreeNode], None] = lambda _: None
        """Called before an `unchecked` node is evicted, or gives up its page for a fresher copy."""
        self.max_reserve = self._reserve = 0
        """Cached pages are evicted before the last few free ones are used, so that a released page
        can wait among those for its last check."""
        self._config, self._events = config, events
        self._pinned_nodes: dict[int, TreeNode] = {}

    def open(self, pool_tokens: int) -> None:
        config, events = self._config, self._events
        totals, fifo = pool_pages(config, pool_tokens), bool(config.scheduler.scrub_share)
        self.pool, *pools = (PagePool(total, events, fifo=fifo) for total in totals)
        self._reserve = min(self.max_reserve, math.ceil(self.pool.total * RECENT_SHARE))
        for index, (spec, pool) in enumerate(zip(cache_groups(config)[1:], pools, strict=True), 1):
            if not isinstance(spec, FullAttentionSpec):
                self.secondary[index] = SECONDARY_GROUPS[type(spec)](spec, pool, config, events)
        self.groups = groups = [self.secondary.get(index) for index in range(self.num_groups)]
        self.snapshots = next((each for each in groups if isinstance(each, SnapshotGroup)), None)

    @property
    def num_available(self) -> int:
        """How many pages are free, or evictable and not being copied."""
        return len(self.pool.free) + len(self.tree.evictable) - self._num_evictable_pinned()

    @property
    def num_before_eviction(self) -> int:
        """How many pages can be allocated with no eviction. Negative if the reserve is short."""
        return len(self.pool.free) - self._reserve

    @property
    def awaits_copies(self) -> bool:
        """Whether more pages become available when the running copies end."""
        return bool(self.pool.deferred) or self._num_evictable_pinned() > 0

    @property
    def any_pinned(self) -> bool:
        return bool(self.pool.pinned) or any(group.num_pinned for group in self.secondary.values())

    def usage(self, kind: type[CacheGroupSpec]) -> float:
        """The share of a secondary group's pages that is held, or 0 without such a group."""
        for group in self.secondary.values():
            if isinstance(group.spec, kind):
                return group.usage
        return 0.0

    def resumable(self, prefix: list[TreeNode]) -> list[TreeNode]:
        """The longest part of a matched prefix after which every group can resume."""
        for group in self.secondary.values():
            if (length := group.resumable(prefix)) < len(prefix):
                self._events["match backs off"] += length > 0
                return self.resumable(prefix[:length])
        return prefix

    def allocate(
        self, prefix: list[TreeNode], count: int, spare: int, cache_key: CacheKey
    ) -> RequestPages | None:
        """Allocates `count` pages that start with `prefix`, if `spare` more remain available."""
        pinned = self.pool.pinned
        revived = sum(node.lock_count == 0 and node.page not in pinned for node in prefix)
        if not self._can_supply(count - len(prefix) + spare + revived):
            return None
        self._events["prefix hit"] += bool(prefix)
        for node in prefix:
            self.tree.lock(node)
        primary = [node.page for node in prefix]
        tables = [group.resume(prefix) if group else PageTable(primary) for group in self.groups]
        self.grow_primary(pages := RequestPages(tables, prefix, cache_key), count)
        return pages

    def grow_primary(self, pages: RequestPages, count: int) -> bool:
        """Extends the primary table to `count` pages, evicting as needed, or changes nothing."""
        table, free, evictable = pages.tables[0].pages, self.pool.free, self.tree.evictable
        missing = count - len(table)
        if missing <= 0 or not self._can_supply(missing):
            return missing <= 0
        for _ in range(missing):
            while len(free) <= self._reserve and evictable:
                if (victim := next(iter(evictable))).unchecked:
                    self.on_unchecked_freed(victim)
                self.discard(victim)
                self._events["eviction"] += 1
            table.append(free.pop())
        return True

    def grow_secondary(self, pages: RequestPages, start: int, end: int, *, stepwise: bool) -> int:
        """Extends the other tables for a step. Returns how far towards `end` they all reach."""
        for index, group in self.secondary.items():
            table = pages.tables[index]
            if not group.grow(table, StepSpan(start, end, stepwise, pages.branch_points)):
                end = group.room(table)
        return end

    def insert(self, pages: RequestPages, tokens: Tokens, computed: int) -> dict[int, int]:
        """Enters a request's newly filled pages into the tree.

        Where another request has got there first, this one moves to that request's page. Returns
        the pages so displaced, by index: a step in flight may read them, so the caller frees them.
        """
        displaced: dict[int, int] = {}
        tree, table = self.tree, pages.tables[0].pages
        node = pages.nodes[-1] if pages.nodes else tree.root
        if not self.caching or (node.parent is None and node is not tree.root):
            return displaced
        for index in range(len(pages.nodes), computed // self.page_size):
            node = tree.insert(node, page := table[index], tokens, pages.cache_key)
            if node.lock_count:
                self._events["displaced page"] += 1
                displaced[index], table[index] = page, node.page
            elif node.page != page:  # keep the fresher copy: the cached one may be unverified
                if node.unchecked:
                    self.on_unchecked_freed(node)
                self._free_node(node)
                node.page = page
            for place, group in self.secondary.items():
                group.attach(node, pages.tables[place].pages[index])
            tree.lock(node)
            pages.nodes.append(node)
        return displaced

    def restart_point(self, pages: RequestPages, index: int) -> int:
        """The last page index, up to `index`, from which every group can recompute a request."""
        for place, group in self.secondary.items():
            if (earlier := group.restart_point(pages.tables[place], index)) < index:
                return self.restart_point(pages, earlier)
        return index

    def release(self, pages: RequestPages, keep: int = 0) -> None:
        """Releases all but a request's first `keep` pages. Those in the tree stay cached."""
        self.release_secondary(pages, keep)
        self.pool.add_free(reversed(pages.primary[max(keep, len(pages.nodes)) :]))
        for node in reversed(pages.nodes[keep:]):
            if self.tree.unlock(node):
                self.pool.release(node.page)
        del pages.primary[keep:], pages.nodes[keep:]
        for table in pages.tables:
            table.num_sent = min(table.num_sent, keep)

    def advance_secondary(self, pages: RequestPages, computed: int) -> list[tuple[int, int, int]]:
        """Returns the group, index and number of each page that the request gives up."""
        released = []
        for place, group in self.secondary.items():
            for index, page in group.advance(pages.tables[place], computed, pages.branch_points):
                released.append((place, index, page))
        return released

    def release_secondary(self, pages: RequestPages, keep: int) -> None:
        for index, group in self.secondary.items():
            group.release(pages.tables[index], keep)

    def trim_secondary(self, pages: RequestPages, tokens: int) -> bool:
        """Takes back what was allocated for steps past `tokens`. Returns whether there was any."""
        trimmed = [group.trim(pages.tables[at], tokens) for at, group in self.secondary.items()]
        return any(trimmed)

    def release_displaced(self, pages: Iterable[int]) -> None:
        self.pool.add_free(pages)

    def pin(self, node: TreeNode, *, snapshot: bool = False) -> list[int] | None:
        """Pins a node's KV, or else its snapshot, for a copy to the host tier.

        Returns a page for each group, which is `RESERVED_PAGE` in those that are not copied.
        Returns None if any of them has been evicted, or if another copy has the node's KV.
        """
        if node.parent is None or (not snapshot and node.page in self.pool.pinned):
            return None
        pages = [RESERVED_PAGE if snapshot else node.page] * self.num_groups
        for index, group in self.secondary.items():
            copied = group is self.snapshots if snapshot else not isinstance(group.spec, StateSpec)
            pages[index] = group.page_of(node) if copied else RESERVED_PAGE
            if copied and pages[index] == RESERVED_PAGE:
                return None
        if not snapshot:
            self.pool.pinned.add(node.page)
            self._pinned_nodes[node.page] = node
        for index, group in self.secondary.items():
            if pages[index] != RESERVED_PAGE:
                group.hold(pages[index])
                group.num_pinned += 1
        return pages

    def unpin(self, pages: list[int]) -> None:
        if self._pinned_nodes.pop(pages[0], None):
            self.pool.unpin(pages[0])
        for index, group in self.secondary.items():
            if pages[index] != RESERVED_PAGE:
                group.drop(pages[index])
                group.num_pinned -= 1

    def discard(self, node: TreeNode) -> list[TreeNode]:
        """Takes a node and its descendants out of the cache. Requests keep those they lock."""
        subtree = self.tree.remove(node)
        for member in subtree:
            if member.lock_count:
                self._detach(member)
            else:
                self._free_node(member)
        return subtree

    def flush(self) -> None:
        for node in list(self.tree.root.children.values()):
            self.discard(node)

    def evictable_nodes(self) -> list[TreeNode]:
        """The nodes with an evictable page in any group, each once."""
        others = (group.evictable_nodes() for group in self.secondary.values())
        in_use = filterfalse(self.tree.evictable.__contains__, chain.from_iterable(others))
        return [*self.tree.evictable, *dict.fromkeys(in_use)]

    def describe(self, nodes: Collection[TreeNode]) -> Verify:
        """The nodes' pages in every group, with what the executor should find in them."""
        primary = pack([node.page for node in nodes])
        return Verify(
            [pack(map(group.page_of, nodes)) if group else primary for group in self.groups],
            pack([node.index * self.page_size for node in nodes]),
            b"".join([node.tokens for node in nodes]),
        )

    def check(self, requests: list[RequestPages], displaced: list[int]) -> None:
        """Asserts that each page is in exactly one place, given what requests and steps hold."""
        locked = {node for pages in requests for node in pages.nodes}
        found = [*self.pool.free, *self.pool.deferred, *displaced]
        found += [node.page for node in (*self.tree.evictable, *locked)]
        for pages in requests:
            found += pages.primary[len(pages.nodes) :]
        found.sort()
        assert found == list(range(1, self.pool.total + 1)), f"pages are not conserved: {found}"
        for index, group in self.secondary.items():
            group.check([pages.tables[index] for pages in requests])

    def _can_supply(self, count: int) -> bool:
        at_least = len(self.pool.free) + len(self.tree.evictable) - len(self.pool.pinned)
        return count <= at_least or count <= self.num_available

    def _num_evictable_pinned(self) -> int:
        evictable, pinned = self.tree.evictable, self._pinned_nodes.items()
        return sum(node in evictable and node.page == page for page, node in pinned)

    def _free_node(self, node: TreeNode) -> None:
        self.pool.release(node.page, checked=not node.unchecked)
        self._detach(node)

    def _detach(self, node: TreeNode) -> None:
        for group in self.secondary.values():
            group.detach(node)
