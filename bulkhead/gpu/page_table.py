"""The host's mirror of the rows' pages in one pool."""

import numpy as np
from numpy.typing import NDArray

from bulkhead.gpu.checks import Ints, ints, require, require_distinct, require_within
from bulkhead.messages.base import Packed
from bulkhead.messages.config import Limits
from bulkhead.messages.steps import RESERVED_PAGE


class PageTable:
    def __init__(self, limits: Limits, window: int | None) -> None:
        """With a `window`, the reserved page may stand for those that lie behind it."""
        self._limits, self._window = limits, window
        self._lowest = RESERVED_PAGE if window else RESERVED_PAGE + 1
        self.pages = np.full((limits.rows + 1, limits.row_pages), RESERVED_PAGE, np.int32)
        self._counts = np.zeros(limits.rows + 1, np.int64)

    def admit(self, row: int, packed: Packed, pool_pages: int) -> NDArray[np.int32]:
        pages = np.frombuffer(packed, np.int32)
        require(len(pages) <= self._limits.row_pages, "a request has more pages than a row")
        require_within("page", pages, self._lowest, pool_pages)
        self.pages[row, : len(pages)] = pages
        self._counts[row] = len(pages)
        return pages

    def edit(self, triples: Packed, pool_pages: int) -> tuple[Ints, Ints]:
        """Returns the places in the flattened table, and their pages."""
        rows, indices, pages = ints(triples).reshape(-1, 3).T
        require_within("row", rows, 0, self._limits.rows)
        require_within("page index", indices, 0, self._limits.row_pages)
        require_within("page", pages, RESERVED_PAGE + 1, pool_pages)
        self.pages[rows, indices] = pages
        np.add.at(self._counts, rows, (indices >= self._counts[rows]).astype(np.int64))
        require(np.all(indices < self._counts[rows]), "a page table has a hole")
        return rows * self._limits.row_pages + indices, pages

    def check(self, rows: Ints, starts: Ints, ends: Ints) -> None:
        """The rows are about to compute some of these positions."""
        end_pages = -(-ends // self._limits.page_size)
        require(np.all(end_pages <= self._counts[rows]), "a row outgrows its pages")
        written = self._between(rows, starts, end_pages)
        require_distinct(written, "a page is written twice in one step")
        if self._window:
            read = self._between(rows, np.maximum(starts - self._window + 1, 0), end_pages)
            require(np.all(read != RESERVED_PAGE), "a row lacks a page of its window")

    def _between(self, rows: Ints, starts: Ints, end_pages: Ints) -> NDArray[np.int32]:
        first_pages = starts // self._limits.page_size
        spans = end_pages - first_pages
        indices = np.arange(spans.sum()) - np.repeat(spans.cumsum() - spans - first_pages, spans)
        pages: NDArray[np.int32] = self.pages[np.repeat(rows, spans), indices]
        return pages
