"""Tracks an actor's live peers, and orders and merges their messages.

The supervisor introduces each peer with `PeerUp` and retires it with `PeerDown`. Those travel on
another link than the peer's own messages, so either can overtake the other. `PeerTable` restores
the order: an actor sees `PeerUp`, the peer's messages, `PeerDown`, and then nothing more from it.
"""

import functools
from typing import Any, Generic, TypeVar, cast

from msgspec.structs import replace

from bulkhead.messages.base import (
    SUPERVISOR_EPOCH,
    Address,
    Epoch,
    Message,
    Packed,
    Role,
    pack,
    unpack,
)
from bulkhead.messages.lifecycle import PeerDown, PeerUp
from bulkhead.messages.steps import (
    NOT_FINITE,
    Compiled,
    Offloaded,
    Scrubbed,
    StepFinished,
    Verified,
)
from bulkhead.messages.tiers import Fetched, Persisted, Probed, StorageCleared

M = TypeVar("M", bound=Message)


class RankAggregator:
    """Merges the answers of a peer's processes, such as an executor's ranks, into one message."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: dict[tuple[type[Message], int], list[Message]] = {}

    @property
    def waiting(self) -> int:
        """How many parts of incomplete answers are held."""
        return sum(map(len, self._parts.values()))

    def add(self, message: Message) -> Message | None:
        """Returns the merged answer once every process has given its part, and None before."""
        if self._size == 1 or (request_key := _request_key(message)) is None:
            return message
        key = type(message), request_key
        parts = self._parts.setdefault(key, [])
        parts.append(message)
        return _merge(self._parts.pop(key)) if len(parts) == self._size else None


def _request_key(message: Message) -> int | None:
    match message:
        case StepFinished():
            return message.number
        case Verified():  # only one is asked for at a time
            return 0
        case Compiled() | Offloaded() | Scrubbed():
            return message.ticket
        case Probed() | Fetched() | Persisted() | StorageCleared():
            return message.ticket
    return None


def _merge(parts: list[Any]) -> Message:
    match first := parts[0]:
        case StepFinished():
            return _merge_steps(parts)
        case Verified() | Offloaded():
            return replace(first, bad_pages=_union([part.bad_pages for part in parts]))
        case Scrubbed():
            bad_indices = _union([part.bad_indices for part in parts])
            return Scrubbed(first.ticket, bad_indices, max(part.busy_s for part in parts))
        case Probed() | Fetched():
            return replace(first, count=min(part.count for part in parts))
        case Persisted():
            damaged = _union([part.damaged for part in parts])
            return Persisted(first.ticket, damaged, all(part.finished for part in parts))
    failed: Message = next((part for part in parts if part.error is not None), first)
    if isinstance(failed, Compiled):
        return replace(failed, slow=any(part.slow for part in parts))
    return failed


def _merge_steps(parts: list[StepFinished]) -> StepFinished:
    first, *others = (part for part in parts if part.tokens)
    merged = replace(
        first,
        bad_pages=_union([part.bad_pages for part in parts]),
        load_s=max(part.load_s for part in parts),
        late_masks=sorted({index for part in parts for index in part.late_masks}),
        routed_experts=functools.reduce(_overlay, (part.routed_experts for part in parts)),
    )
    for other in others:
        if other.grammar_failures:
            failures = merged.grammar_failures | other.grammar_failures
            merged = replace(merged, grammar_failures=failures)
        if (other.tokens, other.runs) != (first.tokens, first.runs):
            merged = replace(merged, tokens=_agreed_tokens(merged, other))
    return merged


def _overlay(ours: dict[int, bytes], theirs: dict[int, bytes]) -> dict[int, bytes]:
    """Joins the records of routed experts of two stages, each of which has 0 in the other's."""
    if not (ours and theirs):
        return ours or theirs
    return {
        index: (int.from_bytes(own) | int.from_bytes(theirs[index])).to_bytes(len(own))
        for index, own in ours.items()
    }


def _agreed_tokens(ours: StepFinished, theirs: StepFinished) -> Packed:
    """Marks the rows on which two ranks differ, which means a fault or a late grammar mask."""
    pairs = zip(ours.by_row(), theirs.by_row(), strict=True)
    return pack(token if run == other else NOT_FINITE for run, other in pairs for token in run)


def _union(packed: list[Packed]) -> Packed:
    return pack(sorted(set(unpack(b"".join(packed)))))


class PeerTable(Generic[M]):
    def __init__(self) -> None:
        self._peers = {SUPERVISOR_EPOCH: PeerUp(Role.SUPERVISOR, SUPERVISOR_EPOCH)}
        self._live = {SUPERVISOR_EPOCH: RankAggregator(1)}
        """The aggregator of each live process's peer."""
        self._retired: set[Epoch] = set()
        self._early: dict[Epoch, list[M]] = {}

    @property
    def waiting(self) -> int:
        """How many messages wait for their sender's `PeerUp`, or for the other ranks' answers."""
        partial = sum(self._live[peer].waiting for peer in self._peers)
        return partial + sum(map(len, self._early.values()))

    def epochs(self, address: Address) -> list[Epoch]:
        """The epochs of the live processes at an address."""
        peers = (peer for peer in self._peers.values() if address in (peer.role, peer.epoch))
        return [epoch for peer in peers for epoch in range(peer.epoch, peer.epoch + peer.size)]

    def admit(self, sender: Epoch, message: M) -> list[M]:
        """The messages to deliver now that this one has arrived."""
        if (aggregator := self._live.get(sender)) is None:
            if sender not in self._retired:
                self._early.setdefault(sender, []).append(message)
            return []
        if isinstance(message, PeerUp):
            self._peers[message.epoch] = message
            members = self.epochs(message.epoch)
            self._live |= dict.fromkeys(members, RankAggregator(message.size))
            early = [(epoch, held) for epoch in members for held in self._early.pop(epoch, [])]
            return [message, *(admitted for pair in early for admitted in self.admit(*pair))]
        if isinstance(message, PeerDown):
            for epoch in self.epochs(message.epoch):
                del self._live[epoch]
                self._retired.add(epoch)
            del self._peers[message.epoch]
        whole = aggregator.add(message)
        return [] if whole is None else [cast(M, whole)]
