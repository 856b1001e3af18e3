"""Keeps a replica's cache controller and storage running, which it can do without.

A controller takes every slot of the host tier for its own, and storage writes to slots until it has
exited. So storage goes with its controller, and neither is started while one that came before it is
still there. And the scheduler orders copies only while it has a controller, so there is none beside
an executor that has not mapped the host tier.
"""

from bulkhead.actors.supervisor.backoff import Backoff
from bulkhead.actors.supervisor.blame import WINDOW_S
from bulkhead.actors.supervisor.child import TIER_ROLES, Child
from bulkhead.actors.supervisor.crew import Squad
from bulkhead.actors.supervisor.memory import Memory
from bulkhead.messages.base import Role
from bulkhead.messages.config import Config

MEANWHILE = {
    Role.CACHE_CONTROLLER: "requests go on without the host tier, which is emptied",
    Role.STORAGE: "requests go on without storage",
}


class Tiers:
    def __init__(self, squad: Squad, memory: Memory) -> None:
        self._squad, self._memory = squad, memory
        self._backoffs = {role: Backoff() for role in TIER_ROLES}

    def complete(self, config: Config) -> bool:
        return all(self._squad.ready(role) for role in _roles(config))

    def reconcile(self, config: Config, now: float) -> None:
        """`config` is what an executor would be started with now."""
        squad, memory = self._squad, self._memory
        usable = memory and all(each.config.tiers for each in squad.live(Role.EXECUTOR))
        wanted = _roles(config) if usable else ()
        due = [role for role in wanted if now >= self._backoffs[role].until]
        if not wanted:
            squad.retire_all(Role.CACHE_CONTROLLER)
        if not squad.live(Role.CACHE_CONTROLLER):
            squad.retire_all(Role.STORAGE)
        if Role.CACHE_CONTROLLER in due and not any(squad.all(role) for role in TIER_ROLES):
            squad.spawn(Role.CACHE_CONTROLLER, memory.for_controller(config), now)
        vacant = squad.live(Role.CACHE_CONTROLLER) and not squad.all(Role.STORAGE)
        if Role.STORAGE in due and vacant:
            squad.spawn(Role.STORAGE, memory.for_storage(config), now)

    def fell(self, dead: Child, now: float, *, pause: bool) -> str:
        """Returns what is done about it."""
        backoff = self._backoffs[dead.role]
        if not pause or now - dead.born > WINDOW_S:
            backoff.reset()
        when = f" in {backoff.failed(now):.0f} s" if pause else ""
        return f"{MEANWHILE[dead.role]}; a new {dead.role} starts{when}"

    def resume(self, role: Role) -> None:
        self._backoffs[role].reset()


def _roles(config: Config) -> tuple[Role, ...]:
    if config.tiers is None:
        return ()
    return TIER_ROLES if config.tiers.storage else (Role.CACHE_CONTROLLER,)
