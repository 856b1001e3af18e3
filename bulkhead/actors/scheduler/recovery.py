"""What the scheduler does after an executor's crash: verify pages, and run suspects again.

The new executor checks every page before it is used again. The running requests' pages come first,
and their streams go on as soon as those are done. The cached pages follow in slices between steps,
so that a full cache does not lengthen the stall.

Three rules keep a client from hiding a crash, and the server from blaming a client for its own:

- A request that was in flight at a crash runs until it has redone that work, even if it has been
  cancelled. Otherwise a client that gives up and sends it again would never be convicted.
- If other requests crash the executor before it has redone that work, it runs alone. Otherwise a
  client could put each crashing request ahead of the last, and none would get a second strike.
- After each crash, a canary runs before the next suspect. If the canary crashes the executor too,
  the fault is not a request's.
"""

import sys
from bisect import bisect_left
from collections.abc import Iterable

from msgspec.structs import replace

from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.cache.radix_cache import TreeNode
from bulkhead.actors.scheduler.request import Phase, Request
from bulkhead.messages.base import cdiv, pack
from bulkhead.messages.faults import CANARY_NAME, CANARY_OUTPUT_TOKENS
from bulkhead.messages.requests import RequestId, SamplingParams, Submit
from bulkhead.messages.steps import EMPTY_SLOT, Verify

AUDIT_SLICES = 8

CANARY_ID: RequestId = -1
"""The gateway's ids are positive, so the tokenizer drops the canary's outputs."""

CANARY_PROMPT_TOKENS = 4


def running_pages(requests: Iterable[Request], cache: KVCacheManager) -> Verify:
    """Asks for a check of every computed token of the requests, partial pages included."""
    seen, spans = set[int](), []
    for request in requests:
        tables, end = request.pages.tables, cdiv(request.num_computed_tokens, cache.page_size)
        # A request that shares a primary page shares all before it, but its pages in the other
        # groups may be its own.
        unseen = bisect_left(tables[0].pages, True, key=lambda page: page not in seen)
        first = min([unseen, *(table.start for table in tables[1:])])
        spans.append((request, range(first, end)))
        seen.update(tables[0].pages[first:end])
    return request_pages(spans, cache)


def request_pages(spans: Iterable[tuple[Request, range]], cache: KVCacheManager) -> Verify:
    """Describes the computed tokens in each request's pages at these indices."""
    size, contents = cache.page_size, []
    pages: list[list[int]] = [[] for _ in range(cache.num_groups)]
    positions: list[int] = []
    for request, span in spans:
        if span:
            for wanted, table in zip(pages, request.pages.tables, strict=True):
                wanted += table.pages[span.start : span.stop]
            start, end = span.start * size, span.stop * size
            positions += range(start, end, size)
            computed = min(end, request.num_computed_tokens)
            tokens = request.tokens[start:computed].tobytes()
            contents.append(tokens + EMPTY_SLOT * (end - computed))
    return Verify([*map(pack, pages)], pack(positions), b"".join(contents))


class CacheAudit:
    """The cached pages that are still unverified. Nothing is admitted until it is `done`."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        # Every stream waits for this, so it must not take a step of Python for each node.
        self._pending = cache.evictable_nodes()
        self._asked: dict[int, TreeNode] | None = None

    @property
    def done(self) -> bool:
        return not self._pending and self._asked is None

    def next_slice(self) -> Verify | None:
        if self._asked is not None or not self._pending:
            return None
        size = self._cache.pool.total // AUDIT_SLICES + 1
        taken, self._pending = self._pending[:size], self._pending[size:]
        self._asked = {node.page: node for node in taken if node.parent is not None}
        return self._cache.describe(self._asked.values())

    def on_answer(self, bad_pages: Iterable[int]) -> list[TreeNode]:
        """Returns the damaged nodes."""
        assert self._asked is not None
        asked, self._asked = self._asked, None
        return [asked[page] for page in bad_pages if _still_holds(asked[page], page)]


def _still_holds(node: TreeNode, page: int) -> bool:
    """A node may have been evicted, or given a fresh page, since it was asked about."""
    return node.parent is not None and node.page == page


def canary(capacity_tokens: int, now: float, *, generates: bool) -> Request:
    """A harmless request with a prefill and any decode. Only finishing clears it."""
    prompt_tokens = max(1, min(CANARY_PROMPT_TOKENS, capacity_tokens - CANARY_OUTPUT_TOKENS))
    sampling = SamplingParams(
        min(CANARY_OUTPUT_TOKENS * generates, capacity_tokens - prompt_tokens)
    )
    submit = Submit(CANARY_ID, 0, pack([0] * prompt_tokens), b"", sampling, CANARY_NAME)
    request = Request.of(submit, now)
    request.fault.cleared_at = sys.maxsize
    return request


def revived(ended: Request, now: float) -> Request | None:
    """A copy of a request that ended with steps in flight, which will run those steps again."""
    assert ended.phase is Phase.ENDED
    if len(ended.tokens) >= ended.final_length > ended.prompt_length:
        return None
    sampling, output = ended.submit.sampling, ended.tokens[ended.prompt_length :]
    if output and output[-1] in sampling.stop_token_ids:  # no grammar goes on after that
        sampling = replace(sampling, grammar="")
    request = Request.of(replace(ended.submit, output=output.tobytes(), sampling=sampling), now)
    request.fault.cleared_at = ended.fault.cleared_at
    request.fault.furthest_chunk = ended.fault.furthest_chunk
    return request
