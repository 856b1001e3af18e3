"""What a call has cost, in tokens and in time."""

from collections.abc import Sequence
from typing import Self

import attrs

from bulkhead.gateway.bodies import Fields
from bulkhead.gateway.orders import Request


@attrs.frozen
class Usage:
    prompt: int
    cached: int
    """Part of `prompt`."""
    output: int
    reasoning: int
    """Part of `output`."""

    @classmethod
    def of(cls, requests: Sequence[Request]) -> Self:
        """A prompt counts once, however many choices it has."""
        firsts = [request for request in requests if request.sampling.choice == 0]
        return cls(
            prompt=sum(first.prompt_tokens for first in firsts),
            cached=sum(first.cached_tokens for first in firsts),
            output=sum(len(request.output) for request in requests),
            reasoning=sum(request.reasoning_tokens for request in requests),
        )


def timings(requests: Sequence[Request]) -> Fields:
    """Of requests that have ended: seconds from their arrival, which is the same for all."""
    arrived = requests[0].arrived_at
    firsts = [r.first_token_at - arrived for r in requests if r.first_token_at is not None]
    return {
        "queue_time": max(request.queued_s for request in requests),
        "first_token_latency": min(firsts, default=None),
        "e2e_latency": max(r.ended_at - arrived for r in requests if r.ended_at is not None),
        "num_retractions": sum(request.preemptions for request in requests),
    }
