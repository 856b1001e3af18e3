"""Finds damage that raised no fault, and has all that followed from it recomputed.

A pass checks the running requests' pages, then the cached pages, then the released ones, then the
weights, in slices between steps. Released pages that are about to be reused get a slice out of
turn, from a budget of their own.

A slice names only tokens that a step has reported, which no step in flight writes, and the executor
checks them before any later step or load can reuse their pages. So a page that fails was really
damaged.

Whatever fails was intact, or did not exist, when the previous pass began. The records of what may
have followed from it therefore go back that far.
"""

import itertools
from collections import Counter, deque
from collections.abc import Collection

import attrs

from bulkhead.actors.scheduler.admission import AdmissionControl
from bulkhead.actors.scheduler.cache.hicache import HiCache
from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.cache.radix_cache import TreeNode
from bulkhead.actors.scheduler.recovery import request_pages
from bulkhead.actors.scheduler.released import SLICE_BYTES, SLICE_PAGES, Place, place_of
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.messages.base import Outgoing, Role, cdiv, unpack
from bulkhead.messages.cache_spec import PageLayout
from bulkhead.messages.config import Config
from bulkhead.messages.faults import DamageSeen
from bulkhead.messages.page_key import chain_of
from bulkhead.messages.steps import RESERVED_PAGE, Scrub, Scrubbed, Step, Verify

LEAST_COST_S = 5e-4
"""A slice is charged at least this much, for the work of the host."""

BURST_S = 1.0
"""Slices out of turn may spend their share of this much time in advance."""

REST_S = 60.0
"""The pause between passes while no step runs."""


@attrs.frozen
class Slice:
    places: list[Place]
    weights: range = range(0)
    in_pass: bool = True


@attrs.define
class Damage:
    pages: int = 0
    readers: dict[str, None] = attrs.field(factory=dict)
    recomputed_tokens: int = 0


class Scrubber:
    def __init__(
        self,
        config: Config,
        admission: AdmissionControl,
        cache: KVCacheManager,
        hicache: HiCache,
        events: Counter[str],
    ) -> None:
        self._admission, self._cache, self._hicache = admission, cache, hicache
        self._released = admission.released
        self._share, self._events = config.scheduler.scrub_share, events
        layout, self._slice_bytes = PageLayout.of(config), SLICE_BYTES[config.executor.device]
        self.slice_pages = max(1, min(SLICE_PAGES, self._slice_bytes // layout.page_bytes))
        self._snapshot_pages = layout.snapshot_bytes // layout.page_bytes
        """How many pages take as long to check as one snapshot."""
        self._tickets = itertools.count()
        self._asked: deque[Slice] = deque()
        self._weight_bytes = 0

        # These four hold the rest of the pass.
        self._requests: list[tuple[Request, int]] = []
        self._nodes: list[TreeNode] = []
        self._released_due = False
        self._weights = range(0)

        self.due_at = self.out_of_turn_at = 0.0
        self.resting = False
        """The last pass found nothing, and no step has run since it began."""
        self._stepped = self._weights_doubted = False
        self._may_doubt_weights = True
        self._damage: Damage | None = None
        """What has been found and not reported. Meanwhile the slices follow without a pause."""
        self._busy_s = self.busy_s = 0.0
        """The device's time in slices, up to the end of the last pass."""

    @property
    def is_asking(self) -> bool:
        return bool(self._asked)

    def start(self, weight_bytes: int) -> None:
        """Begins the pass again, for a new executor."""
        self._weight_bytes = weight_bytes
        self._asked.clear()
        self._begin_pass()

    def on_step_finished(self, now: float, *, finite: bool) -> None:
        self._stepped = True
        if self.resting:
            self.resting, self.due_at = False, now
            self._begin_pass()
        # Damaged weights would spoil the retry too, which would fail an innocent request.
        if not finite and self._may_doubt_weights:
            self._weights_doubted, self._may_doubt_weights = True, False

    def next_slice(self, now: float) -> Scrub | None:
        if not self._share:
            return None
        if self._weights_doubted:
            self._weights_doubted = False
            return self._ask(Slice([], range(self._weight_bytes)), self._cache.describe([]))
        if self._awaits_answer or (now < self.due_at and not self._damage):
            return None
        if self.resting:
            self.resting = False
            self._begin_pass()
        if scrub := self._slice_of_requests() or self._slice_of_cache():
            return scrub
        due, self._released_due = self._released_due, False
        if due and self._released:
            return self._slice_of_released(in_pass=True)
        size = self._slice_bytes
        taken, self._weights = self._weights[:size], self._weights[size:]
        return self._ask(Slice([], taken), self._cache.describe([]))

    def slice_before(self, steps: list[Step], now: float) -> Scrub | None:
        """Returns the check of the released pages, if it cannot wait until after these steps."""
        if not (self._released and self._released.is_urgent(steps)):
            return None
        if self.out_of_turn_at > now + BURST_S:
            self._released.give_up(steps)
            return None
        self._events["slice out of turn"] += 1
        self.out_of_turn_at = max(now, self.out_of_turn_at) + LEAST_COST_S / self._share
        # If their turn is next, the pass must not end before this answer.
        if in_pass := self._released_due and not (self._requests or self._nodes):
            self._released_due = False
        return self._slice_of_released(in_pass=in_pass)

    def on_answer(self, answer: Scrubbed, now: float) -> list[Outgoing]:
        asked = self._asked.popleft()
        self._busy_s += answer.busy_s
        if not asked.in_pass:
            self.out_of_turn_at += max(answer.busy_s - LEAST_COST_S, 0) / self._share
        elif self._damage:  # the pauses that were skipped are not made up for
            self.due_at = now
        else:
            self.due_at = max(now, self.due_at) + max(answer.busy_s, LEAST_COST_S) / self._share
        if found := [asked.places[index] for index in unpack(answer.bad_indices)]:
            self.repair(found, now)
        pages_left = self._requests or self._nodes or (self._released_due and self._released)
        if not asked.in_pass or self._awaits_answer or pages_left:
            return []
        if damage := self._damage:
            self._damage = None
            seen = DamageSeen(damage.pages, list(damage.readers), damage.recomputed_tokens)
            return [(Role.SUPERVISOR, seen)]
        if not self._weights:
            self._end_pass(now)
        return []

    def repair(self, found: Collection[Place], now: float) -> None:
        """Drops damaged pages, with all after them, and has their readers recomputed."""
        nodes = {place: None for place in found if isinstance(place, TreeNode)}
        owners: dict[Request, int] = {}
        for request, index in (place for place in found if not isinstance(place, TreeNode)):
            owners[request] = min(index, owners.get(request, index))
        size, tree = self._cache.page_size, self._cache.tree
        keys = {node.key for node in nodes}
        # Since the slice was sent, a request's page may have entered the cache.
        for request, index in owners.items():
            cache_key, end = request.submit.cache_key, (index + 1) * size
            cached = tree.match(request.tokens, min(end, len(request.tokens)), cache_key)
            nodes |= dict.fromkeys(cached[index:] + request.pages.nodes[index : index + 1])
            chain = chain_of(cache_key, request.tokens[:end].tobytes(), size)
            keys.update(page.key for page in chain[index:])
        readers = [r for r in self._admission.running if not nodes.keys().isdisjoint(r.pages.nodes)]
        if tree.keyed:  # or it may have been evicted, and loaded again with the pages after it
            nodes |= dict.fromkeys(node for node in tree.nodes() if node.key in keys)
            readers = [r for r in self._admission.running if r in readers or self._has(r, keys)]
        self._hicache.invalidate(nodes, keys)
        self._events["damaged page"] += len(found)
        if self._share and not self._damage:  # a stray write seldom hits only one page
            self._begin_pass()
        damage = self._damage or Damage()
        self._damage = damage if self._share else None
        damage.pages += len(found)
        former = self._admission.former_readers.of(nodes)
        damage.readers |= dict.fromkeys([*former, *(r.submit.name for r in (*readers, *owners))])
        damage.recomputed_tokens += self._admission.recompute([*readers, *owners], now)

    def distrust_all(self, now: float) -> Damage:
        """Drops all the KV that damaged weights may have computed."""
        running = list(self._admission.running)
        names = [*self._admission.former_readers.of(None), *(r.submit.name for r in running)]
        self._cache.flush()
        self._hicache.invalidate_recent()
        return Damage(0, dict.fromkeys(names), self._admission.recompute(running, now))

    @property
    def _awaits_answer(self) -> bool:
        return any(asked.in_pass for asked in self._asked)

    def _has(self, request: Request, keys: set[bytes]) -> bool:
        if request.num_scheduled_tokens + request.num_tokens_to_load == 0:
            return False
        chain = chain_of(request.submit.cache_key, request.tokens.tobytes(), self._cache.page_size)
        return any(page.key in keys for page in chain)

    def _begin_pass(self) -> None:
        """Requests come first, so that a page which enters the cache meanwhile is not missed."""
        self._requests = [(request, 0) for request in self._admission.running]
        self._nodes, self._weights = [self._cache.tree.root], range(self._weight_bytes)
        self._released_due = True

    def _end_pass(self, now: float) -> None:
        self._events["scrub pass"] += 1
        self.busy_s, self._may_doubt_weights = self._busy_s, True
        self._hicache.on_pass_ended()
        self._admission.former_readers.rotate()
        self.resting, self._stepped = not self._stepped, False
        if self.resting:
            self.due_at = max(self.due_at, now + REST_S)
        self._begin_pass()

    def _slice_of_requests(self) -> Scrub | None:
        """Takes the pages that the radix cache lacks, in any group."""
        size, room = self._cache.page_size, self.slice_pages
        spans: list[tuple[Request, range]] = []
        while self._requests and room > 0:
            request, start = self._requests.pop()
            if request.phase is not Phase.RUNNING:
                continue
            pages = request.pages
            cached = len(pages.nodes) if pages.nodes and pages.nodes[-1].parent else 0
            first = min([cached, *(pages.tables[at].start for at in self._cache.secondary)])
            left = range(max(start, first), cdiv(request.num_computed_tokens, size))
            if not left:
                continue
            spans.append((request, left[:room]))
            if rest := left[room:]:
                self._requests.append((request, rest.start))
            room -= len(left) + self._snapshot_pages
        places = [place_of(request, index) for request, span in spans for index in span]
        return self._ask(Slice(places), request_pages(spans, self._cache)) if places else None

    def _slice_of_cache(self) -> Scrub | None:
        taken: list[TreeNode] = []
        stack, room, cache = self._nodes, self.slice_pages, self._cache
        while stack and room > 0:
            node = stack.pop()
            stack += node.children.values()
            if node.parent is not None:
                taken.append(node)
                node.unchecked = False
                room -= 1
                if cache.snapshots and cache.snapshots.page_of(node) != RESERVED_PAGE:
                    room -= self._snapshot_pages
        return self._ask(Slice([*taken]), cache.describe(taken)) if taken else None

    def _slice_of_released(self, *, in_pass: bool) -> Scrub:
        places, pages = self._released.take()
        return self._ask(Slice(places, in_pass=in_pass), pages)

    def _ask(self, asked: Slice, pages: Verify) -> Scrub:
        self._asked.append(asked)
        return Scrub(next(self._tickets), pages, asked.weights.start, asked.weights.stop)
