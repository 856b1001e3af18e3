"""Follows each death until its incident is complete, and decides what to do beyond replacing the
actor: back off, switch a feature off, or give up.

The *reporter* is the actor that was sending work to the dead one: the scheduler for an executor,
and the gateway for a tokenizer or scheduler. A gateway's reporter is its successor. It reports the
requests in flight (`Interrupted`), waits for the `Verdict`, and later reports how long the streams
stalled (`Resumed`). If a scheduler dies before that, the gateway's report on the scheduler's death
covers the whole stall.
"""

import logging
from pathlib import Path

import attrs
from msgspec.structs import replace

from bulkhead.actors.supervisor.attribution import (
    EXTERNAL_SIGNALS,
    WINDOW_S,
    Death,
    FaultAttribution,
    Finding,
)
from bulkhead.actors.supervisor.children import (
    RANKED_ROLES,
    TIER_ROLES,
    Cause,
    Child,
    ChildTable,
    State,
)
from bulkhead.actors.supervisor.effects import Exit, WriteCrashDump
from bulkhead.actors.supervisor.failover import Failover
from bulkhead.actors.supervisor.incidents import IncidentLog
from bulkhead.actors.supervisor.replicas import Replicas
from bulkhead.actors.supervisor.shutdown import ShutdownSequence
from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.config import Fallback
from bulkhead.messages.faults import (
    CallsLost,
    CrashDump,
    Faulted,
    FaultKind,
    Incident,
    Interrupted,
    Resumed,
    Verdict,
)
from bulkhead.messages.lifecycle import TakeOver
from bulkhead.messages.tiers import DamageFound

log = logging.getLogger(__name__)

LIKE_A_LOST_NODE = (FaultKind.COLLECTIVE, FaultKind.HANG)
"""How the loss of a node first appears to the ranks on other nodes."""

_LIKE_A_COLD_START = (FaultKind.EXCEPTION, FaultKind.OUT_OF_MEMORY, FaultKind.HANG)
"""The deaths that a warm-up that was cut short may have caused."""

_NATIVE_CRASHES = (FaultKind.ILLEGAL_ACCESS, FaultKind.DEVICE_ASSERT, FaultKind.CRASH)
"""The deaths that miscompiled C kernels cause. They leave no traceback."""


class Unrecoverable(Exception):
    """No recovery is left to try. The message says why."""


@attrs.define
class OpenFault:
    dead: Child
    cause: Cause | None
    """None if a node was lost, which is attributed to no process."""
    incident: Incident
    reporter: Child | None
    scheduler: Child | None
    """The scheduler whose requests wait for the dead actor's successor."""
    was_starting: bool = False
    fails_startup: bool = False
    report: Interrupted | None = None
    attributed: bool = False
    resumption: Resumed | None = None

    @property
    def suspected_nodes(self) -> set[int]:
        """The nodes that may be down. A node leaves the set when one of its ranks reports or exits.

        Waiting for that costs nothing, since the successor has to wait for the same event.
        """
        if self.attributed or self.dead.stuck or self.incident.kind not in LIKE_A_LOST_NODE:
            return set()
        heard = {0, *(process.node for process in self.dead.faults)}
        return {process.node for process in self.dead.writers} - heard

    @property
    def awaits_successor(self) -> bool:
        served = not (self.was_starting or self.fails_startup)
        return self.dead.role is Role.GATEWAY and served and self.reporter is None

    @property
    def has_reporter(self) -> bool:
        return self.reporter is not None and self.reporter.state is State.READY


@attrs.define
class FaultHandler:
    _child_table: ChildTable
    _replicas: Replicas
    _attribution: FaultAttribution
    _incident_log: IncidentLog
    _shutdown: ShutdownSequence
    open_faults: dict[Epoch, OpenFault] = attrs.field(factory=dict)
    """The faults that still await a report, by the dead actor's epoch."""

    def open(
        self, dead: Child, cause: Cause, now: float, *, was_starting: bool, first_start: bool
    ) -> None:
        actors = self._child_table.actors_of(dead)
        warm = dead.role is Role.EXECUTOR and actors.ready(Role.STANDBY)
        action = "the standby takes over" if warm else f"a new {dead.role} starts"
        if cause.fault.kind is FaultKind.DAMAGED_WEIGHTS:
            actors.send(Role.CACHE_CONTROLLER, DamageFound())
            action = self._on_damaged_weights(dead, cause, now)
        incident = self._incident_log.create(dead, cause, action, now)
        if dead.hurried and not dead.drilled and cause.fault.kind in _LIKE_A_COLD_START:
            self._replicas.of(dead).memory.forget_step_times()
        planned = cause.fault.kind is FaultKind.RESTART
        fails_startup = first_start and not planned and not actors.is_spare(dead)
        reporter = None if was_starting or fails_startup else self._reporter(dead)
        self.open_faults[dead.epoch] = OpenFault(
            dead, cause, incident, reporter, self._scheduler(dead), was_starting, fails_startup
        )

    def on_node_lost(self, incident: Incident, interrupted: list[Child]) -> None:
        """Puts every death that a node's loss explains into the node's one incident."""
        open_faults = [
            OpenFault(dead, None, incident, self._reporter(dead), self._scheduler(dead))
            for dead in interrupted
        ]
        for fault in self.open_faults.values():
            if incident.node in fault.suspected_nodes:
                open_faults.append(attrs.evolve(fault, cause=None, incident=incident))
        self.open_faults |= {fault.dead.epoch: fault for fault in open_faults}
        if not open_faults:
            self._incident_log.record(incident)

    def on_gateway_ready(self, gateway: Child) -> None:
        for fault in self.open_faults.values():
            if fault.awaits_successor:
                fault.reporter = gateway
                self._child_table.send(gateway.processes, TakeOver(fault.dead.epoch))

    def on_calls_lost(self, report: CallsLost) -> None:
        if fault := self.open_faults.get(report.dead):
            self._incident_log.add_lost(fault.incident.id, report.names)

    def on_interrupted(self, reporter: Child, report: Interrupted, now: float) -> None:
        if (fault := self.open_faults.get(report.dead)) and fault.reporter is reporter:
            fault.report = report
            self._progress(fault, now)
        else:  # a planned restart opens no fault, but its reporter waits for a verdict too
            self._child_table.send(reporter.processes, Verdict(report.dead))

    def on_resumed(self, report: Resumed, now: float) -> None:
        self._incident_log.end_deferred_stalls(report)
        if fault := self.open_faults.get(report.dead):
            fault.resumption = report
            self._progress(fault, now)

    def advance(self, now: float) -> None:
        self._attribution.forget_before(now)
        for fault in list(self.open_faults.values()):
            self._progress(fault, now)

    def give_up(self, child: Child, cause: str, now: float) -> str:
        if self._replicas.give_up(child, cause):
            return f"replica {child.replica} is lost until `bulkhead restart executor`"
        self._shutdown.shut_down(cause, Exit(cause), now)
        return "the server stops"

    def _on_damaged_weights(self, dead: Child, cause: Cause, now: float) -> str:
        """Returns the action. After a failed reload, a new start would accept other weights."""
        memory = self._replicas.of(dead).memory
        if cause.process.config.rank in memory.loads:
            return self.give_up(dead, cause.fault.error, now)
        memory.reload()
        return "the next executor reloads the weights, and the KV is recomputed"

    def _scheduler(self, dead: Child) -> Child | None:
        actors = self._child_table.actors_of(dead)
        return actors.ready(Role.SCHEDULER) if dead.role in RANKED_ROLES else None

    def _reporter(self, dead: Child) -> Child | None:
        if dead.role is Role.EXECUTOR:
            return self._scheduler(dead)
        if dead.role in (Role.TOKENIZER, Role.SCHEDULER):
            return self._child_table.frontend.ready(Role.GATEWAY)
        return None

    def _progress(self, fault: OpenFault, now: float) -> None:
        if fault.suspected_nodes or (fault.awaits_successor and self._shutdown.outcome is None):
            return
        if fault.fails_startup and fault.cause:
            self._on_first_start_failed(fault.dead, fault.cause, now)
        elif not fault.attributed and (fault.report or not fault.has_reporter):
            verdict = self._attribute(fault, fault.report or Interrupted(fault.dead.epoch, []), now)
            if fault.reporter and fault.report:
                self._child_table.send(fault.reporter.processes, verdict)
        if fault.resumption:
            self._incident_log.add_stall(fault.incident.id, fault.resumption)
        elif fault.has_reporter or not (fault.attributed or fault.fails_startup):
            return
        elif fault.scheduler and fault.scheduler.state is State.STOPPING:
            self._incident_log.defer_stall(fault.incident.id, fault.scheduler.epoch)
        del self.open_faults[fault.dead.epoch]

    def _attribute(self, fault: OpenFault, report: Interrupted, now: float) -> Verdict:
        dead, incident, finding, fault.attributed = fault.dead, fault.incident, Finding(), True
        if fault.cause:
            if not dead.drilled:
                kind, traceback = incident.kind, incident.traceback
                death = Death(incident.id, dead.role, dead.replica, kind, now, traceback)
                finding = self._attribution.attribute(death, report)
            incident = replace(incident, action=self._decide(fault, report, finding, now))
        if steps := report.steps:  # use the step that the executor named, or else the oldest
            step = next((lost for lost in steps if lost.number == incident.step), steps[0])
            dump = self._dump(fault, report)
            incident = replace(incident, step=step.number, batch=step.shape, crash_dump=dump)
        requests = list(dict.fromkeys(request.name for request in report.requests))
        names = [request.name for request in finding.convicted]
        self._incident_log.record(replace(incident, requests=requests, convicted=names))
        isolate, convicted = [r.id for r in finding.isolate], [r.id for r in finding.convicted]
        return Verdict(report.dead, incident.id, isolate, convicted)

    def _dump(self, fault: OpenFault, report: Interrupted) -> str | None:
        folder = fault.dead.config.supervisor.crash_dump_folder
        if folder is None or fault.cause is None:
            return None
        path = str(Path(folder, f"{fault.incident.id}.dump.json"))
        dump = CrashDump(
            incident=fault.incident.id,
            config=fault.cause.process.config.device,
            steps=report.steps,
            poison_tokens=self._replicas.of(fault.dead).failover.poison_tokens,
        )
        self._child_table.effects.append(WriteCrashDump(path, dump))
        return path

    def _decide(self, fault: OpenFault, report: Interrupted, finding: Finding, now: float) -> str:
        """Applies the restart policy, and returns the action for the incident."""
        dead, incident = fault.dead, fault.incident
        never_served = fault.was_starting or (report.never_served and not dead.outlived_a_scheduler)
        if never_served and incident.kind is FaultKind.DAMAGED_WEIGHTS:
            return incident.action
        if dead.role in TIER_ROLES:
            pause = never_served or not self._attribution.within_budget(dead.role, dead.replica)
            return self._replicas.of(dead).tiers.on_death(dead, now, pause=pause)
        try:
            if never_served and self._could_not_start(dead, incident):
                self._check_budget(dead)
                return self._on_failed_start(dead, now)
            actions = self._act_on_finding(dead, finding, copying=report.copying)
            self._check_budget(dead)
        except Unrecoverable as reason:
            cause = f"{reason}; the last fault was {incident.error} (incident {incident.id})"
            return f"{self.give_up(dead, cause, now)}: {reason}"
        return "; ".join([incident.action, *actions])

    def _on_first_start_failed(self, dead: Child, cause: Cause, now: float) -> None:
        fault, ranked = cause.fault, dead.role in RANKED_ROLES
        if ranked and self._fall_back_from_backend(self._replicas.of(dead).failover, fault):
            log.warning("the attention backend failed, so a plainer one serves: %r", fault.error)
            return
        who = f"{Role.EXECUTOR if ranked else dead.role}{dead.locate(cause.process)}"
        if fault.traceback:
            log.error("the %s failed at:\n%s", who, fault.traceback)
        self._shutdown.shut_down("the server could not start", Exit(f"{who}: {fault.error}"), now)

    def _fall_back_from_backend(self, failover: Failover, fault: Faulted) -> bool:
        """Falls back from a backend that the machine's own compiler may have failed to build."""
        match failover.config.executor.attention_backend:
            case "flashinfer":
                suspected = "flashinfer" in fault.traceback
            case "native":
                suspected = "/kernels/cpu/" in fault.traceback or fault.kind in _NATIVE_CRASHES
            case _:
                suspected = False
        return suspected and failover.fall_back(Fallback.ATTENTION_BACKEND) is not None

    def _check_budget(self, dead: Child) -> None:
        spent = not self._attribution.within_budget(dead.role, dead.replica)
        if spent and not self._child_table.actors_of(dead).is_spare(dead):
            most, minutes = self._attribution.max_restarts, WINDOW_S / 60
            raise Unrecoverable(
                f"the {dead.role} has used up its {most} restarts in {minutes:.0f} minutes"
            )

    def _could_not_start(self, dead: Child, incident: Incident) -> bool:
        if incident.kind in EXTERNAL_SIGNALS:
            return False
        ranked = dead.role in RANKED_ROLES
        return not (ranked and self._replicas.of(dead).failover.predates_recovery(dead))

    def _on_failed_start(self, dead: Child, now: float) -> str:
        if dead.role not in RANKED_ROLES:
            wait_s = self._child_table.actors_of(dead).backoff(dead.role).failed(now)
            return f"another {dead.role} starts in {wait_s:g} s"
        replica = self._replicas.of(dead)
        if replica.actors.is_spare(dead):
            return replica.failover.spare_failed(now)
        if not (action := replica.failover.successor_failed(dead)):
            raise Unrecoverable("no executor can be started")
        if not any(other.serves for other in self._replicas):
            return action
        # A reload may take minutes, and the scheduler's pages will be gone by then.
        replica.actors.retire_all(Role.SCHEDULER)
        return f"{action}; its requests move to other replicas"

    def _act_on_finding(self, dead: Child, finding: Finding, *, copying: bool) -> list[str]:
        actions = []
        if finding.convicted:
            actions.append("the request that faulted alone is failed")
        elif count := len(finding.isolate):
            actions.append(
                f"{count} suspects run one at a time" if count > 1 else "a suspect runs alone"
            )
        if finding.feature_suspected and (action := self._fall_back(dead, copying=copying)):
            actions.append(action)
            self._attribution.refund_after_fallback(dead.replica)
        return actions

    def _fall_back(self, dead: Child, *, copying: bool) -> str | None:
        """Switches off a feature: speculation first, unless the tiers were copying at the fault."""
        failover = self._replicas.of(dead).failover
        if failover.predates_recovery(dead):
            return None
        action = None if copying else failover.fall_back(Fallback.SPECULATION)
        return action or failover.fall_back()
