"""Simulated clients: the calls that they make, and the only output that they accept."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Literal, TypeAlias

import attrs
from msgspec.structs import replace

from bulkhead.gateway.core.history import Entry, History, with_conviction
from bulkhead.gateway.core.ledger import Ledger
from bulkhead.gateway.core.request import (
    Failure,
    OutputSink,
    PromptInput,
    RequestGroup,
    RequestState,
)
from bulkhead.messages.base import pack, unpack
from bulkhead.messages.page_key import CacheKey
from bulkhead.messages.requests import Finish, Output, SamplingParams, TextOptions
from bulkhead.testing.simulation import images, model

Ending: TypeAlias = Literal["completed", "failed", "refused", "cancelled", "outlived the server"]


@attrs.frozen
class Call:
    """One client's API call. Each prompt is named after its sampling seed."""

    prompts: list[PromptInput]
    tokens: list[list[int]]
    arrives_s: float
    """Seconds after the server is first ready."""
    timeout_s: float | None


@attrs.frozen(kw_only=True)
class Traffic:
    calls: int
    spread_s: float
    capacity: int
    """The most tokens in a request."""
    longest_output: int
    topics: int
    tenants: int
    branching_share: float
    """The share of prompts that diverge from an earlier one before either ends."""
    poison_share: float

    def draw(self, rng: Random) -> list[Call]:
        vocabulary = range(model.ORDINARY_TOKENS)
        prefixes = [rng.choices(vocabulary, k=self.capacity) for _ in range(self.topics)]
        calls: list[Call] = []
        most = model.SEEDS_PER_TENANT
        seeds = (rng.randrange(self.tenants) * most + index for index in range(most))
        for _ in range(self.calls):
            tokens = [self._tokens(rng, prefixes) for _ in range(1 if rng.random() < 0.9 else 2)]
            if poisoned := rng.random() < self.poison_share:
                crashers = [model.OVERFLOW, *model.CRASHES_OTHER_ACTORS]
                culprit = rng.choice([model.POISON, model.TRAP] * 2 + crashers)
                tokens[0][rng.randrange(len(tokens[0]))] = culprit
            prompts = [self._prompt(rng, next(seeds), ids) for ids in tokens]
            timeout_s = rng.uniform(0, 0.06) if rng.random() < 0.15 else None
            calls.append(Call(prompts, tokens, rng.uniform(0, self.spread_s), timeout_s))
            if not poisoned:  # a later turn of the conversation can hit what this one generates
                prefixes.append(tokens[0] + model.continuation(tokens[0], prompts[0].sampling))
            elif rng.random() < 0.5:  # its client tries again
                sampling = replace(prompts[0].sampling, seed=(seed := next(seeds)))
                cache_key = _cache_key(sampling)
                again = attrs.evolve(
                    prompts[0], name=f"r{seed}", sampling=sampling, cache_key=cache_key
                )
                calls.append(Call([again], tokens[:1], rng.uniform(0, 0.4), None))
        return calls

    def _tokens(self, rng: Random, prefixes: list[list[int]]) -> list[int]:
        length = rng.randint(1, self.capacity - 1)
        branches = rng.random() < self.branching_share
        shared = rng.choice(prefixes)[: rng.randint(0, length) if branches else length]
        return shared + rng.choices(range(model.ORDINARY_TOKENS), k=length - len(shared))

    def _prompt(self, rng: Random, seed: int, tokens: list[int]) -> PromptInput:
        max_tokens = min(rng.randint(1, self.longest_output), self.capacity - len(tokens))
        sampling = SamplingParams(max_tokens, temperature=rng.choice([0.0, 1.0]), seed=seed)
        sampling = replace(sampling, grammar=f"grammar {seed}" if rng.random() < 0.2 else "")
        text = TextOptions()
        if (kind := rng.random()) < 0.2:
            stop = rng.choice(model.continuation(tokens, sampling))
            sampling = replace(sampling, stop_token_ids=(max(stop, 0),))
        elif kind < 0.4:
            text = TextOptions(stop=("".join(rng.choices("abcd", k=2)),))
        source = pack(tokens) if rng.random() < 0.6 else " ".join(map(str, tokens))
        return PromptInput(
            f"r{seed}",
            source,
            sampling,
            text,
            choices=rng.choice([1, 1, 1, 2, 3]),
            fingerprint=f"#{seed}",
            priority=rng.choice([0, 0, 0, 1, -1]),
            cache_key=_cache_key(sampling),
        )


def _cache_key(sampling: SamplingParams) -> CacheKey:
    tenant = model.tenant(sampling)
    return CacheKey.of(str(tenant), "") if tenant else CacheKey()


@attrs.define
class Answer:
    tokens: list[int] = attrs.field(factory=list)
    text: str = ""
    finish: Finish | None = None
    pooled: bytes = b""
    prompt_logprobs: bytes = b""
    logprobs: bytes = b""
    routed_experts: bytes = b""


def expected_answer(
    prompt: list[int], sampling: SamplingParams, stops: Sequence[str], *, pooling: bool
) -> Answer:
    answer = _expected_text(prompt, sampling, stops)
    if not (pooling or sampling.logprobs or sampling.routed_experts_from is not None):
        return answer
    values = model.key_values(prompt + answer.tokens, sampling)
    if pooling:
        answer.pooled = pack([model.draw(values, sampling)])
    if options := sampling.logprobs:
        answer.logprobs = model.records(values[len(prompt) - 1 : -1])
        if options.prompt_from:
            scored = values[options.prompt_from - 1 : len(prompt) - 1]
            answer.prompt_logprobs = model.records(scored)
    if (first := sampling.routed_experts_from) is not None:
        answer.routed_experts = model.records(values[first:-1])
    return answer


def _expected_text(prompt: Sequence[int], sampling: SamplingParams, stops: Sequence[str]) -> Answer:
    tokens = model.continuation(prompt, sampling)
    for count, token in enumerate(tokens, start=1):
        if token in sampling.stop_token_ids:
            return Answer(tokens[:count], model.spell(tokens[: count - 1]), Finish("stop", token))
        for stop in stops:
            if (text := model.spell(tokens[:count])).endswith(stop):
                return Answer(tokens[:count], text.removesuffix(stop), Finish("stop", stop))
    return Answer(tokens, model.spell(tokens), Finish("length"))


class GatewayCrash(Exception):
    """Raised by the reply of a request that crashes the gateway."""


@attrs.define(eq=False)
class Client(OutputSink):
    call: Call
    _clock: Callable[[], float]
    called_at: float = 0.0
    waited_s: float = 0.0
    ending: Ending | None = None
    failure: Failure | None = None
    requests: list[RequestState] = attrs.field(factory=list)
    history: list[Entry] = attrs.field(factory=list)
    """The call's journal, which outlives gateways."""
    resumptions: int = 0
    _sent: list[Answer] = attrs.field(factory=list)
    """What earlier gateways have sent."""
    _expected: list[Answer] = attrs.field(factory=list)
    _given: list[Answer] = attrs.field(factory=list)

    def call_on(self, ledger: Ledger, conviction: Failure | None = None) -> RequestGroup:
        """Makes the call, or has a later gateway's ledger rebuild what the client was sent."""
        past = self.history.copy()
        if past:
            self._sent = max(self._sent, self._given, key=_length)
            self.requests, self._expected, self._given = [], [], []
            self.resumptions += 1
        else:
            self.called_at = self._clock()
        past = with_conviction(past, conviction) if conviction else past
        group = ledger.admit(self.call.prompts, self, History(self.history.append, past or None))
        if self.ending == "failed" and not past:
            self.ending = "refused"
        rebuilt = self._given[: len(self._sent)] == self._sent
        assert rebuilt or self.ending == "failed", f"{self} was sent {self._sent}: {self._given}"
        return group

    def end(self, ending: Ending) -> None:
        assert self.ending is None, f"{self} was {self.ending}, and then {ending}"
        self.ending, self.waited_s = ending, self._clock() - self.called_at

    def accepted(self, requests: list[RequestState]) -> None:
        assert self.ending is None and not self.requests, f"{self} was accepted late, or twice"
        self.requests = requests
        urls = {prompt.name: prompt.image_urls for prompt in self.call.prompts}
        for request in requests:
            prompt = images.embedded(unpack(request.tokens), urls[request.prompt.name])
            stops, pooling = request.prompt.text.stop, request.prompt.pooling is not None
            self._expected.append(expected_answer(prompt, request.sampling, stops, pooling=pooling))
            self._given.append(Answer())

    def produced(self, request: RequestState, output: Output) -> None:
        given, expected = self._given[request.index], self._expected[request.index]
        assert self.ending is None and given.finish is None, f"{self} got output after its end"
        if model.CRASHES_GATEWAY in unpack(request.tokens) and (output.position or output.finish):
            raise GatewayCrash
        given.tokens += output.tokens
        given.text += output.text
        given.finish, given.pooled = output.finish, output.pooled
        if output.prompt_logprobs:
            given.prompt_logprobs += output.prompt_logprobs.values
        if output.logprobs:
            given.logprobs += output.logprobs.values
        if output.finish:  # a reply leaves out the records past its last token
            given.routed_experts = bytes(request.routed_experts[: len(expected.routed_experts)])
        matches = given.tokens == expected.tokens[: len(given.tokens)]
        assert matches and expected.text.startswith(given.text), f"{self} got wrong tokens: {given}"

    def completed(self) -> None:
        self.end("completed")
        assert self._given == self._expected, f"{self} got {self._given}, not {self._expected}"

    def failed(self, failure: Failure) -> None:
        self.end("failed")
        self.failure = failure

    def __str__(self) -> str:
        return self.call.prompts[0].name


def _length(answers: list[Answer]) -> int:
    return sum(1 + len(answer.tokens) + bool(answer.finish) for answer in answers)
