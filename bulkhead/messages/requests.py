"""A request's way from the gateway through the tokenizer to the scheduler, and back.

A request is one choice of one prompt. It is continued in one way only: submitted again, under a
higher attempt, with the tokens it has produced. Every output names its attempt and position.
"""

from typing import Literal, TypeAlias

from bulkhead.messages.base import Epoch, Message, Packed, Record

RequestId: TypeAlias = int
"""Never reused, even by a later gateway."""


class Sampling(Record, frozen=True, array_like=False):
    """Crash dumps store this, by field name."""

    max_tokens: int
    """Counts all output, that of earlier attempts included. At least 1."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    stop_token_ids: tuple[int, ...] = ()
    """The model's end tokens are among these unless the client asked to ignore them."""


class TextOptions(Record, frozen=True):
    stop: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    keep_stop: bool = False
    """Leave the stop string or token that matched in the text."""


class ChatMessage(Record, frozen=True):
    role: str
    content: str
    name: str | None = None


class Chat(Record, frozen=True):
    messages: tuple[ChatMessage, ...]


class Finish(Record, frozen=True):
    reason: Literal["stop", "length", "error"]
    matched: int | str | None = None
    """The token or string behind a "stop"."""
    error: str | None = None


class Encode(Message, frozen=True):
    ticket: int
    prompt: str | Chat


class Encoded(Message, frozen=True):
    ticket: int
    tokens: Packed


class EncodeRefused(Message, frozen=True):
    ticket: int
    reason: str


class Submit(Message, frozen=True):
    id: RequestId
    attempt: int
    prompt: Packed
    output: Packed
    sampling: Sampling
    name: str = ""
    """The id that the client knows, for incident records."""
    fingerprint: str = ""
    """Equal for requests that ask the same thing, so that a convicted one is known again."""


class Generate(Message, frozen=True):
    submit: Submit
    text: TextOptions


class Cancel(Message, frozen=True):
    """Ends every attempt of a request. Nothing answers it, and an unknown id is ignored."""

    id: RequestId


class Output(Record, frozen=True):
    id: RequestId
    attempt: int
    position: int
    """How many output tokens came before these."""
    tokens: list[int]
    cached_tokens: int = 0
    """How much of the prompt came from the prefix cache."""
    finish: Finish | None = None
    text: str = ""
    """Filled in by the tokenizer: whole characters that can no longer become a stop string."""


class Sampled(Message, frozen=True):
    """One step's outputs, from the scheduler."""

    outputs: list[Output]


class Decoded(Message, frozen=True):
    """The same with their text, from the tokenizer."""

    outputs: list[Output]


class Linked(Message, frozen=True):
    """The tokenizer reaches this scheduler, so the gateway may submit or resume requests."""

    scheduler: Epoch


class Load(Message, frozen=True):
    """The scheduler's counts, sent to the gateway when they change."""

    running: int = 0
    waiting: int = 0
    seats: int = 0
    """How many requests can run now: the rows, or fewer while the pool is full."""
    total_pages: int = 0
    free_pages: int = 0
    cached_pages: int = 0
    used_pages: int = 0
