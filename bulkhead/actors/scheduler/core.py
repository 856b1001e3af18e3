"""The scheduler without I/O: messages and the time go in, and messages come out.

`AdmissionControl` decides which requests have a row and pages, and `Planner` what a step holds.
This class decides whether there may be a step at all: only with an executor that has verified the
pool, and with no verdict on an earlier executor's death outstanding.
"""

import itertools
import logging
from collections import Counter
from operator import itemgetter
from typing import assert_never

from msgspec.structs import replace

from bulkhead.actors.runtime.isolation import Isolation
from bulkhead.actors.scheduler.admission import AdmissionControl
from bulkhead.actors.scheduler.cache.hicache import HiCache
from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.inflight import describe
from bulkhead.actors.scheduler.planner import Planner
from bulkhead.actors.scheduler.recovery import CANARY_ID, CacheAudit, canary, revived, running_pages
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.actors.scheduler.scrubber import Scrubber
from bulkhead.messages.base import Epoch, Outgoing, Role, unpack
from bulkhead.messages.cache_spec import SlidingWindowSpec, SnapshotSpec, max_rows
from bulkhead.messages.config import Config
from bulkhead.messages.faults import Interrupted, Isolated, NonFiniteSeen, Resumed, Verdict
from bulkhead.messages.inboxes import ToScheduler
from bulkhead.messages.lifecycle import PeerDown, PeerUp
from bulkhead.messages.requests import (
    CacheFlushed,
    Cancel,
    FlushCache,
    Output,
    RequestId,
    Sampled,
    Submit,
)
from bulkhead.messages.stats import SchedulerStats
from bulkhead.messages.steps import Compiled, Offloaded, Scrubbed, Step, StepFinished, Verified
from bulkhead.messages.tiers import FlushHost, Found, Granted, Subscribe
from bulkhead.messages.updates import DEFAULT_VERSION, Paused, ServingState

log = logging.getLogger(__name__)

STEPS_PER_REPORT = 32
"""A change in `SchedulerStats` costs a message, so its step counts lag while steps run."""

STEP_COUNTS = itemgetter("eager prefill", "graphed prefill", "eager decode", "graphed decode")


class Scheduler:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.events = events = Counter[str]()
        """How often each notable thing has happened, for statistics and for tests."""
        self.cache = KVCacheManager(config, events)
        self.hicache = HiCache(self.cache, config, events)
        self.admission = AdmissionControl(config, self.cache, self.hicache, events)
        self.planner = Planner(config, self.admission, self.cache, self.hicache, events)
        self.scrubber = Scrubber(config, self.admission, self.cache, self.hicache, events)
        self._tickets = itertools.count()
        self._requests: dict[RequestId, Request] = {}

        self._serving = False
        """There is an executor, and it has verified the running requests' pages."""
        self._audit = CacheAudit(self.cache)
        self._awaiting_verdict: set[Epoch] = set()
        self._last_verdict_at = 0.0
        self._isolated = Isolation(self._is_suspect, self._start_canary)
        self._abandoned: set[RequestId] = set()
        """Suspects that no client waits for. Each is ended as soon as it is cleared."""
        self._redoing: list[Request] = []
        """The running requests that have yet to redo what they lost with the last executor."""
        self._running_alone: Isolated = None
        """Whether the steps in flight hold only the canary, or only a suspect."""
        self._stalled_since: dict[Epoch, float] = {}
        self._recomputed_tokens = 0
        self.state = ServingState()
        self._owes_pause = False
        self._weights_generation = 0
        self._read_bad_weights: list[str] = []
        self._last_progress = 0.0

        self._reported_steps = 0, 0, 0, 0
        """The `STEP_COUNTS`, as `SchedulerStats` gives them."""
        self._reported_stats: SchedulerStats | None = None

    @property
    def stats(self) -> SchedulerStats:
        cache, loads, events = self.cache, self.hicache.loads, self.events
        free, cached = len(cache.pool.free), len(cache.tree.evictable)
        prefill, graphed_prefill, eager, graphed = self._reported_steps
        rows = self.admission.max_rows
        return SchedulerStats(
            running=len(self.admission.running),
            waiting=len(self.admission.waiting),
            max_running=self.admission.max_running,
            max_rows=rows if rows < self._config.limits.max_running_requests else 0,
            total_pages=cache.pool.total,
            free_pages=free,
            cached_pages=cached,
            used_pages=cache.pool.total - free - cached,
            swa_usage=cache.usage(SlidingWindowSpec),
            snapshot_usage=cache.usage(SnapshotSpec),
            evicted_pages=events.get("eviction", 0),
            preemptions=events.get("preemption", 0),
            silent_steps=events.get("silent step", 0),
            loaded_pages=loads.loaded_pages,
            loaded_snapshots=loads.loaded_snapshots,
            load_s=loads.load_s,
            prefill_steps=prefill + graphed_prefill,
            graphed_prefill_steps=graphed_prefill,
            eager_decode_steps=eager,
            graphed_decode_steps=graphed,
            scrub_passes=events.get("scrub pass", 0),
            scrub_s=self.scrubber.busy_s,
            damaged_pages=events.get("damaged page", 0),
            unchecked_pages=events.get("unchecked page", 0),
            speculating=self.planner.speculating,
            replica=self._config.replica,
        )

    @property
    def idle(self) -> bool:
        """Whether the scheduler holds nothing but cached pages, and waits for no other actor."""
        admission = self.admission
        work = self._requests or self.planner.inflight or admission.running or admission.waiting
        recovery = self._awaiting_verdict or self._isolated or self._stalled_since
        return self._serving and self.hicache.idle and self._audit.done and not (work or recovery)

    def receive(self, message: ToScheduler, now: float) -> list[Outgoing]:
        match message:
            case Submit():
                self._submit(message, now)
            case Cancel():
                self._cancel(message.id, now)
            case StepFinished():
                return self._commit(message, now)
            case Verified():
                self._on_verified(message)
            case Scrubbed():
                return self.scrubber.on_answer(message, now)
            case Compiled():
                return self._on_compiled(message, now)
            case FlushCache():
                if flushed := not self._requests or self._has_paused:
                    self._drop_kv(now)
                    self.hicache.link.send(FlushHost())
                return [(Role.GATEWAY, CacheFlushed(message.ticket, flushed))]
            case ServingState():
                self._on_state(message, now)
            case Subscribe():
                self.hicache.offloads.triggers = message.triggers
            case Found():
                self.hicache.loads.on_found(message)
            case Granted():
                # A suspect runs with nothing else in flight.
                may_copy = self._serving and not self._awaiting_verdict and not self._isolated
                if offload := self.hicache.offloads.on_granted(message, may_copy=may_copy):
                    return [(Role.EXECUTOR, offload)]
            case Offloaded():
                self._on_offloaded(message, now)
            case Verdict():
                return self._on_verdict(message, now)
            case PeerUp():
                return self._on_peer_up(message, now)
            case PeerDown():
                return self._on_peer_down(message, now)
            case _:
                assert_never(message)
        return []

    def advance(self, now: float) -> list[Outgoing]:
        """Call after each burst of messages, and a few times a second."""
        outgoing = self._expire(now)
        self.hicache.loads.look_ahead()
        if self.state.paused:
            outgoing += self._report_pause(now)
        elif self._serving and not self._awaiting_verdict:
            if not self.planner.inflight:
                self._last_progress = now
            may_scrub = self._audit.done and not (self._isolated or self._stalled_since)
            if may_scrub and (scrub := self.scrubber.next_slice(now)):
                outgoing.append((Role.EXECUTOR, scrub))
            steps = []
            while step := self._plan(now):
                steps.append(step)
            if not may_scrub:
                self.admission.released.clear()
            elif scrub := self.scrubber.slice_before(steps, now):
                outgoing.append((Role.EXECUTOR, scrub))
            outgoing += [(Role.EXECUTOR, step) for step in steps]
            for request in self.admission.needs_grammar:
                outgoing.append((Role.EXECUTOR, request.compile(next(self._tickets))))
            self.admission.needs_grammar.clear()
            if not self._requests:
                outgoing += self._report_resumed(now)
            if verify := self._audit.next_slice():
                outgoing.append((Role.EXECUTOR, verify))
            if not self._isolated:
                self.hicache.offloads.offer(stepping=bool(self.planner.inflight))
        outgoing += self.hicache.link.flush()
        if (stats := self.stats) != self._reported_stats:
            self._reported_stats = stats
            outgoing.append((Role.GATEWAY, stats))
        return outgoing

    @property
    def _has_paused(self) -> bool:
        return self.state.paused and not (self.planner.inflight or self.scrubber.is_asking)

    def _on_state(self, state: ServingState, now: float) -> None:
        if state.updates != self.state.updates:
            self._drop_kv(now)
            for request in self._requests.values():
                request.forget_prompt_logprobs()
        self.state, self._owes_pause = state, state.paused

    def _report_pause(self, now: float) -> list[Outgoing]:
        """A stall ends once the executor could serve: the rest of the pause is not the fault's."""
        if not (self._serving and self._has_paused) or self._awaiting_verdict:
            return []
        owed, self._owes_pause = self._owes_pause, False
        return self._report_resumed(now) + [(Role.SUPERVISOR, Paused(self.state.ticket))] * owed

    def _drop_kv(self, now: float) -> None:
        """Empties the device's cache. Requests keep their tokens, and are computed again."""
        self.admission.recompute(list(self.admission.running), now)
        self.hicache.loads.forget_all()
        self.cache.flush()

    def _plan(self, now: float) -> Step | None:
        planner = self.planner
        if self._isolated:
            if planner.inflight:
                return None
            if suspect := self._next_suspect():
                self._running_alone = self._isolated.kind_of(suspect.submit.id)
                may_run = suspect.phase is Phase.RUNNING or self._audit.done
                return planner.plan_alone(suspect, now) if may_run else None
        if planner.full:
            return None
        # Suspects are left only while they wait for a slow grammar, which must not stop the others.
        self._running_alone = None
        suspects = self._queued_suspects()
        if self._resuming(suspects):
            step = planner.plan(now, prefill=False, without=suspects)
            if step or planner.inflight:
                return step
        if self._audit.done:
            self.admission.admit(now)
        return planner.plan(now, prefill=True, without=suspects)

    def _resuming(self, isolated: list[Request]) -> bool:
        """After a takeover, decodes run by themselves until they have redone their lost work.

        If a prompt then faults again, it alone has two strikes, and no other request is isolated.
        """
        if self._stalled_since and not self.planner.inflight:
            return True
        self._redoing = [r for r in self._redoing if r.is_suspect and r.phase is Phase.RUNNING]
        decodes = (r for r in self._redoing if r.can_run and r.num_tokens_to_schedule <= 1)
        return any(request not in isolated for request in decodes)

    def _submit(self, submit: Submit, now: float) -> None:
        earlier = self._requests.get(submit.id)
        if earlier is None or earlier.submit.attempt < submit.attempt:
            request = Request.of(submit, now)
            request.fault.cleared_at = earlier.fault.cleared_at if earlier else 0
            self._end(submit.id, now)
            self._add(request, now)

    def _add(self, request: Request, now: float) -> None:
        self._requests[request.submit.id] = request
        self.admission.add(request, now)

    def _cancel(self, request_id: RequestId, now: float) -> None:
        if self._is_suspect(request_id):
            self._abandoned.add(request_id)
        else:
            self._end(request_id, now)

    def _end(self, request_id: RequestId, now: float) -> None:
        self._abandoned.discard(request_id)
        if (request := self._requests.pop(request_id, None)) is not None:
            self.admission.end(request, now)

    def _fail(self, failures: list[Output], now: float) -> list[Outgoing]:
        for output in failures:
            self._end(output.id, now)
        return [(Role.TOKENIZER, Sampled(failures))] if failures else []

    def _expire(self, now: float) -> list[Outgoing]:
        """Fails the requests that have waited too long and never run. Begun work is finished."""
        if (timeout_s := self._config.scheduler.queue_timeout_s) is None:
            return []
        error = f"the request waited in the queue for more than {timeout_s:g} s"
        failures = [
            request.failure(error, "expired")
            for request in self.admission.waiting.waiting_since_before(now - timeout_s)
            if request.queue.queued_s is None and not (request.submit.output or request.is_suspect)
        ]
        return self._fail(failures, now)

    def _on_verified(self, answer: Verified) -> None:
        bad_pages = unpack(answer.bad_pages)
        self.admission.released.clear()  # their damage may be the fault's, or the pool may be new
        if self._serving:
            self.hicache.invalidate(self._audit.on_answer(bad_pages))
        else:  # a new executor's first answer, which covers the running requests
            self._recomputed_tokens += self.admission.drop_bad_pages(set(bad_pages))
            self._audit = CacheAudit(self.cache)
            self._serving = self.hicache.link.drained = True
        self.hicache.pool_is_new &= not self._audit.done

    def _on_compiled(self, answer: Compiled, now: float) -> list[Outgoing]:
        for request in self.admission.running:
            if request.grammar.ticket == answer.ticket:
                failure = request.on_compiled(answer)
                return self._fail([failure] if failure else [], now)
        return []

    def _on_offloaded(self, report: Offloaded, now: float) -> None:
        if damaged := self.hicache.offloads.damaged(report):
            log.warning("%d pages on the device failed their checksums", len(damaged))
            self.scrubber.repair(damaged, now)
        self.hicache.offloads.finish(report)

    def _commit(self, result: StepFinished, now: float) -> list[Outgoing]:
        commit, events = self.planner.commit(result, now), self.events
        self._last_progress = now
        self.scrubber.on_step_finished(now, finite=not commit.retried)
        kind = "prefill" if commit.step.prompt_tokens else "decode"
        events[f"graphed {kind}" if result.graphed else f"eager {kind}"] += 1
        if not self.planner.inflight or result.number % STEPS_PER_REPORT == 0:
            self._reported_steps = STEP_COUNTS(events)
        for output in commit.outputs:
            if output.finish is not None:
                del self._requests[output.id]
        for request_id in sorted(self._abandoned):
            if not self._is_suspect(request_id):
                self._end(request_id, now)
        outgoing: list[Outgoing] = []
        if outputs := commit.outputs:
            if (version := self.state.version) != DEFAULT_VERSION:
                outputs = [replace(output, weight_version=version) for output in outputs]
            outgoing.append((Role.TOKENIZER, Sampled(outputs)))
        else:
            events["silent step"] += 1
        if commit.retried or commit.failed:
            retried = [request.submit.name for request in commit.retried]
            failed = [request.submit.name for request in commit.failed]
            shape = commit.step.shape(r.num_computed_tokens for r in commit.step.requests)
            outgoing.append((Role.SUPERVISOR, NonFiniteSeen(result.number, shape, retried, failed)))
        return outgoing + self._report_resumed(now)

    def _report_resumed(self, now: float) -> list[Outgoing]:
        lost = self._recomputed_tokens, self._read_bad_weights
        reports: list[Outgoing] = [
            (Role.SUPERVISOR, Resumed(dead, (now - since) * 1000, *lost))
            for dead, since in self._stalled_since.items()
        ]
        self._stalled_since.clear()
        self._recomputed_tokens, self._read_bad_weights = 0, []
        return reports

    def _on_peer_up(self, peer: PeerUp, now: float) -> list[Outgoing]:
        if peer.role is Role.GATEWAY:
            self._reported_stats = None
        if peer.role is Role.CACHE_CONTROLLER:
            self.hicache.link.connect()
        if peer.role is not Role.EXECUTOR:
            return []
        if self.cache.pool.total == 0:
            self.cache.open(peer.pool_tokens)
            self.admission.set_rows(max_rows(self._config, peer.pool_tokens))
        self.planner.num_draft_tokens = peer.block
        self.hicache.pool_is_new |= peer.reloaded
        # An executor is introduced only when its predecessor can no longer reach any memory.
        self.hicache.on_executor_fenced()
        if peer.weights_generation != self._weights_generation:
            self._weights_generation = peer.weights_generation
            damage = self.scrubber.distrust_all(now)
            self._read_bad_weights += damage.readers
            self._recomputed_tokens += damage.recomputed_tokens
        self.scrubber.start(peer.weight_bytes)
        # Sent even when empty: the answer says that an earlier scheduler's steps have drained.
        return [(Role.EXECUTOR, running_pages(self.admission.running, self.cache))]

    def _on_peer_down(self, peer: PeerDown, now: float) -> list[Outgoing]:
        self.events["death during isolation"] += bool(self._isolated)
        self.events["death before a verdict"] += bool(self._awaiting_verdict)
        if peer.role is Role.TOKENIZER:  # the gateway will submit every request again
            for request_id in list(self._requests):
                self._cancel(request_id, now)
        if peer.role is Role.CACHE_CONTROLLER:
            self.hicache.on_controller_down()
        return self._on_executor_down(peer.epoch, now) if peer.role is Role.EXECUTOR else []

    def _on_executor_down(self, dead: Epoch, now: float) -> list[Outgoing]:
        inflight = self.planner.inflight
        interrupted = {request: None for step in inflight for request in step.requests}
        involved = {request.submit.id: request.mark_suspect() for request in interrupted}
        report = Interrupted(
            dead,
            list(involved.values()),
            describe(inflight, in_full=bool(self._config.supervisor.crash_dump_folder)),
            never_served=not self._serving,
            copying=self.hicache.link.copying,
            isolated=self._running_alone if inflight else None,
        )
        if inflight and report.isolated is None:
            self._isolated.add(id for id, r in self._requests.items() if r not in interrupted)
        self._awaiting_verdict.add(dead)
        self._stalled_since[dead] = self._last_progress if inflight else now
        self._serving = False
        self.planner.abandon_inflight(now)
        self._redoing = list(interrupted)
        for request in reversed(interrupted):
            if request.phase is Phase.ENDED:
                self._revive(request, now)
        return [(Role.SUPERVISOR, report)]

    def _revive(self, ended: Request, now: float) -> None:
        """Makes a suspect of a request that ended before its last steps crashed the executor."""
        if later := self._requests.get(ended.submit.id):
            later.fault.cleared_at = max(later.fault.cleared_at, ended.fault.cleared_at)
        elif request := revived(ended, now):
            self._add(request, now)
            self._abandoned.add(request.submit.id)

    def _on_verdict(self, verdict: Verdict, now: float) -> list[Outgoing]:
        self._awaiting_verdict.remove(verdict.dead)
        self._last_verdict_at, live = now, self._requests
        # A convicted request's other choices, and copies of it, would each cost another executor.
        refused = {live[id].submit.fingerprint for id in verdict.convicted if id in live} - {""}
        failures = [
            request.failure(verdict.error)
            for request_id, request in live.items()
            if request_id in verdict.convicted or request.submit.fingerprint in refused
        ]
        outgoing = self._fail(failures, now)
        self._isolated.add(verdict.isolate)
        self._isolated.advance()
        return outgoing

    def _is_suspect(self, request_id: RequestId) -> bool:
        request = self._requests.get(request_id)
        return request is not None and request.is_suspect

    def _queued_suspects(self) -> list[Request]:
        return [self._requests[id] for id in self._isolated.queue if self._is_suspect(id)]

    def _next_suspect(self) -> Request | None:
        """The suspect to run alone. One that waits for its grammar lets a later one go first."""
        self._isolated.advance()
        suspects = self._queued_suspects()
        if suspects and not suspects[0].awaits_grammar:
            return suspects[0]
        return next((suspect for suspect in suspects if suspect.can_run), None)

    def _start_canary(self) -> RequestId:
        """Queues a canary. One is due only as a verdict arrives."""
        limits, now = self._config.limits, self._last_verdict_at
        pool_tokens = self.cache.pool.total * limits.page_size
        capacity = min(limits.context_length, pool_tokens)
        self._add(canary(capacity, now, generates=not self._config.model.pooling), now)
        return CANARY_ID
