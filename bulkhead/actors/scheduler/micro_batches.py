"""How much of the work at hand one step of a pipeline takes.

The slowest step in the pipe sets the pace of every stage. So each gets an equal share of the
decodes, and about as many prompt tokens as the one before it.
"""

from collections.abc import Sequence

import attrs

from bulkhead.actors.scheduler.flight import Flight
from bulkhead.messages.config import Limits

LEAST_CHUNK_TOKENS = 128
"""Prompts are cut no finer, since each step has a cost of its own."""

LAPS = 3
"""Beside decodes, prompts are spread over so many fillings of the pipe, to even out arrivals."""

SLACK = 1.5
"""A step keeps the last one's share of prompt tokens unless that is off by this factor."""


@attrs.frozen
class MicroBatches:
    _limits: Limits
    _steps: int
    """How many fill the pipe."""

    def shares(self, debts: list[int], flights: Sequence[Flight]) -> tuple[int, int]:
        """Of decodes and of prompt tokens, given what each request that is ready owes."""
        waiting = debts.count(1)
        decodes = waiting + sum(flight.decodes for flight in flights)
        vacant = max(1, self._steps - len(flights))
        most_decodes = min(-(-decodes // self._steps), -(-waiting // vacant))

        sent = [flight.prompt_tokens for flight in flights]
        steps = self._steps * (LAPS if decodes else 1)
        chunk = -(-(sum(debts) - waiting + sum(sent)) // steps)
        if sent and chunk / SLACK <= sent[-1] <= chunk * SLACK:
            chunk = sent[-1]
        limits = self._limits
        whole_pages = limits.pages_for(max(chunk, LEAST_CHUNK_TOKENS)) * limits.page_size
        return most_decodes, min(whole_pages, limits.prefill_tokens)
