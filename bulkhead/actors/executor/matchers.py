"""The grammar matchers of the rows that have one.

A mask depends on the token before it, but a forward pass does not. So the host waits for the last
step's tokens, and builds this step's masks, while the device runs this step's model.
A drafted row waits for its draft as well, which a copy of its matcher reads, line by line.
"""

import attrs
import numpy as np
import trio
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from bulkhead.actors import grammars
from bulkhead.actors.grammars import GrammarError
from bulkhead.gpu.results import Drawn
from bulkhead.gpu.runner import Forward
from bulkhead.gpu.sampler.by_row import ByRow
from bulkhead.gpu.sampler.edits import Masks
from bulkhead.messages.base import unpack
from bulkhead.messages.config import Config
from bulkhead.messages.steps import Compile, Compiled, Step

COMPILER_THREADS = 4


@attrs.frozen
class _Constrained:
    matcher: LLMatcher
    admitted: int
    """A step that ends short of this many tokens is a prefill, and its draw is not kept."""


class Matchers:
    """`compile` and `forget_compiles` run on the event loop; the rest, on the device's thread."""

    def __init__(self, config: Config) -> None:
        self._vocab_size = config.model.vocab_size
        self._vocabulary: LLTokenizer | str | None
        """None on a stage that draws nothing."""
        try:
            self._vocabulary = grammars.load_vocabulary(config) if config.shard.last else None
        except GrammarError as error:  # other requests can be served all the same
            self._vocabulary = str(error)
        self._compilers = trio.CapacityLimiter(COMPILER_THREADS)
        self._latest: dict[int, Compile] = {}
        self._unanswered: set[int] = set()
        """By identity, since the next scheduler's tickets start again."""
        self._compiled: dict[int, LLMatcher] = {}
        self._workers = LLExecutor()
        self._rows: ByRow[_Constrained] = ByRow()
        self._drawing: dict[int, LLMatcher] = {}
        self._drawn: Drawn | None = None

    def expect(self, request: Compile) -> None:
        self._latest[request.row] = request
        self._unanswered.add(id(request))

    def forget_compiles(self) -> None:
        self._latest.clear()
        self._unanswered.clear()

    async def compile(self, request: Compile) -> Compiled | None:
        """None only if its scheduler has died: a live one waits to hear from every rank."""
        answer = await self._answer(request)
        if id(request) not in self._unanswered:
            return None
        self._unanswered.remove(id(request))
        return answer

    async def _answer(self, request: Compile) -> Compiled:
        if self._vocabulary is None:
            return Compiled(request.ticket)
        superseded = Compiled(request.ticket, "its row has gone to another request")
        async with self._compilers:
            if self._latest.get(request.row) is not request:
                return superseded
            outcome = await self._build(request, self._vocabulary)
        if self._latest.get(request.row) is not request:
            return superseded
        if isinstance(outcome, str):
            return Compiled(request.ticket, outcome)
        self._compiled[request.row] = outcome
        return Compiled(request.ticket)

    async def _build(self, request: Compile, vocabulary: LLTokenizer | str) -> LLMatcher | str:
        if isinstance(vocabulary, str):
            return vocabulary
        arguments = vocabulary, request.grammar, unpack(request.output).tolist()
        with trio.move_on_after(grammars.COMPILE_DEADLINE_S):
            try:
                return await trio.to_thread.run_sync(
                    grammars.compile_grammar, *arguments, abandon_on_cancel=True
                )
            except GrammarError as error:
                return str(error)
        return f"it did not compile in {grammars.COMPILE_DEADLINE_S:g} s"

    def masks(self, step: Step, forward: Forward) -> tuple[Masks | None, dict[int, str]]:
        """Also returns, by index in the batch, why a matcher cannot go on. `follow` must follow."""
        if self._drawn is not None and self._drawing:
            for index, matcher in self._drawing.items():
                for token in self._drawn.run_of(index):
                    matcher.consume_token(max(token, 0))  # a failed row is not coming back
        for each in step.admissions:
            self._rows.set(each.row, None)
            if each.sampling.grammar:
                constrained = _Constrained(self._compiled.pop(each.row), len(each.tokens) // 4)
                self._rows.set(each.row, constrained)
        batch = forward.batch
        self._drawing = {
            index: row.matcher
            for index, row in self._rows.among(batch).items()
            if batch.length_upper_bounds[index] >= row.admitted
        }
        if not self._drawing:
            return None, {}

        lines = {index: batch.lines_of(index) for index in self._drawing}
        firsts = {lines[index][0]: matcher for index, matcher in self._drawing.items()}
        masks, failures = self._fill(firsts), {}
        for index, matcher in self._drawing.items():
            if matcher.is_error():
                failures[index] = grammars.error_of(matcher)
                masks[lines[index][0]].fill(np.int32(-1))  # or it would fail as if the model had
        later = {line for each in lines.values() for line in each[1:]}
        if forward.drafts:
            self._fill_blocks(masks, firsts, later, forward.drafts.array().tolist())
        return Masks(list(masks), np.stack([*masks.values()]), [*later - masks.keys()]), failures

    def follow(self, drawn: Drawn) -> None:
        self._drawn = drawn

    def _fill(self, matchers: dict[int, LLMatcher]) -> dict[int, NDArray[np.int32]]:
        bits = allocate_token_bitmask(len(matchers), self._vocab_size)
        places = list(zip(matchers.values(), range(len(bits)), strict=True))
        fill_next_token_bitmask_par(self._workers, places, bits)
        return dict(zip(matchers, bits, strict=True))

    def _fill_blocks(
        self,
        masks: dict[int, NDArray[np.int32]],
        firsts: dict[int, LLMatcher],
        later: set[int],
        drafts: list[int],
    ) -> None:
        """Adds masks for the `later` lines, for as long as the grammars allow the drafts.

        An error is final for a matcher, and not all can be rolled back, so copies do the reading.
        A line where one fails gets no mask: if the row does come there, its next step will fail.
        """

        def leads_on(line: int) -> bool:
            if line + 1 not in later:
                return False
            word, bit = divmod(drafts[line + 1], 32)
            return bool(int(masks[line][word]) >> bit & 1)

        scouts = {line + 1: each.deep_copy() for line, each in firsts.items() if leads_on(line)}
        while scouts:
            for line, scout in scouts.items():
                scout.consume_token(drafts[line])
            found = self._fill(scouts)
            masks |= {line: found[line] for line, scout in scouts.items() if not scout.is_error()}
            scouts = {line + 1: e for line, e in scouts.items() if line in masks and leads_on(line)}
