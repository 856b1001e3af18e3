"""SIGTERM and Ctrl-C ask a supervisor to stop. How soon is for it to decide."""

import signal
from typing import Protocol

import trio

from bulkhead.actors.supervisor.effects import Exit


class Stoppable(Protocol):
    async def run(self) -> Exit: ...

    def stop(self) -> None: ...


async def run_stoppable(supervisor: Stoppable) -> Exit:
    async def stop_on_signals() -> None:
        async for _ in signals:
            supervisor.stop()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop_on_signals)
            outcome = await supervisor.run()
            nursery.cancel_scope.cancel()
    return outcome
