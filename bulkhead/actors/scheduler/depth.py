"""How many steps to keep in flight.

Those behind the running one must last until its result has come here and a new step has gone back.
Any more would only make a newcomer wait.
"""

from collections.abc import Sequence

import attrs

from bulkhead.actors.scheduler.flight import Flight
from bulkhead.messages.config import Limits

ROUND_TRIP_S, ROUND_TRIP_S_PER_ROW = 0.005, 20e-6
"""From above, for a slow host."""

SMOOTHING = 1 / 8
"""Results come in bursts, so one interval says little."""


@attrs.define
class Depth:
    _limits: Limits
    _least: int
    """So many are sent whatever their length."""
    _decode_s: float = 0.0
    _started_at: float | None = None
    """Of the oldest in flight, if it was waiting when the one before it ended."""

    def reached(self, flights: Sequence[Flight]) -> bool:
        if len(flights) < self._least:
            return False
        if len(flights) >= self._limits.steps_in_flight:
            return True
        if sum(flight.tokens for flight in flights) >= self._limits.prefill_tokens:
            return True
        round_trip_s = ROUND_TRIP_S + ROUND_TRIP_S_PER_ROW * len(flights[-1].counts)
        return (len(flights) - 1) * self._decode_s >= round_trip_s

    def note_end(self, flight: Flight, now: float, *, followed: bool) -> None:
        if self._started_at is not None and flight.decodes == len(flight.counts):
            self._decode_s += SMOOTHING * (now - self._started_at - self._decode_s)
        self._started_at = now if followed else None

    def note_pause(self) -> None:
        self._started_at = None
