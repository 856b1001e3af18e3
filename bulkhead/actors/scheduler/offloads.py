"""Copying cached pages to the host tier, on the occasions that the controller has asked for.

A page is lent only once the controller has granted it a slot. So a running request that needs a
page may have to wait for the executor, but never for the controller.
"""

import itertools
from collections.abc import Iterable
from operator import attrgetter

import attrs

from bulkhead.actors.scheduler.pages import Pages
from bulkhead.actors.scheduler.tiers import TierLink
from bulkhead.actors.scheduler.tree import Node
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.config import Limits
from bulkhead.messages.steps import Offload, Offloaded, Transfer
from bulkhead.messages.tiers import NO_SLOT, Filled, Granted, Occasion, Offer, PageInfo

BATCH_TOKENS = 1024
"""While steps run, pages are gathered until there are this many, since each copy costs a launch."""


@attrs.frozen
class Copy:
    node: Node
    page: int
    window_page: int
    slot: int


class Offloads:
    def __init__(self, link: TierLink, pages: Pages, limits: Limits) -> None:
        self.occasions: list[Occasion] = []
        self._link, self._pages, self._limits = link, pages, limits
        self._gathered: dict[Node, None] = {}
        self._offers: dict[int, list[Node]] = {}
        self._copies: dict[int, list[Copy]] = {}
        self._urgent = False

    @property
    def idle(self) -> bool:
        return not (self._gathered or self._offers or self._copies)

    def note(self, occasion: Occasion, nodes: Iterable[Node]) -> None:
        """Parents before their children."""
        if occasion in self.occasions:
            self._gathered.update(dict.fromkeys(nodes))

    def hold_up(self, count: int, spared: list[Node]) -> bool:
        """Whether taking this many pages would evict some that are yet to reach the host."""
        if not self.occasions or (missing := count - self._pages.free) <= 0:
            return False
        kept = set(spared)
        idle = (node for node in self._pages.idle_nodes() if node not in kept)
        victims = list(itertools.islice(idle, missing))
        self._note_cold(victims)
        self._urgent |= (unsent := any(node in self._gathered for node in victims))
        undecided = set(itertools.chain.from_iterable(self._offers.values()))
        return unsent or any(e in undecided or e.page in self._pages.lent for e in victims)

    def offer(self, *, stepping: bool) -> None:
        if Occasion.COLD in self.occasions:  # a decode cannot wait, so its pages are made ready
            headroom = min(self._pages.total // 8, 2 * self._limits.rows) - self._pages.free
            self._note_cold(itertools.islice(self._pages.idle_nodes(), max(0, headroom)))
        few = len(self._gathered) * self._limits.page_size < BATCH_TOKENS
        patient = stepping and few and not self._urgent and self._pages.windows is None
        if patient and all(node.holders for node in self._gathered):  # so none can be evicted
            return
        nodes, infos, size = [], [], self._limits.page_size
        for node in self._gathered:
            if node.parent is not None:
                nodes.append(node)
                infos.append(PageInfo(node.key, node.parent.key, node.index * size, node.tokens))
        self._gathered, self._urgent = {}, False
        if nodes:
            self._offers[ticket := self._link.ticket()] = nodes
            self._link.send(Offer(ticket, infos))

    def copy(self, grant: Granted, *, allowed: bool) -> Offload | None:
        offered = self._offers.pop(grant.ticket)
        granted = [e for e in zip(offered, unpack(grant.slots), strict=True) if e[1] != NO_SLOT]
        copies = [
            Copy(node, node.page, node.window_page, slot)
            for node, slot in granted
            if allowed and self._pages.lend(node)
        ]
        if not allowed:
            self._offer_again(node for node, _ in granted)
        if not copies:
            if granted:
                self._link.send(Filled(grant.ticket, b""))
            return None
        self._copies[grant.ticket] = copies
        self._link.begin_copy(grant.ticket)
        transfer = Transfer(
            pages=pack(each.page for each in copies),
            slots=pack(each.slot for each in copies),
            positions=pack(each.node.index * self._limits.page_size for each in copies),
            tokens=b"".join(each.node.tokens for each in copies),
            window_pages=pack(each.window_page for each in copies if self._pages.windows),
        )
        return Offload(grant.ticket, transfer)

    def damaged(self, report: Offloaded) -> list[Node]:
        bad_pages = set(unpack(report.bad_pages))
        return [each.node for each in self._copies[report.ticket] if each.page in bad_pages]

    def finish(self, report: Offloaded) -> None:
        bad_pages = set(unpack(report.bad_pages))
        copies = self._copies[report.ticket]
        self._end(report.ticket, [each.slot for each in copies if each.page not in bad_pages])

    def fenced(self) -> None:
        """The executor that had the copies writes nothing more."""
        self._offer_again(each.node for copies in self._copies.values() for each in copies)
        for ticket in list(self._copies):
            self._end(ticket, [])

    def forget_offers(self) -> None:
        self.occasions, self._gathered, self._offers = [], {}, {}

    def _end(self, ticket: int, filled: list[int]) -> None:
        for each in self._copies.pop(ticket):
            self._pages.take_back(each.page, each.window_page)
        self._link.end_copy(ticket, Filled(ticket, pack(filled)))

    def _offer_again(self, nodes: Iterable[Node]) -> None:
        """A page that never reached the host would make all those after it useless there."""
        if self.occasions:
            again = sorted([*nodes, *self._gathered], key=attrgetter("index"))
            self._gathered = dict.fromkeys(again)

    def _note_cold(self, nodes: Iterable[Node]) -> None:
        """With their ancestors, without which they would be of no use in storage."""
        for node in nodes if Occasion.COLD in self.occasions else ():
            chain = []
            while node.parent is not None and not node.offered:
                node.offered = self._urgent = True
                chain.append(node)
                node = node.parent
            self.note(Occasion.COLD, reversed(chain))
