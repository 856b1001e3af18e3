"""One attempt of one request, as the scheduler sees it."""

import enum
from typing import Self

import attrs

from bulkhead.actors.scheduler.pages import Lease, Tokens
from bulkhead.messages.base import unpack
from bulkhead.messages.faults import Involved
from bulkhead.messages.requests import Finish, Output, Submit


class Phase(enum.Enum):
    """A request that leaves keeps its row and pages until its steps in flight have reported."""

    WAITING = enum.auto()
    RUNNING = enum.auto()
    YIELDING = enum.auto()
    """Preempted. Results still count, and then it waits again."""
    TAINTED = enum.auto()
    """Its logits were not finite. Results are dropped, and then it waits again."""
    ENDED = enum.auto()
    """Finished, cancelled or superseded. Results are dropped."""


@attrs.define(eq=False)
class Request:
    submit: Submit
    tokens: Tokens
    """The prompt, and the output that the host has seen."""
    prompt_length: int
    final_length: int
    phase: Phase = Phase.WAITING
    row: int = -1
    lease: Lease = attrs.field(factory=Lease)
    pages_sent: int | None = None
    """How much of the page table the executor has right. None until it has the row at all."""
    computed: int = 0
    """Tokens whose KV an executor has reported."""
    planned: int = 0
    """The same once the steps in flight have."""
    cached_tokens: int | None = None
    """The prefix hit at its first admission."""
    tainted_at: int | None = None
    furthest_chunk: int = 0
    """Where the furthest step ended that it has come through since its last token."""
    goal: int = 0
    """The milestone that clears it of the deaths it has been caught in."""

    @classmethod
    def of(cls, submit: Submit) -> Self:
        tokens = unpack(submit.prompt)
        prompt_length = len(tokens)
        tokens.frombytes(submit.output)
        return cls(submit, tokens, prompt_length, prompt_length + submit.sampling.max_tokens)

    @property
    def owed(self) -> int:
        """Tokens that a further step could compute. The device knows one more than the host."""
        if self.planned + 1 >= self.final_length:
            return 0
        return max(1, len(self.tokens) - self.planned)

    @property
    def reached(self) -> int:
        """A milestone: tokens first, and then chunks of prefill.

        `computed` would not do. A prefix hit raises it with no work done, which would clear the
        guilty, and recomputation lowers it, which would keep the innocent under suspicion.
        """
        return _milestone(len(self.tokens), self.furthest_chunk)

    def suspect(self) -> Involved:
        """An executor has died with its work in flight."""
        if self.planned < len(self.tokens):
            lost = _milestone(len(self.tokens), self.planned)
        else:
            lost = _milestone(self.planned + 1, 0)
        self.goal = max(self.goal, lost, self.reached + 1)
        submit = self.submit
        return Involved(submit.id, submit.name, submit.fingerprint, self.reached, self.goal)

    def accept(self, token: int) -> Output:
        self.tokens.append(token)
        self.furthest_chunk = 0
        if token in self.submit.sampling.stop_token_ids:
            return self._output([token], Finish("stop", matched=token))
        return self._output(
            [token], Finish("length") if len(self.tokens) >= self.final_length else None
        )

    def failure(self, error: str) -> Output:
        return self._output([], Finish("error", error=error))

    def _output(self, tokens: list[int], finish: Finish | None) -> Output:
        position = len(self.tokens) - len(tokens) - self.prompt_length
        submit = self.submit
        return Output(submit.id, submit.attempt, position, tokens, self.cached_tokens or 0, finish)


def _milestone(tokens: int, chunk_end: int) -> int:
    return tokens << 32 | chunk_end
