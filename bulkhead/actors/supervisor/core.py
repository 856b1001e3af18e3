"""The supervisor's policy, without I/O: events and the time go in, effects come out.

Events only record what happened. `advance` then compares the crew with what it should be, and
spawns, promotes and reports accordingly.

A death is handled in two parts. The process is killed and replaced at once. The blame waits for
the account of the actor that was working with it, its witness, which resumes on the verdict.
"""

import logging
import math
from pathlib import Path
from typing import assert_never

import attrs
from msgspec.structs import replace

from bulkhead.actors.supervisor.blame import FROM_OUTSIDE, WINDOW_S, Blame, Death
from bulkhead.actors.supervisor.casebook import Casebook
from bulkhead.actors.supervisor.causes import fault_of_exit
from bulkhead.actors.supervisor.crew import Child, Crew, State
from bulkhead.actors.supervisor.effects import Dump, Effect, Exit, Send
from bulkhead.actors.supervisor.succession import Succession
from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.config import Config
from bulkhead.messages.faults import (
    CrashDump,
    Faulted,
    FaultKind,
    Incident,
    Inject,
    Interrupted,
    NonFiniteSeen,
    Resumed,
    Verdict,
)
from bulkhead.messages.inboxes import ToSupervisor
from bulkhead.messages.lifecycle import (
    ActorStatus,
    Drained,
    Heartbeat,
    IncidentsChanged,
    MakeWay,
    Ready,
    Restart,
    ServerState,
    ServerStatus,
    Shutdown,
    StartRefused,
    Stop,
)

log = logging.getLogger(__name__)

FRONT = (Role.GATEWAY, Role.TOKENIZER, Role.SCHEDULER)
WITNESSES = {
    Role.EXECUTOR: Role.SCHEDULER,
    Role.TOKENIZER: Role.GATEWAY,
    Role.SCHEDULER: Role.GATEWAY,
}
LAST_REPLIES_S = 2.0
SHORTEST_START_LIMIT_S = 120.0


@attrs.frozen
class Case:
    """A death whose blame is not settled."""

    child: Child
    incident: Incident
    witness: Child | None
    was_starting: bool


class Supervisor:
    def __init__(self, config: Config, pid: int, unix_time_at_zero: float, now: float) -> None:
        self._config, self._pid = config, pid
        self._effects: list[Effect] = []
        self.crew = Crew(self._effects)
        self._succession = Succession(config, self.crew)
        self._casebook = Casebook(self.crew, self._effects, str(pid), unix_time_at_zero)
        self._blame = Blame()
        self._cases: dict[Epoch, Case] = {}
        self._born = now
        self._start_limit_s: float | None = None
        """How long a replacement may take to start. Set once the server has been ready."""
        self._drain_deadline: float | None = None
        self._exit: tuple[float, Exit] | None = None
        """Set once the gateway has been told to fail what is left."""
        self._gateway_deadline = math.inf
        self._reported: ServerStatus | None = None

    def receive(self, sender: Epoch, message: ToSupervisor, now: float) -> None:
        child = self.crew.children.get(sender)
        match message:
            case Restart():
                self._restart(message.role, now)
            case Stop():
                self._stop(now)
            case _ if child is None or child.state is State.STOPPING:
                pass
            case Heartbeat():
                pass
            case Ready():
                self._welcome(child, message, now)
            case Faulted():
                self._fall(child, message, now)
            case StartRefused():
                self._fall(child, Faulted(FaultKind.EXCEPTION, message.reason), now)
            case Interrupted() if message.dead in self._cases:
                self._close(self._cases.pop(message.dead), message, now)
            case Interrupted():  # a planned handover
                self._effects.append(Send(sender, Verdict(message.dead)))
            case Resumed():
                self._casebook.resumed(message)
                if child.role is Role.SCHEDULER:
                    self._succession.failed_starts = 0
            case NonFiniteSeen():
                self._casebook.non_finite(message, now)
            case Inject():
                if message.token_id is not None:
                    self._succession.poison_tokens += (message.token_id,)
                self.crew.send(Role.EXECUTOR, message)
            case Drained() if self._exit or self._drain_deadline is not None:
                self._exit = now, self._exit[1] if self._exit else Exit()
            case Drained():
                self._gateway_deadline = now
            case _:
                assert_never(message)

    def exited(self, epoch: Epoch, status: int, now: float) -> None:
        child = self.crew.children[epoch]
        if child.state is not State.STOPPING:
            self._fall(child, fault_of_exit(status), now)
        del self.crew.children[epoch]

    def advance(self, now: float) -> list[Effect]:
        """Call after each event, and a few times a second."""
        self._blame.forget_before(now)
        self._keep_deadlines(now)
        if self._exit is None:
            self._reconcile(now)
        if (status := self._status()) != self._reported:
            self._reported = status
            self.crew.send(Role.GATEWAY, status)
        if self._exit and (now >= self._exit[0] or not self.crew.ready(Role.GATEWAY)):
            self._effects.append(self._exit[1])
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def _reconcile(self, now: float) -> None:
        crew, succession = self.crew, self._succession
        if outgoing := succession.due_for_handover():
            self._replace(outgoing, now)
        budget_left = self._blame.deaths_of(Role.STANDBY) <= self._config.supervisor.max_restarts
        succession.reconcile(now, may_spawn_standby=budget_left)
        for role in FRONT:
            if not crew.all(role):
                crew.spawn(role, self._config, now)
        if self._start_limit_s is None and self._complete():
            self._start_limit_s = max(SHORTEST_START_LIMIT_S, 3 * (now - self._born))
            gateway = self._config.gateway
            host = f"[{gateway.host}]" if ":" in gateway.host else gateway.host
            log.info("ready in %.1f s at http://%s:%d", now - self._born, host, gateway.port)

    def _keep_deadlines(self, now: float) -> None:
        gateway = self.crew.ready(Role.GATEWAY)
        if self._drain_deadline is not None and (now >= self._drain_deadline or not gateway):
            self._shut_down("the server was stopped before this request could finish", Exit(), now)
        if gateway and now >= self._gateway_deadline:
            self._replace(gateway, now)
        for child in list(self.crew.children.values()):
            limit_s = self._start_limit_s or math.inf
            if child.state is State.STARTING and now - child.born > limit_s:
                self._fall(child, Faulted(FaultKind.HANG, f"not ready in {limit_s:.0f} s"), now)

    def _complete(self) -> bool:
        return all(self.crew.ready(role) for role in (*FRONT, Role.EXECUTOR))

    def _status(self) -> ServerStatus:
        state: ServerState = "ready" if self._complete() else "recovering"
        if self._exit or self._drain_deadline is not None:
            state = "draining"
        elif self._start_limit_s is None:
            state = "starting"
        elif self._succession.failed_starts:
            state = "failing"
        own = ActorStatus("supervisor", Role.SUPERVISOR, None, None, self._pid, "ready", 0)
        actors, succession = [own, *self.crew.statuses()], self._succession
        return ServerStatus(
            state, actors, succession.pool_tokens, succession.degraded, self._blame.refusals
        )

    def _welcome(self, child: Child, ready: Ready, now: float) -> None:
        known_tokens = self._succession.pool_tokens
        if ready.memory and known_tokens not in (0, ready.memory.pool_tokens):
            problem = f"there is no longer room for the KV pool of {known_tokens} tokens"
            self._fall(child, Faulted(FaultKind.OUT_OF_MEMORY, problem), now)
            return
        child.state = State.READY
        self.crew.introduce(child)
        if child.role is Role.STANDBY:
            self._succession.warmed(ready.memory)
        elif child.role is Role.GATEWAY:
            self._reported, self._gateway_deadline = None, math.inf
            self.crew.send(Role.GATEWAY, IncidentsChanged(list(self._casebook.incidents.values())))

    def _replace(self, child: Child, now: float) -> None:
        """For no fault of its own."""
        log.info("replacing the %s", child.role)
        self._retire(child, now)

    def _retire(self, child: Child, now: float) -> None:
        self.crew.retire(child)
        self.crew.restarts[child.role] += 1
        for dead, case in list(self._cases.items()):
            if case.witness is child:
                self._close(self._cases.pop(dead), Interrupted(dead, []), now)

    def _fall(self, child: Child, fault: Faulted, now: float) -> None:
        was_starting, child.fenced = child.state is State.STARTING, fault.fenced
        self._retire(child, now)
        if self._start_limit_s is None:
            role = Role.EXECUTOR if child.role is Role.STANDBY else child.role
            if fault.traceback:
                log.error("the %s failed at:\n%s", role, fault.traceback)
            self._shut_down("the server could not start", Exit(f"{role}: {fault.error}"), now)
        if self._exit is not None:
            return
        warm = child.role is Role.EXECUTOR and self.crew.ready(Role.STANDBY)
        action = "the standby takes over" if warm else f"a new {child.role} starts"
        incident = self._casebook.draft(child.role, fault, action, now)
        witnessed = child.role in WITNESSES and not was_starting
        witness = self.crew.ready(WITNESSES[child.role]) if witnessed else None
        case = Case(child, incident, witness, was_starting)
        if witness is None:
            self._close(case, Interrupted(child.epoch, []), now)
        else:
            self._cases[child.epoch] = case

    def _close(self, case: Case, account: Interrupted, now: float) -> None:
        role, incident, succession = case.child.role, case.incident, self._succession
        finding = self._blame.judge(Death(incident.id, role, incident.kind, now), account.requests)
        actions, fatal = [incident.action], None
        if finding.convicted:
            actions.append("the request that faulted alone is failed")
        elif finding.isolate:
            actions.append(f"{len(finding.isolate)} suspects run one at a time")

        unfit = (case.was_starting or account.never_served) and incident.kind not in FROM_OUTSIDE
        if unfit and role is Role.STANDBY and self.crew.ready(Role.EXECUTOR):
            actions = [succession.spare_failed(now)]
        elif unfit and role in (Role.STANDBY, Role.EXECUTOR):
            actions = [remedy] if (remedy := succession.heir_failed()) else []
            fatal = None if remedy else "no executor can be started"
            self._retire_executor(now)
        elif finding.feature_suspected and (remedy := succession.step_down()):
            actions.append(remedy)
            self._blame.pardon()
            self._retire_executor(now)
        spare = role is Role.STANDBY and self.crew.ready(Role.EXECUTOR)
        if not spare and self._blame.deaths_of(role) > (
            most := self._config.supervisor.max_restarts
        ):
            fatal = f"the {role} has used up its {most} restarts in {WINDOW_S / 60:.0f} minutes"
        if fatal:
            actions = [f"the server stops: {fatal}"]
            cause = f"{fatal}; the last fault was {incident.error} (incident {incident.id})"
            self._shut_down(cause, Exit(cause), now)

        if case.witness is not None:
            isolate, convicted = (
                [r.id for r in each] for each in (finding.isolate, finding.convicted)
            )
            verdict = Verdict(case.child.epoch, incident.id, isolate, convicted)
            self._effects.append(Send(case.witness.epoch, verdict))
        steps = account.steps
        step = next((each for each in steps if each.number == incident.step), steps and steps[0])
        incident = replace(
            incident,
            action="; ".join(actions),
            requests=list(dict.fromkeys(request.name for request in account.requests)),
            convicted=[request.name for request in finding.convicted],
            step=step.number if step else incident.step,
            batch=step.shape if step else None,
            crash_dump=self._dump(case, account),
        )
        self._casebook.file(incident, case.child.epoch if case.witness else None)

    def _retire_executor(self, now: float) -> None:
        """One that was promoted before the blame was known has the memory or feature at fault."""
        if executor := self.crew.ready(Role.EXECUTOR):
            self._retire(executor, now)

    def _dump(self, case: Case, account: Interrupted) -> str | None:
        folder = self._config.supervisor.crash_dump_folder
        if folder is None or not account.steps:
            return None
        path = str(Path(folder, f"{case.incident.id}.dump.json"))
        dump = CrashDump(
            incident=case.incident.id,
            config=case.child.config,
            steps=account.steps,
            poison_tokens=self._succession.poison_tokens,
        )
        self._effects.append(Dump(path, dump))
        return path

    def _restart(self, role: Role, now: float) -> None:
        if role is Role.EXECUTOR:
            self._succession.plan_handover()
        elif role is Role.GATEWAY:
            self.crew.send(Role.GATEWAY, MakeWay())
            self._gateway_deadline = now + self._config.supervisor.drain_timeout_s
        elif child := self.crew.ready(role):
            self._replace(child, now)

    def _stop(self, now: float) -> None:
        """Asked twice, or before there is anything to drain, it stops at once."""
        hurry = self._drain_deadline is not None or self._start_limit_s is None
        self._drain_deadline = now + (0 if hurry else self._config.supervisor.drain_timeout_s)
        log.info("stopping" if hurry else "draining; stop again to end the live requests")

    def _shut_down(self, error: str, outcome: Exit, now: float) -> None:
        if self._exit is None:
            self._exit = now + LAST_REPLIES_S, outcome
            self.crew.send(Role.GATEWAY, Shutdown(error))
