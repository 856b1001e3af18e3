"""The supervised processes, and who has been introduced to whom."""

import enum
import itertools
from collections import Counter
from typing import Literal

import attrs

from bulkhead.actors.supervisor.effects import Effect, Kill, Send, Spawn
from bulkhead.messages.base import SUPERVISOR_EPOCH, Epoch, Message, Role
from bulkhead.messages.config import Config
from bulkhead.messages.lifecycle import ActorStatus, HeldMemory, PeerDown, PeerUp

PEERS = {
    Role.GATEWAY: (Role.TOKENIZER, Role.SCHEDULER, Role.CACHE_CONTROLLER, Role.STORAGE),
    Role.TOKENIZER: (Role.GATEWAY, Role.SCHEDULER),
    Role.SCHEDULER: (Role.GATEWAY, Role.TOKENIZER, Role.EXECUTOR, Role.CACHE_CONTROLLER),
    Role.EXECUTOR: (Role.SCHEDULER,),
    Role.STANDBY: (),
    Role.CACHE_CONTROLLER: (Role.GATEWAY, Role.STORAGE, Role.SCHEDULER),
    Role.STORAGE: (Role.GATEWAY, Role.CACHE_CONTROLLER),
}
TIER_ROLES = (Role.CACHE_CONTROLLER, Role.STORAGE)

TAKEOVER_HEAD_START_S = 0.5
"""Tearing down a CUDA context holds up the driver, so a harmless one waits out the takeover."""


class State(enum.Enum):
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    """Killed, and not yet reaped."""


@attrs.define(eq=False)
class Child:
    role: Role
    """Every executor is born a standby."""
    epoch: Epoch
    config: Config
    born: float
    reloads: bool = False
    """It makes the memory anew, because what was held has been dropped."""
    state: State = State.STARTING
    pid: int | None = None
    exit_deadline: float | None = None
    stuck: bool = False
    """It was killed, and has outlived that deadline."""
    drilled: bool = False
    """It has been told to inject a fault that ends it."""
    fenced: bool = False
    """Known to write nothing more, though it has not exited."""
    outlived_a_scheduler: bool = False
    """It may have run steps that the present scheduler knows nothing of."""


class Crew:
    def __init__(self, effects: list[Effect]) -> None:
        self.children: dict[Epoch, Child] = {}
        self.restarts: Counter[Role] = Counter()
        self.memory: HeldMemory | None = None
        self.last_epoch = SUPERVISOR_EPOCH
        self._effects = effects
        self._memory_was_dropped = False

    def has(self, process: Epoch) -> bool:
        return process in self.children

    def is_starting(self, process: Epoch) -> bool:
        return self.has(process) and self.children[process].state is State.STARTING

    def all(self, role: Role, *states: State) -> list[Child]:
        """In any state, if none is given."""
        children = self.children.values()
        return [c for c in children if c.role is role and (not states or c.state in states)]

    def live(self, role: Role) -> list[Child]:
        return self.all(role, State.STARTING, State.READY)

    def ready(self, role: Role) -> Child | None:
        return next(iter(self.all(role, State.READY)), None)

    def is_spare(self, child: Child) -> bool:
        """Whether it is a standby that the server can serve without."""
        others = self.all(Role.EXECUTOR, State.READY) + self.all(Role.STANDBY, State.READY)
        return child.role is Role.STANDBY and any(other is not child for other in others)

    def send(self, role: Role, message: Message) -> None:
        self._effects += [Send(child.epoch, message) for child in self.all(role, State.READY)]

    def spawn(self, role: Role, config: Config, now: float) -> None:
        self.last_epoch += 1
        memory = self.memory if role in (Role.STANDBY, *TIER_ROLES) else None
        reloads = role is Role.STANDBY and memory is None and self._memory_was_dropped
        child = self.children[self.last_epoch] = Child(role, self.last_epoch, config, now, reloads)
        self._effects.append(Spawn(role, child.epoch, config, memory))

    def drop_memory(self) -> None:
        self.memory, self._memory_was_dropped = None, True

    def introduce(self, child: Child) -> None:
        for role in PEERS[child.role]:
            for peer in self.all(role, State.READY):
                self._effects.append(Send(peer.epoch, self._introduction(child)))
                self._effects.append(Send(child.epoch, self._introduction(peer)))

    def retire(self, child: Child) -> None:
        if child.state is State.READY:
            for role in PEERS[child.role]:
                self.send(role, PeerDown(child.role, child.epoch))
            if child.role is Role.SCHEDULER and (executor := self.ready(Role.EXECUTOR)):
                executor.outlived_a_scheduler = True
        child.state = State.STOPPING
        self.restarts[child.role] += 1
        lingers = child.fenced and self.ready(Role.STANDBY)
        self._effects.append(Kill(child.epoch, TAKEOVER_HEAD_START_S if lingers else 0.0))

    def retire_all(self, role: Role) -> None:
        for child in self.live(role):
            self.retire(child)

    def statuses(self) -> list[ActorStatus]:
        statuses = []
        standbys = itertools.count()
        vacant = not self.all(Role.EXECUTOR, State.READY)
        for child in self.children.values():
            role, name = child.role, str(child.role)
            if child.state is State.STOPPING:
                continue
            if role is Role.STANDBY and vacant:  # it is what the server is waiting for
                role, vacant = Role.EXECUTOR, False
            if role is Role.EXECUTOR:
                name = "executor-0"
            elif role is Role.STANDBY:
                name = f"standby-{next(standbys)}"
            rank = 0 if role in (Role.EXECUTOR, Role.STANDBY) else None
            ready = child.state is State.READY and role is child.role
            state: Literal["starting", "ready"] = "ready" if ready else "starting"
            statuses.append(
                ActorStatus(name, role, rank, rank, child.pid, state, self.restarts[role])
            )
        return sorted(statuses, key=lambda status: list(Role).index(status.role))

    def _introduction(self, child: Child) -> PeerUp:
        pool_tokens = self.memory.pool_tokens if self.memory and child.role is Role.EXECUTOR else 0
        return PeerUp(child.role, child.epoch, pool_tokens)
