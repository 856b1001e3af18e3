"""Bringing a request's prefix back from the host tier.

A load is another way to compute tokens. It fills the request's own pages, in the step that admits
it, and they enter the prefix tree as any others do: when that step has reported.
"""

import logging
from collections import OrderedDict

import attrs

from bulkhead.actors.scheduler.pages import Pages
from bulkhead.actors.scheduler.request import Request
from bulkhead.actors.scheduler.tiers import TierLink
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.steps import Transfer
from bulkhead.messages.tiers import NO_SLOT, Found, Lookup, Release, chain_of

log = logging.getLogger(__name__)

LOOKAHEAD = 128
"""How many waiting requests have their pages looked up, and so prefetched, ahead of their turn."""

LOOKAHEAD_PAGES = 32768
"""Or fewer, if they have this many pages between them: each is walked here and hashed there."""


@attrs.define(eq=False)
class Loan:
    """A request's claim on slots of the host tier."""

    request: Request
    ticket: int
    on_device: int
    found: Found | None = None
    indices: range = range(0)
    """Of the pages to load. Set when it is seated."""
    counts_as_hit: bool = False

    def slots_from(self, index: int) -> list[int]:
        slots = unpack(self.found.slots)[index:].tolist() if self.found else []
        return slots[: slots.index(NO_SLOT)] if NO_SLOT in slots else slots


class Loads:
    def __init__(self, link: TierLink, pages: Pages, page_size: int) -> None:
        self._link, self._pages, self._page_size = link, pages, page_size
        self._unasked: OrderedDict[Request, None] = OrderedDict()
        self._loans: dict[Request, Loan] = {}
        """Until a step takes them."""
        self._by_ticket: dict[int, Loan] = {}
        self._abandoned: list[Loan] = []
        self._discredits = 0
        self.asked_pages = self.loaded_pages = 0
        self.load_s = 0.0

    def expect(self, request: Request) -> None:
        """It has joined the queue."""
        if self._link.up:
            self._unasked[request] = None

    def look_ahead(self) -> None:
        if self._discredits != self._link.discredits:  # what was found may be among them
            self._discredits = self._link.discredits
            self.forget_all()
        if not self._unasked or len(self._loans) >= LOOKAHEAD:
            return
        pages = sum(each.reusable_tokens for each in self._loans) // self._page_size
        while self._unasked and len(self._loans) < LOOKAHEAD and pages < LOOKAHEAD_PAGES:
            request = next(iter(self._unasked))
            pages += request.reusable_tokens // self._page_size
            self.awaited(request, len(request.cached_prefix(self._pages)))

    def awaited(self, request: Request, on_device: int) -> bool:
        """Whether the lower tiers may have more of it than the device, and have not yet said."""
        self._unasked.pop(request, None)
        whole = request.reusable_tokens // self._page_size
        if not self._link.up or request.shuns_tiers or on_device == whole:
            return False
        loan = self._loans.get(request)
        if loan and loan.found and on_device + len(loan.slots_from(on_device)) < loan.on_device:
            self.forget(request)  # the device has since lost pages that the host did not have
        if (loan := self._loans.get(request)) is None:
            loan = Loan(request, self._link.ticket(), on_device)
            self._loans[request] = self._by_ticket[loan.ticket] = loan
            tokens = request.tokens[: whole * self._page_size].tobytes()
            self._link.send(Lookup(loan.ticket, request.submit.salt, tokens, on_device))
            self.asked_pages += whole
        return loan.found is None

    def note(self, found: Found) -> None:
        if loan := self._by_ticket.get(found.ticket):
            loan.found = found

    def seat(self, request: Request, *, counts_as_hit: bool) -> None:
        first = request.computed // self._page_size
        loan = self._loans.get(request)
        if loan is None or not (count := len(loan.slots_from(first))):
            self.forget(request)
            return
        loan.indices, loan.counts_as_hit = range(first, first + count), counts_as_hit
        request.loadable = count * self._page_size

    def forget(self, request: Request) -> None:
        self._unasked.pop(request, None)
        if request in self._loans:
            self._link.send(Release(self._take(request).ticket))

    def forget_all(self) -> None:
        for request in [*self._unasked, *self._loans]:
            self.forget(request)

    def dispatch(self, requests: list[Request]) -> tuple[list[Loan], Transfer | None]:
        """Plans the loads of those that have any."""
        if not (loans := [self._take(request) for request in requests if request.loadable]):
            return [], None
        size, pages, window_pages, slots, tokens = self._page_size, [], [], [], []
        positions: list[int] = []
        for loan in loans:
            self._link.begin_copy(loan.ticket)
            request, first, end = loan.request, loan.indices.start, loan.indices.stop
            pages += request.lease.pages[first:end]
            window_pages += request.lease.window_pages[first:end]
            slots += loan.slots_from(first)[: end - first]
            positions += range(first * size, end * size, size)
            tokens.append(request.tokens[first * size : end * size].tobytes())
            request.planned = end * size
        return loans, Transfer(
            pack(pages), pack(slots), pack(positions), b"".join(tokens), pack(window_pages)
        )

    def commit(self, loan: Loan, bad_pages: set[int]) -> bool:
        """Returns whether its pages arrived intact."""
        request = loan.request
        request.computed = loan.indices.stop * self._page_size
        bad = next((at for at in loan.indices if request.lease.pages[at] in bad_pages), None)
        if bad is None:
            self.loaded_pages += len(loan.indices)
            self._count_hit(loan)
        else:
            log.warning("a page from the host tier failed its checksum, and is computed again")
            self.discredit(request, bad)
            request.shuns_tiers = True
        self._link.end_copy(loan.ticket, Release(loan.ticket))
        return bad is None

    def abandon(self, loans: list[Loan]) -> None:
        """Their executor is dying, and may still be reading the slots."""
        self._abandoned += loans

    def fenced(self) -> None:
        while self._abandoned:
            ticket = self._abandoned.pop().ticket
            self._link.end_copy(ticket, Release(ticket))

    def discredit(self, request: Request, first: int = 0) -> None:
        """All its pages from that index on, whether or not the device has them."""
        if self._link.up:
            chain = chain_of(request.submit.salt, request.tokens.tobytes(), self._page_size)
            self._link.discredit(page.key for page in chain[first:])

    def _take(self, request: Request) -> Loan:
        request.loadable = 0
        return self._by_ticket.pop(self._loans.pop(request).ticket)

    def _count_hit(self, loan: Loan) -> None:
        request, size = loan.request, self._page_size
        if not loan.counts_as_hit or loan.found is None:
            return
        fetched = set(unpack(loan.found.fetched))
        for index in loan.indices:
            tokens = min(size, max(0, request.prompt_length - index * size))
            request.cached_tokens += tokens
            if index in fetched:
                request.storage_tokens += tokens
            else:
                request.host_tokens += tokens
