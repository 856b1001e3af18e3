"""Who has a row and pages, who waits for them, and who must give them up."""

from operator import attrgetter

from bulkhead.actors.scheduler.pages import Node, Pages
from bulkhead.actors.scheduler.queue import Queue
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.messages.config import Config
from bulkhead.messages.requests import Load

TWIN_TOKENS = 64
"""A request waits for another's prefill if that will put this much more of it in the cache."""

MATCHED_PAGES_PER_STEP = 16384
"""A cached prefix costs the device nothing, but walking it holds up the other streams."""


class Seating:
    def __init__(self, config: Config) -> None:
        self._limits = config.limits
        self.now = 0.0
        """The time of the event being handled."""
        self.pages = Pages(0, config.limits.page_size, caching=config.scheduler.prefix_cache)
        self.seated: dict[Request, None] = {}
        """All that have a row, oldest first."""
        self.queue = Queue(config.scheduler.policy)
        self._free_rows = list(reversed(range(config.limits.rows)))
        self._preemptions = 0
        self._blocked_rank: float | None = None
        """That of the first in line, if it got no seat and nothing has changed since."""

    def open_pool(self, tokens: int) -> None:
        limits = self._limits
        self.pages = Pages(limits.pages_for(tokens), limits.page_size, caching=self.pages.caching)

    def load(self) -> Load:
        pages, running = self.pages, len(self.seated)
        return Load(
            running=running,
            waiting=len(self.queue),
            seats=self._limits.rows if self._blocked_rank is None else running,
            total_pages=pages.total,
            free_pages=pages.free,
            cached_pages=pages.cached,
            used_pages=pages.total - pages.free - pages.cached,
            evicted_pages=pages.evicted,
            preemptions=self._preemptions,
        )

    def ranked(self) -> list[Request]:
        """The seated, best first, and the oldest first among equals."""
        return sorted(self.seated, key=attrgetter("rank"), reverse=True)

    def add(self, request: Request) -> None:
        self.queue.add(request, self.now)
        if self._blocked_rank is not None and request.rank > self._blocked_rank:
            self._blocked_rank = None

    def end(self, request: Request) -> None:
        if request.phase is Phase.WAITING:
            self.queue.remove(request)
            self._blocked_rank = None
        request.phase = Phase.ENDED
        self.settle(request)

    def admit(self) -> None:
        """Seats those next in line, as far as the next step can begin their prefill."""
        if self.queue.favour_the_starved(self.now):
            self._blocked_rank = None
        blocked = self._blocked_rank
        if not self.queue or (blocked is not None and all(e.rank >= blocked for e in self.seated)):
            return
        self._blocked_rank = None
        prefilling = [each for each in self.seated if each.computed < len(each.tokens) - 1]
        candidates = self.queue.candidates(lambda each: len(self._match(each)))
        matched_pages = 0
        for place, request in enumerate(candidates):
            ahead = [e for e in prefilling if e.rank >= request.rank and e.phase is Phase.RUNNING]
            debt = sum(each.owed for each in ahead if each.owed > 1 and each.can_run)
            if debt >= self._limits.prefill_tokens or matched_pages > MATCHED_PAGES_PER_STEP:
                return
            matched_pages += len(prefix := self._match(request))
            if self._has_twin(request, prefix, ahead):
                continue
            # A spare page for each running request keeps a newcomer from being preempted at once.
            while not self._seat(request, prefix, spare=len(self.seated)):
                if not self._make_room(candidates[place:]):
                    self._blocked_rank = request.rank if self.seated else None
                    return
                prefix = self._match(request)
            prefilling.append(request)

    def find_pages(self, request: Request, length: int) -> bool:
        """Preempts the last in rank if need be, which may be this request."""
        while not self.pages.grow(request.lease, self._limits.pages_for(length)):
            if any(other.phase is not Phase.RUNNING for other in self.seated):
                return False  # its pages are on their way back
            self._preempt(victim := self.ranked()[-1])
            if victim is request:
                return False
        return True

    def insist_on(self, request: Request) -> None:
        """Gives it a row and pages at the cost of any others. No step may be in flight."""
        while not self._fit(request):
            self._preempt(next(each for each in reversed(self.ranked()) if each is not request))

    def settle(self, request: Request) -> None:
        """Takes back the row and pages of a request that is leaving, once no step has them."""
        leaving = request in self.seated and request.phase is not Phase.RUNNING
        if not leaving or request.computed < request.planned:
            return
        del self.seated[request]
        self._free_rows.append(request.row)
        self.pages.release(request.lease)
        self._blocked_rank = None
        request.lose_row()
        if request.phase is not Phase.ENDED:
            request.phase = Phase.WAITING
            self.queue.add(request, self.now, front=True)

    def forget_pages(self, bad_pages: set[int]) -> int:
        """Has requests recompute from their first bad page. Returns how many tokens that is."""
        recomputed = 0
        for request in self.seated:
            lease = request.lease
            index = next((at for at, page in enumerate(lease.pages) if page in bad_pages), None)
            if index is None:
                continue
            if index < len(lease.nodes):
                self.pages.discard(lease.nodes[index])
            self.pages.release(lease, keep=index)
            kept = index * self._limits.page_size
            recomputed += request.computed - kept
            request.computed = request.planned = kept
        return recomputed

    def _make_room(self, unseated: list[Request]) -> bool:
        """Has one request of lower rank leave for each. Returns whether one has left already."""
        staying = [each for each in self.ranked() if each.phase is Phase.RUNNING]
        for request in unseated[len(self.seated) - len(staying) :]:
            if not staying or staying[-1].rank >= request.rank:
                break
            self._preempt(victim := staying.pop())
            if victim.phase is Phase.WAITING:
                return True
        return False

    def _match(self, request: Request) -> list[Node]:
        return self.pages.match(request.tokens, request.reusable_tokens)

    def _fit(self, request: Request) -> bool:
        if request.phase is Phase.WAITING:
            return self._seat(request, self._match(request), spare=0)
        return self.pages.grow(request.lease, self._limits.pages_for(len(request.tokens)))

    def _preempt(self, request: Request) -> None:
        self._preemptions += 1
        request.preemptions += 1
        request.phase = Phase.YIELDING
        self.settle(request)

    def _seat(self, request: Request, prefix: list[Node], spare: int) -> bool:
        """Gives a waiting request a row and pages for all its tokens, if there are enough."""
        count = self._limits.pages_for(len(request.tokens))
        if not self._free_rows or (lease := self.pages.lease(prefix, count, spare)) is None:
            return False
        self.queue.serve(request, self.now)
        self.seated[request] = None
        request.phase, request.row, request.lease = Phase.RUNNING, self._free_rows.pop(), lease
        request.computed = request.planned = len(prefix) * self._limits.page_size
        request.planned_at = self.now
        if request.queued_s is None:
            request.queued_s = self.now - request.arrived
            request.cached_tokens = min(request.computed, request.prompt_length)
        return True

    def _has_twin(self, request: Request, prefix: list[Node], prefilling: list[Request]) -> bool:
        end = (len(prefix) + self._limits.pages_for(TWIN_TOKENS)) * self._limits.page_size
        if not self.pages.caching or end > request.reusable_tokens:
            return False
        return any(
            other.computed < end <= len(other.tokens)
            and other.tokens[end - 1] == request.tokens[end - 1]
            and other.tokens[:end] == request.tokens[:end]
            for other in prefilling
        )
