"""A step that has been sent and not yet reported."""

from collections.abc import Iterable, Sequence

import attrs

from bulkhead.actors.scheduler.loads import Loan
from bulkhead.actors.scheduler.request import Request
from bulkhead.messages.faults import BatchShape, LostRequest, LostStep


@attrs.define
class Flight:
    number: int
    requests: list[Request]
    counts: list[int]
    """How many tokens each computes."""
    drafted: int
    decodes: int
    """So many at the front are drafted, and so many are drafted or compute one token."""
    tokens: int
    loans: list[Loan]
    displaced_pages: list[int] = attrs.field(factory=list)
    """No lease has them any more, but this step may read them."""

    @property
    def prompt_tokens(self) -> int:
        return sum(self.counts[self.decodes :])

    @property
    def uniform(self) -> bool:
        """It has only decodes, all of one length, so its time can be compared with another's."""
        alike = self.tokens == self.decodes * max(self.counts)
        return alike and self.decodes == len(self.counts) and not self.loans

    def shape(self, ends: Iterable[int]) -> BatchShape:
        return BatchShape(len(self.counts), self.decodes, self.tokens, max(ends))


def describe(flights: Sequence[Flight], *, in_full: bool) -> list[LostStep]:
    """Each starts where it would if all the drafts before it were accepted."""
    starts: dict[Request, int] = {}
    steps = []
    for flight in reversed(flights):
        ends = [starts.get(each, each.planned) for each in flight.requests]
        lost = []
        for request, count, end in zip(flight.requests, flight.counts, ends, strict=True):
            starts[request] = end - count
            if in_full:
                lost.append(_part(request, end - count, count))
        steps.append(LostStep(flight.number, flight.shape(ends), lost, flight.drafted))
    return steps[::-1]


def _part(request: Request, start: int, count: int) -> LostRequest:
    return LostRequest(
        name=request.submit.name,
        tokens=request.tokens.tolist(),
        prompt_length=request.prompt_length,
        computed=start,
        count=count,
        sampling=request.submit.sampling,
    )
