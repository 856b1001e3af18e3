"""Tells a hung step from a slow one."""

import attrs

GRACE_S = 2.0
SLOWDOWN = 10
"""A step may take this many times its estimate, on top of the grace."""

PEER_GRACE_S = 10.0
"""The grace while waiting for other ranks. A hung rank reports itself long before it ends."""


@attrs.define
class Watchdog:
    """Times the oldest unfinished job, since those behind it have not started."""

    _ceiling_s: float
    _job: object = None
    _elapsed_s: float = 0.0
    _charged_s: float = 0.0
    _waited_s: float = 0.0

    def tick(
        self,
        job: object,
        seconds: float,
        estimate_s: float,
        *,
        compiling: bool,
        peers_s: float | None = None,
    ) -> str | None:
        """Charges the job for `seconds` of the fair clock, and returns an error if it is overdue.

        While the job waits for other ranks, `peers_s` is an estimate of all the work that they
        have.
        """
        if job is not self._job:
            self._job, self._elapsed_s, self._charged_s, self._waited_s = job, 0.0, 0.0, 0.0
            return None
        self._elapsed_s += seconds
        if self._elapsed_s > self._ceiling_s:
            return f"a step outlasted --watchdog-timeout ({self._ceiling_s:g} s)"
        if compiling:
            return None
        if peers_s is not None:
            self._waited_s += seconds
            overdue = self._waited_s > PEER_GRACE_S + SLOWDOWN * peers_s
            return f"a step had waited {self._waited_s:.1f} s for other ranks" if overdue else None
        self._charged_s += seconds
        limit_s = GRACE_S + SLOWDOWN * estimate_s
        if self._charged_s > limit_s:
            return f"a step had not finished within its limit of {limit_s:.1f} s"
        return None
