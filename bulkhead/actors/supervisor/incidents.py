"""Builds the incident records, keeps the latest, and sends them to the gateway and to disk."""

import logging
import signal
from datetime import UTC, datetime

import attrs
from msgspec.structs import replace

from bulkhead.actors.supervisor.children import Cause, Child, ChildTable, describe_location
from bulkhead.actors.supervisor.effects import WriteIncident
from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.config import Config
from bulkhead.messages.faults import (
    DamageSeen,
    Faulted,
    FaultKind,
    Incident,
    NonFiniteSeen,
    Resumed,
)
from bulkhead.messages.lifecycle import MAX_INCIDENTS, IncidentsChanged
from bulkhead.messages.parallelism import Parallelism

log = logging.getLogger(__name__)

LIKELY_CAUSES = {
    FaultKind.ILLEGAL_ACCESS: "a kernel read or wrote outside its memory, or wrote to the weights",
    FaultKind.DEVICE_ASSERT: "a kernel's own check failed, most often on an index",
    FaultKind.DEVICE_ERROR: "the GPU or its driver failed; look for an Xid in the kernel's log",
    FaultKind.OUT_OF_MEMORY: "another program took memory, or a batch outgrew the measured peak",
    FaultKind.BAD_BATCH: "a bug in Bulkhead: the host refused a step before it was launched",
    FaultKind.EXCEPTION: "a bug in Bulkhead or in a library; see the traceback",
    FaultKind.HANG: "a kernel that does not end, or a deadlock",
    FaultKind.STOPPED: "the process was stopped from outside, by a signal or a debugger",
    FaultKind.KILL: "the process was killed from outside, by a person or for lack of host memory",
    FaultKind.CRASH: "native code ended the process",
    FaultKind.NAN: "activations overflowed (float16 is prone to it), or KV or weights are corrupt",
    FaultKind.COLLECTIVE: "the link between ranks failed, or one stalled without a report",
    FaultKind.NODE_LOST: "the machine or its supervisor went down, or the network to it did",
    FaultKind.DAMAGED_KV: "a kernel wrote outside its own pages, or the memory is failing",
    FaultKind.DAMAGED_WEIGHTS: "the memory is failing, or another process wrote to it",
    FaultKind.RESTART: "the operator ran `bulkhead restart gateway`",
}

_WITHOUT_A_DEVICE = {
    FaultKind.ILLEGAL_ACCESS: "native code read or wrote outside its memory",
    FaultKind.DEVICE_ASSERT: "native code aborted the process",
    FaultKind.HANG: "a loop that does not end, or a deadlock",
}
_OF_STORAGE = {
    FaultKind.EXCEPTION: "the backend cannot be opened, or it or Bulkhead has a bug; see the error",
    FaultKind.HANG: "a disk or the backend's client holds up the whole process",
}

_BY_SIGNAL: dict[int, FaultKind] = {
    signal.SIGSEGV: FaultKind.ILLEGAL_ACCESS,
    signal.SIGBUS: FaultKind.ILLEGAL_ACCESS,
    signal.SIGABRT: FaultKind.DEVICE_ASSERT,
    signal.SIGKILL: FaultKind.KILL,
    signal.SIGTERM: FaultKind.KILL,
    signal.SIGINT: FaultKind.KILL,
    signal.SIGHUP: FaultKind.KILL,
}


def likely_cause(role: Role, kind: FaultKind) -> str:
    if role is Role.STORAGE and kind in _OF_STORAGE:
        return _OF_STORAGE[kind]
    if role not in (Role.EXECUTOR, Role.STANDBY) and kind in _WITHOUT_A_DEVICE:
        return _WITHOUT_A_DEVICE[kind]
    return LIKELY_CAUSES[kind]


def fault_of_exit(status: int) -> Faulted:
    """The fault of a process that exited without a report. A negative status is a signal."""
    if status >= 0:
        return Faulted(FaultKind.CRASH, f"exited with status {status}")
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return Faulted(_BY_SIGNAL.get(-status, FaultKind.CRASH), f"ended by {name}")


@attrs.define
class IncidentLog:
    _child_table: ChildTable
    _layout: Parallelism
    _server_id: str
    """Part of each id, so that servers can share a state directory."""
    _unix_time_at_zero: float
    incidents: dict[str, Incident] = attrs.field(factory=dict)
    _count: int = 0
    _deferred: list[tuple[str, Epoch]] = attrs.field(factory=list)
    """Pairs of an incident and a later death whose stall it shares. The report may never come."""

    def create(self, dead: Child, cause: Cause, action: str, now: float) -> Incident:
        rank = dead.rank_of(cause.process)
        incident = self._create(dead.role, cause.fault, action, now)
        return replace(incident, replica=dead.replica, rank=rank, node=cause.process.node)

    def create_for_node(
        self, node: int, replicas: list[int], why: str, action: str, now: float
    ) -> Incident:
        fault = Faulted(FaultKind.NODE_LOST, f"node {node} is lost: {why}")
        incident = self._create(Role.SUPERVISOR, fault, action, now)
        return replace(incident, replica=replicas[0] if len(replicas) == 1 else None, node=node)

    def record(self, incident: Incident) -> None:
        if recorded := self.incidents.get(incident.id):  # by another replica on the lost node
            requests = list(dict.fromkeys(recorded.requests + incident.requests))
            self._store(replace(recorded, requests=requests))
            return
        where = describe_location(self._layout, incident.replica, incident.rank, incident.node)
        step = "" if incident.step is None else f" in step {incident.step}"
        log.warning(
            "incident %s: %s%s %s%s, %d request%s affected: %r; %s",
            *(incident.id, incident.actor, where, incident.kind, step, len(incident.requests)),
            *("s" * (len(incident.requests) != 1), incident.error, incident.action),
        )
        self._store(incident)

    def add_stall(self, incident_id: str, report: Resumed) -> None:
        if incident := self.incidents.get(incident_id):
            stall_ms = max(round(report.stall_ms, 1), incident.stall_ms or 0.0)
            recomputed = incident.recomputed_tokens + report.recomputed_tokens
            if incident.kind is FaultKind.DAMAGED_WEIGHTS:
                requests = list(dict.fromkeys(report.readers + incident.requests))
                incident = replace(incident, requests=requests)
            self._store(replace(incident, stall_ms=stall_ms, recomputed_tokens=recomputed))

    def add_lost(self, incident_id: str, names: list[str]) -> None:
        if incident := self.incidents.get(incident_id):
            self._store(replace(incident, lost=names))

    def defer_stall(self, incident_id: str, dead: Epoch) -> None:
        self._deferred = [*self._deferred, (incident_id, dead)][-MAX_INCIDENTS:]

    def end_deferred_stalls(self, report: Resumed) -> None:
        for incident_id, dead in self._deferred:
            if dead == report.dead:
                self.add_stall(incident_id, report)

    def non_finite(self, config: Config, seen: NonFiniteSeen, now: float) -> None:
        fault = Faulted(FaultKind.NAN, "logits were not finite", step=seen.step)
        actions = ["retried from recomputed KV"] * bool(seen.retried)
        actions += ["failed after a retry"] * bool(seen.failed)
        incident = self._create_without_death(config, fault, "; ".join(actions), now)
        requests = seen.retried + seen.failed
        self.record(replace(incident, requests=requests, convicted=seen.failed, batch=seen.shape))

    def damaged_kv(self, config: Config, seen: DamageSeen, now: float) -> None:
        fault = Faulted(FaultKind.DAMAGED_KV, f"{seen.pages} pages failed their checksums")
        action = "they and the pages after them are dropped from every tier, and recomputed"
        incident = self._create_without_death(config, fault, action, now)
        recomputed = seen.recomputed_tokens
        self.record(replace(incident, requests=seen.readers, recomputed_tokens=recomputed))

    def _create_without_death(
        self, config: Config, fault: Faulted, action: str, now: float
    ) -> Incident:
        """A scheduler reports these, and it hears from all the ranks as one."""
        return replace(
            self._create(Role.EXECUTOR, fault, action, now),
            replica=config.replica,
            rank=0 if config.parallelism.ranks == 1 else None,
            node=config.node,
            stall_ms=0,
        )

    def _create(self, role: Role, fault: Faulted, action: str, now: float) -> Incident:
        self._count += 1
        time = datetime.fromtimestamp(self._unix_time_at_zero + now, UTC)
        return Incident(
            id=f"{time:%Y%m%dT%H%M%S}-{self._server_id}-{self._count:04d}",
            time=time.isoformat(timespec="milliseconds"),
            actor=role,
            rank=None,
            kind=fault.kind,
            error=fault.error,
            likely_cause=likely_cause(role, fault.kind),
            action=action,
            step=fault.step,
            traceback=fault.traceback,
        )

    def _store(self, incident: Incident) -> None:
        self.incidents[incident.id] = incident
        if len(self.incidents) > MAX_INCIDENTS:
            del self.incidents[next(iter(self.incidents))]
        self._child_table.effects.append(WriteIncident(incident))
        self._child_table.frontend.send(Role.GATEWAY, IncidentsChanged([incident]))
