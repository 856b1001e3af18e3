"""One rank of a simulated executor. It speaks the real protocol, over pools that outlive it.

Tokens are derived from what a row's pages really hold, so a wrong, reused or stale page changes
them. Unless its context is dead, a dying rank continues its steps and copies until it has exited.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import chain, takewhile
from typing import Literal, assert_never

import attrs
import numpy as np
from msgspec.structs import replace

from bulkhead.actors.scheduler.released import SLICE_BYTES
from bulkhead.gpu.lora.rows import RowAdapters
from bulkhead.gpu.runner.checks import ReportRuns, StepChecker
from bulkhead.gpu.runner.row_images import RowImages
from bulkhead.messages.base import Role, pack, unpack
from bulkhead.messages.cache_spec import cache_groups
from bulkhead.messages.config import Fallback
from bulkhead.messages.faults import Faulted, FaultKind, Inject
from bulkhead.messages.inboxes import ToExecutor
from bulkhead.messages.lifecycle import (
    HeldMemory,
    Hurry,
    LoadWeights,
    PeerDown,
    PeerUp,
    Promote,
    Ready,
    Rendezvous,
    StepTimes,
    WeightsLoaded,
)
from bulkhead.messages.nodes import Spawn
from bulkhead.messages.steps import (
    BuildMask,
    Compile,
    Compiled,
    Offload,
    Offloaded,
    Scrub,
    Scrubbed,
    Step,
    StepFinished,
    Verified,
    Verify,
)
from bulkhead.messages.tiers import DamageFound
from bulkhead.messages.updates import DEFAULT_VERSION, WeightsOrder
from bulkhead.testing.simulation import by_position, model
from bulkhead.testing.simulation.damage import broken_by
from bulkhead.testing.simulation.device import Device, Pass, Row, Rows
from bulkhead.testing.simulation.group import JOB_S, Group, Runs
from bulkhead.testing.simulation.memory import Copy, Transfers
from bulkhead.testing.simulation.weights import MIXED, Updater
from bulkhead.testing.simulation.world import START_S, Process, World

STICKY = (FaultKind.ILLEGAL_ACCESS, FaultKind.DEVICE_ASSERT)
SLOW_MASK_SHARE, LATE_MASK_SHARE = 0.2, 0.05
WEIGHT_BYTES = 5 * SLICE_BYTES["cpu"] // 2


@attrs.define
class Job:
    work: Verify | Scrub | LoadWeights | Step
    awaited: list[Copy]
    """A step's load, or all the copies that came before a `Verify`."""
    scheduler: int
    report_runs: ReportRuns | None
    bad_pages: bytes = b""
    passes: list[Pass] = attrs.field(factory=list)
    """A step's, once it has begun."""
    load_is_due: bool = False
    """The step has a load, which waits for the scrubs before it."""


class Executor(Process[ToExecutor]):
    def __init__(self, world: World, spawn: Spawn, device: Device, group: Group) -> None:
        super().__init__(world, spawn, group.epoch)
        self.device, self.group = device, group
        self.loaded = spawn.memory is None
        """Whether this executor allocated the held memory itself."""
        self.spoil_next_step = self.dissent = False
        """With `dissent`, the rank reports another token than the rest of its stage."""
        config = spawn.config
        self._checker = StepChecker(config.limits, model.VOCAB_SIZE, cache_groups(config))
        self._adapters = RowAdapters(config) if config.lora else None
        self._images, self._rows = RowImages(config), Rows(config)
        self._transfers = Transfers(world, device.pools, device.host if config.tiers else None)
        self._broken = world.scenario.broken_fallback in config.fallbacks()
        self._jobs: deque[Job] = deque()
        self._busy = False
        self._scheduler = 0
        """Counts the schedulers, so that none gets the answers that an earlier one asked for."""
        self._poison: set[int] = set()
        self._writes_on_exit = self._has_rendezvous = False
        self._compiling: dict[int, Compile | BuildMask] = {}
        self._matchers: dict[int, Compile] = {}
        self._masks: dict[int, Literal["prebuilt", "slow", "in step", "late"]] = {}
        """How each row's next mask is built. A "slow" one must be asked for with `BuildMask`."""
        self._slow_rows: set[int] = set()
        self._updater = Updater(
            world,
            device,
            lambda: self.has_context,
            lambda: self.running and any(isinstance(job.work, Step | Scrub) for job in self._jobs),
            partial(self.send, Role.SUPERVISOR),
        )

    @property
    def step(self) -> Step | None:
        work = self._jobs[0].work if self._busy else None
        return work if isinstance(work, Step) else None

    @property
    def has_context(self) -> bool:
        return self.device.writer is self

    def start(self) -> None:
        if self.device.spoiled and self.world.rng.random() < 0.5:
            self.fault(FaultKind.ILLEGAL_ACCESS)
        elif self.config.rank == 0 or self._has_rendezvous:
            if self.config.rank == 0 and self.config.parallelism.ranks > 1:
                self.send(Role.SUPERVISOR, Rendezvous("", self.epoch))
            self.group.meet(self.config.rank, self)

    def report_ready(self) -> None:
        slots = self.device.host_pages if self.device.host else 0
        memory = HeldMemory(WEIGHT_BYTES, 0, self.device.tokens, tied_head=False, host_pages=slots)
        name = DEFAULT_VERSION.encode()
        memory = replace(memory, fingerprint=name, weights_digest=name)
        self.send(Role.SUPERVISOR, Ready(replace(memory, step_times=StepTimes(0, 0))))

    def receive(self, message: ToExecutor) -> None:
        if isinstance(message, Step | Verify | Scrub | LoadWeights | Offload):
            assert self.has_context, "a standby was given work"
        match message:
            case Step():
                self._queue(message, [], self._check(message))
            case Scrub() | LoadWeights():
                self._queue(message, [])
            case Verify():
                self._queue(message, self._transfers.under_way.copy())
            case Offload():
                answer = partial(self._offloaded, message.ticket, self._scheduler)
                self._transfers.start(message.transfer, answer, to_host=True)
            case Compile() | BuildMask():
                if isinstance(message, BuildMask) and self.config.shard.last:
                    assert self._masks[message.row] in ("slow", "in step"), "no mask is due"
                    assert message.token == self._rows[message.row].tokens[-1]
                    self.world.note("mask built between steps")
                self._compiling[message.row], scheduler = message, self._scheduler
                self.world.within(2 * JOB_S, lambda: self._compile(message, scheduler))
            case WeightsOrder():
                self._updater.receive(message)
            case Rendezvous():
                assert message.port == self.group.epoch, "a rank is called to another group"
                self._has_rendezvous = True
                if self.started:
                    self.group.meet(self.config.rank, self)
            case Promote():
                assert self.device.writer is None, "two executors can write to the pool"
                self.device.writer, self.role = self, Role.EXECUTOR
                self._poison.update(message.poison_tokens)
            case Inject():
                assert message.token_id is not None
                self._poison.add(message.token_id)
            case PeerDown():
                self._compiling.clear()
                self._scheduler += 1
            case Hurry():
                self.world.note("hurried")
            case PeerUp():
                pass
            case _:
                assert_never(message)

    def begin(self, step: Step) -> list[Pass]:
        job, world = self._jobs[0], self.world
        job.bad_pages = b"".join(map(self._transfers.finish_load, job.awaited))
        if job.bad_pages:
            world.note("bad pages loaded")
        self._take_matchers(step)
        batch = self._rows.apply(step)
        job.passes = passes = [Pass(self.device, self._rows, row, count) for row, count in batch]
        assert not self.device.half_loaded, "a step runs on weights that are half loaded"
        for forward, (_, count) in zip(passes, batch, strict=True):
            forward.read_images(world.image_files)
            is_whole = count == len(forward.row.tokens)
            assert is_whole or not self.config.model.needs_whole_inputs, "an input is cut"
        for forward in passes if world.damage.all else ():
            forward.trace(self.device.weights.values())
            stale = forward.causes & world.damage.known_at(step)
            assert not stale, "a step reads what followed from known damage"
        if world.scenario.training_steps:
            _, told = world.damage.versions[id(step)]
            assert told == self.device.version, f"a step of {told} runs on {self.device.version}"
            for forward in passes:
                forward.check_version(told)
        if self.spoil_next_step:
            self.spoil_next_step, index = False, world.rng.randrange(len(batch))
            passes[index].spoil(world.rng, drafted=index < step.drafted)
        if step.number % self.config.parallelism.ranks == self.config.rank:
            self._maybe_fault(step, [(self._rows[row], count) for row, count in batch])
        if not self.running and self.has_context:
            world.note("write by a dying executor")
        return passes

    def finish(self, runs: Runs | None) -> None:
        """Reports the step. `runs` is None on a stage before the last."""
        job, step = self._jobs[0], self.step
        assert step is not None
        late = self._late_masks(step) if runs else []
        if runs and late:  # without its mask, a row samples other tokens
            runs = [[0] * len(run) if index in late else run for index, run in enumerate(runs)]
        for row, run in zip(unpack(step.rows), runs or (), strict=False):
            self._rows[row].append(run)
        lengths = [len(run) for run in (runs or [])[: step.drafted]]
        if job.report_runs:
            job.report_runs(np.array(lengths))
        tokens = [*chain.from_iterable(runs or ())]
        if tokens and self.dissent:
            self.world.note("ranks disagree")
            self.dissent = False
            tokens[self.world.rng.randrange(len(tokens))] += 1 + self.config.rank
        busy_s = self.world.scenario.round_cost if step.drafted else 1.0
        result = StepFinished(
            step.number,
            pack(tokens),
            bad_pages=job.bad_pages,
            runs=pack(lengths),
            busy_s=busy_s if self.world.scenario.round_cost else 0.0,
            late_masks=late,
            pooled=pack(tokens) if self.config.model.pooling else b"",
        )
        self._answer(self._with_positions(result, job.passes, runs or []))

    def fault(self, kind: FaultKind, culprits: Iterable[tuple[int, int]] = ()) -> None:
        if self.running:
            self.die(Faulted(kind, f"a simulated {kind}", fenced=kind in STICKY), culprits)
            if kind in STICKY:
                self.gone()

    def stray(self, kind: FaultKind) -> None:
        """Faults, and corrupts memory at the last moment at which it still can."""
        self._writes_on_exit = True
        self.fault(kind)

    def exiting(self) -> None:
        self.group.sever()

    def gone(self) -> None:
        if self.has_context:
            self.device.writer = None
            self._transfers.stop()
            if (step := self.step) and self.config.model.recurrence and not self._jobs[0].passes:
                self.world.note("state torn")
                for row, count in self._rows.apply(step):
                    Pass(self.device, self._rows, row, count).tear()
            if self._writes_on_exit:
                self.device.scribble(self.world.rng)

    def _compile(self, request: Compile | BuildMask, scheduler: int) -> None:
        if self._compiling.get(request.row) is request:
            if isinstance(request, Compile):
                self._matchers[request.row] = request
            elif request.row in self._masks:
                self._masks[request.row] = "prebuilt"
            self._slow_rows.discard(request.row)
            if slow := self.config.shard.last and self.world.rng.random() < SLOW_MASK_SHARE:
                self._slow_rows.add(request.row)
            self.send(Role.SCHEDULER, Compiled(request.ticket, slow=slow))
        elif scheduler == self._scheduler:
            self.send(Role.SCHEDULER, Compiled(request.ticket, "its row has gone to another"))

    def _take_matchers(self, step: Step) -> None:
        for new in step.admissions:
            self._masks.pop(new.row, None)
            if new.sampling.grammar:
                self._masks[new.row] = "prebuilt"
                matcher = self._matchers.pop(new.row)
                output = new.tokens[4 * new.prompt_length :]
                assert (matcher.grammar, matcher.output) == (new.sampling.grammar, output)
                self.world.note("grammar")

    def _late_masks(self, step: Step) -> list[int]:
        """Each rank finds late masks by itself, and a row's masks stay late after the first."""
        late = []
        for index, row in enumerate(unpack(step.rows)):
            if row not in self._masks or self._rows[row].length < len(self._rows[row].tokens):
                continue
            assert self._masks[row] != "slow", "a step waits for a mask that is known to be slow"
            if self._masks[row] == "prebuilt":
                self._masks[row] = "slow" if row in self._slow_rows else "in step"
            elif self._masks[row] == "late" or self.world.rng.random() < LATE_MASK_SHARE:
                self._masks[row] = "late"
                self.world.note("late mask")
                late.append(index)
        return late

    def _with_positions(self, result: StepFinished, passes: list[Pass], runs: Runs) -> StepFinished:
        for index, (forward, run) in enumerate(zip(passes, runs, strict=False)):
            result.logprobs.extend(by_position.logprobs_of(index, forward, run))
        if self.config.shard.part == 0:
            records = enumerate(map(by_position.routed_experts_of, passes))
            result.routed_experts.update((index, own) for index, own in records if own)
        return result

    def _check(self, step: Step) -> ReportRuns | None:
        """Runs the real executor's host check, as the step arrives."""
        batch, _ = self._checker.check(step, [pool.pages for pool in self.device.pools])
        self._images.admit(step.admissions)
        for span in self._images.locate(batch).image_spans if self._images.in_use else ():
            self.world.note(
                "whole image" if span.length == span.image.tokens else "part of an image"
            )
        if self._adapters:
            held = self._adapters.digests.copy()
            self.world.seen["adapter evicted"] += any(held[s] for s in self._adapters.apply(step))
        if not step.drafted:
            return None
        assert self.config.num_draft_tokens > 1, "a step drafts, and there is no drafter"
        return self._checker.lengths.expect(batch.draft_batch)

    def _queue(
        self,
        work: Verify | Scrub | LoadWeights | Step,
        awaited: list[Copy],
        report_runs: ReportRuns | None = None,
    ) -> None:
        loads = isinstance(work, Step) and work.load is not None
        self._jobs.append(Job(work, awaited, self._scheduler, report_runs, load_is_due=loads))
        self._start_next_job()

    def _start_loads(self) -> None:
        for job in takewhile(lambda job: not isinstance(job.work, Scrub), self._jobs):
            if job.load_is_due and self.has_context:
                assert isinstance(job.work, Step) and job.work.load
                load = self._transfers.start(job.work.load, self._copied, to_host=False)
                job.awaited, job.load_is_due = [load], False

    def _offloaded(self, ticket: int, scheduler: int, copy: Copy) -> None:
        if copy.bad_pages:
            self.world.note("bad pages kept from the host tier")
            self.send(Role.SUPERVISOR, DamageFound())
        if scheduler == self._scheduler:
            self.send(Role.SCHEDULER, Offloaded(ticket, pack(copy.bad_pages)))
        self._copied(copy)

    def _copied(self, _: Copy) -> None:
        if not self.running:
            self.world.note("copy by a dying executor")
        self._start_next_job()

    def _start_next_job(self) -> None:
        self._start_loads()
        if self._jobs and not self._busy and not any(copy.left for copy in self._jobs[0].awaited):
            self._busy = True
            match work := self._jobs[0].work:
                case Step():
                    self.group.enter(self)
                case Verify():
                    self.world.within(JOB_S, self._verify, work)
                case Scrub():
                    self.world.within(JOB_S, self._scrub, work)
                case LoadWeights():
                    self.device.half_loaded |= self.has_context and bool(self.device.weights)
                    self.world.within(START_S[1], self._load_weights, work)

    def _answer(self, result: StepFinished | Verified | Scrubbed | WeightsLoaded) -> None:
        job, self._busy = self._jobs.popleft(), False
        if isinstance(result, WeightsLoaded):
            self.send(Role.SUPERVISOR, result)
        elif job.scheduler == self._scheduler:
            self.send(Role.SCHEDULER, result)
        self.world.within(0, self._start_next_job)

    def _verify(self, request: Verify) -> None:
        device, pages = self.device, unpack(request.pages[0])
        if self.has_context and device.spoiled:
            self.fault(FaultKind.ILLEGAL_ACCESS)
        if not self.has_context:
            return
        bad = dict.fromkeys(pages[at] for at, _ in device.damaged(0, pages, request))
        if bad:
            self.world.note("bad pages found")
        for group, packed in enumerate(request.pages[1:], 1):
            for at, _ in device.damaged(group, unpack(packed), request):
                self.world.note(f"bad {device.pools[group].name} found")
                bad[pages[at]] = None
        self._answer(Verified(pack(bad)))

    def _scrub(self, scrub: Scrub) -> None:
        if not self.has_context:
            return
        device, request, bad = self.device, scrub.pages, []
        assert device.version != MIXED, "a scrub reads weights that are half written"
        span = range(scrub.weights_start, scrub.weights_end)
        if found := [damage for offset, damage in device.weights.items() if offset in span]:
            self.world.note("damaged weights found")
            for damage in found:
                damage.found_in = 0
            self.fault(FaultKind.DAMAGED_WEIGHTS)
            return
        for group, packed in enumerate(request.pages):
            for at, wrong in device.damaged(group, unpack(packed), request):
                explained = (v in (model.GARBAGE, model.NAN) or broken_by([v]) for v in wrong)
                assert all(explained), "a scrub raises a false alarm"
                self.world.note(f"damaged {device.pools[group].name} scrubbed")
                bad.append(at)
                for damage in broken_by(wrong):
                    damage.found_in = scrub.ticket
                    found.append(damage)
        if bad:
            self.send(Role.SUPERVISOR, notice := DamageFound())
            self.world.damage.notices[id(notice)] = notice, found
        self._answer(Scrubbed(scrub.ticket, pack(bad), 0.0))

    def _load_weights(self, order: LoadWeights) -> None:
        if not self.running:
            self.world.note("death during a reload")
        elif self.device.half_loaded and self.world.scenario.checkpoint_is_gone:
            self.fault(FaultKind.DAMAGED_WEIGHTS)
        else:
            self.world.note("weights reloaded")
            self.device.weights, self.device.half_loaded = {}, False
            self._answer(WeightsLoaded(order.fingerprint))

    def _maybe_fault(self, step: Step, batch: list[tuple[Row, int]]) -> None:
        guilty = [row.sampling for row, count in batch if self._faults_on(row, count)]
        scenario = self.world.scenario
        rows = step.drafted if scenario.broken_fallback is Fallback.SPECULATION else len(batch)
        if guilty or (self._broken and rows >= scenario.broken_rows):
            kind = FaultKind.ILLEGAL_ACCESS if self._broken or step.number % 2 else FaultKind.HANG
            self.fault(kind, [(sampling.seed, sampling.choice) for sampling in guilty])

    def _faults_on(self, row: Row, count: int) -> bool:
        poisoned = not self._poison.isdisjoint(row.tokens[: row.prompt_length])
        return poisoned or model.TRAP in row.tokens[row.length : row.length + count]
