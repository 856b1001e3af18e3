"""Notices a child that is there but does not run: stopped, or stuck where it cannot report."""

import attrs

from bulkhead.actors.fair_clock import FairClock, process_state
from bulkhead.messages.faults import Faulted, FaultKind

STOPPED_S = 1.0
SILENT_S = 5.0
"""Ten heartbeats."""


@attrs.define
class Liveness:
    _pid: int
    _ceiling_s: float
    _clock: FairClock | None = None
    _silent_s: float = 0.0
    _heard: bool = True

    def heard(self) -> None:
        self._heard = True

    def check(self, now: float, *, starting: bool) -> Faulted | None:
        if self._heard or self._clock is None:
            self._heard, self._silent_s, self._clock = False, 0.0, FairClock(self._pid, now)
            return None
        self._silent_s += self._clock.tick(now)
        if self._silent_s < STOPPED_S:
            return None
        state = process_state(self._pid)
        if state in "Tt":
            return Faulted(FaultKind.STOPPED, "the process is stopped")
        # Imports hold the interpreter for long, and a disk or a driver may hold the process.
        if not starting and self._silent_s > (self._ceiling_s if state == "D" else SILENT_S):
            return Faulted(FaultKind.HANG, f"no heartbeat for {self._silent_s:.1f} s")
        return None
