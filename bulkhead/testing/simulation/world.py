"""Simulated time, links and processes."""

import heapq
import itertools
import math
import signal
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from typing import Generic, TypeAlias

import attrs

from bulkhead.actors.runtime.peers import M, PeerTable
from bulkhead.actors.supervisor.core import FRONTEND_ROLES
from bulkhead.messages.base import SUPERVISOR_EPOCH, Address, Epoch, Message, Outgoing, Role
from bulkhead.messages.faults import Faulted, FaultKind
from bulkhead.messages.lifecycle import Ready
from bulkhead.messages.nodes import Spawn
from bulkhead.messages.updates import DEFAULT_VERSION
from bulkhead.testing.simulation.damage import DamageLog
from bulkhead.testing.simulation.scenario import Scenario

Trace: TypeAlias = Callable[[str], object]

QUICK_S = 0.001
START_S = (0.005, 0.02)
SLOW_S = 0.04
SLOW_COPY_S = 0.15


@attrs.frozen
class End:
    """Why a process really died, for comparison with whom the server blames."""

    role: Role
    actor: Epoch
    """The epoch of the first process of the actor."""
    kind: FaultKind
    culprits: frozenset[tuple[int, int]] = frozenset()
    """The seed and choice of each request that caused it."""


@attrs.define
class World:
    scenario: Scenario
    rng: Random
    trace: Trace | None
    on_delivery: Callable[[Message], None] = lambda _: None
    on_exit: Callable[[Epoch, int], None] = lambda *_: None
    on_death: Callable[[Epoch], None] = lambda _: None
    now: float = 0.0
    inboxes: dict[Epoch, Callable[[Epoch, Message], None]] = attrs.field(factory=dict)
    ends: dict[Epoch, End] = attrs.field(factory=dict)
    """Every death, in order."""
    nodes: dict[Epoch, int] = attrs.field(factory=lambda: {SUPERVISOR_EPOCH: 0})
    severed: dict[int, int] = attrs.field(factory=dict)
    """The nodes that nothing reaches or leaves, each with the number of the link it lost."""
    seen: Counter[str] = attrs.field(factory=Counter)
    _agenda: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = attrs.Factory(list)
    damage: DamageLog = attrs.field(factory=DamageLog)
    folders: set[str] = attrs.field(factory=lambda: {DEFAULT_VERSION})
    """The weights that are on disk."""
    image_files: set[str] = attrs.field(factory=set)
    held_by_trainer_s: float = 0.0
    """How long the server was paused or needed an update. Only the trainer can end either."""
    _order: "itertools.count[int]" = attrs.field(factory=itertools.count)
    _last_arrivals: dict[tuple[Epoch, Epoch], float] = attrs.field(factory=dict)
    _links: Counter[int] = attrs.field(factory=Counter)
    _stalls: dict[int, float] = attrs.field(factory=dict)
    _cut_off: dict[Epoch, float] = attrs.field(factory=dict)

    def at(self, time: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._agenda, (time, next(self._order), action, arguments))

    def within(self, seconds: float, action: Callable[..., None], *arguments: object) -> None:
        self.at(self.now + seconds * self.rng.random(), action, *arguments)

    def step(self) -> bool:
        """Runs the next event, if there is one."""
        if not self._agenda:
            return False
        self.now, _, action, arguments = heapq.heappop(self._agenda)
        action(*arguments)
        return True

    def note(self, what: str) -> None:
        self.seen[what] += 1
        if self.trace:
            self.trace(f"{self.now * 1000:9.2f}  {what}")

    def post(self, sender: Epoch, to: Epoch, message: Message) -> None:
        """Sends a message. Each link keeps its order, but one link can overtake another."""
        random = self.rng.random
        delay_s = random() * (SLOW_S if random() < self.scenario.slow_share else QUICK_S)
        arrival = max(self.now + delay_s, self._last_arrivals.get((sender, to), 0.0))
        self._last_arrivals[sender, to] = arrival
        arrive = partial(self._arrive, sender, to, message)
        self.carry({self.nodes[sender], self.nodes[to]}, arrival, arrive)

    def carry(self, nodes: set[int], arrival: float, action: Callable[[], None]) -> None:
        """Runs `action` on arrival, unless one of the nodes' links breaks first."""
        if nodes == {0}:
            self.at(arrival, action)
        elif nodes.isdisjoint(self.severed):
            self.at(arrival, self._cross, {node: self._links[node] for node in nodes}, action)

    def sever(self, node: int) -> int:
        self._links[node] += 1
        self.severed[node] = self._links[node]
        return self._links[node]

    def stall(self, node: int, seconds: float) -> None:
        self._stalls[node] = max(self.now + seconds, self._stalls.get(node, 0.0))

    def copy_s(self) -> float:
        """Draws the time within which all the pages of a copy arrive."""
        slow = self.rng.random() < self.scenario.slow_copy_share
        return SLOW_COPY_S if slow else self.rng.choice([QUICK_S, 5 * QUICK_S])

    def cut_off(self, sender: Epoch) -> None:
        """Drops the messages that a killed process had not yet flushed."""
        self._cut_off.setdefault(sender, self.now + self.rng.choice([0, QUICK_S / 2, math.inf]))

    def _cross(self, links: dict[int, int], action: Callable[[], None], turn: int = 0) -> None:
        if (until := max(self._stalls.get(node, 0.0) for node in links)) > self.now:
            turn = turn or next(self._order)  # kept, or a longer stall would reorder the link
            heapq.heappush(self._agenda, (until, turn, self._cross, (links, action, turn)))
        elif all(self._links[node] == link for node, link in links.items()):
            action()

    def _arrive(self, sender: Epoch, to: Epoch, message: Message) -> None:
        if to in self.inboxes and self.now <= self._cut_off.get(sender, math.inf):
            if self.trace:
                self.trace(f"{self.now * 1000:9.2f}  {sender} > {to}  {message}")
            self.inboxes[to](sender, message)
            self.on_delivery(message)


class Process(Generic[M]):
    """Stands in for `Mailbox` and `Actor.live`."""

    def __init__(self, world: World, spawn: Spawn, actor: Epoch | None = None) -> None:
        self.world, self.role, self.epoch = world, spawn.role, spawn.epoch
        self.config, self.actor = spawn.config, actor or spawn.epoch
        self.node = spawn.node
        self.replica = None if spawn.role in FRONTEND_ROLES else spawn.config.replica
        self.peer_table: PeerTable[M] = PeerTable()
        self.started = False
        self.running = True
        self.exited = False
        self.exit_s = world.scenario.exit_s
        self._exiting = False
        world.inboxes[self.epoch] = self.deliver
        world.at(world.now + world.rng.uniform(*START_S), self._start)

    def start(self) -> None:
        self.send(Role.SUPERVISOR, Ready())

    def receive(self, message: M) -> None:
        raise NotImplementedError

    def advance(self) -> None:
        """Called at the end of each burst of messages."""

    def deliver(self, sender: Epoch, message: Message) -> None:
        for admitted in self.peer_table.admit(sender, message):  # type: ignore[arg-type]
            if self.running:
                self.receive(admitted)
        if self.world.rng.random() < 0.8:
            self._end_burst()
        else:
            self.world.within(QUICK_S, self._end_burst)

    def send_all(self, outgoing: Iterable[Outgoing]) -> None:
        for to, message in outgoing:
            self.send(to, message)

    def send(self, to: Address, message: Message) -> None:
        if self.running:
            for epoch in self.peer_table.epochs(to):
                self.world.post(self.epoch, epoch, message)

    def fault(self, kind: FaultKind, culprits: Iterable[tuple[int, int]] = ()) -> None:
        bug = "the bug that a request triggers" if culprits else "some other bug"
        self.die(Faulted(kind, f"a simulated {kind}", traceback=bug), culprits)

    def die(self, report: Faulted, culprits: Iterable[tuple[int, int]] = ()) -> None:
        """Reports a fault and waits to be killed, or is ended by a signal as on a CPU."""
        if report.kind is FaultKind.ILLEGAL_ACCESS and self.world.rng.random() < 0.3:
            self.world.cut_off(self.epoch)
            self._exit(-signal.SIGSEGV)
        else:
            self.send(Role.SUPERVISOR, report)
        self.halt(report.kind, culprits)

    def freeze(self) -> None:
        self.halt(FaultKind.STOPPED)
        found = Faulted(FaultKind.STOPPED, "the process is stopped")
        self.world.post(self.epoch, SUPERVISOR_EPOCH, found)  # as `Liveness` would, in its name

    def kill(self, *, from_outside: bool = False) -> None:
        if self.running:
            self.world.cut_off(self.epoch)
            self.halt(FaultKind.KILL if from_outside else None)
        self._exit(-signal.SIGKILL)

    def halt(self, kind: FaultKind | None, culprits: Iterable[tuple[int, int]] = ()) -> None:
        """Stops the process. `kind` is None if a supervisor ended it."""
        self.running = False
        if kind is not None:
            self.record_end(kind, culprits)

    def record_end(self, kind: FaultKind, culprits: Iterable[tuple[int, int]] = ()) -> None:
        end = End(self.role, self.actor, kind, frozenset(culprits))
        self.world.ends.setdefault(self.epoch, end)
        self.world.note(f"death: {self.role}" + ("" if self.started else ", starting"))
        self.world.on_death(self.epoch)

    def exiting(self) -> None:
        """Called when the process's sockets close, some time before it is reaped."""

    def gone(self) -> None:
        """Called just before the process is reaped."""

    def _start(self) -> None:
        if self.running:
            self.start()
            self.started = True

    def _end_burst(self) -> None:
        if self.running:
            self.advance()

    def _exit(self, status: int) -> None:
        if not self._exiting:
            self._exiting = True
            self.world.within(self.exit_s, self.exiting)
            self.world.within(self.exit_s, self._reap, status)

    def _reap(self, status: int) -> None:
        self.gone()
        self.exiting()
        self.exited, world = True, self.world
        del world.inboxes[self.epoch]
        world.carry({self.node}, world.now, partial(world.on_exit, self.epoch, status))
