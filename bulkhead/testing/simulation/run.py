"""Runs one seed, from the first spawn to the final checks."""

from collections import Counter
from random import Random

from bulkhead.actors.scheduler.scrubber import REST_S
from bulkhead.messages.base import Message, Role
from bulkhead.messages.config import Fallback
from bulkhead.messages.faults import Inject, Interrupted, Verdict
from bulkhead.messages.lifecycle import ServerStatus
from bulkhead.testing.simulation import model
from bulkhead.testing.simulation.actors import ControllerProcess, GatewayProcess, SchedulerProcess
from bulkhead.testing.simulation.checker import Checker
from bulkhead.testing.simulation.clients import Client
from bulkhead.testing.simulation.executor import Executor
from bulkhead.testing.simulation.injector import FaultInjector
from bulkhead.testing.simulation.scenario import (
    FIRST_LORA_SEED,
    FIRST_RECURRENT_SEED,
    FIRST_SCRUBBED_SEED,
    FIRST_TRAINED_SEED,
    IMAGE_SEEDS,
    POOLING_SEEDS,
    STRESS_EVERY,
    Scenario,
)
from bulkhead.testing.simulation.server import Server
from bulkhead.testing.simulation.storage import StorageProcess
from bulkhead.testing.simulation.trainer import Trainer
from bulkhead.testing.simulation.world import Trace, World

MOST_EVENTS = 100_000
LONGEST_QUIET_S = 2000.0
"""Longer than the restart budget's window and the longest back-off together."""


class SimulationFailed(AssertionError):
    pass


def simulate(
    seed: int, *, trace: Trace | None = None, events: Counter[str] | None = None
) -> Counter[str]:
    """Returns a tally of what happened in the seed's run, or raises `SimulationFailed`.

    The events that the schedulers and cache controllers counted are added to `events`.
    """
    rng = Random(seed)
    draw = Scenario.draw if seed % STRESS_EVERY else Scenario.draw_stress
    scenario, scrubbed = draw(rng), seed >= FIRST_SCRUBBED_SEED
    if seed % 3 == 0 if scrubbed else seed >= FIRST_RECURRENT_SEED:
        scenario = scenario.with_recurrence(rng)
    if scrubbed:
        scenario = scenario.with_scrubber(rng)
    if seed in POOLING_SEEDS:
        scenario = scenario.with_pooling(rng)
    elif seed >= FIRST_LORA_SEED:
        scenario = scenario.with_adapters(rng)
    if seed in IMAGE_SEEDS:
        scenario = scenario.with_images(rng).with_scoring(rng)
    if seed >= FIRST_TRAINED_SEED:
        scenario = scenario.with_trainer(rng)
    world = World(scenario, rng, trace)
    if trace:
        trace(str(world.scenario))
    try:
        (run := Run(world)).play()
    except Exception as error:
        raise SimulationFailed(f"seed {seed}: {type(error).__name__}: {error}") from error
    if events is not None:
        events += run.core_events()
    return world.seen


class Run:
    def __init__(self, world: World) -> None:
        self._world = world
        self._server = Server(world)
        self._injector = FaultInjector(world, self._server)
        self._trainer = Trainer(world, self._server)
        self._clients = [Client(call, lambda: world.now) for call in world.scenario.calls]
        self._fault_at_start = world.rng.random() < 0.04
        """Rarely true, because a death before the server is ready ends the run."""
        self._status = ServerStatus("starting")
        self._status_at = 0.0
        world.on_delivery = self._watch

    def play(self) -> None:
        world, server = self._world, self._server
        server.tick()
        quiet_s, scrubbed = 1.0, 0
        for _ in range(MOST_EVENTS):
            if server.exit:
                break
            if world.step() or self._trainer.mend():
                continue
            # No event is pending. Only a cache tier's actor may still be waiting for a timer.
            waiting = [rank.epoch for rank in server.running(Executor) if rank.step]
            assert not waiting, f"ranks {waiting} are left in a collective"
            assert not any(client.ending is None for client in self._clients), "the server is stuck"
            # A scrubber sets no timer here while it rests, or if a takeover has cut its pass short.
            if world.damage.all and scrubbed < (causes := len(world.damage.all) + len(world.ends)):
                scrubbed = causes
                for scheduler in server.running(SchedulerProcess):
                    world.at(world.now + REST_S, scheduler.wake)
                continue
            if self._all_actors_ready():
                break
            assert quiet_s < LONGEST_QUIET_S, "an actor is never replaced"
            world.at(world.now + quiet_s, server.tick)
            quiet_s *= 2
        else:
            raise AssertionError("the server never comes to rest")
        Checker(world, server, self._clients).check()

    def core_events(self) -> Counter[str]:
        events = Counter[str]()
        for child in self._server.children.values():
            if isinstance(child, SchedulerProcess):
                events += child.scheduler.events
            elif isinstance(child, ControllerProcess):
                events["host eviction"] += child.controller.evicted_pages
        return events

    def _all_actors_ready(self) -> bool:
        states = enumerate(replica.state for replica in self._status.replicas)
        return all(self._is_complete(replica) for replica, state in states if state != "lost")

    def _is_complete(self, replica: int) -> bool:
        config, running = self._world.scenario.config, self._server.running
        ranks, layout = running(Executor, replica), config.parallelism
        if len(ranks) <= config.supervisor.standbys * layout.ranks:
            return False
        tiers = ranks[0].config.tiers
        storages = len(layout.by_node(replica)) if tiers and tiers.storage else 0
        has_controller = len(running(ControllerProcess, replica)) == bool(tiers)
        return has_controller and len(running(StorageProcess, replica)) == storages

    def _watch(self, message: Message) -> None:
        world = self._world
        if world.seen["ready"] or self._fault_at_start:
            self._injector.watch(message)
        self._trainer.watch(message)
        if isinstance(message, ServerStatus):
            self._note_status(message)
        elif isinstance(message, Verdict) and message.isolate:
            world.note("isolation")
        elif isinstance(message, Interrupted) and message.never_served:
            world.note("death during verification")

    def _note_status(self, status: ServerStatus) -> None:
        world, before, self._status = self._world, self._status, status
        if before.paused or before.needs_update:
            world.held_by_trainer_s += world.now - self._status_at
        self._status_at = world.now
        if len(status.degraded) != len(before.degraded):
            world.note("feature off" if status.degraded > before.degraded else "feature back on")
        if Fallback.CACHE_TIERS in set(before.degraded) - set(status.degraded):
            world.note("tiers back on")
        if any(replica.state == "lost" for replica in status.replicas):
            world.note("replica lost")
        if status.state == "failing" != before.state:
            world.note("failing")
        if status.state not in ("starting", "draining") and not world.seen["ready"]:
            world.note("ready")
            self._trainer.start()
            for gateway in self._server.running(GatewayProcess):
                gateway.send(Role.SUPERVISOR, Inject("poison", token_id=model.POISON))
            for client in self._clients:
                world.at(world.now + client.call.arrives_s, self._server.connect, client)
