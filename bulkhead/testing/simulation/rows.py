"""The executor's row tables in plain Python, with every condition of its host check."""

import attrs

from bulkhead.messages.base import unpack
from bulkhead.messages.config import Limits
from bulkhead.messages.requests import Sampling
from bulkhead.messages.steps import RESERVED_PAGE, Step


@attrs.define
class Row:
    tokens: list[int]
    prompt_length: int
    length: int
    sampling: Sampling
    pages: list[int] = attrs.field(factory=list)


@attrs.define
class Rows:
    limits: Limits
    pool_pages: int
    """The reserved page included."""
    _rows: dict[int, Row] = attrs.field(factory=dict)

    def apply(self, step: Step) -> list[tuple[Row, int]]:
        """Each row of the batch, with how many tokens it computes."""
        for each in step.admissions:
            tokens = unpack(each.tokens).tolist()
            assert 0 <= each.row < self.limits.rows, "no such row"
            assert min(tokens) >= 0, "no such token"
            assert len(tokens) <= self.limits.context_tokens, "a request is longer than the context"
            assert 0 <= each.computed < len(tokens), "a request has nothing to compute"
            self._rows[each.row] = Row(tokens, each.prompt_length, each.computed, each.sampling)
            for index, page in enumerate(unpack(each.pages)):
                self._edit(each.row, index, page)
        edits = unpack(step.page_edits)
        places = list(zip(edits[::3], edits[1::3], strict=True))
        assert len(set(places)) == len(places), "a page table entry is edited twice"
        for (row, index), page in zip(places, edits[2::3], strict=True):
            self._edit(row, index, page)
        return self._check(unpack(step.rows).tolist(), unpack(step.counts).tolist())

    def _edit(self, row: int, index: int, page: int) -> None:
        pages = self._rows[row].pages
        assert RESERVED_PAGE < page < self.pool_pages, "no such page"
        assert 0 <= index < self.limits.row_pages, "a page table is too long"
        assert index <= len(pages), "a page table has a hole"
        pages[index : index + 1] = [page]

    def _check(self, rows: list[int], counts: list[int]) -> list[tuple[Row, int]]:
        limits = self.limits
        assert 0 < len(rows) == len(set(rows)), "a step has no rows, or one of them twice"
        assert min(counts) > 0 and sum(counts) <= limits.step_tokens, "a step has too many tokens"
        batch = [(self._rows[row], count) for row, count in zip(rows, counts, strict=True)]
        written: list[int] = []
        for row, count in batch:
            end = row.length + count
            assert end <= limits.context_tokens, "a row outgrows the context"
            assert end <= len(row.tokens), "a row computes tokens that it does not have"
            assert limits.pages_for(end) <= len(row.pages), "a row outgrows its pages"
            written += row.pages[row.length // limits.page_size : limits.pages_for(end)]
        assert len(set(written)) == len(written), "a page is written twice in one step"
        return batch
