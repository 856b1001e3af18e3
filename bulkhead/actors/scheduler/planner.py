"""Steps: what the next one holds, and what a finished one means.

A request owes some tokens and a step pays part of the debt. That one rule is prefill, chunking, a
prefix hit and decode. Planning needs only counts, so it runs ahead of the results.
"""

from collections import deque

import attrs

from bulkhead.actors.scheduler.loads import Loan
from bulkhead.actors.scheduler.queue import STARVATION_S
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.actors.scheduler.seating import Seating
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.config import Limits
from bulkhead.messages.faults import BatchShape
from bulkhead.messages.requests import Output, Scores
from bulkhead.messages.steps import DRAWN, NOT_FINITE, Step, StepFinished
from bulkhead.messages.tiers import Occasion

LOAD_BUDGETS = 4
"""Once a step loads this many times its prompt tokens, it takes no more: its decodes wait too."""


@attrs.define
class Flight:
    """A step that has been sent and not yet reported."""

    number: int
    parts: list[tuple[Request, int, int]]
    """Each request, with where it starts and how many tokens it computes."""
    tokens: int
    loans: list[Loan]
    displaced_pages: list[int] = attrs.field(factory=list)
    """No lease has them any more, but this step may read them."""

    @property
    def shape(self) -> BatchShape:
        counts = [count for _, _, count in self.parts]
        longest = max(start + count for _, start, count in self.parts)
        return BatchShape(len(counts), counts.count(1), self.tokens, longest)


@attrs.frozen
class Commit:
    flight: Flight
    outputs: list[Output]
    retried: list[Request]
    failed: list[Request]
    """These two had logits that were not finite."""


class Planner:
    def __init__(self, limits: Limits, seating: Seating) -> None:
        self._limits, self._seating = limits, seating
        self.flights: deque[Flight] = deque()
        self._steps = 0

    @property
    def full(self) -> bool:
        """Two long steps hide the scheduler's round trip. A third would only delay newcomers."""
        flights, limits = self.flights, self._limits
        if len(flights) >= limits.steps_in_flight:
            return True
        return (
            len(flights) >= 2 and sum(flight.tokens for flight in flights) >= limits.prefill_tokens
        )

    def plan(self, *, prefill: bool) -> Step | None:
        budget_tokens = self._limits.prefill_tokens if prefill else 0
        ranked, long_ago = self._seating.ranked(), self._seating.now - STARVATION_S
        # Higher priorities may use the whole budget for a while, but not for ever.
        outranked = (e for e in ranked if e.planned_at < long_ago and e.rank < ranked[0].rank)
        starved = next((each for each in outranked if each.can_run and each.owed > 1), None)
        set_aside = min(starved.owed, (budget_tokens + 1) // 2) if starved else 0
        budget_tokens -= set_aside
        load_budget_tokens = LOAD_BUDGETS * self._limits.prefill_tokens if prefill else 0
        decodes, prefills = [], []
        for request in ranked:
            if request is starved:
                budget_tokens += set_aside
            owed = request.owed if request.can_run else 0
            take = 1 if owed == 1 else min(owed, budget_tokens)
            if request.loadable and load_budget_tokens <= 0:
                continue
            if take == 0 or not self._seating.find_pages(request, take):
                continue
            load_budget_tokens -= request.loadable
            if take == 1:
                decodes.append((request, 1))
            else:
                prefills.append((request, take))
                budget_tokens -= take
        return self._dispatch(decodes + prefills) if decodes or prefills else None

    def plan_alone(self, request: Request) -> Step | None:
        assert not self.flights
        seating = self._seating
        if seating.pages.lent:
            return None
        seating.insist_on(request)
        seating.loads.forget(request)  # or a fault of the tiers would convict it
        take = min(request.owed, self._limits.prefill_tokens)
        ready = request.can_run and seating.find_pages(request, take)
        return self._dispatch([(request, take)]) if ready else None

    def commit(self, result: StepFinished) -> Commit:
        flight = self.flights.popleft()
        assert flight.number == result.number, "steps finish in the order they were sent"
        self._seating.pages.release_displaced(flight.displaced_pages)
        self._commit_loads(flight, result)
        commit = Commit(flight, [], [], [])
        scored = {(each.index, each.position): each.scores for each in result.scored}
        results = zip(flight.parts, unpack(result.tokens), strict=True)
        for index, ((request, start, count), token) in enumerate(results):
            request.computed = start + count
            if request.phase is not Phase.RUNNING and request.phase is not Phase.YIELDING:
                pass
            elif token == NOT_FINITE:
                self._taint(request, commit)
            elif index in result.grammar_failures:
                error = result.grammar_failures[index]
                commit.outputs.append(request.grammar_failure(error, "stuck"))
                request.phase = Phase.ENDED
            else:
                if request.score_from and (scores := scored.get((index, request.score_from))):
                    request.keep_prompt_scores(scores)
                self._progress(request, token, scored.get((index, DRAWN)), commit)
            if request.phase is not Phase.RUNNING:
                self._seating.settle(request)
        return commit

    def abandon_flights(self) -> None:
        """The executor is gone. Each request keeps its pages and what was reported of them."""
        pages = self._seating.pages
        while self.flights:
            flight = self.flights.pop()
            pages.release_displaced(flight.displaced_pages)
            self._seating.loads.abandon(flight.loans)
        for request in reversed(list(self._seating.seated)):
            request.planned = request.computed
            if pages.windows:
                pages.windows.release(request.lease, self._limits.pages_for(request.computed))
            request.lose_row()
            self._seating.settle(request)

    def _dispatch(self, batch: list[tuple[Request, int]]) -> Step:
        loans, load = self._seating.loads.dispatch([request for request, _ in batch])
        admissions, page_edits, window_edits, parts = [], [], [], []
        for request, count in batch:
            pages, window_pages = request.lease.pages, request.lease.window_pages
            if request.pages_sent is None:
                admissions.append(request.admission())
            else:
                for index in range(request.pages_sent, len(pages)):
                    page_edits += [request.row, index, pages[index]]
                for index in range(request.window_pages_sent, len(window_pages)):
                    window_edits += [request.row, index, window_pages[index]]
            request.pages_sent, request.window_pages_sent = len(pages), len(window_pages)
            parts.append((request, request.planned, count))
            request.planned += count
            request.planned_at = self._seating.now
        self._steps += 1
        self.flights.append(Flight(self._steps, parts, sum(count for _, count in batch), loans))
        rows, counts = pack([each.row for each, _ in batch]), pack([count for _, count in batch])
        return Step(
            self._steps, admissions, pack(page_edits), rows, counts, load, pack(window_edits)
        )

    def _commit_loads(self, flight: Flight, result: StepFinished) -> None:
        loads = self._seating.loads
        loads.load_s += result.load_s
        for loan in flight.loans:
            intact = loads.commit(loan, set(unpack(result.bad_pages)))
            if not intact and loan.request.phase is not Phase.ENDED:
                loan.request.phase = Phase.TAINTED

    def _progress(
        self, request: Request, token: int, scores: Scores | None, commit: Commit
    ) -> None:
        seating, pages, lease = self._seating, self._seating.pages, request.lease
        published = len(lease.nodes)
        if displaced := pages.publish(lease, request.tokens, request.computed):
            request.pages_sent = min(request.pages_sent or 0, *displaced)
            if self.flights:
                self.flights[-1].displaced_pages += displaced.values()
            else:
                pages.release_displaced(displaced.values())
        if nodes := lease.nodes[published:]:
            seating.offloads.note(Occasion.COMPUTED, nodes)
            seating.offloads.note(Occasion.REUSED, (each for each in nodes if each.holders > 1))
        if pages.windows:
            pages.windows.slide(lease, request.computed)
        if request.computed == len(request.tokens):
            if request.tainted_at == request.computed:  # so the fault lay in its KV, not in it
                seating.loads.discredit(request)
            commit.outputs.append(output := request.accept(token, scores))
            if output.finish is not None:
                request.phase = Phase.ENDED
        else:
            request.furthest_chunk = max(request.furthest_chunk, request.computed)

    def _taint(self, request: Request, commit: Commit) -> None:
        """Any of its pages may be the cause, so none of them stays cached."""
        if request.lease.nodes:
            self._seating.pages.discard(request.lease.nodes[0])
        if request.tainted_at == len(request.tokens):
            request.phase = Phase.ENDED
            commit.failed.append(request)
            commit.outputs.append(
                request.failure("the model's logits were not finite, even from recomputed KV")
            )
        else:
            request.phase, request.tainted_at = Phase.TAINTED, len(request.tokens)
            request.shuns_tiers = True
            commit.retried.append(request)
