"""Who or what is behind a run of faults: a request, a feature, or an actor that cannot be kept up.

A request gets a strike each time an actor dies working on it, and loses them all by finishing that
work. At two strikes it runs alone. If the actor dies then, the request is convicted, and the
deaths it caused are given back to the restart budget.
"""

import attrs

from bulkhead.messages.base import Role
from bulkhead.messages.faults import FaultKind, Interrupted, Involved
from bulkhead.messages.requests import RequestId

WINDOW_S = 600.0
"""How long deaths, strikes, convictions and refusals are remembered."""

CONVICTIONS_THAT_BLAME_A_FEATURE = 3
RECURRENCES_THAT_BLAME_A_FEATURE = 5
"""Of one kind of fault that lets its requests go on in between, and so points at none of them."""

FROM_OUTSIDE = (FaultKind.KILL, FaultKind.STOPPED)
"""Signals say nothing against a feature."""


@attrs.frozen
class Death:
    incident: str
    role: Role
    kind: FaultKind
    time: float
    drilled: bool = False
    """The operator asked for it."""

    @property
    def could_be_a_feature(self) -> bool:
        return self.role is Role.EXECUTOR and self.kind not in FROM_OUTSIDE


@attrs.frozen
class Suspect:
    goal: int
    strikes: list[Death]


@attrs.frozen
class Finding:
    isolate: list[Involved] = attrs.field(factory=list)
    convicted: list[Involved] = attrs.field(factory=list)
    feature_suspected: bool = False


class Blame:
    def __init__(self) -> None:
        self._deaths: list[Death] = []
        self._suspects: dict[tuple[bool, RequestId], Suspect] = {}
        self._convictions: dict[str, Death] = {}
        self._fruitless_isolation: Death | None = None
        self._pardoned: list[Death] = []

    @property
    def refusals(self) -> dict[str, str]:
        return {fingerprint: death.incident for fingerprint, death in self._convictions.items()}

    def deaths_of(self, role: Role) -> int:
        """Those that count against the restart budget."""
        return sum(death.role is role for death in self._deaths)

    def forget_before(self, now: float) -> None:
        horizon = now - WINDOW_S
        self._deaths = [death for death in self._deaths if death.time > horizon]
        self._suspects = {k: v for k, v in self._suspects.items() if v.strikes[-1].time > horizon}
        self._convictions = {k: v for k, v in self._convictions.items() if v.time > horizon}
        if self._fruitless_isolation and self._fruitless_isolation.time <= horizon:
            self._fruitless_isolation = None

    def pardon(self) -> None:
        """A feature has taken the blame. Strikes stand: the innocent now work theirs off."""
        self._convictions.clear()
        self._pardoned = self._deaths.copy()
        self._fruitless_isolation = None

    def judge(self, death: Death, account: Interrupted) -> Finding:
        self._deaths.append(death)
        # A request can get a process killed, by exhausting the host's memory, but never stopped.
        if death.kind is FaultKind.STOPPED:
            return Finding()
        involved = account.requests
        # The two witnesses measure progress on different scales.
        on_device = death.role is Role.EXECUTOR
        strikes: dict[RequestId, list[Death]] = {}
        for request in involved:
            known = self._suspects.get((on_device, request.id))
            earlier = known.strikes if known and request.reached < known.goal else []
            strikes[request.id] = [*earlier, death]
            self._suspects[on_device, request.id] = Suspect(request.goal, strikes[request.id])

        # A request that has been cancelled is not named, but its steps can still fault.
        alone = len(involved) == 1 and sum(step.shape.rows for step in account.steps) <= 1
        if alone and len(strikes[involved[0].id]) >= 3:
            return self._convict(involved[0], strikes[involved[0].id])
        isolate = [request for request in involved if len(strikes[request.id]) >= 2]
        if not death.could_be_a_feature:
            return Finding(isolate)
        # The last suspects all passed alone, and yet here is the same fault again.
        fruitless = self._fruitless_isolation
        recurred = fruitless is not None and fruitless.kind is death.kind
        if isolate:
            self._fruitless_isolation = death
        return Finding(isolate, feature_suspected=recurred or self._keeps_recurring(death))

    def _keeps_recurring(self, latest: Death) -> bool:
        unexplained = [d for d in self._deaths if not d.drilled and d not in self._pardoned]
        alike = sum(d.could_be_a_feature and d.kind is latest.kind for d in unexplained)
        return alike >= RECURRENCES_THAT_BLAME_A_FEATURE

    def _convict(self, request: Involved, strikes: list[Death]) -> Finding:
        self._deaths = [death for death in self._deaths if death not in strikes]
        self._convictions[request.fingerprint] = strikes[-1]
        self._fruitless_isolation = None
        count = sum(death.could_be_a_feature for death in self._convictions.values())
        many = strikes[-1].could_be_a_feature and count >= CONVICTIONS_THAT_BLAME_A_FEATURE
        return Finding(convicted=[request], feature_suspected=many)
