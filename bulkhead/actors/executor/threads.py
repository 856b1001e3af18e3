"""Blocking work off the event loop, always on the same thread.

CUDA's current device, cuBLAS's handles and OpenMP's team all belong to a thread, so trio's pool of
interchangeable threads will not do.
"""

import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import trio

T = TypeVar("T")

DEVICE_THREAD = "device"


class PinnedThread:
    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        with suppress(
            OSError
        ):  # for the kernel, which names alike the threads that this one starts
            Path("/proc/thread-self/comm").write_text(self._thread.name)
        while (job := self._jobs.get()) is not None:
            job()

    async def run(self, function: Callable[[], T]) -> T:
        """Cancellation abandons the call, which may be hung."""
        future: Future[T] = Future()
        done, token = trio.Event(), trio.lowlevel.current_trio_token()

        def job() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        self._jobs.put(job)
        await done.wait()
        return future.result()

    def stack(self) -> traceback.StackSummary:
        """Where the thread is now."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()
