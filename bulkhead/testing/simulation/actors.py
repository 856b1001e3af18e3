"""The real cores of the supervisor's children, each in a simulated process."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from bulkhead.actors.cache_controller.core import CacheController
from bulkhead.actors.scheduler.core import Scheduler
from bulkhead.actors.tokenizer.output_processor import OutputProcessor
from bulkhead.gateway.core.ledger import Ledger, ToLedger
from bulkhead.gateway.core.request import Failure, RequestGroup
from bulkhead.gateway.core.takeover import Takeover
from bulkhead.messages.base import Epoch, Message, Role, pack, unpack
from bulkhead.messages.faults import FaultKind, Involved, Verdict
from bulkhead.messages.images import KeepImages
from bulkhead.messages.inboxes import ToCacheController, ToGateway, ToScheduler, ToTokenizer
from bulkhead.messages.lifecycle import (
    Drained,
    HandedOver,
    HandOver,
    PeerDown,
    PeerUp,
    ServerStatus,
    Shutdown,
    TakeOver,
)
from bulkhead.messages.nodes import Spawn
from bulkhead.messages.requests import (
    Detokenize,
    Encode,
    Encoded,
    Generate,
    RequestId,
    Submit,
)
from bulkhead.messages.steps import NOT_FINITE, Scrubbed, Step, StepFinished
from bulkhead.testing.simulation import images, model
from bulkhead.testing.simulation.clients import Client, GatewayCrash
from bulkhead.testing.simulation.world import QUICK_S, Process, World

UNNAMED_CULPRIT = (-1, 0)
"""Only deaths of executors are counted against each request."""


@attrs.define
class Connections:
    """What the supervisor holds for its gateways."""

    backlog: deque[Client] = attrs.field(factory=deque)
    accepted: list[Client] = attrs.field(factory=list)
    """A call's id is its place in this list, from 1."""
    alone: int = 0


class GatewayProcess(Process[ToGateway]):
    def __init__(self, world: World, spawn: Spawn, connections: Connections) -> None:
        super().__init__(world, spawn)
        self.ledger = Ledger(spawn.config, spawn.epoch, clock=lambda: world.now)
        self._connections = connections
        self._dead: Epoch | None = None
        self._takeover: Takeover | None = None
        self._resumed = False
        self._owed: list[Drained | HandedOver] = []

    def receive(self, message: ToGateway) -> None:
        draining = self.ledger.status.state == "draining"
        if isinstance(message, ToLedger):
            with self._crashing():
                self.ledger.receive(message, self.world.now)
        match message:
            case TakeOver():
                self._dead = message.dead
            case Verdict() if self._takeover and message.dead == self._dead:
                self._take_turn(self._takeover.turns(message))
            case HandOver():
                self._owed.append(HandedOver())
            case ServerStatus():
                if self._takeover is None:
                    self._inherit()
                if message.state == "draining" and not draining:
                    self._owed.append(Drained())
            case Shutdown():
                self._owed.append(Drained())

    def advance(self) -> None:
        backlog = self._connections.backlog
        while backlog and self._resumed:
            self._connections.accepted.append(client := backlog.popleft())
            self._serve(client)
        self.send_all(self.ledger.advance(self.world.now))
        for message in self._owed.copy() if self._resumed else []:
            if isinstance(message, HandedOver) or not self.ledger.live:
                self._owed.remove(message)
                self.send(Role.SUPERVISOR, message)

    def _inherit(self) -> None:
        calls = [
            Involved(
                id, str(client), f"body of {client}", len(client.history), 1 + len(client.history)
            )
            for id, client in enumerate(self._connections.accepted, start=1)
            if client.ending is None
        ]
        self._takeover = takeover = Takeover(self.ledger, self._connections, calls)
        if self._dead is None:
            self._take_turn(takeover.turns(Verdict(0)))
        else:
            self.send(Role.SUPERVISOR, takeover.report(self._dead))

    def _take_turn(self, turns: Iterator[tuple[int, Failure | None]]) -> None:
        if not self.running:
            return
        if turn := next(turns, None):
            self.world.note("call resumed alone" if self._connections.alone else "call resumed")
            self._serve(self._connections.accepted[turn[0] - 1], turn[1])
            self.world.within(QUICK_S, self._take_turn, turns)
        else:
            self._resumed = True
            if self._dead is not None:
                self.ledger.time_stall(self._dead, self.world.now)
        self.advance()

    def _serve(self, client: Client, conviction: Failure | None = None) -> None:
        with self._crashing():
            group = client.call_on(self.ledger, conviction)
            if (timeout_s := client.call.timeout_s) is not None:
                leaves_at = max(client.called_at + timeout_s, self.world.now)
                self.world.at(leaves_at, self._disconnect, client, group)

    @contextmanager
    def _crashing(self) -> Iterator[None]:
        try:
            yield
        except GatewayCrash:
            self.fault(FaultKind.EXCEPTION, [UNNAMED_CULPRIT])

    def _disconnect(self, client: Client, group: RequestGroup) -> None:
        if client.ending is None and self.running:
            client.end("cancelled")
            self.ledger.cancel(group)
            self.advance()


class TokenizerProcess(Process[ToTokenizer]):
    def __init__(self, world: World, spawn: Spawn) -> None:
        super().__init__(world, spawn)
        self.outputs = OutputProcessor(model.LetterVocabulary())

    def receive(self, message: ToTokenizer) -> None:
        if isinstance(message, Encode):
            assert isinstance(message.prompt, str)
            tokens = message.tokens or pack(map(int, message.prompt.split()))
            if model.CRASHES_TOKENIZER in unpack(tokens):
                self.fault(FaultKind.EXCEPTION, [UNNAMED_CULPRIT])
            self.world.image_files.update(source.name for source in message.images)
            decoded = tuple(images.decode(source.url, source.name) for source in message.images)
            self.send(Role.GATEWAY, Encoded(message.ticket, tokens, images=decoded))
        elif isinstance(message, KeepImages):  # the real one keeps the others for a while
            self.world.image_files.intersection_update(message.names)
        elif isinstance(message, Detokenize):
            raise AssertionError("no simulated client asks for this")
        elif isinstance(message, Generate) and _holds(message.submit, model.CRASHES_TOKENIZER):
            self.fault(FaultKind.EXCEPTION, [UNNAMED_CULPRIT])
        else:
            self.send_all(self.outputs.receive(message))


class SchedulerProcess(Process[ToScheduler]):
    def __init__(self, world: World, spawn: Spawn) -> None:
        super().__init__(world, spawn)
        self.scheduler = Scheduler(spawn.config)
        self.attempts: dict[RequestId, int] = {}
        """The first attempt of each request that this scheduler was given."""
        self.submissions = Counter[tuple[int, int]]()
        """By the request's seed and choice, since each gateway gives it another id."""
        self._depth = spawn.config.limits.steps_in_flight
        self._timer = -math.inf
        self._saw_non_finite = False
        if spawn.config.scheduler.scrub_share:
            self.scheduler.scrubber.slice_pages = world.rng.choice([1, 3, 100])

    def receive(self, message: ToScheduler) -> None:
        if isinstance(message, Submit):
            self.attempts.setdefault(message.id, message.attempt)
            self.submissions[message.sampling.seed, message.sampling.choice] += 1
        if isinstance(message, StepFinished):
            self._saw_non_finite |= NOT_FINITE in unpack(message.tokens)
        if isinstance(message, Submit) and _holds(message, model.CRASHES_SCHEDULER):
            self.fault(FaultKind.EXCEPTION, [UNNAMED_CULPRIT])
        else:
            self.send_all(self.scheduler.receive(message, self.world.now))
            check_pages(self.scheduler)
            self._note_known_damage(message)

    def advance(self) -> None:
        scheduler, hicache = self.scheduler, self.scheduler.hicache
        full_before = scheduler.events["secondary group is full"]
        outgoing = scheduler.advance(self.world.now)
        if scheduler.events["secondary group is full"] > full_before:
            copying = hicache.link.copying or hicache.loads.leases
            stepping = scheduler.planner.inflight
            assert copying or stepping, "requests alone have filled a secondary group's pool"
        for _, step in outgoing if self.world.scenario.training_steps else ():
            if isinstance(step, Step):
                self.world.damage.versions[id(step)] = step, scheduler.state.version
        if outgoing:
            self.send_all(outgoing)
            check_pages(self.scheduler)
            assert len(self.scheduler.planner.inflight) <= self._depth, "too many steps in flight"
        if self.config.scheduler.scrub_share:
            self._follow_scrubber([message for _, message in outgoing])

    def _follow_scrubber(self, sent: list[Message]) -> None:
        world, scrubber = self.world, self.scheduler.scrubber
        for step in sent if world.damage.all and self.is_accountable else ():
            if isinstance(step, Step):
                world.damage.planned(step)
        if not scrubber.resting and world.now < scrubber.due_at != self._timer:
            self._timer = scrubber.due_at
            world.at(self._timer, self.wake)

    def wake(self) -> None:
        if self.running:
            self.advance()

    @property
    def is_accountable(self) -> bool:
        """Whether nothing that followed from known damage may be left in the tiers.

        The scheduler and the cache controller each keep a record, so one of them must live, and
        hear of the damage in time. And another replica may have read a stored page before it was
        erased.
        """
        if (tiers := self.config.tiers) is None:
            return True
        seen, keepers = self.world.seen, (Role.SCHEDULER, Role.CACHE_CONTROLLER)
        forgotten = all(seen[f"death: {role}"] or seen[f"restart: {role}"] for role in keepers)
        losses = "feature off", "replica lost", "node cut off", "node killed", "training"
        shared = tiers.storage and self.config.parallelism.replicas > 1
        return not (
            shared or forgotten or any(seen[event] for event in (*losses, "report overtaken"))
        )

    @property
    def has_missed_nothing(self) -> bool:
        """Whether every released page has had its check. A recovery or a flush skips that."""
        skips = "restart", "bad pages loaded", "flush", "training"
        disturbed = self.world.ends or any(event.startswith(skips) for event in self.world.seen)
        return not (disturbed or self._saw_non_finite or self.scheduler.events["unchecked page"])

    def _note_known_damage(self, message: ToScheduler) -> None:
        log = self.world.damage
        own = [damage for damage in log.all if damage.replica == self.replica]
        if isinstance(message, Scrubbed) and message.bad_indices:
            for damage in own:
                damage.known |= not damage.in_weights and damage.found_in == message.ticket
        elif isinstance(message, PeerUp) and message.weights_generation > log.reloads[self.replica]:
            log.reloads[self.replica] = message.weights_generation
            for damage in own:
                damage.known |= damage.in_weights and damage.found_in is not None


class ControllerProcess(Process[ToCacheController]):
    def __init__(self, world: World, spawn: Spawn) -> None:
        super().__init__(world, spawn)
        assert spawn.memory is not None
        self.controller = CacheController(spawn.config, spawn.memory.host_pages)
        self._timer = math.inf

    def receive(self, message: ToCacheController) -> None:
        self.send_all(self.controller.receive(message, self.world.now))
        log = self.world.damage
        for damage in log.notices[id(message)][1] if id(message) in log.notices else ():
            damage.reported = True
        if isinstance(message, PeerDown) and message.role is Role.SCHEDULER:
            for damage in log.all:
                own_kv = damage.replica == self.replica and not damage.in_weights
                if own_kv and damage.found_in is not None:
                    self.world.note("repair inherited" if damage.reported else "report overtaken")
                    damage.known |= damage.reported

    def advance(self) -> None:
        self.send_all(self.controller.advance(self.world.now))
        self.controller.check()
        if (deadline := self.controller.deadline) not in (math.inf, self._timer):
            assert deadline > self.world.now, "a deadline has been passed over"
            self._timer = deadline
            self.world.at(deadline, self._on_deadline)

    def _on_deadline(self) -> None:
        if self.running and self.controller.deadline <= self.world.now:
            self.world.note("prefetch timed out")
            self.advance()


def check_pages(scheduler: Scheduler) -> None:
    """Asserts that the pages of every cache group are conserved."""
    displaced = [page for step in scheduler.planner.inflight for page in step.displaced_pages]
    scheduler.cache.check([request.pages for request in scheduler.admission.running], displaced)


def _holds(submit: Submit, token: int) -> bool:
    return token in unpack(submit.prompt)
