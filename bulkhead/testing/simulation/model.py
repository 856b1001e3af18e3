"""A fake model in which each token depends on all the KV before it, so that wrong KV shows."""

from collections.abc import Collection, Iterable, Sequence

import attrs
from msgspec.structs import replace

from bulkhead.messages.base import pack
from bulkhead.messages.requests import SamplingParams
from bulkhead.messages.steps import NOT_FINITE

ORDINARY_TOKENS = 500
POISON, TRAP, OVERFLOW, *CRASHES_OTHER_ACTORS = range(ORDINARY_TOKENS, ORDINARY_TOKENS + 6)
"""Tokens that the model never samples. In a prompt, POISON faults every step once it has been
injected, TRAP faults the step that computes it, OVERFLOW has KV that is not finite, and the last
two crash the actor that they name."""
CRASHES_TOKENIZER, CRASHES_SCHEDULER, CRASHES_GATEWAY = CRASHES_OTHER_ACTORS
PLACEHOLDER = ORDINARY_TOKENS + 6
"""The token that a row of an image's features replaces."""
VOCAB_SIZE = PLACEHOLDER + 1
DEADLY = frozenset({POISON, TRAP, *CRASHES_OTHER_ACTORS})

NAN = -1
"""No hash has this value."""
GARBAGE = 1 << 64
"""The value that a stray write leaves. No hash equals it, so damage can be traced."""

TORN = GARBAGE + 1
"""The value of recurrent state that an executor was writing as it died."""

SEEDS_PER_TENANT = 1000


def tenant(sampling: SamplingParams) -> int:
    """A request's tenant. Tenants' salts and KV both differ, so that a hit across them shows."""
    return sampling.seed // SEEDS_PER_TENANT


def choices(sampling: SamplingParams, count: int) -> list[SamplingParams]:
    return [replace(sampling, choice=choice) for choice in range(count)]


def key_value(context: list[int], token: int, sampling: SamplingParams) -> int:
    if token == OVERFLOW or NAN in context:
        return NAN
    return hash((*context, token, tenant(sampling)))


def attended(context: list[int], recent: list[int]) -> list[int]:
    """All that a token sees, given what the window pool holds for the last of its context.

    The two pools are given the same values. So a right window adds nothing, and the right output
    can be foretold without it, but any other window changes all that follows.
    """
    return context if context[len(context) - len(recent) :] == recent else context + recent


def recur(state: int, inputs: Iterable[int]) -> int:
    """The recurrent state after more tokens, whose inputs equal their KV. It starts as 0."""
    for value in inputs:
        state = NAN if NAN in (state, value) else hash((state, value))
    return state


def key_values(tokens: Sequence[int], sampling: SamplingParams) -> list[int]:
    context: list[int] = []
    for token in tokens:
        context.append(key_value(context, token, sampling))
    return context


def draw(context: list[int], sampling: SamplingParams) -> int:
    if NAN in context:
        return NOT_FINITE
    noise = (sampling.seed, sampling.choice) if sampling.temperature else ()
    return hash((*context, *noise)) % ORDINARY_TOKENS


def combine(draws: list[int]) -> int:
    """Combines the ranks' samples into a token that is right only if all of theirs are."""
    if NOT_FINITE in draws:
        return NOT_FINITE
    return draws[0] if len(set(draws)) == 1 else hash(tuple(draws)) % ORDINARY_TOKENS


def continuation(prompt: Sequence[int], sampling: SamplingParams) -> list[int]:
    """The output of an undisturbed request, if no stop ends it early."""
    context, output = key_values(prompt, sampling), []
    for _ in range(sampling.max_tokens):
        output.append(token := draw(context, sampling))
        context.append(key_value(context, token, sampling))
    return output


def records(values: Iterable[int]) -> bytes:
    """Stands for the logprobs, or the routed experts, of the positions that have this KV."""
    return pack(value % 2**31 for value in values)


def spell(tokens: Sequence[int]) -> str:
    """The text of tokens. It has few letters, so that stop strings often match in part."""
    return "".join(["abcd"[token % 4] for token in tokens])


@attrs.frozen
class LetterVocabulary:
    """The vocabulary, and every request's detokenizer."""

    def open(
        self, prompt: Sequence[int], skip_special: bool, kept: Collection[int] = ()
    ) -> "LetterVocabulary":
        return self

    def piece(self, token: int) -> bytes:
        return self.push(token).encode()

    def push(self, *tokens: int) -> str:
        return spell(tokens)

    def unsettled(self, limit: int) -> str:
        return ""

    def flush(self) -> str:
        return ""
