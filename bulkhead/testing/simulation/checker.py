"""The invariants at the end of a run. Every failure that a client saw must have a valid reason."""

import re
from collections import Counter

import attrs

from bulkhead.actors.supervisor.core import FRONTEND_ROLES
from bulkhead.gateway.core.request import Cause, Failure, cached_by_tier
from bulkhead.messages.base import Role, unpack
from bulkhead.messages.config import Fallback
from bulkhead.messages.faults import FaultKind
from bulkhead.testing.simulation import model
from bulkhead.testing.simulation.actors import (
    ControllerProcess,
    GatewayProcess,
    SchedulerProcess,
    TokenizerProcess,
)
from bulkhead.testing.simulation.clients import Client
from bulkhead.testing.simulation.damage import broken_by, causes_of
from bulkhead.testing.simulation.executor import Executor
from bulkhead.testing.simulation.scenario import AMPLE_DRAIN_S
from bulkhead.testing.simulation.server import Server
from bulkhead.testing.simulation.world import World

DEATHS_TO_CONVICT = 3
DEATHLESS = FaultKind.NAN, FaultKind.DAMAGED_KV
BLAMELESS = FaultKind.STOPPED, FaultKind.NODE_LOST
RECOVERIES_S = 80.0
"""Longer than any recovery, except the wait for a missing node."""


@attrs.frozen
class Checker:
    _world: World
    _server: Server
    _clients: list[Client]

    def check(self) -> None:
        if self._server.exit is None:
            self._check_nothing_is_left()
        else:
            self._world.note(f"exit: {self._explain_exit(self._server.exit.error)}")
        for client in self._clients:
            assert client.ending or self._server.exit, f"{client} never ended"
            if client.ending == "outlived the server":
                assert self._ended_early(), f"{client} was left open by a server that had drained"
            reason = client.failure and self._explain(client, client.failure)
            self._world.note(f"client: {reason or client.ending or 'came too late'}")
            for tier, tokens in cached_by_tier(client.requests).items():
                assert tokens >= 0, f"{client} was told of {tokens} cached tokens on the {tier}"
                if tokens:
                    self._world.note(f"hit: {tier}")
            self._check_wait(client)
        self._check_poison_is_found_quickly()
        self._check_ranks_are_named()
        self._check_undisturbed_replicas()

    def _check_nothing_is_left(self) -> None:
        server = self._server
        [gateway], [tokenizer] = server.running(GatewayProcess), server.running(TokenizerProcess)
        assert gateway.ledger.idle, "something is left in the ledger"
        assert not tokenizer.outputs.live_requests, "something is left in the output processor"
        for process in server.running(ControllerProcess):
            assert process.controller.idle, "something is left in the cache controller"
        assert server.supervisor.idle, "something is left in the supervisor"
        tables = [child.peer_table for child in server.children.values() if child.running]
        assert not any(table.waiting for table in tables), "something is left in a peer table"
        if len(server.spawned(GatewayProcess)) == 1:
            for incident in server.incidents.values():
                timed = incident.stall_ms is not None
                assert timed or not incident.requests, f"{incident.id} has no stall"
        replicas = gateway.ledger.replicas
        for replica in replicas.all:
            if replica.lost:
                self._check_lost_replica(replica.index, replica.status.reason)
                continue
            [scheduler] = server.running(SchedulerProcess, replica.index)
            assert scheduler.scheduler.idle, "something is left in the scheduler"
            self._check_no_damage_is_left(scheduler)
            assert replica.stats == scheduler.scheduler.stats, "the gateway's counts are stale"
            assert replica.stats.used_pages == 0, "pages are in use at idle"
            assert replica.status.state == "ready", f"a replica is {replica.status.state}"
        state = gateway.ledger.status.state
        assert state == "ready" or 0 < len(replicas.serving) < len(replicas.all), f"it is {state}"

    def _check_no_damage_is_left(self, process: SchedulerProcess) -> None:
        server, log, cache = self._server, self._world.damage, process.scheduler.cache
        if not log.all:
            return
        cached, below = cache.describe(cache.tree.nodes()).pages, server.fd_store.stored_values
        for rank in server.running(Executor, process.replica):
            assert not rank.device.weights, "damaged weights are never found"
            pools = zip(rank.device.pools, map(unpack, cached), strict=True)
            values = [v for pool, pages in pools for v in pool.gather([*filter(None, pages)])]
            assert not broken_by(values), "a damaged page is never found"
            below += values
            for controller in server.running(ControllerProcess, process.replica):
                if host := rank.device.host:
                    slots = controller.controller.filled_slots
                    below += [value for slot in slots for value in host.read(slot).values]
        if process.is_accountable:
            assert not causes_of(below) & log.known, "what followed from known damage is cached"
        if process.has_missed_nothing and process.is_accountable:
            self._world.note("no damage missed")
            own = [cause for cause in causes_of(below) if cause.replica == process.replica]
            assert not own, "what followed from damage that was never found is cached"
        if len(server.spawned(SchedulerProcess, process.replica)) == 1:
            kinds = FaultKind.DAMAGED_KV, FaultKind.DAMAGED_WEIGHTS
            incidents = [each for each in server.incidents.values() if each.kind in kinds]
            named = {name for incident in incidents for name in incident.requests}
            for damage in log.all if process.has_missed_nothing else log.known:
                unnamed = damage.readers - named if damage.replica == process.replica else None
                assert not unnamed, f"no incident names {unnamed}, which read damage"

    def _check_lost_replica(self, replica: int, reason: str) -> None:
        """Checks a lost replica. Every node is back by now, so the loss must be permanent."""
        self._world.note(f"lost: {self._explain_giving_up(reason, replica)}")
        left = [e for e in self._server.children.values() if e.replica == replica and not e.exited]
        held = [owner for owner in self._server.fd_store.devices if owner[0] == replica]
        assert not left and not held, "something is left of a lost replica"

    def _explain_exit(self, error: str | None) -> str:
        world = self._world
        if error is None:
            assert world.seen["stop"], "the server stopped unasked"
            return "drained"
        damaged = "damaged_weights" in error and world.seen["ready"]
        if not (damaged or re.search("restarts|no executor", error)):
            assert world.ends and not world.seen["ready"], error
            return "could not start"
        if not any(f"the {role}" in error for role in FRONTEND_ROLES):
            assert not self._server.undisturbed, "the server stopped with a replica to spare"
        return self._explain_giving_up(error, None)

    def _explain_giving_up(self, reason: str, replica: int | None) -> str:
        children, world = self._server.children, self._world
        ends = {k: v for k, v in world.ends.items() if replica in (None, children[k].replica)}
        ends = {k: v for k, v in ends.items() if v.kind is not FaultKind.NODE_LOST}
        if "restarts" in reason:
            # A standby that dies while its `Promote` is in transit counts as an executor.
            actors = {
                end.actor: (isinstance(children[k], Executor) or end.role, children[k].replica)
                for k, end in ends.items()
            }
            most = max(Counter(actors.values()).values())
            assert most > world.scenario.config.supervisor.max_restarts, reason
            return "budget spent"
        if "no executor can be started" not in reason:
            assert "damaged_weights" in reason and world.scenario.checkpoint_is_gone, reason
            return "no checkpoint"
        loaders = [rank for rank in self._server.spawned(Executor) if rank.loaded]
        first = {rank.replica: rank.actor for rank in reversed(loaders)}
        reloaders = [rank.epoch for rank in loaders if rank.actor != first[rank.replica]]
        kinds = {ends[epoch].kind for epoch in reloaders if epoch in ends}
        assert kinds - {FaultKind.KILL, FaultKind.STOPPED}, "it gave up before trying the disk"
        return "no executor"

    def _explain(self, client: Client, failure: Failure) -> str:
        seen, tokens = (
            self._world.seen,
            {token for prompt in client.call.tokens for token in prompt},
        )
        if incident := re.search(r"incident (\S+)\)", failure.message):
            assert incident[1] in self._server.incidents, f"{client}: {failure}"
        if failure.cause is Cause.UNAVAILABLE and client.ending == "refused":
            return "turned away"
        if "no replica can serve" in failure.message:
            assert seen["node overdue"], f"{client} did not wait for a node: {failure}"
            return "waited for a node"
        if failure.cause is Cause.UNAVAILABLE:
            assert self._ended_early(), f"{client}: {failure}"
            return "shut out"
        if "not finite" in failure.message:
            assert model.OVERFLOW in tokens or seen["transient NaN"] > 1, f"{client}: {failure}"
            return "not finite"
        assert incident, f"{client}: {failure}"
        if tokens & model.DEADLY:
            return "refused again" if client.ending == "refused" else "convicted"
        return self._explain_conviction(client, incident[1])

    def _ended_early(self) -> bool:
        """Whether the server gave up, or was stopped without time to drain."""
        hurried = self._world.scenario.config.supervisor.drain_timeout_s < AMPLE_DRAIN_S
        gave_up = self._server.exit and self._server.exit.error
        return bool(gave_up) or self._world.seen["stop"] > (0 if hurried else 1)

    def _explain_conviction(self, client: Client, incident_id: str) -> str:
        """Accepts an innocent request's conviction only if the evidence was against it.

        It must have been in flight at three deaths, and no other request may have caused the last.
        """
        incidents = self._server.incidents
        [name] = incidents[incident_id].convicted
        verdicts = self._server.verdicts.values()
        [dead] = [verdict.dead for verdict in verdicts if verdict.incident == incident_id]
        ends = [end for end in self._world.ends.values() if end.actor == dead]
        end = self._world.ends[dead + (incidents[incident_id].rank or 0)]
        guilty = any(death.culprits for death in ends)
        assert not guilty, f"{client} was convicted of what another request did"
        assert end.kind not in BLAMELESS, f"{client} was convicted of a fault of kind {end.kind}"
        # Only an executor runs the features, and its deaths are counted apart from the others'.
        on_device = incidents[incident_id].actor is Role.EXECUTOR
        deaths = [i for i in incidents.values() if i.kind not in DEATHLESS and name in i.requests]
        caught = sum((death.actor is Role.EXECUTOR) == on_device for death in deaths)
        assert caught >= DEATHS_TO_CONVICT, f"{client} was convicted too soon"
        scenario, config = self._world.scenario, self._server.children[dead].config
        is_on = on_device and scenario.broken_fallback in config.fallbacks()
        hits_all = scenario.broken_rows == 1 and scenario.broken_fallback != Fallback.SPECULATION
        assert not (is_on and hits_all), f"{client} was convicted of a broken feature's fault"
        return "convicted by bad luck"

    def _check_poison_is_found_quickly(self) -> None:
        """Checks that a poison request killed at most three executors in each attempt."""
        ends, verdicts = self._world.ends, self._server.verdicts
        # A hang just before a node's loss cannot be told from a rank that was waiting for it.
        # And if one rank died first of another cause, the executor was lost whatever the rest did.
        other_causes = *BLAMELESS, FaultKind.KILL, FaultKind.DAMAGED_WEIGHTS
        external = [e.id for e in self._server.incidents.values() if e.kind in other_causes]
        replaced_anyway = {dead for dead, e in verdicts.items() if e.incident in ("", *external)}
        of_executors = [end for end in ends.values() if end.role is Role.EXECUTOR]
        kills = {(end.actor, culprit) for end in of_executors for culprit in end.culprits}
        deaths = Counter(culprit for actor, culprit in kills if actor not in replaced_anyway)
        schedulers = self._server.spawned(SchedulerProcess)
        for request, caused in deaths.items():
            allowed = DEATHS_TO_CONVICT * sum(each.submissions[request] for each in schedulers)
            assert caused <= allowed, f"r{request[0]} killed {caused} executors"

    def _check_wait(self, client: Client) -> None:
        seen, supervisor = self._world.seen, self._world.scenario.config.supervisor
        losses = seen["node cut off"] + seen["node killed"]
        longest_s = (
            RECOVERIES_S + losses * supervisor.node_timeout_s + self._world.held_by_trainer_s
        )
        assert client.waited_s < longest_s, f"{client} waited {client.waited_s:.0f} s"

    def _check_ranks_are_named(self) -> None:
        """Checks that an incident names the rank that failed first, not one left waiting for it."""
        for verdict in self._server.verdicts.values():
            incident = self._server.incidents.get(verdict.incident)
            if incident is None or incident.rank is None:
                continue
            first = next(end for end in self._world.ends.values() if end.actor == verdict.dead)
            named = self._world.ends.get(verdict.dead + incident.rank)
            secondhand = incident.kind is FaultKind.COLLECTIVE and first.kind is not incident.kind
            assert named and not secondhand, f"rank {incident.rank} is named but did not fail first"
            if incident.rank:
                self._world.note("a later rank is named")

    def _check_undisturbed_replicas(self) -> None:
        """Checks that healthy replicas keep their requests, unless a suspect, or a new tokenizer
        or gateway, moves them."""
        server = self._server
        for incident in server.incidents.values():
            untouched = incident.replica not in server.undisturbed
            assert untouched or incident.kind in DEATHLESS, "an undisturbed replica is blamed"
        replaced = len(server.spawned(TokenizerProcess) + server.spawned(GatewayProcess)) > 2
        if replaced or (self._world.seen["isolation"] and self._world.seen["replica lost"]):
            return
        attempts = {
            request.id: request.attempt for client in self._clients for request in client.requests
        }
        replicas = self._world.scenario.config.parallelism.replicas
        for replica in server.undisturbed:
            for scheduler in server.running(SchedulerProcess, replica):
                moved = [id for id, first in scheduler.attempts.items() if attempts[id] > first]
                assert not moved, "an undisturbed replica has lost a request"
                if scheduler.attempts and len(server.undisturbed) < replicas:
                    self._world.note("a replica serves beside a fault")
