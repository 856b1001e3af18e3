"""Pages that steps have read, and that would be reused before the scrubber's pass reached them.

Their damage would leave no trace, since all that was computed from them has valid checksums. They
are not held back: a page is checked before the step that overwrites it, or else not at all.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.cache.radix_cache import TreeNode
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.messages.base import Packed, cdiv, pack, unpack
from bulkhead.messages.cache_spec import FullAttentionSpec, PoolLayout, cache_groups
from bulkhead.messages.config import Config
from bulkhead.messages.steps import EMPTY_SLOT, RESERVED_PAGE, Step, Verify

Place: TypeAlias = TreeNode | tuple[Request, int]
"""A page's node, or else its request and its index there."""

SLICE_BYTES = {"cuda": 2 << 30, "cpu": 16 << 20}
"""A slice delays the next step by about a millisecond on an H100, and by a few on a CPU."""

SLICE_PAGES = 2048
"""The scheduler takes about a millisecond to describe this many pages."""

RESERVE_SLICES = 0.5
"""The reserve of free pages must fit in one slice, beside the pages that are released meanwhile."""


def place_of(request: Request, index: int) -> Place:
    nodes = request.pages.nodes
    return nodes[index] if index < len(nodes) else (request, index)


class _Contents(NamedTuple):
    index_in_table: int
    tokens: Packed
    place: Place


class ReleasedPages:
    """Holds at most one slice. It is true while any page waits for its check."""

    def __init__(self, config: Config, cache: KVCacheManager, events: Counter[str]) -> None:
        self._cache, self._events, self._size = cache, events, cache.page_size
        self._enabled = bool(config.scheduler.scrub_share)
        self._waiting: list[dict[int, _Contents]] = [{} for _ in range(cache.num_groups)]
        """By cache group and page. The first group stands for all that have its page numbers."""
        groups = cache_groups(config)
        self._owners = [0 if isinstance(g, FullAttentionSpec) else n for n, g in enumerate(groups)]
        """For each group, the one whose page numbers it has."""
        page_bytes = [0] * len(groups)
        for owner, group in zip(self._owners, groups, strict=True):
            slots = self._size // group.tokens_per_slot(self._size)
            page_bytes[owner] += slots * PoolLayout.of(config, group).slot_bytes
        slice_bytes = SLICE_BYTES[config.executor.device]
        self._shares = [max(1 / SLICE_PAGES, size / slice_bytes) for size in page_bytes]
        """How much of a slice one page of each group takes."""
        self._filled = 0.0
        if self._enabled:
            cache.on_unchecked_freed = self._add_node
            cache.max_reserve = int(RESERVE_SLICES / self._shares[0])

    def __bool__(self) -> bool:
        return any(self._waiting)

    def add(self, request: Request, pages: Iterable[tuple[int, int, int]]) -> None:
        """Takes (group, index, page) triples that the request has given up."""
        # The last token has no KV yet, and a stop may have cut off tokens that were computed.
        computed, size = min(request.num_computed_tokens, len(request.tokens) - 1), self._size
        for group, index, page in pages if self._enabled else ():
            count = min(computed - index * size, size)
            if count > 0 and page != RESERVED_PAGE and self._make_room(group, page):
                tokens = request.tokens[index * size : index * size + count].tobytes()
                tokens += EMPTY_SLOT * (size - count)
                self._waiting[group][page] = _Contents(index, tokens, place_of(request, index))

    def add_all(self, request: Request) -> None:
        """Takes what a request gives up with its row, except the tree's primary pages."""
        nodes, tables = request.pages.nodes, request.pages.tables
        end = cdiv(request.num_computed_tokens, self._size)
        # Pages that are known to be bad would be found again.
        doubted = request.phase is Phase.RECOMPUTE or request.fault.skips_tiers
        if doubted or (nodes and nodes[-1].parent is None):
            end = sum(node.parent is not None for node in nodes)
        for group in 0, *self._cache.secondary:
            start = tables[group].start if group else len(nodes)
            held = enumerate(tables[group].pages[start:end], start)
            self.add(request, ((group, index, page) for index, page in held))

    def is_urgent(self, steps: list[Step]) -> bool:
        """Whether there is no room for more, or one of the steps may overwrite a waiting page."""
        return self._filled >= 1 or any(self._overwritten_by(steps))

    def take(self) -> tuple[list[Place], Verify]:
        rows = [(g, *pair) for g, waiting in enumerate(self._waiting) for pair in waiting.items()]
        self.clear()
        return [held.place for _, _, held in rows], Verify(
            [
                pack(p if g == owner else RESERVED_PAGE for g, p, _ in rows)
                for owner in self._owners
            ],
            pack(held.index_in_table * self._size for _, _, held in rows),
            b"".join(held.tokens for _, _, held in rows),
        )

    def give_up(self, steps: list[Step]) -> None:
        """Forgets the pages that the steps may overwrite."""
        for group, pages in enumerate(self._overwritten_by(steps)):
            self._filled -= len(pages) * self._shares[group]
            self._events["unchecked page"] += len(pages)
            for page in pages:
                del self._waiting[group][page]

    def clear(self) -> None:
        self._filled = 0.0
        for waiting in self._waiting:
            waiting.clear()

    def _add_node(self, node: TreeNode) -> None:
        if self._make_room(0, node.page):
            self._waiting[0][node.page] = _Contents(node.index, node.tokens, node)

    def _make_room(self, group: int, page: int) -> bool:
        if page in self._waiting[group]:
            return True
        if self._filled >= 1:
            self._events["unchecked page"] += 1
            return False
        self._filled += self._shares[group]
        return True

    def _overwritten_by(self, steps: list[Step]) -> list[set[int]]:
        """For each group, the waiting pages that these steps, or later ones, may write to."""
        return [
            waiting.keys() & self._newly_writable(steps, group) if waiting else set()
            for group, waiting in enumerate(self._waiting)
        ]

    def _newly_writable(self, steps: list[Step], group: int) -> Iterator[int]:
        """The pages that the steps enter into page tables, except those of a cached prefix."""
        for step in steps:
            if step.page_edits:
                yield from unpack(step.page_edits[group])[2::3]
            if step.load:
                yield from unpack(step.load.pages[group])
            for admission in step.admissions:
                yield from unpack(admission.pages[group])[admission.computed // self._size :]
