"""One attempt of one request, as the scheduler sees it."""

import enum
import math
from typing import Literal, Self

import attrs
from msgspec.structs import replace

from bulkhead.actors.scheduler.cache.group import RequestPages
from bulkhead.actors.scheduler.cache.manager import KVCacheManager
from bulkhead.actors.scheduler.cache.radix_cache import Tokens, TreeNode
from bulkhead.messages.base import count, pack, unpack
from bulkhead.messages.faults import Involved
from bulkhead.messages.requests import Finish, Logprobs, Output, QueueStats, Submit
from bulkhead.messages.steps import NO_SLOT, Admission, BuildMask, Compile, Compiled

BOOSTED_TOKENS = 64
"""How many tokens a starved request may produce before its own priority applies again."""

REPEATED_TOKENS = 12
"""A repeat of this length is longer than the phrases that any text has twice."""


class Phase(enum.Enum):
    """A request that stops running keeps its row and pages until its steps have reported."""

    WAITING = enum.auto()
    RUNNING = enum.auto()
    PREEMPTED = enum.auto()
    """The results of its steps in flight still count, and then it waits again."""
    REWINDING = enum.auto()
    """A grammar mask was late. Results are dropped, and it continues from its last good token."""
    RECOMPUTE = enum.auto()
    """Its KV is damaged, or its logits not finite. Results are dropped, and it waits again."""
    ENDED = enum.auto()
    """Finished, cancelled or superseded. Results are dropped."""


@attrs.define
class QueueState:
    arrived_at: float
    queued_s: float | None = None
    """The wait until the first admission. None until then."""
    preemptions: int = 0
    passed_over: int = 0
    """How many other requests were admitted while this one was first in the queue."""
    boosted_until: int = 0
    """The length at which a starved request gets its own priority back."""
    matched: list[TreeNode] = attrs.field(factory=list)
    """The cached prefix when `lpm` last looked."""
    resumable_pages: int = 0
    """How many of the `matched` pages the request could start from."""


@attrs.define
class CacheHits:
    """The prompt tokens that were cached at the first admission, as `Output` reports them."""

    cached_tokens: int = 0
    host_tokens: int = 0
    storage_tokens: int = 0


@attrs.define
class GrammarState:
    ticket: int | None = None
    """The ticket of the latest `Compile` or `BuildMask`."""
    ready: bool = False
    """The executor has a matcher for the row, and can give it a mask in its next step."""
    quick_masks_due: int = 0
    """Each mask is built between steps, until this many more have been quick."""


@attrs.define
class FaultState:
    not_finite_at: int | None = None
    """The length at which the request's logits were last not finite."""
    skips_tiers: bool = False
    """The request is not looked up in the lower tiers, whose pages may have caused its fault."""
    furthest_chunk: int = 0
    """The end of the furthest prefill chunk that has completed since the last token."""
    cleared_at: int = 0
    """The `progress` after which the request is no longer suspected of an executor's crash."""


@attrs.define(eq=False)
class Request:
    submit: Submit
    tokens: Tokens
    """The prompt, and the output that the host has seen."""
    prompt_length: int
    final_length: int
    first_position: int
    """How many output tokens earlier attempts produced."""
    priority: float
    """The submitted priority, or infinity while the request is boosted."""
    logprobs_from: int | None
    """The next prompt position whose logprobs are wanted, if there is one."""
    queue: QueueState
    prompt_logprobs: list[Logprobs] = attrs.field(factory=list)
    hits: CacheHits = attrs.field(factory=CacheHits)
    grammar: GrammarState = attrs.field(factory=GrammarState)
    fault: FaultState = attrs.field(factory=FaultState)

    # The planner reads the fields below for every running request in every step.
    phase: Phase = Phase.WAITING
    row: int = -1
    slot: int = NO_SLOT
    """The slot of its adapter, for as long as it has a row."""
    pages: RequestPages = attrs.field(factory=RequestPages)
    num_admitted_tokens: int = 0
    """How many tokens the executor was given with the row. 0 until it has been given the row."""
    num_computed_tokens: int = 0
    """The tokens whose KV an executor has reported."""
    num_scheduled_tokens: int = 0
    """The computed tokens and those of the steps in flight, as if every draft were accepted."""
    num_tokens_to_load: int = 0
    """The tokens after those, which the request's first step loads from the host tier."""
    allocated_until: int = 0
    """Up to this length, a decode needs no new page and nothing sent to the executor."""
    scheduled_at: float = 0.0
    """When the request was admitted, or last had a part in a step."""

    @classmethod
    def of(cls, submit: Submit, now: float) -> Self:
        tokens = unpack(submit.prompt)
        prompt_length, options = len(tokens), submit.sampling.logprobs
        tokens.frombytes(submit.output)
        # An earlier attempt gave the prompt's logprobs with its first token.
        first = options.prompt_from if options and not submit.output else None
        if first is not None and first >= prompt_length:
            first = None
        final_length = prompt_length + submit.sampling.max_tokens
        lengths = prompt_length, final_length, count(submit.output)
        return cls(submit, tokens, *lengths, submit.priority, first, QueueState(now))

    @property
    def num_tokens_to_schedule(self) -> int:
        """How many tokens further steps could compute. The device knows one more than the host."""
        scheduled = self.num_scheduled_tokens
        if scheduled + 1 >= self.final_length and scheduled >= self.prompt_length:
            return 0
        return max(1, len(self.tokens) - scheduled - self.num_tokens_to_load)

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the cache, which holds no logits."""
        return (self.logprobs_from or len(self.tokens)) - 1

    @property
    def can_run(self) -> bool:
        running = self.phase is Phase.RUNNING
        return running and (self.grammar.ready or not self.submit.sampling.grammar)

    @property
    def awaits_grammar(self) -> bool:
        """Whether the request has a row, and skips steps until the executor has its next mask."""
        return self.phase is Phase.RUNNING and not self.can_run

    @property
    def decoding(self) -> bool:
        """Whether the request's next input is a token that this executor sampled."""
        return 0 < self.num_admitted_tokens <= self.num_scheduled_tokens

    @property
    def progress(self) -> int:
        """A number that grows with each token, and between tokens with each chunk of prefill.

        `num_computed_tokens` would not do. A prefix hit raises it with no work done, which would
        clear a guilty request, and recomputation lowers it, which would keep an innocent suspect.
        """
        return _progress(len(self.tokens), self.fault.furthest_chunk)

    @property
    def is_suspect(self) -> bool:
        """Whether the request has yet to redo the work that it had in flight at a crash."""
        return self.progress < self.fault.cleared_at

    def repeats_itself(self) -> bool:
        """Whether the last tokens have come before, in the prompt or the output."""
        text = self.tokens.tobytes()
        return text.find(self.tokens[-REPEATED_TOKENS:].tobytes(), 0, len(text) - 1) >= 0

    def match(self, cache: KVCacheManager, after: TreeNode | None = None) -> list[TreeNode]:
        return cache.tree.match(self.tokens, self.reusable_tokens, self.submit.cache_key, after)

    def update_match(self, cache: KVCacheManager) -> int:
        """Applies the tree's changes to `queue.matched`. Returns how many pages came or went."""
        matched, before = self.queue.matched, len(self.queue.matched)
        while matched and matched[-1].parent is None:  # a node leaves with all its descendants
            matched.pop()
        evicted = before - len(matched)
        matched += (added := self.match(cache, matched[-1] if matched else None))
        return evicted + len(added)

    def cached_prefix(self, cache: KVCacheManager) -> list[TreeNode]:
        """The longest cached prefix that the request can start from."""
        return cache.resumable(self.match(cache))

    def mark_suspect(self) -> Involved:
        """Records that an executor has died with work of this request in flight."""
        scheduled, fault, submit = self.num_scheduled_tokens, self.fault, self.submit
        if scheduled < len(self.tokens) or not submit.sampling.max_tokens:  # no token was due
            lost = _progress(len(self.tokens), scheduled)
        else:
            lost = _progress(min(scheduled + 1, self.final_length), 0)
        fault.cleared_at = max(fault.cleared_at, lost, self.progress + 1)
        return Involved(submit.id, submit.name, submit.fingerprint, self.progress, fault.cleared_at)

    def boost(self) -> None:
        self.priority, self.queue.boosted_until = math.inf, len(self.tokens) + BOOSTED_TOKENS

    def reset_row(self) -> None:
        """Records that the executor no longer has this request in any row."""
        self.num_admitted_tokens = self.allocated_until = 0
        self.grammar.ticket, self.grammar.ready = None, False

    def resend_pages(self, first: int) -> None:
        """Has the primary pages sent again, from this index on, with the next step."""
        for table in self.pages.tables:
            if table.pages is self.pages.primary:
                table.num_sent, self.allocated_until = min(table.num_sent, first), 0

    def compile(self, ticket: int) -> Compile | BuildMask:
        self.grammar.ticket = ticket
        if self.num_admitted_tokens:
            return BuildMask(ticket, self.row, self.tokens[-1])
        output = self.tokens[self.prompt_length :].tobytes()
        return Compile(ticket, self.row, self.submit.sampling.grammar, output)

    def on_compiled(self, answer: Compiled) -> Output | None:
        """Returns the request's failure, if its grammar cannot go on."""
        if answer.error is not None:
            begun = len(self.tokens) > self.prompt_length
            return self.grammar_failure(answer.error, "stuck" if begun else "error")
        grammar, due = self.grammar, self.grammar.quick_masks_due
        grammar.ready = True
        grammar.quick_masks_due = max(1, due) if answer.slow else max(0, due - 1)
        return None

    def on_late_mask(self) -> None:
        """Drops what was sampled without a mask, and has the next masks built between steps."""
        if self.phase is Phase.RUNNING:
            self.phase = Phase.REWINDING
        elif self.phase is Phase.PREEMPTED:
            self.phase = Phase.RECOMPUTE
        # The matcher must read the whole output again, so a longer output risks that less often.
        self.grammar.quick_masks_due = 2 + (len(self.tokens) - self.prompt_length) // 16

    def admission(self) -> Admission:
        return Admission(
            row=self.row,
            tokens=self.tokens.tobytes(),
            prompt_length=self.prompt_length,
            computed=self.num_scheduled_tokens,
            pages=[pack(table.pages) for table in self.pages.tables],
            sampling=self.submit.sampling,
            logprobs_from=self.logprobs_from,
            images=self.submit.images,
            adapter=self.submit.adapter,
            slot=self.slot,
        )

    def keep_prompt_logprobs(self, logprobs: Logprobs) -> None:
        self.prompt_logprobs.append(logprobs)
        position = self.num_computed_tokens + 1
        self.logprobs_from = position if position < self.prompt_length else None

    def forget_prompt_logprobs(self) -> None:
        """Has a half-scored prompt scored again from its start."""
        if self.prompt_logprobs and (options := self.submit.sampling.logprobs):
            self.prompt_logprobs, self.logprobs_from = [], options.prompt_from

    def accept(
        self, run: list[int], logprobs: Logprobs | None, drafted: int, pooled: bytes = b""
    ) -> Output:
        """Appends a step's tokens, up to the first that ends the request."""
        if self.final_length == self.prompt_length:
            return self._output([], Finish("length"), pooled=pooled)
        tokens, sampling, finish = self.tokens, self.submit.sampling, None
        before = length = len(tokens)
        for token in run:
            tokens.append(token)
            length += 1
            if length == self.queue.boosted_until:
                self.priority = self.submit.priority
            if (stop := token in sampling.stop_token_ids) or length >= self.final_length:
                finish = Finish("stop", matched=token) if stop else Finish("length")
                run = run[: length - before]
                break
        self.fault.furthest_chunk = 0
        if logprobs and sampling.logprobs:
            size = len(run) * sampling.logprobs.num_entries * 4
            logprobs = Logprobs(logprobs.token_ids[:size], logprobs.values[:size])
        return self._output(run, finish, logprobs, drafted)

    def failure(self, error: str, reason: Literal["error", "expired", "stuck"] = "error") -> Output:
        return self._output([], Finish(reason, error=error))

    def grammar_failure(self, error: str, reason: Literal["error", "stuck"] = "error") -> Output:
        return self.failure(f"the grammar cannot be enforced: {error}", reason)

    def _output(
        self,
        tokens: list[int],
        finish: Finish | None,
        logprobs: Logprobs | None = None,
        drafted: int = 0,
        pooled: bytes = b"",
    ) -> Output:
        submit, hits = self.submit, self.hits
        position = len(self.tokens) - len(tokens) - self.prompt_length
        output = Output(
            submit.id,
            submit.attempt,
            position,
            tokens,
            hits.cached_tokens,
            finish,
            logprobs=logprobs,
            host_tokens=hits.host_tokens,
            storage_tokens=hits.storage_tokens,
            drafted=drafted,
            pooled=pooled,
        )
        if finish is None and position > self.first_position:
            return output
        options, parts, self.prompt_logprobs = submit.sampling.logprobs, self.prompt_logprobs, []
        if position == 0 and options and options.prompt_from is not None:
            ids, values = (part.token_ids for part in parts), (part.values for part in parts)
            output = replace(output, prompt_logprobs=Logprobs(b"".join(ids), b"".join(values)))
        stats = QueueStats(self.queue.queued_s or 0.0, self.queue.preemptions)
        return replace(output, queue_stats=stats)


def _progress(tokens: int, chunk_end: int) -> int:
    return tokens << 32 | chunk_end
