"""How many threads a step on the CPU uses.

The threads meet hundreds of times a step, and spin while they wait for each other. When one of them
has no core, that makes a step several times slower than fewer threads would.
"""

import math

import attrs

SAMPLE_S = 0.25
TOLERATED_CORES = 0.45
"""The other actors take up to this much between them, in moments too short to matter."""

RETRY_S = 2.0


@attrs.define
class Team:
    most: int
    _sampled_at: float
    _queued_s: float
    size: int = attrs.Factory(lambda self: self.most, takes_self=True)
    _shrunk_at: float = 0.0

    def due(self, now: float) -> bool:
        return now - self._sampled_at >= SAMPLE_S

    def sample(self, now: float, queued_s: float) -> None:
        """`queued_s` is how long the process's threads have waited for a core, in all."""
        missing_cores = (queued_s - self._queued_s) / (now - self._sampled_at)
        self._sampled_at, self._queued_s = now, queued_s
        if missing_cores > TOLERATED_CORES:
            self.give_up(math.ceil(missing_cores), now)
        elif now - self._shrunk_at > RETRY_S:
            self.size = self.most

    def give_up(self, cores: int, now: float) -> None:
        self.size, self._shrunk_at = max(1, self.size - cores), now
