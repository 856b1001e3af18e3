"""How many threads a step on the CPU uses.

The threads meet hundreds of times a step, and spin while they wait for each other. When one of them
has no core, that makes a step several times slower than fewer threads would. The core may have gone
to another process or, on a virtual machine, to another guest.
"""

import math
import os
import time
from pathlib import Path
from typing import Self

import attrs

from bulkhead.actors.executor.threads import DEVICE_THREAD
from bulkhead.actors.fair_clock import queued_seconds

SAMPLE_S = 0.25
TOLERATED_CORES = 0.45
"""The other actors take up to this much between them, in moments too short to matter."""

TOLERATED_THEFT = 0.25
"""The share of each core that the hypervisor may take before half the team is as fast."""

FIRST_RETRY_S, LAST_RETRY_S = 0.5, 4.0
"""Most rivals are soon gone. The wait doubles for as long as one is still there."""


@attrs.frozen
class Waits:
    """Running totals."""

    at: float
    queued_s: float
    """Of the team alone: the executor's other threads wait for a core because the team has them."""
    stolen_s: float
    """The mean over the cores that the process may use."""

    @classmethod
    def read(cls) -> Self:
        return cls(time.monotonic(), queued_seconds(os.getpid(), DEVICE_THREAD), _stolen_seconds())


def _stolen_seconds() -> float:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    try:
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    except OSError:  # some sandboxes hide it
        return 0.0
    ticks = sum(int(line[8]) for line in lines if line[0] in ours)
    return ticks / len(ours) / os.sysconf("SC_CLK_TCK")


@attrs.define
class Team:
    most: int
    _last: Waits
    size: int = attrs.Factory(lambda self: self.most, takes_self=True)
    _retry_at: float = 0.0
    _retry_s: float = FIRST_RETRY_S

    def due(self, now: float) -> bool:
        return now - self._last.at >= SAMPLE_S

    def sample(self, waits: Waits) -> None:
        last, self._last, now = self._last, waits, waits.at
        missing_cores = (waits.queued_s - last.queued_s) / (now - last.at)
        if missing_cores > TOLERATED_CORES:
            self.give_up(math.ceil(missing_cores), now)
        elif (waits.stolen_s - last.stolen_s) / (now - last.at) > TOLERATED_THEFT:
            self.give_up(self.size // 2, now)
        elif self.size == self.most:
            self._retry_s = FIRST_RETRY_S
        elif now >= self._retry_at:
            self.size, self._retry_s = self.most, min(2 * self._retry_s, LAST_RETRY_S)

    def give_up(self, cores: int, now: float) -> None:
        self.size, self._retry_at = max(1, self.size - cores), now + self._retry_s
