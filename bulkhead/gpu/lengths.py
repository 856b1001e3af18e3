"""What the host knows of the rows' lengths, which with drafts in flight is only a range."""

from collections import deque
from collections.abc import Callable

import numpy as np

from bulkhead.gpu.checks import Ints

Settle = Callable[[Ints], None]
"""Takes the runs of a step's drafted rows, on any thread, before the scheduler hears of them."""


class LengthBounds:
    """They are never wider than the scheduler's, so a step that it plans soundly is accepted."""

    def __init__(self, rows: int) -> None:
        self.lower = np.zeros(rows, np.int64)
        """If every draft in flight is rejected."""
        self.upper = np.zeros(rows, np.int64)
        """If every one is accepted."""
        self._tenants = np.zeros(rows, np.int64)
        self._results: deque[tuple[Ints, Ints, Ints, Ints]] = deque()

    def admit(self, row: int, length: int) -> None:
        self.lower[row] = self.upper[row] = length
        self._tenants[row] += 1

    def advance(self, rows: Ints, counts: Ints, drafted: int) -> None:
        self.upper[rows] += counts
        self.lower[rows] += counts
        if drafted:
            self.lower[rows[:drafted]] -= counts[:drafted] - 1

    def expect(self, rows: Ints, counts: Ints) -> Settle:
        """For drafted rows that have just advanced."""
        tenants = self._tenants[rows]
        return lambda runs: self._results.append((rows, tenants, counts, runs))

    def tighten(self) -> None:
        while self._results:
            rows, tenants, counts, runs = self._results.popleft()
            same = self._tenants[rows] == tenants
            self.lower[rows] += same * (runs - 1)
            self.upper[rows] -= same * (counts - runs)
