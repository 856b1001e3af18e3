"""The executor: warm up, wait to be promoted, then run what the scheduler sends, in order.

One thread launches a job while another waits for the result of the one before, so the device has
the next step queued when it ends the last. A third copies pages to the host tier. The event loop
only moves messages and keeps watch.
The first error of any kind ends the process: its successor starts from a clean context.
"""

import gc
import logging
import math
import os
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar, assert_never

import msgspec
import torch
import trio

from bulkhead.actors.child import Actor, ActorFault, describe
from bulkhead.actors.executor.matchers import Matchers
from bulkhead.actors.executor.threads import PinnedThread
from bulkhead.actors.executor.watchdog import Watchdog
from bulkhead.actors.executor.worker import Job, Result, Worker
from bulkhead.actors.fair_clock import FairClock
from bulkhead.actors.mailbox import Mailbox
from bulkhead.gpu.errors import STICKY_KINDS, diagnose
from bulkhead.gpu.startup import Prepared, Startup
from bulkhead.messages.base import Role
from bulkhead.messages.config import Config, StartError
from bulkhead.messages.faults import Faulted, FaultKind, Inject
from bulkhead.messages.inboxes import ToExecutor
from bulkhead.messages.lifecycle import Launch, PeerDown, PeerUp, Promote, Ready
from bulkhead.messages.steps import Compile, Offload, Step, Verify

log = logging.getLogger(__name__)

T = TypeVar("T")

WATCH_INTERVAL_S = 0.25
COMPILER_PATHS = ("triton/compiler/", "triton/runtime/build", "flashinfer/jit/", "llguidance/")


class Line:
    """Jobs that finish in order. Unbounded in name only: the scheduler bounds what it sends."""

    def __init__(self) -> None:
        self.unfinished: deque[Job] = deque()
        self.to_collect, self.launched = trio.open_memory_channel[tuple[Job, Result]](math.inf)
        self.advanced = trio.lowlevel.ParkingLot()

    async def drain_unwanted(self) -> None:
        while self.unfinished and not self.unfinished[0].wanted:
            await self.advanced.park()


class Executor:
    def __init__(
        self, mailbox: Mailbox[ToExecutor], config: Config, prepared: Prepared, device: PinnedThread
    ) -> None:
        self._mailbox, self._config, self._device = mailbox, config, device
        self._matchers = Matchers(config)
        self._worker = Worker(prepared, self._matchers)
        self._steps, self._offloads = Line(), Line()
        self._to_launch, self._queued = trio.open_memory_channel[Job](math.inf)

    async def serve(self) -> None:
        with PinnedThread("collector") as collector, PinnedThread("offloader") as offloader:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._launch_jobs)
                nursery.start_soon(self._collect_results, self._steps, collector)
                nursery.start_soon(self._keep_watch, self._steps, self._device)
                if self._config.tiers:
                    nursery.start_soon(self._collect_results, self._offloads, offloader)
                    nursery.start_soon(self._keep_watch, self._offloads, offloader)
                async for burst in self._mailbox:
                    for message in burst:
                        self._receive(message, nursery)

    def _receive(self, message: ToExecutor, nursery: trio.Nursery) -> None:
        match message:
            case Promote() | Verify() | Step() | Inject():
                self._steps.unfinished.append(job := Job(message))
                self._to_launch.send_nowait(job)
            case Offload():
                self._offloads.unfinished.append(job := Job(message))
                self._offloads.to_collect.send_nowait((job, self._worker.launch(job)))
            case Compile():
                self._matchers.expect(message)
                nursery.start_soon(self._compile, message)
            case PeerDown():
                self._matchers.forget_compiles()
                for job in *self._steps.unfinished, *self._offloads.unfinished:
                    job.wanted = False
            case PeerUp():
                pass
            case _:
                assert_never(message)

    async def _compile(self, request: Compile) -> None:
        if answer := await self._matchers.compile(request):
            self._mailbox.send(Role.SCHEDULER, answer)

    async def _launch_jobs(self) -> None:
        async for job in self._queued:
            if isinstance(job.work, Verify):  # its answer frees all that a dead scheduler had lent
                job.estimate_s = sum(each.estimate_s for each in self._offloads.unfinished)
                await self._offloads.drain_unwanted()
            launch = partial(self._worker.launch, job)
            result = await _call(self._device, self._config, launch, job.step)
            log.debug("launched %s %s", type(job.work).__name__, job.step or "")
            self._steps.to_collect.send_nowait((job, result))

    async def _collect_results(self, line: Line, thread: PinnedThread) -> None:
        if self._config.executor.device == "cuda":  # or it would make a context on GPU 0
            await thread.run(partial(torch.cuda.set_device, self._config.gpu_id))
        async for job, result in line.launched:
            answer = await _call(thread, self._config, result, job.step)
            log.debug("finished %s %s", type(job.work).__name__, job.step or "")
            line.unfinished.popleft()
            line.advanced.unpark_all()
            if answer is not None and job.wanted:
                self._mailbox.send(Role.SCHEDULER, answer)

    async def _keep_watch(self, line: Line, launcher: PinnedThread) -> None:
        watchdog = Watchdog(self._config.supervisor.watchdog_timeout_s)
        clock = FairClock(os.getpid(), trio.current_time())
        suspect = None
        while True:
            await trio.sleep(WATCH_INTERVAL_S)
            job = line.unfinished[0] if line.unfinished else None
            # Only a job seen twice is worth reading /proc and a stack for.
            if job is None or job is not suspect:
                suspect = job
                continue
            stack = launcher.stack()
            compiling = any(path in frame.filename for frame in stack for path in COMPILER_PATHS)
            seconds = clock.tick(trio.current_time())
            if problem := watchdog.tick(job, seconds, job.estimate_s, compiling=compiling):
                raise ActorFault(
                    Faulted(FaultKind.HANG, problem, "".join(stack.format()), job.step)
                )


async def _call(
    thread: PinnedThread, config: Config, function: Callable[[], T], step: int | None = None
) -> T:
    try:
        return await thread.run(torch.inference_mode()(function))
    except StartError:
        raise
    except Exception as error:
        kind, cause = diagnose(error, config.gpu_id)
        report = describe(cause.with_traceback(error.__traceback__), kind)
        fenced = kind in STICKY_KINDS
        raise ActorFault(msgspec.structs.replace(report, step=step, fenced=fenced)) from error


def _prepare(launch: Launch) -> Prepared:
    if launch.memory is not None:
        return Startup(launch.config).attach(launch.memory, *launch.descriptors)
    prepared = Startup(launch.config).load(launch.config.supervisor.standbys)
    with socket.socket(fileno=launch.descriptors[0]) as supervisor:
        socket.send_fds(supervisor, [b"."], prepared.descriptors)
    return prepared


async def run(mailbox: Mailbox[ToExecutor], launch: Launch) -> None:
    with PinnedThread("device") as device:
        prepared = await _call(device, launch.config, partial(_prepare, launch))
        executor = Executor(mailbox, launch.config, prepared, device)
        gc.freeze()  # a full collection over torch's objects would stall a step for 100 ms
        mailbox.send(Role.SUPERVISOR, Ready(prepared.memory if launch.memory is None else None))
        await executor.serve()


EXECUTOR = Actor(Role.EXECUTOR, ToExecutor, run)
