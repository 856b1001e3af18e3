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
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        # For the kernel, which names alike the threads that this one starts.
        with suppress(OSError):
            Path("/proc/thread-self/comm").write_text(self._thread.name)
        while (job := self._jobs.get()) is not None:
            job()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Calls run in order. After one has failed, the others fail alike, and are not made."""
        future: Future[T] = Future()

        def job() -> None:
            try:
                if self._failure:
                    raise self._failure
                future.set_result(function())
            except Exception as error:
                self._failure = error
                future.set_exception(error)

        self._jobs.put(job)
        return future

    def stack(self) -> traceback.StackSummary:
        """Where the thread is now."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()


async def outcome(future: Future[T]) -> T:
    """Cancellation abandons the call, which may be hung."""
    done, token = trio.Event(), trio.lowlevel.current_trio_token()

    def wake(_: Future[T]) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    if not future.done():
        future.add_done_callback(wake)
        await done.wait()
    return future.result()
