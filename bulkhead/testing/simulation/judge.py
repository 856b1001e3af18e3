"""What must hold when a run is over. Every failure that a client saw needs an excuse."""

import re
from collections import Counter

import attrs

from bulkhead.gateway.orders import Cause, Failure, cached_by_tier
from bulkhead.messages.base import Role
from bulkhead.messages.faults import FaultKind
from bulkhead.testing.simulation import model
from bulkhead.testing.simulation.clients import Client
from bulkhead.testing.simulation.executor import Executor
from bulkhead.testing.simulation.scenario import AMPLE_DRAIN_S
from bulkhead.testing.simulation.server import Server
from bulkhead.testing.simulation.shells import (
    ControllerProcess,
    GatewayProcess,
    SchedulerProcess,
    TokenizerProcess,
)
from bulkhead.testing.simulation.world import World

DEATHS_TO_CONVICT = 3


@attrs.frozen
class Judge:
    _world: World
    _server: Server
    _clients: list[Client]

    def check(self) -> None:
        if self._server.exit is None:
            self._check_nothing_is_left()
        else:
            self._world.note(f"exit: {self._excuse_exit(self._server.exit.error)}")
        for client in self._clients:
            assert client.ending or self._server.exit, f"{client} never ended"
            excuse = client.failure and self._excuse(client, client.failure)
            self._world.note(f"client: {excuse or client.ending or 'came too late'}")
            for tier, tokens in cached_by_tier(client.requests).items():
                assert tokens >= 0, f"{client} was told of {tokens} cached tokens on the {tier}"
                if tokens:
                    self._world.note(f"hit: {tier}")
        self._check_poison_is_found_quickly()

    def _check_nothing_is_left(self) -> None:
        server = self._server
        [gateway], [tokenizer] = server.running(GatewayProcess), server.running(TokenizerProcess)
        [scheduler] = server.running(SchedulerProcess)
        assert gateway.ledger.idle, "something is left in the ledger"
        assert not tokenizer.router.live_requests, "something is left in the router"
        assert scheduler.scheduler.idle, "something is left in the scheduler"
        for each in server.running(ControllerProcess):
            assert each.controller.idle, "something is left in the cache controller"
        assert server.supervisor.idle, "something is left in the supervisor"
        assert not any(each.roster.waiting for each in server.children.values() if each.running)
        load = gateway.ledger.replicas.each[0].load
        assert load == scheduler.scheduler.load, "the gateway's counts are stale"
        assert load.used_pages == 0, "pages are in use at idle"
        assert gateway.ledger.status.state == "ready", f"it is {gateway.ledger.status.state}"

    def _excuse_exit(self, error: str | None) -> str:
        world, ends = self._world, self._world.ends
        if error is None:
            assert world.seen["stop"], "the server stopped unasked"
            return "drained"
        if "restarts" in error:
            # One that dies with its promotion on the way is an executor only to the supervisor.
            roles = [Role.EXECUTOR if e.role is Role.STANDBY else e.role for e in ends.values()]
            most = max(Counter(roles).values())
            assert most > world.scenario.config.supervisor.max_restarts, error
            return "budget spent"
        if "no executor can be started" in error:
            children = self._server.children.values()
            _, *reloaders = [c.epoch for c in children if isinstance(c, Executor) and c.loaded]
            kinds = {ends[epoch].kind for epoch in reloaders if epoch in ends}
            assert kinds - {FaultKind.KILL, FaultKind.STOPPED}, "it gave up before trying the disk"
            return "no executor"
        assert ends and not world.seen["ready"], error
        return "could not start"

    def _excuse(self, client: Client, failure: Failure) -> str:
        seen, tokens = self._world.seen, {token for each in client.call.tokens for token in each}
        if incident := re.search(r"incident (\S+)\)", failure.message):
            assert incident[1] in self._server.incidents, f"{client}: {failure}"
        if failure.cause is Cause.UNAVAILABLE and client.ending == "refused":
            return "turned away"
        if failure.cause is Cause.UNAVAILABLE:
            hurried = self._world.scenario.config.supervisor.drain_timeout_s < AMPLE_DRAIN_S
            gave_up = self._server.exit and self._server.exit.error
            assert gave_up or seen["stop"] > (0 if hurried else 1), f"{client}: {failure}"
            return "shut out"
        if "not finite" in failure.message:
            assert model.OVERFLOW in tokens or seen["transient NaN"] > 1, f"{client}: {failure}"
            return "not finite"
        assert incident, f"{client}: {failure}"
        if tokens & model.DEADLY:
            return "refused again" if client.ending == "refused" else "convicted"
        return self._excuse_bad_luck(client, incident[1])

    def _excuse_bad_luck(self, client: Client, incident_id: str) -> str:
        """No server can tell a request that is thrice unlucky from one that is guilty.

        But it must have been caught in three deaths, and no other request be behind the last.
        """
        incidents = self._server.incidents
        [name] = incidents[incident_id].convicted
        verdicts = self._server.verdicts.values()
        [end] = [self._world.ends[each.dead] for each in verdicts if each.incident == incident_id]
        assert not end.culprits, f"{client} was convicted of what another request did"
        assert end.kind is not FaultKind.STOPPED, f"{client} was convicted of a SIGSTOP"
        caught = [i for i in incidents.values() if name in i.requests and i.kind != FaultKind.NAN]
        assert len(caught) >= DEATHS_TO_CONVICT, f"{client} was convicted too soon"
        broken = self._world.scenario.broken_rung
        return "convicted by a broken feature" if broken else "convicted by bad luck"

    def _check_poison_is_found_quickly(self) -> None:
        """Isolation ends with the attempt, so a death of the scheduler or tokenizer costs more."""
        ends, verdicts = self._world.ends, self._server.verdicts
        replaced_anyway = {dead for dead, verdict in verdicts.items() if not verdict.incident}
        deaths = Counter(
            culprit for dead in ends.keys() - replaced_anyway for culprit in ends[dead].culprits
        )
        for client in self._clients:
            for request in client.requests:
                caused = deaths[request.sampling.seed, request.sampling.choice]
                allowed = DEATHS_TO_CONVICT * (request.attempt + 1)
                assert caused <= allowed, f"{client} killed {caused} executors"
