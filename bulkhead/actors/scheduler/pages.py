"""The device's pages, and the prefix cache over them.

The cache is a radix tree whose edges are whole pages of tokens. A page is always exactly one of:
free; cached (in the tree, held by nobody); or in use (in a lease, or waiting out a step).

Whoever holds a node holds all its ancestors, and lets go from the leaf up. So a node always turns
idle after its descendants have, and the least recently used idle node is a leaf.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from typing import TypeAlias

import attrs

from bulkhead.messages.base import Packed
from bulkhead.messages.steps import RESERVED_PAGE

Tokens: TypeAlias = "array[int]"


@attrs.define(eq=False)
class Node:
    page: int
    tokens: Packed
    index: int
    """Its place in the page table of any request that holds it."""
    parent: "Node | None"
    """None once it has left the tree."""
    children: dict[Packed, "Node"] = attrs.field(factory=dict)
    holders: int = 0


@attrs.define
class Lease:
    """A request's page table. The first `len(nodes)` pages are shared, and the rest its own."""

    pages: list[int] = attrs.field(factory=list)
    nodes: list[Node] = attrs.field(factory=list)


class Pages:
    def __init__(self, total: int, page_size: int, *, caching: bool) -> None:
        self.total = total
        self.caching = caching
        self.evicted = 0
        self._page_size = page_size
        # Highest first: an offset that overflows then shows on the first request, not under load.
        self._free = list(range(RESERVED_PAGE + 1, RESERVED_PAGE + 1 + total))
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._root = Node(RESERVED_PAGE, b"", -1, None)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._idle)

    def unheld(self) -> list[int]:
        """The pages that are free or cached."""
        return self._free + [node.page for node in self._idle]

    def idle_nodes(self) -> list[Node]:
        return list(self._idle)

    def match(self, tokens: Tokens, most: int) -> list[Node]:
        """The longest cached prefix, of at most that many tokens."""
        nodes, node = [], self._root
        for index in range(most // self._page_size):
            if (child := node.children.get(self._edge(tokens, index))) is None:
                break
            nodes.append(node := child)
        return nodes

    def lease(self, prefix: list[Node], count: int, spare: int) -> Lease | None:
        """`count` pages that start with `prefix`, if `spare` more could be had afterwards."""
        revived = sum(node.holders == 0 for node in prefix)
        if count - len(prefix) + spare > self.free + self.cached - revived:
            return None
        for node in prefix:
            self._hold(node)
        lease = Lease([node.page for node in prefix], prefix)
        self.grow(lease, count)
        return lease

    def grow(self, lease: Lease, count: int) -> bool:
        """Extends the lease to `count` pages, evicting as needed, or leaves it as it is."""
        missing = count - len(lease.pages)
        if missing > len(self._free) + len(self._idle):
            return False
        for _ in range(missing):
            if not self._free:
                self.discard(next(iter(self._idle)))
                self.evicted += 1
            lease.pages.append(self._free.pop())
        return True

    def publish(self, lease: Lease, tokens: Tokens, computed: int) -> dict[int, int]:
        """Enters the lease's newly filled pages into the tree.

        Where another request has got there first, the lease moves to that request's page. Returns
        the pages so displaced, by index: a step in flight may read them, so the caller frees them.
        """
        displaced: dict[int, int] = {}
        tip = lease.nodes[-1] if lease.nodes else self._root
        if not self.caching or (tip.parent is None and tip is not self._root):
            return displaced
        for index in range(len(lease.nodes), computed // self._page_size):
            edge, page = self._edge(tokens, index), lease.pages[index]
            if (node := tip.children.get(edge)) is None:
                node = tip.children[edge] = Node(page, edge, index, tip)
            elif node.holders:
                displaced[index], lease.pages[index] = page, node.page
            else:  # ours is the fresher copy: after a takeover, the idle one may be unverified
                self._free.append(node.page)
                node.page = page
            self._hold(node)
            lease.nodes.append(tip := node)
        return displaced

    def release(self, lease: Lease, keep: int = 0) -> None:
        """Gives back all but the first `keep` pages. Shared ones stay cached."""
        self._free.extend(reversed(lease.pages[max(keep, len(lease.nodes)) :]))
        for node in reversed(lease.nodes[keep:]):
            node.holders -= 1
            if node.holders == 0 and node.parent is None:
                self._free.append(node.page)
            elif node.holders == 0:
                self._idle[node] = None
        del lease.pages[keep:], lease.nodes[keep:]

    def release_displaced(self, pages: Iterable[int]) -> None:
        self._free.extend(pages)

    def discard(self, node: Node) -> None:
        """Takes a node out of the tree, with all that was derived from it. Holders keep theirs."""
        if node.parent is None:
            return
        del node.parent.children[node.tokens]
        doomed = [node]
        while doomed:
            node = doomed.pop()
            doomed += node.children.values()
            node.parent = None
            node.children.clear()
            if node.holders == 0:
                del self._idle[node]
                self._free.append(node.page)

    def flush(self) -> None:
        for node in list(self._root.children.values()):
            self.discard(node)

    def _hold(self, node: Node) -> None:
        self._idle.pop(node, None)
        node.holders += 1

    def _edge(self, tokens: Tokens, index: int) -> Packed:
        return tokens[index * self._page_size : (index + 1) * self._page_size].tobytes()
