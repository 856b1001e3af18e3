"""Rows, pages and steps: who runs next, and what a finished step means.

A request owes some tokens and a step pays part of the debt. That one rule is prefill, chunking, a
prefix hit and decode. Planning needs only counts, so it runs ahead of the results.
"""

from collections import deque

import attrs

from bulkhead.actors.scheduler.pages import Node, Pages
from bulkhead.actors.scheduler.queue import Queue
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.config import Config
from bulkhead.messages.faults import BatchShape
from bulkhead.messages.requests import Load, Output
from bulkhead.messages.steps import NOT_FINITE, Admission, Step, StepFinished

TWIN_TOKENS = 64
"""A request waits for another's prefill if that will put this much more of it in the cache."""


@attrs.define
class Flight:
    """A step that has been sent and not yet reported."""

    number: int
    parts: list[tuple[Request, int, int]]
    """Each request, with where it starts and how many tokens it computes."""
    displaced_pages: list[int] = attrs.field(factory=list)
    """No lease has them any more, but this step may read them."""

    @property
    def shape(self) -> BatchShape:
        counts = [count for _, _, count in self.parts]
        longest = max(start + count for _, start, count in self.parts)
        return BatchShape(len(counts), counts.count(1), sum(counts), longest)


@attrs.frozen
class Commit:
    flight: Flight
    outputs: list[Output]
    retried: list[Request]
    failed: list[Request]
    """These two had logits that were not finite."""


class Planner:
    def __init__(self, config: Config) -> None:
        self._limits = config.limits
        self.pages = Pages(0, config.limits.page_size, caching=config.scheduler.prefix_cache)
        self.flights: deque[Flight] = deque()
        self.seated: dict[Request, None] = {}
        """All that have a row, oldest first."""
        self._queue = Queue(config.scheduler.policy)
        self._free_rows = list(reversed(range(config.limits.rows)))
        self._steps = 0
        self._pool_full = False
        """The next request in line did not fit, and nothing has changed since."""

    def open_pool(self, tokens: int) -> None:
        limits = self._limits
        self.pages = Pages(limits.pages_for(tokens), limits.page_size, caching=self.pages.caching)

    def load(self) -> Load:
        pages, running = self.pages, len(self.seated)
        seats = running if self._pool_full else self._limits.rows
        used = pages.total - pages.free - pages.cached
        return Load(running, len(self._queue), seats, pages.total, pages.free, pages.cached, used)

    def add(self, request: Request) -> None:
        self._queue.add(request)

    def end(self, request: Request) -> None:
        if request.phase is Phase.WAITING:
            self._queue.remove(request)
            self._pool_full = False
        request.phase = Phase.ENDED
        self._settle(request)

    def plan(self, *, prefill: bool, admit: bool) -> Step | None:
        """The next step, from the seated requests and, with `admit`, from the queue."""
        budget_tokens = self._limits.prefill_tokens if prefill else 0
        decodes, prefills = [], []
        for request in list(self.seated):
            owed = request.owed if request.phase is Phase.RUNNING else 0
            take = 1 if owed == 1 else min(owed, budget_tokens)
            if take == 0:
                continue
            if not self._find_pages(request, request.planned + take):
                admit = False
            elif take == 1:
                decodes.append((request, 1))
            else:
                prefills.append((request, take))
                budget_tokens -= take
        if admit:
            prefills += self._admit(budget_tokens)
        return self._dispatch(decodes + prefills) if decodes or prefills else None

    def plan_alone(self, request: Request) -> Step:
        """A step for this request only. Others give up their rows and pages if it needs them."""
        assert not self.flights
        while not self._fit(request):
            self._preempt(next(each for each in reversed(self.seated) if each is not request))
        return self._dispatch([(request, min(request.owed, self._limits.prefill_tokens))])

    def commit(self, result: StepFinished) -> Commit:
        flight = self.flights.popleft()
        assert flight.number == result.number, "steps finish in the order they were sent"
        self.pages.release_displaced(flight.displaced_pages)
        commit = Commit(flight, [], [], [])
        for (request, _, count), token in zip(flight.parts, unpack(result.tokens), strict=True):
            request.computed += count
            if request.phase is Phase.RUNNING or request.phase is Phase.YIELDING:
                if token == NOT_FINITE:
                    self._taint(request, commit)
                else:
                    self._progress(request, token, commit)
            if request.phase is not Phase.RUNNING:
                self._settle(request)
        return commit

    def abandon_flights(self) -> None:
        """The executor is gone. Each request keeps its pages and what was reported of them."""
        while self.flights:
            self.pages.release_displaced(self.flights.pop().displaced_pages)
        for request in reversed(list(self.seated)):
            request.planned, request.pages_sent = request.computed, None
            self._settle(request)

    def forget_pages(self, bad_pages: set[int]) -> int:
        """Has requests recompute from their first bad page. Returns how many tokens that is."""
        assert not self.flights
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

    def _find_pages(self, request: Request, length: int) -> bool:
        """Preempts the youngest request if need be, which may be this one."""
        while not self.pages.grow(request.lease, self._limits.pages_for(length)):
            if any(other.phase is not Phase.RUNNING for other in self.seated):
                return False  # its pages are on their way back
            self._preempt(victim := next(reversed(self.seated)))
            if victim is request:
                return False
        return True

    def _fit(self, request: Request) -> bool:
        if request.phase is Phase.WAITING:
            return self._seat(request, self.pages.match(request.tokens), spare=0)
        return self.pages.grow(request.lease, self._limits.pages_for(len(request.tokens)))

    def _preempt(self, request: Request) -> None:
        request.phase = Phase.YIELDING
        self._settle(request)

    def _seat(self, request: Request, prefix: list[Node], spare: int) -> bool:
        """Gives a waiting request a row and pages for all its tokens, if there are enough."""
        count = self._limits.pages_for(len(request.tokens))
        if not self._free_rows or (lease := self.pages.lease(prefix, count, spare)) is None:
            return False
        self._queue.remove(request)
        self.seated[request] = None
        request.phase, request.row, request.lease = Phase.RUNNING, self._free_rows.pop(), lease
        request.computed = request.planned = len(prefix) * self._limits.page_size
        if request.cached_tokens is None:
            request.cached_tokens = min(request.computed, request.prompt_length)
        return True

    def _admit(self, budget_tokens: int) -> list[tuple[Request, int]]:
        admitted: list[tuple[Request, int]] = []
        if self._pool_full or not (self._queue and self._free_rows and budget_tokens):
            return admitted
        prefilling = [each for each in self.seated if each.computed < len(each.tokens) - 1]
        for request in self._queue.candidates(lambda each: len(self.pages.match(each.tokens))):
            prefix = self.pages.match(request.tokens)
            if self._has_twin(request, prefix, prefilling):
                break
            # A spare page for each running request keeps a newcomer from being preempted at once.
            if not self._seat(request, prefix, spare=len(self.seated)):
                self._pool_full = bool(self.seated)
                break
            prefilling.append(request)
            admitted.append((request, take := min(request.owed, budget_tokens)))
            budget_tokens -= take
            if not (self._free_rows and budget_tokens):
                break
        return admitted

    def _has_twin(self, request: Request, prefix: list[Node], prefilling: list[Request]) -> bool:
        end = (len(prefix) + self._limits.pages_for(TWIN_TOKENS)) * self._limits.page_size
        if not self.pages.caching or end >= len(request.tokens):
            return False
        return any(
            other.computed < end <= len(other.tokens)
            and other.tokens[end - 1] == request.tokens[end - 1]
            and other.tokens[:end] == request.tokens[:end]
            for other in prefilling
        )

    def _dispatch(self, batch: list[tuple[Request, int]]) -> Step:
        admissions, page_edits, parts = [], [], []
        for request, count in batch:
            pages = request.lease.pages
            if request.pages_sent is None:
                admissions.append(
                    Admission(
                        request.row,
                        request.tokens.tobytes(),
                        request.prompt_length,
                        request.computed,
                        pack(pages),
                        request.submit.sampling,
                    )
                )
            else:
                for index in range(request.pages_sent, len(pages)):
                    page_edits += [request.row, index, pages[index]]
            request.pages_sent = len(pages)
            parts.append((request, request.planned, count))
            request.planned += count
        self._steps += 1
        self.flights.append(Flight(self._steps, parts))
        rows, counts = pack([each.row for each, _ in batch]), pack([count for _, count in batch])
        return Step(self._steps, admissions, pack(page_edits), rows, counts)

    def _progress(self, request: Request, token: int, commit: Commit) -> None:
        if displaced := self.pages.publish(request.lease, request.tokens, request.computed):
            request.pages_sent = min(request.pages_sent or 0, *displaced)
            if self.flights:
                self.flights[-1].displaced_pages += displaced.values()
            else:
                self.pages.release_displaced(displaced.values())
        if request.computed == len(request.tokens):
            commit.outputs.append(output := request.accept(token))
            if output.finish is not None:
                request.phase = Phase.ENDED
        else:
            request.furthest_chunk = max(request.furthest_chunk, request.computed)

    def _taint(self, request: Request, commit: Commit) -> None:
        """Any of its pages may be the cause, so none of them stays cached."""
        if request.lease.nodes:
            self.pages.discard(request.lease.nodes[0])
        if request.tainted_at == len(request.tokens):
            request.phase = Phase.ENDED
            commit.failed.append(request)
            commit.outputs.append(
                request.failure("the model's logits were not finite, even from recomputed KV")
            )
        else:
            request.phase, request.tainted_at = Phase.TAINTED, len(request.tokens)
            commit.retried.append(request)

    def _settle(self, request: Request) -> None:
        """Takes back the row and pages of a request that is leaving, once no step has them."""
        leaving = request in self.seated and request.phase is not Phase.RUNNING
        if not leaving or request.computed < request.planned:
            return
        del self.seated[request]
        self._free_rows.append(request.row)
        self.pages.release(request.lease)
        self._pool_full = False
        if request.phase is not Phase.ENDED:
            request.phase, request.pages_sent = Phase.WAITING, None
            self._queue.add(request, front=True)
