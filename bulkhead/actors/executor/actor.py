"""The executor warms up, waits to be promoted, then runs the scheduler's jobs in order.

One thread launches a job while another waits for the previous job's result, so the device has the
next step queued when it finishes one. A third thread copies pages to the host tier. The event loop
only moves messages and runs the watchdog: a job passes between threads without it.

The first error of any kind ends the process, once the jobs before it have been answered, so that
the successor starts from a clean context. Every rank runs this loop, and is sent the same jobs.
"""

import gc
import logging
import math
import os
import socket
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar, assert_never

import msgspec
import torch
import trio

import bulkhead
from bulkhead.actors.executor.compilation import compile_on_first_start
from bulkhead.actors.executor.grammar.matchers import Matchers
from bulkhead.actors.executor.preloads import import_cuda_bindings, import_gpu_kernels, import_model
from bulkhead.actors.executor.threads import DEVICE_THREAD, PinnedThread, outcome
from bulkhead.actors.executor.updater import Updater
from bulkhead.actors.executor.watchdog import Watchdog
from bulkhead.actors.executor.worker import Answer, Job, Result, Worker
from bulkhead.actors.grammars import load_vocabulary
from bulkhead.actors.runtime.mailbox import Mailbox
from bulkhead.actors.runtime.process import Actor, ActorFault, FairClock, describe
from bulkhead.gpu.distributed import collectives
from bulkhead.gpu.distributed.group import Group
from bulkhead.gpu.faults.errors import STICKY_KINDS, diagnose
from bulkhead.gpu.runner.startup import Prepared, Startup
from bulkhead.messages.base import Role
from bulkhead.messages.config import Config, StartError
from bulkhead.messages.faults import Faulted, FaultKind, Inject
from bulkhead.messages.inboxes import ToExecutor
from bulkhead.messages.lifecycle import (
    Hurry,
    Launch,
    LoadWeights,
    PeerDown,
    PeerUp,
    Promote,
    Ready,
    Rendezvous,
    WeightsLoaded,
)
from bulkhead.messages.steps import (
    BuildMask,
    Compile,
    Offload,
    Offloaded,
    Scrub,
    Scrubbed,
    Step,
    Verify,
)
from bulkhead.messages.tiers import DamageFound
from bulkhead.messages.updates import WeightsOrder

log = logging.getLogger(__name__)

T = TypeVar("T")

WATCH_INTERVAL_S = 0.25
START_REPORT_INTERVAL_S = 20.0
COMPILER_PATHS = ("triton/compiler/", "triton/runtime/build", "flashinfer/jit/", "importlib._")
PACKAGE = os.path.dirname(bulkhead.__file__)

_never_freed: list[object] = []
"""A failed executor, and its threads' errors with their frames, kept until the process ends.

They hold pinned memory. Freeing that after a device fault aborts the process before it can report.
"""


class JobQueue:
    """Jobs that finish in order. The queue needs no bound, since the scheduler limits its jobs."""

    def __init__(self, collector: str, history: int = 0) -> None:
        self.collector = PinnedThread(collector)
        self.unfinished: deque[Job] = deque()
        self.finished_s: deque[float] = deque(maxlen=history)
        """The estimates of the latest finished jobs, which later stages may still be running."""
        self._to_answer, self.answers = trio.open_memory_channel[Future[Answer]](math.inf)
        self.advanced = trio.lowlevel.ParkingLot()

    def collect(self, result: Result) -> None:
        self._to_answer.send_nowait(_submit(self.collector, result))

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
        self._steps = JobQueue("collector", config.limits.steps_in_flight)
        self._offloads = JobQueue("offloader")
        self._results: deque[Result] = deque(maxlen=config.limits.steps_in_flight + 4)
        self._to_launch, self._queued = trio.open_memory_channel[Job](math.inf)
        self._updater = Updater(prepared, config)
        self._to_order, self._orders = trio.open_memory_channel[WeightsOrder](math.inf)

    async def serve(self) -> None:
        with self._steps.collector as collector, self._offloads.collector as offloader:
            if self._config.executor.device == "cuda":  # otherwise each makes a context on GPU 0
                enter = partial(torch.cuda.set_device, self._config.gpu_id)
                for thread in collector, offloader:
                    await _diagnosed(_submit(thread, enter), self._config)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._launch_jobs)
                nursery.start_soon(self._carry_out_orders)
                nursery.start_soon(self._send_answers, self._steps)
                nursery.start_soon(self._run_watchdog, self._steps, self._device)
                if self._config.tiers:
                    nursery.start_soon(self._send_answers, self._offloads)
                    nursery.start_soon(self._run_watchdog, self._offloads, offloader)
                async for burst in self._mailbox:
                    for message in burst:
                        self._receive(message, nursery)

    def _receive(self, message: ToExecutor, nursery: trio.Nursery) -> None:
        match message:
            case Promote() | LoadWeights() | Verify() | Scrub() | Step() | Inject():
                self._steps.unfinished.append(job := Job(message))
                self._to_launch.send_nowait(job)
            case Offload():
                self._offloads.unfinished.append(job := Job(message))
                self._offloads.collect(self._worker.launch(job))
            case WeightsOrder():
                self._to_order.send_nowait(message)
            case Compile() | BuildMask():
                self._matchers.register(message)
                nursery.start_soon(self._compile, message)
            case PeerDown():
                self._matchers.forget_compiles()
                for job in *self._steps.unfinished, *self._offloads.unfinished:
                    job.wanted = False
            case PeerUp() | Rendezvous() | Hurry():
                pass
            case _:
                assert_never(message)

    async def _compile(self, request: Compile | BuildMask) -> None:
        if answer := await self._matchers.compile(request):
            self._mailbox.send(Role.SCHEDULER, answer)

    async def _carry_out_orders(self) -> None:
        """Uses a thread of its own, so that steps go on while it waits for a disk or a trainer."""
        limit_s = 2 * self._config.supervisor.watchdog_timeout_s  # a trainer gets half of this
        with PinnedThread("updater") as thread:
            async for order in self._orders:
                call = _submit(thread, partial(self._updater.carry_out, order))
                with trio.move_on_after(limit_s) as wait:
                    self._mailbox.send(Role.SUPERVISOR, await _diagnosed(call, self._config))
                if wait.cancelled_caught:
                    problem = f"a weight update had not finished after {limit_s:g} s"
                    raise ActorFault(Faulted(FaultKind.HANG, problem))

    async def _launch_jobs(self) -> None:
        async for job in self._queued:
            if isinstance(job.work, Verify):  # the answer ends a dead scheduler's leases
                job.estimate_s = sum(copy.estimate_s for copy in self._offloads.unfinished)
                await self._offloads.drain_unwanted()
            launched = _submit(self._device, partial(self._launch, job))
            self._steps.collect(partial(_await_device, launched))

    def _launch(self, job: Job) -> Result:
        """Drops the oldest result only after a launch has succeeded, as it holds pinned memory."""
        self._results.append(result := self._worker.launch(job))
        log.debug("launched %s %s", type(job.work).__name__, job.step or "")
        return result

    async def _send_answers(self, jobs: JobQueue) -> None:
        async for pending in jobs.answers:
            job = jobs.unfinished[0]
            answer = await _diagnosed(pending, self._config, job.step)
            log.debug("finished %s %s", type(job.work).__name__, job.step or "")
            jobs.finished_s.append(jobs.unfinished.popleft().estimate_s)
            jobs.advanced.unpark_all()
            match answer:
                case Scrubbed(bad_indices=bad) | Offloaded(bad_pages=bad) if bad:
                    self._mailbox.send(Role.SUPERVISOR, DamageFound())
            if isinstance(answer, WeightsLoaded):
                self._mailbox.send(Role.SUPERVISOR, answer)
            elif answer is not None and job.wanted:
                self._mailbox.send(Role.SCHEDULER, answer)

    async def _run_watchdog(self, jobs: JobQueue, launcher: PinnedThread) -> None:
        watchdog = Watchdog(self._config.supervisor.watchdog_timeout_s)
        clock = FairClock(os.getpid(), trio.current_time())
        previous = excused = None
        while True:
            await trio.sleep(WATCH_INTERVAL_S)
            job = jobs.unfinished[0] if jobs.unfinished else None
            # Only a job seen twice is worth reading /proc and a stack for.
            if job is None or job is not previous:
                previous = job
                continue
            stack = launcher.stack()
            if (compiling := _is_compiling(stack)) and job is not excused:
                excused = job
                log.warning("a step waits for the compilation of a kernel in %s", _place(stack))
            seconds, peers_s = clock.tick(trio.current_time()), None
            if job.step is not None and await self._may_wait_for_peers(stack):
                stages = self._config.model.num_hidden_layers / len(self._config.shard.layers)
                peers_s = stages * (job.estimate_s + sum(jobs.finished_s))
            if problem := watchdog.tick(
                job, seconds, job.estimate_s, compiling=compiling, peers_s=peers_s
            ):
                kind = FaultKind.HANG if peers_s is None else FaultKind.COLLECTIVE
                raise ActorFault(Faulted(kind, problem, "".join(stack.format()), job.step))

    async def _may_wait_for_peers(self, stack: traceback.StackSummary) -> bool:
        """A GPU shows only whether it is busy, so a hung kernel also counts as such a wait."""
        if self._config.parallelism.ranks == 1:
            return False
        if any(frame.filename == collectives.__file__ for frame in stack):
            return True
        if self._config.executor.device == "cpu":
            return False
        idle = torch.cuda.default_stream(self._config.gpu_id).query
        with trio.move_on_after(WATCH_INTERVAL_S), suppress(RuntimeError):  # the job reports faults
            return not await trio.to_thread.run_sync(idle, abandon_on_cancel=True)
        return True


def _is_compiling(stack: traceback.StackSummary) -> bool:
    return any(path in frame.filename for frame in stack for path in COMPILER_PATHS)


def _place(stack: traceback.StackSummary) -> str:
    """The innermost of Bulkhead's own functions, as file:function."""
    frame = [each for each in stack if each.filename.startswith(PACKAGE)][-1]
    return f"{os.path.relpath(frame.filename, PACKAGE)}:{frame.name}"


def _await_device(launched: Future[Result]) -> Answer:
    return launched.result()()


def _submit(thread: PinnedThread, function: Callable[[], T]) -> Future[T]:
    def call() -> T:
        try:
            with torch.inference_mode():
                return function()
        except Exception as error:  # kept here, since the waiting task may be gone
            _never_freed.append(error)
            raise

    return thread.submit(call)


async def _diagnosed(call: Future[T], config: Config, step: int | None = None) -> T:
    try:
        return await outcome(call)
    except StartError:
        raise
    except Exception as error:
        kind, cause = diagnose(error, config.gpu_id)
        report = describe(cause.with_traceback(error.__traceback__), kind)
        fenced = kind in STICKY_KINDS
        raise ActorFault(msgspec.structs.replace(report, step=step, fenced=fenced)) from error


class _StartOrders:
    """What the supervisor tells a rank before it is ready. No other message is meant for it."""

    def __init__(self) -> None:
        self.hurried = False
        self.rendezvous: Future[Rendezvous] = Future()

    async def listen(self, mailbox: Mailbox[ToExecutor]) -> None:
        async for burst in mailbox:
            for message in burst:
                self.hurried |= isinstance(message, Hurry)
                if isinstance(message, Rendezvous):
                    self.rendezvous.set_result(message)


async def _rendezvous(
    mailbox: Mailbox[ToExecutor], launch: Launch, orders: _StartOrders
) -> Callable[[], Group]:
    """Agrees on the ranks' meeting address, and returns a function that joins the group."""
    config, address = launch.config, launch.address
    if config.parallelism.ranks == 1:
        return Group
    if config.rank == 0:
        store, rendezvous = await trio.to_thread.run_sync(collectives.open_store, address)
        mailbox.send(Role.SUPERVISOR, rendezvous)
        return lambda: collectives.Collectives(config, store, address)
    rendezvous = await outcome(orders.rendezvous)
    return lambda: collectives.Collectives(config, collectives.reach_store(rendezvous), address)


async def _report_slow_start(device: PinnedThread) -> None:
    began = trio.current_time()
    while True:
        await trio.sleep(START_REPORT_INTERVAL_S)
        stack, seconds = device.stack(), trio.current_time() - began
        doing = "compiling or importing " * _is_compiling(stack)
        log.info("still starting after %.0f s, %sin %s", seconds, doing, _place(stack))


def _prepare(launch: Launch, join: Callable[[], Group], orders: _StartOrders) -> Prepared:
    if launch.memory is None:  # before this process has a context, since a GPU may allow only one
        compile_on_first_start(launch.config)
    startup = Startup(launch.config, join=join)
    if launch.memory is not None:
        return startup.attach(launch.memory, *launch.descriptors, hurried=lambda: orders.hurried)
    prepared = startup.load(launch.config.supervisor.standbys)
    with socket.socket(fileno=launch.descriptors[0]) as supervisor:
        socket.send_fds(supervisor, [b"."], prepared.descriptors)
    return prepared


async def run(mailbox: Mailbox[ToExecutor], launch: Launch) -> None:
    if (local_ranks := launch.config.parallelism.node_ranks) > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    with PinnedThread(DEVICE_THREAD) as device:
        async with trio.open_nursery() as starting:
            starting.start_soon((orders := _StartOrders()).listen, mailbox)
            prepare = partial(_prepare, launch, await _rendezvous(mailbox, launch, orders), orders)
            starting.start_soon(_report_slow_start, device)
            prepared = await _diagnosed(_submit(device, prepare), launch.config)
            starting.cancel_scope.cancel()
        executor = Executor(mailbox, launch.config, prepared, device)
        gc.freeze()  # a full collection over torch's objects would stall a step for 100 ms
        mailbox.send(Role.SUPERVISOR, Ready(prepared.memory))
        try:
            await executor.serve()
        except Exception:
            _never_freed.append(executor)
            raise


EXECUTOR = Actor(Role.EXECUTOR, ToExecutor, run)
PRELOADS = (load_vocabulary, import_gpu_kernels, import_cuda_bindings, import_model)
