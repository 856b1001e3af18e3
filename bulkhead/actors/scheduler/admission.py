"""Decides which requests have a row and pages, which wait for them, and which are preempted."""

import math
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter

from bulkhead.actors.scheduler.adapters import SlotAllocator
from bulkhead.actors.scheduler.cache.group import BranchPoints
from bulkhead.actors.scheduler.cache.hicache import HiCache
from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.cache.radix_cache import TreeNode
from bulkhead.actors.scheduler.history import FormerReaders
from bulkhead.actors.scheduler.queue import WaitingQueue
from bulkhead.actors.scheduler.released import ReleasedPages
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.messages.config import Config
from bulkhead.messages.tiers import WriteTrigger

SHARED_PREFILL_TOKENS = 64
"""A request waits for another's prefill if that will cache this many more of its tokens."""

MATCHED_PAGES_PER_STEP = 16384
"""A cached prefix costs the device nothing, but matching or hashing it delays every request."""


def _prompt_tokens_left(request: Request) -> int:
    left = request.num_tokens_to_schedule
    return left if left > 1 and request.can_run else 0


class AdmissionControl:
    def __init__(
        self, config: Config, cache: KVCacheManager, hicache: HiCache, events: Counter[str]
    ) -> None:
        self._limits, self._cache, self._hicache = config.limits, cache, hicache
        self._events, self._pools = events, config.model.pooling is not None
        self.running: dict[Request, None] = {}
        """Every request that has a row, oldest first."""
        self.waiting = WaitingQueue(config.scheduler.policy)
        self.needs_grammar: dict[Request, None] = {}
        """The running requests for which the executor must be asked for a matcher or a mask."""
        self.slots = SlotAllocator(config.lora.slots if config.lora else 0)
        self.former_readers = FormerReaders(enabled=bool(config.scheduler.scrub_share))
        self.released = ReleasedPages(config, cache, events)
        self.set_rows(config.limits.max_running_requests)
        self._blocked_priority: float | None = None
        """The priority of the first waiting request, if it did not fit and nothing has changed."""

    def set_rows(self, rows: int) -> None:
        """Sets how many requests may run. None may be running."""
        self.max_rows, self._free_rows = rows, list(reversed(range(rows)))

    @property
    def max_running(self) -> int:
        blocked = self._blocked_priority is not None
        return len(self.running) if blocked else self.max_rows

    def by_priority(self) -> list[Request]:
        """The running requests, highest priority first, and the oldest first among equals."""
        return sorted(self.running, key=attrgetter("priority"), reverse=True)

    def add(self, request: Request, now: float) -> None:
        self.waiting.add(request, now)
        self._hicache.loads.on_queued(request)
        if self._blocked_priority is not None and request.priority > self._blocked_priority:
            self._blocked_priority = None

    def end(self, request: Request, now: float) -> None:
        if request.phase is Phase.WAITING:
            self.waiting.remove(request)
            self._hicache.loads.forget(request)
            self._blocked_priority = None
        request.phase = Phase.ENDED
        self.release_if_idle(request, now)

    def admit(self, now: float) -> None:
        """Admits waiting requests in order, as long as the next step can begin their prefill."""
        if self.waiting.boost_starved(now):
            self._blocked_priority = None
        blocked, loads = self._blocked_priority, self._hicache.loads
        if not self.waiting or (blocked is not None and self._lowest_priority() >= blocked):
            return
        self._blocked_priority = None
        prefilling = [r for r in self.running if r.num_computed_tokens < len(r.tokens) - 1]
        # Inputs to embed are often so short that the usual number of candidates makes a small step.
        rows = len(self._free_rows) if self._pools else 0
        candidates = self.waiting.candidates(self._prefix_lengths, rows)
        matched_pages, lookup_pending = 0, False
        counted_for: float | None = None  # the priority for which `ahead` and `backlog` hold
        for request in self.slots.admissible(candidates):
            if (priority := request.priority) != counted_for:
                ahead = [
                    r for r in prefilling if r.priority >= priority and r.phase is Phase.RUNNING
                ]
                backlog, counted_for = sum(map(_prompt_tokens_left, ahead)), priority
            if backlog >= self._limits.prefill_tokens or matched_pages > MATCHED_PAGES_PER_STEP:
                return
            matched_pages += len(prefix := request.cached_prefix(self._cache))
            if self._shares_prefill(request, prefix, ahead):
                self._events["wait for a shared prefill"] += 1
                continue
            asked_before = loads.asked_pages
            if loads.look_up(request, len(prefix)):
                matched_pages += loads.asked_pages - asked_before
                lookup_pending = True
                continue
            wanted = self._limits.pages_for(len(request.tokens)) - len(prefix)
            if self._free_rows and self._hicache.offloads.blocks_eviction(wanted, prefix):
                return
            # A spare page for each running request keeps a new one from being preempted at once.
            while not self._try_admit(request, prefix, len(self.running), now):
                if self._free_rows and self._cache.awaits_copies:
                    return
                if self._free_rows and self._reclaim_draft_pages():
                    continue
                behind = self.slots.admissible(candidates[candidates.index(request) :])
                if not self._preempt_for(list(behind), now):
                    if self.running and not lookup_pending:
                        self._blocked_priority = priority
                    return
                prefix = request.cached_prefix(self._cache)
            # Only lower priorities were preempted for it, and those are not ahead.
            prefilling.append(request)
            ahead.append(request)
            backlog += _prompt_tokens_left(request)

    def allocate(self, request: Request, count: int, now: float, *, may_preempt: bool) -> bool:
        """Allocates pages for a running request's next `count` tokens.

        If need be it preempts the request with the lowest priority, which may be this one.
        """
        cache, start = self._cache, request.num_scheduled_tokens + request.num_tokens_to_load
        needed = self._limits.pages_for(end := start + count)
        while not cache.grow_primary(request.pages, needed):
            if cache.awaits_copies or any(r.phase is not Phase.RUNNING for r in self.running):
                return False  # pages are about to be released
            if not may_preempt:
                return False
            if self._reclaim_draft_pages():
                continue
            self._preempt(victim := self.by_priority()[-1], now)
            if victim is request:
                return False
        if not cache.secondary:
            return True
        if cache.grow_secondary(request.pages, start, end, stepwise=count == 1) < end:
            self._events["secondary group is full"] += 1
            self.trim(request, request.num_scheduled_tokens)
            return False
        return True

    def allocate_draft(self, request: Request, count: int) -> int:
        """Returns how many of `count` tokens get pages, given that the first one has its page.

        Drafts leave a page for each running request. They evict only to make room for tokens that
        the request may yet produce, as plain decodes would.
        """
        limits, cache, start = self._limits, self._cache, request.num_scheduled_tokens
        end = min(start + count, limits.context_length)
        needed, held = limits.pages_for(end), len(request.pages.tables[0].pages)
        if needed > held:
            useful = limits.pages_for(request.final_length - 1)
            useful = max(useful, held + cache.num_before_eviction)
            needed = max(held, min(needed, useful, held + cache.num_available - len(self.running)))
            cache.grow_primary(request.pages, needed)
        end = wanted = min(end, needed * limits.page_size)
        if cache.secondary:
            end = cache.grow_secondary(request.pages, start, end, stepwise=True)
        if end < wanted:
            self.trim(request, end)
        if end - start == 1:
            self._events["no room for a draft"] += 1
        return end - start

    def trim(self, request: Request, tokens: int) -> None:
        """Takes back the recurrent state that was allocated for positions from `tokens` on."""
        if self._cache.trim_secondary(request.pages, tokens):
            request.allocated_until = 0

    def force_admit(self, request: Request, now: float) -> None:
        """Gives a request a row and pages at any others' cost. No step or copy may be in flight."""
        self._events["suspect was waiting"] += request not in self.running
        while not self._try_fit(request, now):
            self._preempt(next(r for r in reversed(self.by_priority()) if r is not request), now)

    def release_if_idle(self, request: Request, now: float) -> None:
        """Takes back the row and pages of a request that has stopped, once no step uses them."""
        stopped = request in self.running and request.phase is not Phase.RUNNING
        if not stopped or request.num_computed_tokens < request.num_scheduled_tokens:
            return
        if request.phase is Phase.REWINDING:
            request.phase = Phase.RUNNING
            self.rewind(request, len(request.tokens) - 1)
            return
        del self.running[request]
        self.needs_grammar.pop(request, None)
        self._free_rows.append(request.row)
        self.slots.release(request)
        self.former_readers.add(request.submit.name, request.pages.nodes)
        self.released.add_all(request)
        self._cache.release(request.pages)
        self._hicache.loads.forget(request)
        self._blocked_priority = None
        request.reset_row()
        if request.phase is not Phase.ENDED:
            request.phase = Phase.WAITING
            self.waiting.add(request, now, front=True)

    def rewind(self, request: Request, computed: int) -> None:
        """Has a request sent to the executor again, in the same row, to go on from `computed`."""
        request.num_computed_tokens = request.num_scheduled_tokens = computed
        self._cache.release_secondary(request.pages, self._limits.pages_for(computed))
        self.trim(request, computed)
        request.reset_row()
        self.ask_for_grammar(request)

    def ask_for_grammar(self, request: Request) -> None:
        if request.submit.sampling.grammar:
            self.needs_grammar[request] = None

    def drop_bad_pages(self, bad_pages: set[int]) -> int:
        """Has requests recompute from their first bad page. Returns how many tokens that is."""
        recomputed = 0
        for request in self.running:
            pages = request.pages
            index = next((at for at, page in enumerate(pages.primary) if page in bad_pages), None)
            if index is None:
                continue
            self._hicache.invalidate(pages.nodes[index : index + 1])
            self._cache.release(pages, keep := self._cache.restart_point(pages, index))
            self._hicache.loads.forget(request)
            kept = keep * self._limits.page_size
            recomputed += request.num_computed_tokens - kept
            request.num_computed_tokens = request.num_scheduled_tokens = kept
        return recomputed

    def recompute(self, requests: Iterable[Request], now: float) -> int:
        """Drops what the requests have in flight, and requeues them. Returns the tokens lost."""
        lost = 0
        for request in requests:
            if request.phase in (Phase.RUNNING, Phase.PREEMPTED, Phase.REWINDING):
                kept = sum(node.parent is not None for node in request.pages.nodes)
                lost += request.num_computed_tokens - kept * self._limits.page_size
                request.phase = Phase.RECOMPUTE
                self.release_if_idle(request, now)
        return lost

    def _preempt_for(self, candidates: list[Request], now: float) -> bool:
        """Preempts a lower-priority request for each candidate. Returns whether a row is free."""
        staying = [request for request in self.by_priority() if request.phase is Phase.RUNNING]
        leaving = len(self.running) - len(staying)
        # A suspect would take its row back at once, and begin to wait for its grammar again.
        staying = [r for r in staying if not (r.is_suspect and r.awaits_grammar)]
        for request in candidates[leaving:]:
            if not staying or staying[-1].priority >= request.priority:
                break
            self._preempt(victim := staying.pop(), now)
            if victim.phase is Phase.WAITING:
                return True
        return False

    def _preempt(self, request: Request, now: float) -> None:
        self._events["preemption"] += 1
        request.queue.preemptions += 1
        request.phase = Phase.PREEMPTED
        self.release_if_idle(request, now)

    def _reclaim_draft_pages(self) -> bool:
        """Releases the pages that were allocated for rejected drafts. Returns whether any were."""
        free, pages_for = self._cache.pool.free, self._limits.pages_for
        before = len(free)
        for request in self.running:
            keep = pages_for(max(request.num_scheduled_tokens + 1, len(request.tokens)))
            if keep < len(request.pages.primary):
                request.resend_pages(keep)
                self._cache.release(request.pages, keep)
        self._events["draft pages reclaimed"] += len(free) > before
        return len(free) > before

    def _lowest_priority(self) -> float:
        return min(map(attrgetter("priority"), self.running), default=math.inf)

    def _prefix_lengths(self, requests: list[Request]) -> dict[Request, int]:
        """How many pages of each request are cached, for `lpm`.

        Requests beyond the step's work limit keep their last figure until a later step.
        """
        walked = 0
        for request in requests:
            if walked > MATCHED_PAGES_PER_STEP:
                break
            if changed := request.update_match(self._cache):
                request.queue.resumable_pages = len(self._cache.resumable(request.queue.matched))
                walked += changed
        return {request: request.queue.resumable_pages for request in requests}

    def _try_fit(self, request: Request, now: float) -> bool:
        if request.phase is Phase.WAITING:
            return self._try_admit(request, request.cached_prefix(self._cache), 0, now)
        return self._cache.grow_primary(request.pages, self._limits.pages_for(len(request.tokens)))

    def _try_admit(self, request: Request, prefix: list[TreeNode], spare: int, now: float) -> bool:
        """Gives a waiting request a row, and pages for all its tokens, if there are enough."""
        limits, cache, queue = self._limits, self._cache, request.queue
        if not (self._free_rows and self.slots.fits(request)):
            return False
        matched = len(request.match(cache)) if cache.secondary else len(prefix)
        count = limits.pages_for(len(request.tokens))
        if (pages := cache.allocate(prefix, count, spare, request.submit.cache_key)) is None:
            return False
        pages.branch_points = BranchPoints(matched, (request.prompt_length - 1) // limits.page_size)
        self.waiting.on_admitted(request, now)
        queue.matched, queue.resumable_pages = [], 0
        self.running[request] = None
        self.slots.acquire(request)
        self.ask_for_grammar(request)
        request.phase, request.row, request.pages = Phase.RUNNING, self._free_rows.pop(), pages
        request.num_computed_tokens = request.num_scheduled_tokens = len(prefix) * limits.page_size
        request.scheduled_at = now
        self._hicache.loads.on_admitted(request, counts_as_hit=queue.queued_s is None)
        self._hicache.offloads.gather(WriteTrigger.REUSED, prefix)
        if queue.queued_s is None:
            queue.queued_s = now - queue.arrived_at
            request.hits.cached_tokens = min(request.num_computed_tokens, request.prompt_length)
        return True

    def _shares_prefill(
        self, request: Request, prefix: list[TreeNode], prefilling: list[Request]
    ) -> bool:
        """Whether a running prefill is about to cache the request's next tokens."""
        end = (len(prefix) + self._limits.pages_for(SHARED_PREFILL_TOKENS)) * self._limits.page_size
        if not self._cache.caching or end > request.reusable_tokens:
            return False
        key = request.submit.cache_key
        return any(
            other.num_computed_tokens < end <= len(other.tokens)
            and other.tokens[end - 1] == request.tokens[end - 1]
            # Another request's grammar may take long to compile.
            and (other.can_run or other.submit.sampling.grammar == request.submit.sampling.grammar)
            and other.submit.cache_key.page_id(other.tokens, 0, end)
            == key.page_id(request.tokens, 0, end)
            for other in prefilling
        )
