"""Keeps one executor serving a replica, and standbys warm behind it.

At most one process may write to a KV pool. So a standby is promoted only when every rank of every
earlier executor has exited or has a dead context; and none is spawned while one is exiting, because
the memory plan has no room for a third. Nor may the host have room for a second host tier.
"""

import logging

from msgspec.structs import replace

from bulkhead.actors.supervisor.backoff import Backoff
from bulkhead.actors.supervisor.child import Child, State
from bulkhead.actors.supervisor.crew import Squad
from bulkhead.actors.supervisor.memory import Memory
from bulkhead.messages.base import SUPERVISOR_EPOCH, Role
from bulkhead.messages.config import Config, Rung
from bulkhead.messages.faults import Inject
from bulkhead.messages.lifecycle import Promote

log = logging.getLogger(__name__)


class Succession:
    def __init__(self, config: Config, squad: Squad, memory: Memory) -> None:
        self.degraded: list[Rung] = []
        self.poison_tokens: tuple[int, ...] = ()
        self.pool_tokens = 0
        """Fixed by the first executor, for the life of the server."""
        self.failing = False
        """The executor that the replica was waiting for did not start, and no other has since."""
        self._config, self._squad, self._memory = config, squad, memory
        self._outgoing: Child | None = None
        """The executor that a planned handover is to replace."""
        self._backoff = Backoff()
        self._remedied_after = SUPERVISOR_EPOCH

    @property
    def config(self) -> Config:
        """What an executor is started with now."""
        config = self._config
        for rung in self.degraded:
            config = config.without(rung)
        executor = config.executor
        if self.pool_tokens:  # a reload must make the pool that the scheduler knows
            executor = replace(executor, max_total_tokens=self.pool_tokens)
        return replace(config, executor=executor)

    def hand_over_if_due(self) -> None:
        """Retires the serving executor once a planned successor is warm, or there can be none."""
        due = self._squad.ready(Role.STANDBY) or not self._config.supervisor.standbys
        if due and self._outgoing is not None and self._outgoing.state is State.READY:
            self._squad.crew.relieve(self._outgoing)

    def reconcile(self, now: float, *, may_spawn_standby: bool) -> None:
        squad = self._squad
        vacant = not any(c.state is State.READY or c.writers for c in squad.all(Role.EXECUTOR))
        if vacant and (heir := squad.ready(Role.STANDBY)) and not heir.faults:
            heir.role, self.failing = Role.EXECUTOR, False
            squad.send(Role.EXECUTOR, Promote(self.poison_tokens))
            squad.crew.introduce(heir)
        exiting = squad.all(Role.EXECUTOR, State.STOPPING)
        if exiting or squad.all(Role.STANDBY, State.STARTING, State.STOPPING):
            return
        if not self._memory and self.config.tiers and (holders := squad.all(Role.STORAGE)):
            if not all(holder.stuck for holder in holders):
                return
            log.warning("the old host tier is still held, so %s", self.step_down(Rung.CACHE_TIERS))
        too_few = len(squad.all(Role.STANDBY)) < self._config.supervisor.standbys
        awaited = self._outgoing is not None and self._outgoing.state is State.READY
        allowed = (may_spawn_standby or awaited) and now >= self._backoff.until
        if not squad.ready(Role.EXECUTOR) or (too_few and allowed):
            standby = squad.spawn(Role.STANDBY, self._memory.for_executor(self.config), now)
            standby.reloads = self._memory.were_dropped and not self._memory

    def warmed(self, standby: Child) -> None:
        self._backoff.reset()
        self._memory.ranks = [each.memory for each in standby.processes if each.memory]
        self.pool_tokens = self._memory.ranks[0].pool_tokens

    def inject(self, order: Inject) -> None:
        executor = self._squad.ready(Role.EXECUTOR)
        if order.token_id is not None:  # a poison request is one wherever it goes
            self.poison_tokens += (order.token_id,)
            self._squad.send(Role.EXECUTOR, order)
        elif executor and order.replica == executor.replica:
            targets = [each for each in executor.processes if each.config.rank == order.rank]
            executor.drilled |= bool(targets) and order.kind != "nan"
            self._squad.crew.send(targets, order)

    def spare_failed(self, now: float) -> str:
        """A standby could not start while an executor serves. Returns what is done about it."""
        return f"another standby starts in {self._backoff.failed(now):.0f} s"

    def predates_remedy(self, child: Child) -> bool:
        """If so, its death says nothing about whether the last remedy worked."""
        return child.epoch <= self._remedied_after

    def heir_failed(self, heir: Child) -> str | None:
        """An executor could not start serving. Returns what is tried next, if anything is left."""
        self.failing = True
        self._memory.drop()
        if heir.reloads:
            return self.step_down()
        self._start_over()
        return "the held memory is dropped, and the weights are loaded from disk"

    def step_down(self, only: Rung | None = None) -> str | None:
        if not (rungs := [rung for rung in self.config.rungs() if only in (None, rung)]):
            return None
        self.degraded = [*self.degraded, rungs[0]]
        self._start_over()
        return f"{rungs[0]} is switched off until `bulkhead restart executor`"

    def plan_handover(self) -> None:
        """Also climbs back up the ladder."""
        self._climb()
        self._outgoing = self._squad.ready(Role.EXECUTOR)
        self._backoff.reset()

    def _climb(self) -> None:
        squad = self._squad
        # The tiers could not start before it has exited, so they would not be worth a reload.
        blocked = any(storage.stuck for storage in squad.all(Role.STORAGE))
        rungs = [rung for rung in self.degraded if not (blocked and rung is Rung.CACHE_TIERS)]
        if not rungs:
            return
        log.info("switching %s back on", " and ".join(rungs))
        self.degraded = [rung for rung in self.degraded if rung not in rungs]
        squad.retire_all(Role.STANDBY)
        if self.config.tiers and self._memory and not self._memory.ranks[0].host_pages:
            log.info("the held memory has no host tier, so the weights are loaded from disk")
            self._memory.drop()
            self._start_over()

    def _start_over(self) -> None:
        """Even an executor promoted since the fault has the memory or the feature behind it."""
        self._remedied_after = self._squad.crew.last_epoch
        self._squad.retire_all(Role.STANDBY, Role.EXECUTOR)
