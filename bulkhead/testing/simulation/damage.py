"""Simulated silent damage, and the record of what has read it.

No server can recall the tokens that it sampled before it found the damage. So here damage changes
no value, and the clients' exact checks go on. It taints the value instead, and the taint spreads to
all that is computed from it, and travels with every copy between the tiers.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Self

import attrs

from bulkhead.messages.steps import Step
from bulkhead.messages.tiers import DamageFound
from bulkhead.messages.updates import DEFAULT_VERSION


@attrs.define(eq=False)
class Damage:
    replica: int
    in_weights: bool
    readers: set[str] = attrs.field(factory=set)
    """The requests that have read the damaged bytes themselves."""
    found_in: int | None = None
    """The ticket of the first `Scrub` that found it or, for weights, 0."""
    known: bool = False
    """A scheduler has heard of it, or has died after the cache controller did."""
    reported: bool = False
    """The cache controller has heard of it."""
    version: str = ""
    """If set, this is no damage, but the mark that updated weights leave on their KV."""


class Tainted(int):
    causes: frozenset[Damage]
    broken: Damage | None
    """The damage that hit this very slot, which then fails its checksum."""

    @classmethod
    def of(cls, value: int, causes: frozenset[Damage], broken: Damage | None = None) -> Self:
        tainted = cls(value)
        tainted.causes, tainted.broken = causes, broken
        return tainted


def causes_of(values: Iterable[int]) -> frozenset[Damage]:
    return frozenset().union(*(value.causes for value in values if isinstance(value, Tainted)))


@cache
def mark_of(version: str) -> Damage:
    return Damage(-1, in_weights=True, version=version)


def version_of(value: int) -> str:
    return next((cause.version for cause in causes_of([value]) if cause.version), DEFAULT_VERSION)


def broken_by(values: Iterable[int]) -> list[Damage]:
    return [value.broken for value in values if isinstance(value, Tainted) and value.broken]


@attrs.define
class DamageLog:
    all: list[Damage] = attrs.field(factory=list)
    _known_at: dict[int, tuple[Step, frozenset[Damage]]] = attrs.field(factory=dict)
    """By the id of each step, the damage that was known when it was planned."""
    versions: dict[int, tuple[Step, str]] = attrs.field(factory=dict)
    """By the id of each step, the version that its outputs will carry."""
    notices: dict[int, tuple[DamageFound, list[Damage]]] = attrs.field(factory=dict)
    """By the id of each report, the damage that it is about."""
    reloads: Counter[int | None] = attrs.field(factory=Counter)
    """By replica, the latest generation of weights that any of its schedulers has heard of."""

    @property
    def known(self) -> frozenset[Damage]:
        return frozenset(damage for damage in self.all if damage.known)

    def planned(self, step: Step) -> None:
        self._known_at[id(step)] = step, self.known

    def known_at(self, step: Step) -> frozenset[Damage]:
        return self._known_at[id(step)][1] if id(step) in self._known_at else frozenset()
