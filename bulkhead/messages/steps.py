"""Between the scheduler and the executors.

A running request occupies one row of the executor's tables. The scheduler sends only differences
to those tables, and never a sampled token: the device keeps these for itself.
"""

from bulkhead.messages.base import Message, Packed, Record
from bulkhead.messages.requests import Sampling, Scores

RESERVED_PAGE = 0
"""Padding rows read and write this page. It is never allocated."""

NOT_FINITE = -1
"""Stands for the token of a row whose logits held a NaN or an infinity."""


class Admission(Record, frozen=True):
    """Replaces whatever the row held."""

    row: int
    tokens: Packed
    prompt_length: int
    computed: int
    """How many of the tokens have KV in the pages already."""
    pages: Packed
    sampling: Sampling
    score_from: int | None = None
    """The first prompt position whose scores are still wanted."""


class Compile(Message, frozen=True):
    """Make a matcher for the row's next admission, which is not sent until this is answered."""

    ticket: int
    row: int
    grammar: str
    output: Packed


class Compiled(Message, frozen=True):
    ticket: int
    error: str | None = None


class Step(Message, frozen=True):
    number: int
    admissions: list[Admission]
    page_edits: Packed
    """(row, index, page) triples, applied after the admissions. No (row, index) comes twice."""
    rows: Packed
    """The batch, decodes first."""
    counts: Packed
    """How many tokens each row computes."""


class Scored(Record, frozen=True):
    index: int
    """In the step's batch."""
    position: int
    """Of the first token that is scored."""
    scores: Scores


class StepFinished(Message, frozen=True):
    number: int
    tokens: Packed
    """One for each row. That of an unfinished prefill only tells whether it was finite."""
    scored: list[Scored] = []
    grammar_failures: dict[int, str] = {}
    """By index in the batch. The token of such a row is not to be used."""


class Verify(Message, frozen=True):
    """Opens the link to an executor: finish all earlier work, then check these pages' KV."""

    pages: Packed
    positions: Packed
    """The position of each page's first token."""
    tokens: Packed
    """A page size of tokens for each page; -1 where a slot holds nothing."""


class Verified(Message, frozen=True):
    bad_pages: Packed
