"""What the executor's device thread does with each message."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, assert_never

import attrs
import torch
from msgspec.structs import replace

from bulkhead.actors.executor.grammar.matchers import Matchers
from bulkhead.actors.executor.late_warm_up import LateWarmUp
from bulkhead.actors.executor.threads import CpuWaits, ThreadTuner
from bulkhead.gpu.faults.injection import Injector
from bulkhead.gpu.memory.transfers import Transfers
from bulkhead.gpu.runner.checks import BadBatch
from bulkhead.gpu.runner.runner import ForwardOutput
from bulkhead.gpu.runner.staging import DeviceTimer, Download
from bulkhead.gpu.runner.startup import Prepared
from bulkhead.messages.base import count
from bulkhead.messages.faults import Inject
from bulkhead.messages.lifecycle import LoadWeights, Promote, WeightsLoaded
from bulkhead.messages.steps import (
    Offload,
    Offloaded,
    Scrub,
    Scrubbed,
    Step,
    StepFinished,
    Verified,
    Verify,
)

Answer: TypeAlias = StepFinished | Verified | Scrubbed | Offloaded | WeightsLoaded | None
Result: TypeAlias = Callable[[], Answer]
"""Waits for the device, on any thread, and returns the answer."""

CHECKED_BYTES_PER_S = 2e8
"""A rate far below any device's, from which the watchdog bounds the time to check or copy pages."""

LOAD_S, LOADED_BYTES_PER_S = 5.0, 5e7
"""The same for a load of the weights, from a slow disk."""


@attrs.define(eq=False)
class Job:
    work: Promote | LoadWeights | Verify | Scrub | Step | Offload | Inject
    estimate_s: float = 0.0
    wanted: bool = True
    """False once the scheduler that asked has died."""

    @property
    def step(self) -> int | None:
        return self.work.number if isinstance(self.work, Step) else None


class Worker:
    def __init__(self, prepared: Prepared, matchers: Matchers) -> None:
        self._prepared, self._runner, self._matchers = prepared, prepared.runner, matchers
        self._injector = Injector(prepared)
        self._late = LateWarmUp(prepared) if prepared.cold else None
        self._tuner = None
        if prepared.weights.data.is_cpu and torch.get_num_threads() > 1:
            self._tuner = ThreadTuner(torch.get_num_threads(), CpuWaits.read())

    def launch(self, job: Job) -> Result:
        if not isinstance(job.work, Offload):
            self._tune_threads(job)
        match job.work:
            case Step():
                return self._step(job, job.work)
            case Verify():
                job.estimate_s = self._bytes_in(job.work) / CHECKED_BYTES_PER_S
                bad_pages = self._runner.verify(job.work)
                return lambda: Verified(bad_pages())
            case Scrub():
                return self._scrub(job, job.work)
            case LoadWeights():
                job.estimate_s = self._prepared.memory.weight_bytes / LOADED_BYTES_PER_S + LOAD_S
                return partial(WeightsLoaded, self._prepared.load_weights(job.work))
            case Offload():
                return self._offload(job, job.work)
            case Promote():
                self._prepared.pool.protect(writable=True)
                self._injector.poison_tokens.update(job.work.poison_tokens)
            case Inject():
                self._injector.inject(job.work)
            case _:
                assert_never(job.work)
        marker = Download.start(self._runner.pools[0].checksums[:1])

        def nothing() -> None:
            marker.wait()  # so that a fault shows at once

        return nothing

    def _tune_threads(self, job: Job) -> None:
        if (tuner := self._tuner) is None:
            return
        if tuner.due(now := time.monotonic()):
            tuner.sample(CpuWaits.read())
        if isinstance(job.work, Promote):  # the next standby is about to start
            tuner.shrink(1, now)
        if tuner.size != torch.get_num_threads():
            torch.set_num_threads(tuner.size)

    @property
    def _transfers(self) -> Transfers:
        if self._prepared.transfers is None:
            raise BadBatch("pages are to be copied, and there is no host tier")
        return self._prepared.transfers

    def _bytes_in(self, request: Verify) -> float:
        return (
            count(request.tokens) / self._runner.pools[0].slots * self._prepared.memory.pool_bytes
        )

    def _scrub(self, job: Job, scrub: Scrub) -> Result:
        prepared, weight_bytes = self._prepared, scrub.weights_end - scrub.weights_start
        job.estimate_s = (self._bytes_in(scrub.pages) + weight_bytes) / CHECKED_BYTES_PER_S
        timer = DeviceTimer(prepared.weights.data.device)
        check_weights = prepared.weights.check(scrub.weights_start, scrub.weights_end)
        check_adapters = None
        if (lora := self._runner.lora) and scrub.weights_start == 0 < weight_bytes:
            job.estimate_s += lora.slots.held_bytes / CHECKED_BYTES_PER_S
            check_adapters = lora.scrub()
        bad_indices = self._runner.find_damage(scrub.pages) if scrub.pages.tokens else bytes
        timer.stop()
        marker = Download.start(self._runner.pools[0].checksums[:1])
        if prepared.transfers and scrub.pages.tokens:  # a later step may load into these pages
            prepared.transfers.load_stream.follow_launches()

        def answer() -> Scrubbed:
            marker.wait()
            check_weights()
            if check_adapters:
                check_adapters()
            return Scrubbed(scrub.ticket, bad_indices(), timer.seconds())

        return answer

    def _offload(self, job: Job, offload: Offload) -> Result:
        """Leaves all the work to the thread that waits for the result, so no step is delayed."""
        job.estimate_s = self._transfers.bytes_in(offload.transfer) / CHECKED_BYTES_PER_S
        return lambda: Offloaded(offload.ticket, self._transfers.offload(offload.transfer))

    def _step(self, job: Job, step: Step) -> Result:
        job.estimate_s = sum(len(new.tokens) for new in step.admissions) / CHECKED_BYTES_PER_S
        if lora := self._runner.lora:  # any of them may have to be loaded
            slots = {new.slot for new in step.admissions if new.adapter}
            job.estimate_s += len(slots) * lora.slots.slot_bytes / LOADED_BYTES_PER_S
        if self._late and not self._late.done:
            job.estimate_s += self._late.estimate_s
            self._late.before(step)
        batch = self._runner.check(step)
        job.estimate_s += self._prepared.cost.seconds(batch)
        self._injector.before_forward(step)
        if step.load is None:
            return self._sample(step, self._runner.forward(batch))
        job.estimate_s += self._transfers.bytes_in(step.load) / CHECKED_BYTES_PER_S
        load = self._transfers.load(step.load)
        forward = self._runner.forward(batch, load.wait_for_layer)
        bad_pages, finished = self._runner.verify(step.load), self._sample(step, forward)
        return lambda: replace(finished(), bad_pages=bad_pages(), load_s=load.seconds())

    def _sample(self, step: Step, forward: ForwardOutput) -> Callable[[], StepFinished]:
        self._injector.after_forward(forward)
        if not self._runner.samples:
            return partial(self._runner.sample(forward).wait, step.number)
        built = self._matchers.masks(step, forward)
        sampled = self._runner.sample(forward, built.masks)
        self._matchers.on_sampled(sampled)
        graphed = forward.graphed
        return lambda: replace(
            sampled.wait(step.number),
            grammar_failures=built.failures,
            late_masks=built.late,
            graphed=graphed,
        )
