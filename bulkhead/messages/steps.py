"""Messages between the scheduler and the executors.

A running request occupies one row of the executor's tables, and the scheduler sends only the
changes to those tables. Sampled tokens stay on the device, except in a pipeline. Every rank is sent
the same messages, and answers each. A `list[Packed]` has one entry for each cache group, and a
`bad_pages` names pages by their numbers in the first group, whichever group was damaged.
"""

from itertools import accumulate, pairwise

from bulkhead.messages.base import Message, Packed, Record, pack, unpack
from bulkhead.messages.images import Image
from bulkhead.messages.lora import Adapter
from bulkhead.messages.requests import Logprobs, SamplingParams

RESERVED_PAGE = 0
"""Padding rows read and write this page. It is never allocated."""

EMPTY_SLOT = pack([-1])
"""Stands for the token of a slot that holds nothing."""

NO_SLOT = -1
"""The slot of a request that has no LoRA adapter."""

NOT_FINITE = -1
"""Stands for the token of a row whose logits held a NaN or an infinity."""

SAMPLED = -1
"""Stands for the position of the tokens that a step sampled, which only the device knew."""


class Transfer(Record, frozen=True):
    """Whole pages to copy between the device and the host tier, and what they should hold."""

    pages: list[Packed]
    """`RESERVED_PAGE` stands where a group's part is not wanted. All the others are checked."""
    slots: Packed
    """The host tier's slot for each page. Its kind says whether KV or a snapshot is copied."""
    positions: Packed
    """The position of each page's first token."""
    tokens: Packed


class Admission(Record, frozen=True):
    """Puts a request in a row, in place of whatever the row held."""

    row: int
    tokens: Packed
    prompt_length: int
    computed: int
    """How many of the tokens have KV in the pages already."""
    pages: list[Packed]
    """The row's page tables."""
    sampling: SamplingParams
    logprobs_from: int | None = None
    """The first prompt position whose logprobs are still wanted."""
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None
    slot: int = NO_SLOT
    """The executor loads the adapter into this slot, unless it is there already."""


class Compile(Message, frozen=True):
    """Make a matcher for the row's next admission, which is not sent until this is answered."""

    ticket: int
    row: int
    grammar: str
    output: Packed


class BuildMask(Message, frozen=True):
    """Build the mask that follows the row's last token. The row skips steps until the answer."""

    ticket: int
    row: int
    token: int


class Compiled(Message, frozen=True):
    """Answers `Compile` and `BuildMask`: the row's next mask is ready."""

    ticket: int
    error: str | None = None
    slow: bool = False
    """The mask took too long to be built during a step."""


class Step(Message, frozen=True):
    number: int
    admissions: list[Admission]
    page_edits: list[Packed]
    """(row, index, page) triples, applied after the admissions. No (row, index) comes twice.
    The list is empty if no group has any."""
    rows: Packed
    """The batch, decodes first."""
    counts: Packed
    """How many tokens each row computes."""
    load: Transfer | None = None
    """Pages that the admissions count as computed, and that arrive while the step runs."""
    drafted: int = 0
    """This many rows at the front compute their last token, and `count - 1` drafts after it."""
    inputs: Packed = b""
    """In a pipeline: (row, token) pairs, with what each decode's last step sampled."""
    isolated: bool = False
    """A suspect or the canary runs alone, and all other requests wait."""


class RowLogprobs(Record, frozen=True):
    index: int
    """The row's index in the step's batch."""
    position: int
    """The position of the first prompt token covered, or `SAMPLED` for the row's new tokens."""
    logprobs: Logprobs


class StepFinished(Message, frozen=True):
    number: int
    tokens: Packed
    """A run of tokens for each drafted row, then one token for each other row.

    The token of an unfinished prefill only tells whether its logits were finite. A stage before
    the last sends no tokens."""
    logprobs: list[RowLogprobs] = []
    grammar_failures: dict[int, str] = {}
    """Errors by index in the batch. The token of such a row is not to be used."""
    bad_pages: Packed = b""
    """The loaded pages that failed their checksums. What was computed from them is wrong."""
    load_s: float = 0.0
    """How long the load's copies took."""
    runs: Packed = b""
    """The length of each run, from 1 to the row's count. The row has grown by that much."""
    busy_s: float = 0.0
    """How long the device worked on the step. It is measured only with speculation."""
    graphed: bool = False
    """The forward pass was the replay of a CUDA graph."""
    late_masks: list[int] = []
    """The indices in the batch of rows that sampled without their masks, which were not ready.

    Ranks may differ in this. What such a row computed here and in later steps is not to be used."""
    pooled: bytes = b""
    """From a model that does not generate: [rows, width] in float32. Its tokens only tell whether a
    row is finite."""
    routed_experts: dict[int, bytes] = {}
    """By index in the batch, for each row that asks and has sampled: its unreported records. A
    drafted row has one for each token that it computed. One rank of each stage sends them."""

    def by_row(self) -> list[list[int]]:
        tokens, ends = unpack(self.tokens).tolist(), [0, *accumulate(unpack(self.runs))]
        runs = [tokens[start:end] for start, end in pairwise(ends)]
        return runs + [[token] for token in tokens[ends[-1] :]]


class Offload(Message, frozen=True):
    """Copy pages to the host tier, beside the steps. No step in flight writes to them."""

    ticket: int
    transfer: Transfer


class Offloaded(Message, frozen=True):
    ticket: int
    bad_pages: Packed
    """The pages that failed their checksums. Their slots hold nothing of use."""


class Verify(Message, frozen=True):
    """Check pages against their checksums, after finishing any earlier scheduler's work.

    It is the first message that a scheduler sends to an executor. A page may come more than once.
    """

    pages: list[Packed]
    """`RESERVED_PAGE` stands where a group holds nothing for those tokens."""
    positions: Packed
    """The position of each page's first token."""
    tokens: Packed
    """A page size of tokens for each page, with `EMPTY_SLOT` where a slot holds nothing."""


class Verified(Message, frozen=True):
    bad_pages: Packed


class Scrub(Message, frozen=True):
    """Check pages and weights after the steps before this, and before any later step or load.

    An executor whose weights fail does not answer. It reports a fault to the supervisor.
    """

    ticket: int
    pages: Verify
    weights_start: int = 0
    weights_end: int = 0
    """A span of bytes. A rank skips what lies beyond its own weights."""


class Scrubbed(Message, frozen=True):
    ticket: int
    bad_indices: Packed
    """The bad pages' places in the `Scrub`. A released one may have no number in group 0."""
    busy_s: float
    """How long the device took."""
