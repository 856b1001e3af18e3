"""The record of every live request: its prompt, its settings and the tokens given so far.

That is all it takes to continue a request, so the tokenizer and the scheduler can die and lose
nothing. The ledger knows no HTTP and does no I/O. Call `admit`, `cancel` or `receive`, then send
what `advance` returns; clients hear through their callbacks.

The first choice of a prompt stands for it while it is encoded, and its id is the ticket. A prompt
that kills tokenizers is therefore known by one id from death to death.
"""

import itertools
from collections.abc import Sequence
from typing import TypeAlias, assert_never

from msgspec.structs import replace

from bulkhead.gateway.orders import Cause, Client, Failure, Order, Prompt, Request
from bulkhead.gateway.witness import Witness
from bulkhead.messages.base import Epoch, Outgoing, Packed, Role, unpack
from bulkhead.messages.config import Config
from bulkhead.messages.faults import Interrupted, Involved, Verdict
from bulkhead.messages.lifecycle import PeerDown, PeerUp, ServerStatus, Shutdown
from bulkhead.messages.requests import (
    Cancel,
    Decoded,
    Encode,
    Encoded,
    EncodeRefused,
    Generate,
    Linked,
    Load,
    Output,
    RequestId,
    Submit,
)

ToLedger: TypeAlias = (
    PeerUp
    | PeerDown
    | Linked
    | Encoded
    | EncodeRefused
    | Decoded
    | Load
    | Verdict
    | ServerStatus
    | Shutdown
)

COUNTER_BITS = 40


class Ledger:
    def __init__(self, config: Config, epoch: Epoch) -> None:
        self.status = ServerStatus("starting")
        self.load = Load(seats=config.limits.rows)
        self._config = config
        self._ids = itertools.count(epoch << COUNTER_BITS)
        self._requests: dict[RequestId, Request] = {}
        self._held: set[RequestId] = set()  # those that wait only to be handed over
        self._names: set[str] = set()
        self._witness = Witness()
        self._shutdown: Shutdown | None = None
        self._outgoing: list[Outgoing] = []

    @property
    def live(self) -> int:
        return len(self._requests)

    @property
    def idle(self) -> bool:
        """It holds nothing, and waits for nobody."""
        return not (self._requests or self._held or self._names) and self._witness.idle

    @property
    def unsubmitted(self) -> int:
        """Live requests that the scheduler does not have."""
        return sum(not (r.handed_over and r.tokens) for r in self._requests.values())

    @property
    def capacity_tokens(self) -> int:
        """The most that a prompt and its output may add up to."""
        context = self._config.limits.context_tokens
        return min(context, self.status.pool_tokens or context)

    @property
    def outage(self) -> Failure | None:
        """Why no order is accepted, if none is."""
        if self._shutdown is not None:
            return Failure(Cause.UNAVAILABLE, self._shutdown.error)
        if self.status.state not in ("ready", "recovering"):
            return Failure(Cause.UNAVAILABLE, f"the server is {self.status.state}")
        return None

    def admit(self, prompts: Sequence[Prompt], client: Client) -> Order:
        """The client may have been accepted or failed by the time this returns."""
        order = Order(client, frozenset(prompt.name for prompt in prompts))
        if failure := self.outage or self._objection(prompts):
            client.failed(failure)
            return order
        for prompt in prompts:
            for choice in range(prompt.choices):
                sampling = replace(prompt.sampling, choice=choice)
                request = Request(next(self._ids), order, len(order.requests), prompt, sampling)
                order.requests.append(request)
                self._requests[request.id] = request
        order.unencoded, order.unfinished = len(prompts), len(order.requests)
        self._names |= order.names
        for request in order.requests:
            if request.sampling.choice == 0 and order.unfinished:
                if isinstance(request.prompt.source, bytes):
                    self._take_tokens(request, request.prompt.source)
                else:
                    self._held.add(request.id)
        return order

    def cancel(self, order: Order) -> None:
        """Its client hears nothing more. An order that has ended is left alone."""
        if not order.unfinished:
            return
        order.unfinished = 0
        self._names -= order.names
        for request in order.requests:
            self._held.discard(request.id)
            if self._requests.pop(request.id, None) is None:
                continue
            if request.handed_over and request.id in self._witness.suspects:
                self._witness.withdrawn.append(_involved(request))
            if request.attempt >= 0:
                self._outgoing.append((Role.TOKENIZER, Cancel(request.id)))

    def receive(self, message: ToLedger, now: float) -> None:
        match message:
            case Decoded():
                if sum(map(self._record, message.outputs)):
                    self._outgoing += [(Role.SUPERVISOR, m) for m in self._witness.saw_output(now)]
            case Load():
                self.load = message
            case Encoded() | EncodeRefused():
                self._finish_encoding(message)
            case PeerUp() | Linked():
                self._witness.saw_link(message)
            case PeerDown():
                if message.role in (Role.TOKENIZER, Role.SCHEDULER):
                    self._recall(message, now)
            case Verdict():
                self._witness.saw_verdict(message)
                self._fail_all(self._like(message.convicted), Failure(Cause.FAULT, message.error))
            case ServerStatus():
                self.status = message
            case Shutdown():
                self._shutdown = message
                self._fail_all(list(self._requests), Failure(Cause.UNAVAILABLE, message.error))
            case _:
                assert_never(message)

    def advance(self, now: float) -> list[Outgoing]:
        """Hands over all that may be, and returns what there is to send."""
        if not self._requests:
            self._outgoing += [(Role.SUPERVISOR, m) for m in self._witness.end_stalls(now)]
        if self._witness.may_hand_over:
            suspects = self._witness.suspects
            while suspects and suspects[0] not in self._requests:
                del suspects[0]
            for due in sorted(self._held.intersection(suspects[:1]) if suspects else self._held):
                self._hand_over(self._requests[due])
        outgoing, self._outgoing = self._outgoing, []
        return outgoing

    def _objection(self, prompts: Sequence[Prompt]) -> Failure | None:
        for prompt in prompts:
            if (incident := self.status.refusals.get(prompt.fingerprint)) is not None:
                reason = f"this request faulted the server and is refused (incident {incident})"
                return Failure(Cause.INVALID, reason)
            if prompt.name in self._names:
                return Failure(Cause.NAME_IN_USE, f"rid: {prompt.name!r} is in use", "rid")
        wanted = sum(prompt.choices for prompt in prompts)
        queue = self._config.gateway.max_queued_requests
        if wanted > (most := self._config.limits.rows + queue):
            reason = f"n: {wanted} choices in all are more than the {most} this server can hold"
            return Failure(Cause.INVALID, reason, "n")
        if self.live + wanted > self.load.seats + queue:
            return Failure(Cause.UNAVAILABLE, f"the queue is full: {self.live} requests are live")
        return None

    def _hand_over(self, request: Request) -> None:
        self._held.remove(request.id)
        request.handed_over = True
        prompt = request.prompt
        if not request.tokens:
            assert not isinstance(prompt.source, bytes)
            self._outgoing.append((Role.TOKENIZER, Encode(request.id, prompt.source)))
            return
        request.attempt += 1
        submit = Submit(
            id=request.id,
            attempt=request.attempt,
            prompt=request.tokens,
            output=request.output.tobytes(),
            sampling=request.sampling,
            name=prompt.name,
            fingerprint=prompt.fingerprint,
        )
        self._outgoing.append((Role.TOKENIZER, Generate(submit, prompt.text)))

    def _hold(self, request: Request) -> None:
        request.handed_over = False
        self._held.add(request.id)

    def _finish_encoding(self, answer: Encoded | EncodeRefused) -> None:
        request = self._requests.get(answer.ticket)
        if request is None or request.tokens:  # cancelled, or asked for twice around a death
            return
        if isinstance(answer, EncodeRefused):
            self._fail(request.order, _invalid(request.prompt.source_field, answer.reason))
            return
        request.handed_over = False
        self._held.discard(request.id)
        if request.id in self._witness.suspects:
            self._witness.suspects.remove(request.id)
        self._take_tokens(request, answer.tokens)

    def _take_tokens(self, first: Request, tokens: Packed) -> None:
        order, prompt, ids = first.order, first.prompt, unpack(tokens)
        if failure := self._misfit(prompt, ids):
            self._fail(order, failure)
            return
        max_tokens = min(prompt.sampling.max_tokens, self.capacity_tokens - len(ids))
        for request in order.requests[first.index : first.index + prompt.choices]:
            request.tokens, request.prompt_tokens = tokens, len(ids)
            request.sampling = replace(request.sampling, max_tokens=max_tokens)
        order.unencoded -= 1
        if not order.unencoded:
            self._held.update(request.id for request in order.requests)
            order.client.accepted(order.requests)

    def _misfit(self, prompt: Prompt, ids: Sequence[int]) -> Failure | None:
        field, length, capacity = prompt.source_field, len(ids), self.capacity_tokens
        limit = "context length" if capacity == self._config.limits.context_tokens else "KV pool"
        if not length:
            return _invalid(field, "the prompt has no tokens")
        if length >= capacity:
            return _invalid(
                field,
                f"the prompt's {length} tokens leave no room for output in the {limit} of "
                f"{capacity} tokens",
            )
        if not prompt.clip and length + (wanted := prompt.sampling.max_tokens) > capacity:
            return _invalid(
                prompt.length_field,
                f"the prompt's {length} tokens and {wanted} of output make {length + wanted}, "
                f"more than the {limit} of {capacity} tokens",
            )
        # A tokenizer can know added tokens for which the model has no embedding.
        if (highest := max(ids)) >= self._config.model.vocab_size:
            return _invalid(field, f"token {highest} is outside the model's vocabulary")
        return None

    def _record(self, output: Output) -> bool:
        """Whether the output was news."""
        request = self._requests.get(output.id)
        if request is None or not request.handed_over or output.attempt != request.attempt:
            return False
        order, finish = request.order, output.finish
        if finish is not None and finish.reason == "error":
            self._fail(order, Failure(Cause.FAULT, finish.error or "the request failed"))
            return True
        assert output.position == len(request.output), f"{output} after {len(request.output)}"
        if not output.position:  # a later attempt would count its own earlier work as cached
            request.cached_tokens = output.cached_tokens
        request.output.extend(output.tokens)
        request.finish = finish
        order.client.produced(request, output)
        if finish is not None:
            self._finish(request)
        elif output.tokens and request.id in self._witness.suspects:
            self._witness.suspects.remove(request.id)
            self._outgoing.append((Role.TOKENIZER, Cancel(request.id)))
            self._hold(request)
        return True

    def _finish(self, request: Request) -> None:
        del self._requests[request.id]
        order = request.order
        order.unfinished -= 1
        if not order.unfinished:
            self._names -= order.names
            order.client.completed()

    def _fail(self, order: Order, failure: Failure) -> None:
        self.cancel(order)
        order.client.failed(failure)

    def _fail_all(self, ids: list[RequestId], failure: Failure) -> None:
        for request_id in ids:
            if request := self._requests.get(request_id):
                self._fail(request.order, failure)

    def _like(self, convicted: list[RequestId]) -> list[RequestId]:
        """Those requests and their copies, each of which would cost another death."""
        live = self._requests
        refused = {live[each].prompt.fingerprint for each in convicted if each in live} - {""}
        return convicted + [each.id for each in live.values() if each.prompt.fingerprint in refused]

    def _recall(self, death: PeerDown, now: float) -> None:
        """Either death loses all that was handed over, since the survivor drops its half."""
        lost = [request for request in self._requests.values() if request.handed_over]
        involved = [_involved(r) for r in lost if r.tokens or death.role is Role.TOKENIZER]
        involved += self._witness.withdrawn
        self._outgoing.append((Role.SUPERVISOR, Interrupted(death.epoch, involved)))
        for request in lost:
            self._hold(request)
        flowing = any(request.output for request in self._requests.values())
        self._witness.saw_death(death, now, flowing=flowing)
        if death.role is Role.SCHEDULER:
            self.load = Load(seats=self._config.limits.rows)


def _involved(request: Request) -> Involved:
    prompt, progress = request.prompt, request.progress
    return Involved(request.id, prompt.name, prompt.fingerprint, progress, progress + 1)


def _invalid(field: str, reason: str) -> Failure:
    return Failure(Cause.INVALID, f"{field}: {reason}", field)
