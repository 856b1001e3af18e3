"""The supervisor's policy, without I/O: events and the time go in, effects come out.

Events only record what happened. `advance` then compares the crew with what it should be, and
spawns, promotes and reports accordingly. So a dead process is replaced at once, while the inquest
into its death takes its own course.
"""

import logging
import math
from typing import assert_never

from bulkhead.actors.supervisor.casebook import Casebook
from bulkhead.actors.supervisor.causes import fault_of_exit
from bulkhead.actors.supervisor.crew import TIER_ROLES, Child, Crew, State
from bulkhead.actors.supervisor.effects import Effect, Exit
from bulkhead.actors.supervisor.ending import Ending
from bulkhead.actors.supervisor.inquest import Inquest
from bulkhead.actors.supervisor.succession import Succession
from bulkhead.actors.supervisor.tiers import Tiers
from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.config import Config, Rung
from bulkhead.messages.faults import Faulted, FaultKind, Inject, Interrupted, NonFiniteSeen, Resumed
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
    StartRefused,
    Stop,
)

log = logging.getLogger(__name__)

FRONT = (Role.GATEWAY, Role.TOKENIZER, Role.SCHEDULER)
EXIT_LIMIT_S = 60.0
TIER_EXIT_LIMIT_S = 10.0
SHORTEST_START_LIMIT_S = 120.0


class Supervisor:
    def __init__(self, config: Config, pid: int, unix_time_at_zero: float, now: float) -> None:
        self._config, self._pid = config, pid
        self._effects: list[Effect] = []
        self.crew = crew = Crew(self._effects)
        self._succession = Succession(config, crew)
        self._tiers = Tiers(crew)
        self._casebook = Casebook(crew, self._effects, str(pid), unix_time_at_zero)
        self._ending = Ending(crew)
        self._inquest = Inquest(
            config.supervisor,
            crew,
            self._succession,
            self._tiers,
            self._casebook,
            self._ending,
            self._effects,
        )
        self._born = now
        self._start_limit_s: float | None = None
        """How long a replacement may take to start. Set once the server has been ready."""
        self._making_way: dict[Child, float] = {}
        """A gateway that is finishing its replies before a planned handover, and until when."""
        self._reported: ServerStatus | None = None

    @property
    def idle(self) -> bool:
        """It waits for nobody."""
        settled = all(child.state is State.READY for child in self.crew.children.values())
        return settled and not (self._inquest.cases or self._making_way or self._ending.begun)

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
            case Interrupted():
                self._inquest.hear(child, message, now)
            case Resumed():
                self._inquest.resumed(message)
            case NonFiniteSeen():
                self._casebook.non_finite(message, now)
            case Inject():
                self._inject(message)
            case Drained() if self._ending.begun:
                self._ending.drained(now)
            case Drained():
                self._making_way[child] = now
            case _:
                assert_never(message)

    def started(self, process: Epoch, pid: int | None) -> None:
        self.crew.children[process].pid = pid

    def exited(self, epoch: Epoch, status: int, now: float) -> None:
        child = self.crew.children[epoch]
        if child.state is not State.STOPPING:
            self._fall(child, fault_of_exit(status), now)
        del self.crew.children[epoch]

    def advance(self, now: float) -> list[Effect]:
        """Call after each event, and a few times a second."""
        self._keep_deadlines(now)
        self._inquest.advance(now)
        self._ending.keep_deadline(now)
        if self._ending.outcome is None:
            self._reconcile(now)
        if (status := self._status()) != self._reported:
            self._reported = status
            self.crew.send(Role.GATEWAY, status)
        if outcome := self._ending.due(now):
            self._effects.append(outcome)
        effects = self._effects.copy()
        self._effects.clear()
        return effects

    def _reconcile(self, now: float) -> None:
        crew, succession = self.crew, self._succession
        if outgoing := succession.due_for_handover():
            self._replace(outgoing)
        self._tiers.reconcile(succession.config, now)
        succession.reconcile(now, may_spawn_standby=self._inquest.within_budget(Role.STANDBY))
        for role in FRONT:
            if not crew.all(role):
                crew.spawn(role, self._config, now)
        complete = self._can_serve() and self._tiers.complete(succession.config)
        if self._start_limit_s is None and complete:
            self._start_limit_s = max(SHORTEST_START_LIMIT_S, 3 * (now - self._born))
            gateway = self._config.gateway
            host = f"[{gateway.host}]" if ":" in gateway.host else gateway.host
            address = f" at http://{host}:{gateway.port}" if gateway.port else ""
            log.info("ready in %.1f s%s", now - self._born, address)

    def _keep_deadlines(self, now: float) -> None:
        for gateway, deadline in list(self._making_way.items()):
            if gateway.state is State.READY and now >= deadline:
                self._replace(gateway)
            if gateway.state is not State.READY:
                del self._making_way[gateway]
        limit_s = self._start_limit_s or math.inf
        for child in self.crew.children.values():
            if child.state is State.STARTING and now - child.born > limit_s:
                self._fall(child, Faulted(FaultKind.HANG, f"not ready in {limit_s:.0f} s"), now)
            if child.state is State.STOPPING and not child.stuck:
                self._await_exit(child, now)

    def _await_exit(self, child: Child, now: float) -> None:
        dispensable = child.role in TIER_ROLES
        limit_s = TIER_EXIT_LIMIT_S if dispensable else EXIT_LIMIT_S
        child.exit_deadline = child.exit_deadline or now + limit_s
        if now <= child.exit_deadline:
            return
        child.stuck = True
        cause = f"a killed {child.role} does not exit; a driver or a disk is stuck"
        if dispensable:
            log.warning("%s; its successor waits", cause)
        else:  # nothing can be fenced or spawned past it
            self._ending.shut_down(cause, Exit(cause), now)

    def _can_serve(self) -> bool:
        return all(self.crew.ready(role) for role in (*FRONT, Role.EXECUTOR))

    def _status(self) -> ServerStatus:
        state: ServerState = "ready" if self._can_serve() else "recovering"
        if self._ending.begun:
            state = "draining"
        elif self._start_limit_s is None:
            state = "starting"
        elif self._succession.failing:
            state = "failing"
        own = ActorStatus("supervisor", Role.SUPERVISOR, None, None, self._pid, "ready", 0)
        actors, succession = [own, *self.crew.statuses()], self._succession
        return ServerStatus(
            state, actors, succession.pool_tokens, succession.degraded, self._inquest.blame.refusals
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
            self._reported = None
            self.crew.send(Role.GATEWAY, IncidentsChanged(list(self._casebook.incidents.values())))

    def _replace(self, child: Child) -> None:
        """For no fault of its own."""
        log.info("replacing the %s", child.role)
        self.crew.retire(child)

    def _fall(self, child: Child, fault: Faulted, now: float) -> None:
        was_starting, child.fenced = child.state is State.STARTING, fault.fenced
        self.crew.retire(child)
        if self._start_limit_s is None and not self.crew.is_spare(child):
            # It compiles with the machine's own toolchain, which may be too old for it.
            if "flashinfer" in fault.traceback and self._succession.step_down(
                Rung.ATTENTION_BACKEND
            ):
                log.warning("FlashInfer failed, so Triton attention serves: %r", fault.error)
                return
            role = Role.EXECUTOR if child.role is Role.STANDBY else child.role
            if fault.traceback:
                log.error("the %s failed at:\n%s", role, fault.traceback)
            outcome = Exit(f"{role}: {fault.error}")
            self._ending.shut_down("the server could not start", outcome, now)
        if self._ending.outcome is None:
            self._inquest.open(child, fault, now, was_starting=was_starting)

    def _inject(self, request: Inject) -> None:
        if request.token_id is not None:
            self._succession.poison_tokens += (request.token_id,)
        elif request.kind != "nan" and (executor := self.crew.ready(Role.EXECUTOR)):
            executor.drilled = True
        self.crew.send(Role.EXECUTOR, request)

    def _restart(self, role: Role, now: float) -> None:
        if role in TIER_ROLES:
            self._tiers.resume(role)
        if role is Role.EXECUTOR:
            self._succession.plan_handover()
        elif (child := self.crew.ready(role)) and role is Role.GATEWAY:
            self.crew.send(Role.GATEWAY, MakeWay())
            self._making_way.setdefault(child, now + self._config.supervisor.drain_timeout_s)
        elif child:
            self._replace(child)

    def _stop(self, now: float) -> None:
        """Asked twice, or before there is anything to drain, it stops at once."""
        hurry = self._ending.begun or self._start_limit_s is None
        self._ending.drain(now + (0 if hurry else self._config.supervisor.drain_timeout_s))
        log.info("stopping" if hurry else "draining; stop again to end the live requests")
