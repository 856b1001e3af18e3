"""The requests that wait for a row, and whose turn it is."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal

from bulkhead.actors.scheduler.request import Request

LPM_WINDOW = 128
"""How far `lpm` looks down the queue, and how often the oldest request may be passed over."""


class Queue:
    def __init__(self, policy: Literal["fcfs", "lpm"]) -> None:
        self._policy = policy
        self._requests: OrderedDict[Request, None] = OrderedDict()
        self._passed_over = 0

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Request, *, front: bool = False) -> None:
        self._requests[request] = None
        self._requests.move_to_end(request, last=not front)

    def remove(self, request: Request) -> None:
        was_oldest = request is next(iter(self._requests))
        self._passed_over = 0 if was_oldest else self._passed_over + 1
        del self._requests[request]

    def candidates(self, cached_pages: Callable[[Request], int]) -> list[Request]:
        """Those to try for one step, best first."""
        window = list(itertools.islice(self._requests, LPM_WINDOW))
        if self._policy == "lpm" and self._passed_over < LPM_WINDOW:
            window.sort(key=cached_pages, reverse=True)
        return window
