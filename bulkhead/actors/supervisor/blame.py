"""Who or what is behind a run of faults: a request, a feature, or an actor that cannot be kept up.

A request gets a strike each time an actor dies working on it, and loses them all by finishing that
work. At two strikes it runs alone. If the actor dies then, the request is convicted, and the
deaths it caused are given back to the restart budget. What is known of a request
holds in every replica; budgets and features are each replica's own.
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
    replica: int | None
    kind: FaultKind
    time: float
    drilled: bool = False
    """The operator asked for it."""

    @property
    def could_be_a_feature(self) -> bool:
        return self.role is Role.EXECUTOR and self.kind not in FROM_OUTSIDE


@attrs.frozen
class Suspect:
    fingerprint: str
    goal: int
    strikes: list[Death]


@attrs.frozen
class Finding:
    isolate: list[Involved] = attrs.field(factory=list)
    convicted: list[Involved] = attrs.field(factory=list)
    feature_suspected: bool = False


class Blame:
    def __init__(self, max_restarts: int) -> None:
        self.max_restarts = max_restarts
        self._deaths: list[Death] = []
        self._suspects: dict[tuple[bool, RequestId], Suspect] = {}
        self._convictions: dict[str, Death] = {}
        self._isolations: dict[int | None, Death] = {}
        """The last in each replica, unless it has led to a conviction."""

    @property
    def refusals(self) -> dict[str, str]:
        return {fingerprint: death.incident for fingerprint, death in self._convictions.items()}

    def within_budget(self, role: Role, replica: int | None) -> bool:
        spent = sum(death.role is role and death.replica == replica for death in self._deaths)
        return spent <= self.max_restarts

    def refund(self, replica: int) -> None:
        self._deaths = [death for death in self._deaths if death.replica != replica]

    def forget_before(self, now: float) -> None:
        horizon = now - WINDOW_S
        self._deaths = [death for death in self._deaths if death.time > horizon]
        self._suspects = {k: v for k, v in self._suspects.items() if v.strikes[-1].time > horizon}
        self._convictions = {k: v for k, v in self._convictions.items() if v.time > horizon}
        self._isolations = {k: v for k, v in self._isolations.items() if v.time > horizon}

    def pardon(self, replica: int | None) -> None:
        """A feature has taken the blame, and its deaths are given back to the budget.

        Strikes stand: the innocent now work theirs off.
        """
        self._convictions = {k: v for k, v in self._convictions.items() if v.replica != replica}
        self._deaths = [d for d in self._deaths if d.replica != replica or not d.could_be_a_feature]
        self._isolations.pop(replica, None)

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
            suspect = Suspect(request.fingerprint, request.goal, strikes[request.id])
            self._suspects[on_device, request.id] = suspect

        if copies := [request for request in involved if self._was_convicted(request, death)]:
            self._refund_copies({request.fingerprint for request in copies})
            return Finding(convicted=copies)
        # A request that has been cancelled is not named, but its steps can still fault.
        alone = len(involved) == 1 and sum(step.shape.rows for step in account.steps) <= 1
        if alone and len(strikes[involved[0].id]) >= 3:
            return self._convict(involved[0], strikes[involved[0].id])
        isolate = [request for request in involved if len(strikes[request.id]) >= 2]
        if not death.could_be_a_feature:
            return Finding(isolate)
        # The last suspects all passed alone, and yet here is the same fault again.
        fruitless = self._isolations.get(death.replica)
        recurred = fruitless is not None and fruitless.kind is death.kind
        if isolate:
            self._isolations[death.replica] = death
        return Finding(isolate, feature_suspected=recurred or self._keeps_recurring(death))

    def _keeps_recurring(self, latest: Death) -> bool:
        unexplained = [d for d in self._deaths if not d.drilled]
        alike = [d for d in unexplained if (d.kind, d.replica) == (latest.kind, latest.replica)]
        return sum(d.could_be_a_feature for d in alike) >= RECURRENCES_THAT_BLAME_A_FEATURE

    def _was_convicted(self, request: Involved, death: Death) -> bool:
        """As another request, which it is a copy of."""
        earlier = self._convictions.get(request.fingerprint) if request.fingerprint else None
        return earlier is not None and earlier.role is death.role

    def _refund_copies(self, fingerprints: set[str]) -> None:
        copies = [each for each in self._suspects.values() if each.fingerprint in fingerprints]
        caused = {death for suspect in copies for death in suspect.strikes}
        self._deaths = [death for death in self._deaths if death not in caused]

    def _convict(self, request: Involved, strikes: list[Death]) -> Finding:
        self._deaths = [death for death in self._deaths if death not in strikes]
        self._refund_copies({request.fingerprint} - {""})
        last = self._convictions[request.fingerprint] = strikes[-1]
        self._isolations = {k: v for k, v in self._isolations.items() if v in self._deaths}
        self._isolations.pop(last.replica, None)
        here = [death for death in self._convictions.values() if death.replica == last.replica]
        count = sum(death.could_be_a_feature for death in here)
        many = last.could_be_a_feature and count >= CONVICTIONS_THAT_BLAME_A_FEATURE
        return Finding(convicted=[request], feature_suspected=many)
