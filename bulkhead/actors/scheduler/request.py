"""One attempt of one request, as the scheduler sees it."""

import enum
from typing import Self

import attrs

from bulkhead.actors.scheduler.pages import Lease, Tokens
from bulkhead.messages.base import unpack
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

    def accept(self, token: int) -> Output:
        self.tokens.append(token)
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
