"""When requests are sent: all at once, a limited number at a time, or at a rate."""

import math
import random
from collections.abc import Callable, Sequence

import trio

from bulkhead.cli.client import Client, Gate, Reply, Request
from bulkhead.cli.descriptors import allow_many_sockets


async def send_all(
    client: Client,
    requests: Sequence[Request],
    *,
    concurrency: int | None = None,
    rate: float = math.inf,
    on_progress: Callable[[Reply], object] | None = None,
) -> list[Reply]:
    """The replies in the order of the requests. `rate` is that of Poisson arrivals, per second."""
    allow_many_sockets()
    seats = min(concurrency or len(requests), len(requests))
    first_wave = seats if rate == math.inf else 0
    gate, free_seats = Gate(first_wave), trio.Semaphore(seats)
    replies: dict[int, Reply] = {}

    async def send(index: int) -> None:
        replies[index] = await client.stream(
            requests[index], gate=gate if index < first_wave else None, on_progress=on_progress
        )
        free_seats.release()

    arrivals, due = random.Random(0), trio.current_time()
    async with trio.open_nursery() as nursery:
        for index in range(len(requests)):
            await trio.sleep_until(due)
            await free_seats.acquire()
            nursery.start_soon(send, index)
            due += arrivals.expovariate(rate)
    return [replies[index] for index in range(len(requests))]
