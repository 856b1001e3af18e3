"""Copies cached pages from the device to the host tier."""

import itertools
from collections.abc import Iterable
from operator import attrgetter

import attrs

from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.cache.radix_cache import TreeNode
from bulkhead.actors.scheduler.cache.tier_link import TierLink
from bulkhead.actors.scheduler.history import RecentOffloads
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.config import Limits
from bulkhead.messages.page_key import PageInfo
from bulkhead.messages.steps import RESERVED_PAGE, Offload, Offloaded, Transfer
from bulkhead.messages.tiers import NO_SLOT, Filled, Granted, Offer, WriteTrigger

BATCH_TOKENS = 1024
"""While steps run, an offload waits for this many tokens, since each copy costs a launch."""


@attrs.frozen
class PageCopy:
    node: TreeNode
    pages: list[int]
    """The pinned page in each cache group, or `RESERVED_PAGE`."""
    slot: int

    @property
    def is_snapshot(self) -> bool:
        return self.pages[0] == RESERVED_PAGE


class Offloads:
    """Copies cached pages to the host tier, on the triggers that the controller has asked for.

    A page is pinned only once the controller has granted it a slot. So a running request that
    needs a page may have to wait for the executor, but never for the controller.
    """

    def __init__(
        self, link: TierLink, cache: KVCacheManager, limits: Limits, recent: RecentOffloads
    ) -> None:
        self.triggers: list[WriteTrigger] = []
        self.recent = recent
        self._link, self._cache, self._limits = link, cache, limits
        self._gathered: dict[TreeNode, None] = {}
        self._offers: dict[int, list[TreeNode]] = {}
        self._snapshot_offers: set[int] = set()
        self._copies: dict[int, list[PageCopy]] = {}
        self._urgent = False

    @property
    def idle(self) -> bool:
        return not (self._gathered or self._offers or self._copies)

    def gather(self, trigger: WriteTrigger, nodes: Iterable[TreeNode]) -> None:
        """Adds nodes to the next offer. Parents must come before their children."""
        if trigger in self.triggers:
            self._gathered.update(dict.fromkeys(nodes))

    def blocks_eviction(self, count: int, spared: list[TreeNode]) -> bool:
        """Whether allocating `count` pages would evict some that are yet to reach the host."""
        pool = self._cache.pool
        if not self.triggers or (missing := count - self._cache.num_before_eviction) <= 0:
            return False
        kept = set(spared)
        evictable = (node for node in self._cache.tree.evictable if node not in kept)
        victims = list(itertools.islice(evictable, missing))
        self._gather_cold(victims)
        self._urgent |= (unsent := any(node in self._gathered for node in victims))
        undecided = set(itertools.chain.from_iterable(self._offers.values()))
        return unsent or any(node in undecided or node.page in pool.pinned for node in victims)

    def offer(self, *, stepping: bool) -> None:
        cache, size, free = self._cache, self._limits.page_size, self._cache.num_before_eviction
        if WriteTrigger.COLD in self.triggers:  # a decode cannot wait, so offload ahead of its need
            headroom = min(cache.pool.total // 8, 2 * self._limits.max_running_requests)
            self._gather_cold(itertools.islice(cache.tree.evictable, max(0, headroom - free)))
        # A batch may fill only while none of its pages can be evicted. A secondary group's can be
        # while their node is locked.
        may_wait = stepping and not self._urgent and not cache.secondary
        few = len(self._gathered) * size < BATCH_TOKENS
        if may_wait and few and all(node.lock_count for node in self._gathered):
            return
        if self._gathered:
            self._offer(self._gathered)
        self._gathered, self._urgent = {}, False
        if cache.snapshots and cache.snapshots.unoffered:
            self._offer(cache.snapshots.unoffered if self.triggers else (), snapshots=True)
            cache.snapshots.unoffered.clear()

    def on_granted(self, grant: Granted, *, may_copy: bool) -> Offload | None:
        offered = zip(self._offers.pop(grant.ticket), unpack(grant.slots), strict=True)
        granted = {node: slot for node, slot in offered if slot != NO_SLOT}
        snapshots = grant.ticket in self._snapshot_offers
        self._snapshot_offers.discard(grant.ticket)
        copies = [
            PageCopy(node, pages, slot)
            for node, slot in granted.items()
            if may_copy and (pages := self._cache.pin(node, snapshot=snapshots))
        ]
        if not may_copy:
            self._offer_again(granted, snapshots=snapshots)
        if not copies:
            if granted:
                self._link.send(Filled(grant.ticket, b""))
            return None
        self._copies[grant.ticket] = copies
        for copy in copies:
            self.recent.add(copy.node)
        self._link.begin_copy(grant.ticket)
        held = self._cache.describe([copy.node for copy in copies])
        pinned = [pack(group) for group in zip(*(copy.pages for copy in copies), strict=True)]
        slots = pack(copy.slot for copy in copies)
        return Offload(grant.ticket, Transfer(pinned, slots, held.positions, held.tokens))

    def damaged(self, report: Offloaded) -> list[TreeNode]:
        """Snapshots are offloaded with no page to name them, so one bad one condemns them all."""
        bad_pages = set(unpack(report.bad_pages))
        return [copy.node for copy in self._copies[report.ticket] if copy.pages[0] in bad_pages]

    def finish(self, report: Offloaded) -> None:
        bad_pages, copies = set(unpack(report.bad_pages)), self._copies[report.ticket]
        self._end(report.ticket, [copy.slot for copy in copies if copy.pages[0] not in bad_pages])

    def abort_copies(self) -> None:
        copies = [copy for copies in self._copies.values() for copy in copies]
        self._offer_again(copy.node for copy in copies if not copy.is_snapshot)
        self._offer_again((copy.node for copy in copies if copy.is_snapshot), snapshots=True)
        for ticket in list(self._copies):
            self._end(ticket, [])

    def forget_offers(self) -> None:
        self.triggers, self._gathered, self._offers = [], {}, {}
        self._snapshot_offers.clear()

    def _offer(self, wanted: Iterable[TreeNode], *, snapshots: bool = False) -> None:
        nodes, infos, size = [], [], self._limits.page_size
        for node in wanted:
            if node.parent is not None:
                nodes.append(node)
                info = PageInfo(node.key, node.parent.key, node.index * size, node.tokens)
                infos.append(info.snapshot() if snapshots else info)
        if nodes:
            self._offers[ticket := self._link.ticket()] = nodes
            self._link.send(Offer(ticket, infos))
            if snapshots:
                self._snapshot_offers.add(ticket)

    def _end(self, ticket: int, filled: list[int]) -> None:
        for copy in self._copies.pop(ticket):
            self._cache.unpin(copy.pages)
        self._link.end_copy(ticket, Filled(ticket, pack(filled)))

    def _offer_again(self, nodes: Iterable[TreeNode], *, snapshots: bool = False) -> None:
        """A page that never reached the host would make all those after it useless there."""
        if snapshots and self._cache.snapshots:
            self._cache.snapshots.unoffered.update(dict.fromkeys(nodes))
        elif self.triggers:
            again = sorted([*nodes, *self._gathered], key=attrgetter("index"))
            self._gathered = dict.fromkeys(again)

    def _gather_cold(self, nodes: Iterable[TreeNode]) -> None:
        """Gathers nodes with their ancestors, without which they would be of no use in storage."""
        for node in nodes if WriteTrigger.COLD in self.triggers else ():
            chain = []
            while node.parent is not None and not node.offered:
                node.offered = self._urgent = True
                chain.append(node)
                node = node.parent
            self.gather(WriteTrigger.COLD, reversed(chain))
