"""The executor: warm up, wait to be promoted, then run what the scheduler sends, in order.

One thread launches a job while another waits for the result of the one before, so the device has
the next step queued when it ends the last. The event loop only moves messages and keeps watch.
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
from typing import TypeAlias, TypeVar, assert_never

import attrs
import msgspec
import torch
import trio

from bulkhead.actors.child import Actor, ActorFault, describe
from bulkhead.actors.executor.threads import PinnedThread
from bulkhead.actors.executor.watchdog import Watchdog
from bulkhead.actors.fair_clock import FairClock
from bulkhead.actors.mailbox import Mailbox
from bulkhead.gpu.errors import STICKY_KINDS, diagnose
from bulkhead.gpu.injection import Injector
from bulkhead.gpu.staging import Download
from bulkhead.gpu.startup import Prepared, Startup
from bulkhead.messages.base import Role
from bulkhead.messages.config import Config, StartError
from bulkhead.messages.faults import Faulted, FaultKind, Inject
from bulkhead.messages.inboxes import ToExecutor
from bulkhead.messages.lifecycle import Launch, PeerDown, PeerUp, Promote, Ready
from bulkhead.messages.steps import Step, StepFinished, Verified, Verify

log = logging.getLogger(__name__)

T = TypeVar("T")
Work: TypeAlias = Promote | Verify | Step | Inject

WATCH_INTERVAL_S = 0.25
COMPILER_PATHS = ("triton/compiler/", "triton/runtime/build", "flashinfer/jit/")
VERIFY_BYTES_PER_S = 2e8
"""Far below any device's rate: it only bounds how long a check of the pool may take."""


@attrs.define(eq=False)
class Job:
    work: Work
    estimate_s: float = 0.0
    wanted: bool = True
    """False once the scheduler that asked has died."""

    @property
    def step(self) -> int | None:
        return self.work.number if isinstance(self.work, Step) else None


class Executor:
    def __init__(
        self, mailbox: Mailbox[ToExecutor], config: Config, prepared: Prepared, device: PinnedThread
    ) -> None:
        self._mailbox, self._config = mailbox, config
        self._prepared, self._device = prepared, device
        self._injector = Injector(prepared)
        self._unfinished: deque[Job] = deque()
        # Unbounded in name only: the scheduler keeps a fixed number of steps in flight.
        self._to_launch, self._queued = trio.open_memory_channel[Job](math.inf)
        self._to_collect, self._launched = trio.open_memory_channel[tuple[Job, Download]](math.inf)

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._launch_jobs)
            nursery.start_soon(self._collect_results)
            nursery.start_soon(self._keep_watch)
            async for burst in self._mailbox:
                for message in burst:
                    self._receive(message)

    def _receive(self, message: ToExecutor) -> None:
        match message:
            case Promote() | Verify() | Step() | Inject():
                self._unfinished.append(job := Job(message))
                self._to_launch.send_nowait(job)
            case PeerDown():
                for job in self._unfinished:
                    job.wanted = False
            case PeerUp():
                pass
            case _:
                assert_never(message)

    async def _launch_jobs(self) -> None:
        async for job in self._queued:
            download = await _call(self._device, self._config, partial(self._launch, job), job.step)
            log.debug("launched %s %s", type(job.work).__name__, job.step or "")
            self._to_collect.send_nowait((job, download))

    def _launch(self, job: Job) -> Download:
        prepared, runner = self._prepared, self._prepared.runner
        match job.work:
            case Step() as step:
                batch = runner.check(step)
                job.estimate_s = prepared.cost.seconds(batch)
                self._injector.before_forward(step)
                forward = runner.forward(batch)
                self._injector.before_sample(forward)
                return Download.start(runner.sample(forward))
            case Verify() as request:
                share = len(request.tokens) / 4 / runner.pool.slots
                job.estimate_s = share * prepared.memory.pool_bytes / VERIFY_BYTES_PER_S
                return Download.start(runner.verify(request))
            case Promote(poison_tokens):
                prepared.pool.protect(writable=True)
                self._injector.poison_tokens.update(poison_tokens)
            case Inject() as request:
                self._injector.inject(request)
        # Nothing to report, but it is waited for all the same, so that a fault shows at once.
        return Download.start(runner.pool.checksums[:1])

    async def _collect_results(self) -> None:
        with PinnedThread("collector") as collector:
            async for job, download in self._launched:
                result = await _call(collector, self._config, download.wait, job.step)
                log.debug("finished %s %s", type(job.work).__name__, job.step or "")
                self._unfinished.popleft()
                if job.wanted and isinstance(job.work, Step):
                    self._mailbox.send(Role.SCHEDULER, StepFinished(job.work.number, result))
                elif job.wanted and isinstance(job.work, Verify):
                    self._mailbox.send(Role.SCHEDULER, Verified(result))

    async def _keep_watch(self) -> None:
        watchdog = Watchdog(self._config.supervisor.watchdog_timeout_s)
        clock = FairClock(os.getpid(), trio.current_time())
        suspect = None
        while True:
            await trio.sleep(WATCH_INTERVAL_S)
            job = self._unfinished[0] if self._unfinished else None
            # Only a job seen twice is worth reading /proc and a stack for.
            if job is None or job is not suspect:
                suspect = job
                continue
            stack = self._device.stack()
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
        return await thread.run(function)
    except StartError:
        raise
    except Exception as error:
        kind, cause = diagnose(error, config.executor.gpu_id)
        report = describe(cause.with_traceback(error.__traceback__), kind)
        fenced = kind in STICKY_KINDS
        raise ActorFault(msgspec.structs.replace(report, step=step, fenced=fenced)) from error


def _prepare(launch: Launch) -> Prepared:
    torch.set_grad_enabled(False)
    if launch.memory is not None:
        return Startup(launch.config).attach(launch.memory, *launch.descriptors)
    prepared = Startup(launch.config).load()
    with socket.socket(fileno=launch.descriptors[0]) as supervisor:
        socket.send_fds(supervisor, [b"."], [prepared.weights.descriptor, prepared.pool.descriptor])
    return prepared


async def run(mailbox: Mailbox[ToExecutor], launch: Launch) -> None:
    with PinnedThread("device") as device:
        prepared = await _call(device, launch.config, partial(_prepare, launch))
        gc.freeze()  # a full collection over torch's objects would stall a step for 100 ms
        mailbox.send(Role.SUPERVISOR, Ready(prepared.memory if launch.memory is None else None))
        await Executor(mailbox, launch.config, prepared, device).serve()


EXECUTOR = Actor(Role.EXECUTOR, ToExecutor, run)
