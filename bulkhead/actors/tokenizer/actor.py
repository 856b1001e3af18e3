"""The tokenizer process. Every stream passes through its loop, so long prompts go to threads."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeAlias

import attrs
import trio
from msgspec.structs import replace

from bulkhead.actors.grammars import GrammarError, read_grammar
from bulkhead.actors.runtime.backlog import join_steps
from bulkhead.actors.runtime.mailbox import Mailbox
from bulkhead.actors.runtime.process import Actor
from bulkhead.actors.tokenizer.encoder import Encoder
from bulkhead.actors.tokenizer.files import TokenizerFiles
from bulkhead.actors.tokenizer.grammar.checker import GrammarChecker
from bulkhead.actors.tokenizer.grammar.compose import grammar_refusal
from bulkhead.actors.tokenizer.images.decoders import Decoders
from bulkhead.actors.tokenizer.images.fetch import Fetcher
from bulkhead.actors.tokenizer.images.store import ImageStore
from bulkhead.actors.tokenizer.output_processor import OutputProcessor, ToOutputProcessor
from bulkhead.actors.tokenizer.work import Refusal, Work, advance, complete
from bulkhead.messages.base import Role
from bulkhead.messages.config import Config, TokenizerConfig
from bulkhead.messages.images import DecodedImage, KeepImages
from bulkhead.messages.inboxes import ToTokenizer
from bulkhead.messages.lifecycle import Launch, Ready
from bulkhead.messages.requests import (
    Cancel,
    Chat,
    ChatMessage,
    Detokenize,
    Detokenized,
    Encode,
    Encoded,
    EncodeRefused,
    Generate,
)

INLINE_CHARS = 4096
"""How many characters of one burst are encoded on the loop, which takes 1 to 2 ms."""

HUGE_CHARS = 256 * 1024
"""Larger prompts share a thread of their own, so that they cannot delay ordinary ones."""

TIME_SLICE_S = 0.02
"""How long one prompt keeps a thread before it yields to the prompts that wait for one."""

BATCH_CHARS = 64 * 1024
"""About how much text to embed or score a thread tokenizes in one call."""

ORDINARY_THREADS = 4
MARKUP_CHARS = 64
"""Roughly how many characters a template adds to each message, tool or call."""

Call: TypeAlias = Encode | Detokenize
CallReply: TypeAlias = Encoded | EncodeRefused | Detokenized


@attrs.frozen
class _TokenizerActor:
    _mailbox: Mailbox[ToTokenizer]
    _nursery: trio.Nursery
    _outputs: OutputProcessor
    _encoder: Encoder
    _checker: GrammarChecker
    _images: ImageStore | None = None
    _ordinary: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(ORDINARY_THREADS))
    _huge: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))
    _pending: dict[int, trio.CancelScope] = attrs.Factory(dict)
    """The calls that are being answered in a task of their own, by ticket."""

    def receive(self, burst: Iterable[ToTokenizer]) -> None:
        budget_chars, inputs = INLINE_CHARS, []
        for message in join_steps(burst, independent=Generate | Cancel | Call | KeepImages):
            if isinstance(message, KeepImages):
                assert self._images
                self._images.keep(message.names)
            elif not isinstance(message, Encode | Detokenize):
                self._route(message)
            elif isinstance(message, Encode) and message.pooling:
                inputs.append(message)
            elif isinstance(message, Encode) and message.images:
                assert self._images
                self._images.reserve(message.images)
                self._start(message.ticket, partial(self._answer_with_images, message))
            elif (chars := _size(message)) <= budget_chars:
                budget_chars -= chars
                self._answer_inline(message)
            else:
                self._start(message.ticket, partial(self._answer_in_thread, message))
        if inputs:
            self._encode_inputs(inputs, budget_chars)

    def _encode_inputs(self, inputs: list[Encode], budget_chars: int) -> None:
        """Encodes texts to embed or score, in batches. The ledger ignores a late answer."""
        sizes = list(map(_size, inputs))
        if sum(sizes) <= budget_chars:
            self._send_answers(self._encoder.pooling.encode(inputs))
            return
        totals = zip(inputs, itertools.accumulate(sizes), strict=True)
        for _, batch in itertools.groupby(totals, lambda pair: pair[1] // BATCH_CHARS):
            self._nursery.start_soon(self._encode_in_thread, [call for call, _ in batch])

    async def _encode_in_thread(self, inputs: list[Encode]) -> None:
        limiter = self._huge if _size(inputs[0]) > HUGE_CHARS else self._ordinary
        encode = self._encoder.pooling.encode
        self._send_answers(
            await trio.to_thread.run_sync(encode, inputs, limiter=limiter, abandon_on_cancel=True)
        )

    def _send_answers(self, answers: Iterable[CallReply]) -> None:
        with self._mailbox.batching():
            self._mailbox.send_all((Role.GATEWAY, answer) for answer in answers)

    def _route(self, message: ToOutputProcessor) -> None:
        gateway = self._outputs.gateway
        self._mailbox.send_all(self._outputs.receive(message))
        if isinstance(message, Cancel):
            self._cancel(message.id)
        elif self._outputs.gateway != gateway:  # the next gateway may use the same tickets
            for ticket in list(self._pending):
                self._cancel(ticket)

    def _cancel(self, ticket: int) -> None:
        if scope := self._pending.pop(ticket, None):
            scope.cancel()

    def _start(self, ticket: int, find_answer: Callable[[], Awaitable[CallReply]]) -> None:
        """Sends the answer once it is found, unless the ticket is cancelled first."""
        self._cancel(ticket)
        scope = self._pending[ticket] = trio.CancelScope()

        async def task() -> None:
            with scope:
                answer = await find_answer()
                if not scope.cancel_called:
                    del self._pending[ticket]
                    self._mailbox.send(Role.GATEWAY, answer)

        self._nursery.start_soon(task)

    def _work(self, call: Call, images: Sequence[DecodedImage] = ()) -> Work[CallReply]:
        if isinstance(call, Detokenize):
            return self._encoder.detokenize(call)
        return self._encoder.encode(call, images)

    def _answer_inline(self, call: Call) -> None:
        answer = complete(self._work(call))
        if isinstance(answer, Encoded) and answer.grammar:
            self._start(call.ticket, partial(self._check_grammar, call, answer))
        else:
            self._mailbox.send(Role.GATEWAY, answer)

    async def _answer_with_images(self, call: Encode) -> CallReply:
        assert self._images
        try:
            images = await self._images.load(call.images, call.max_tokens, call.batch)
        except Refusal as refusal:
            return refusal.answer(call.ticket)
        return await self._answer_in_thread(call, images)

    async def _answer_in_thread(self, call: Call, images: Sequence[DecodedImage] = ()) -> CallReply:
        work, answer = self._work(call, images), None
        limiter = self._huge if _size(call) > HUGE_CHARS else self._ordinary
        while answer is None:
            answer = await trio.to_thread.run_sync(
                advance, work, TIME_SLICE_S, limiter=limiter, abandon_on_cancel=True
            )
        return await self._check_grammar(call, answer)

    async def _check_grammar(self, call: Call, answer: CallReply) -> CallReply:
        if not (isinstance(call, Encode) and isinstance(answer, Encoded) and answer.grammar):
            return answer
        try:
            grammar = await self._checker.check(answer.grammar)
        except GrammarError as error:
            return grammar_refusal(call, error).answer(call.ticket)
        return replace(answer, grammar=grammar, budget_only=not read_grammar(grammar).grammars)


def load_encoder(config: Config) -> Encoder:
    return _load_encoder(config.tokenizer)


@lru_cache(maxsize=1)  # filled by the fork server
def _load_encoder(config: TokenizerConfig) -> Encoder:
    return Encoder(TokenizerFiles.load(Path(config.folder)), config)


async def run(mailbox: Mailbox[ToTokenizer], launch: Launch) -> None:
    encoder = await trio.to_thread.run_sync(load_encoder, launch.config)
    outputs = OutputProcessor(None if launch.config.model.pooling else encoder.vocabulary)
    mailbox.send(Role.SUPERVISOR, Ready())
    async with aclosing(GrammarChecker(launch.config)) as checker, trio.open_nursery() as nursery:
        images = _image_store(launch, nursery) if launch.config.model.vision else None
        actor = _TokenizerActor(mailbox, nursery, outputs, encoder, checker, images)
        async for burst in mailbox:
            with mailbox.batching():
                actor.receive(burst)


def _image_store(launch: Launch, nursery: trio.Nursery) -> ImageStore:
    config, folder = launch.config, Path(launch.directory, "images")
    store = ImageStore(folder, Decoders(config, nursery), Fetcher(config.images.allowed_domains))
    nursery.start_soon(store.keep_evicting)
    return store


def _size(call: Call) -> int:
    """Estimates a call's size in characters. A packed token has about as many bytes as its text."""
    if isinstance(call, Detokenize):
        return len(call.tokens)
    prompt, constraint = call.prompt, call.constraint
    chars = len(prompt) if isinstance(prompt, str) else _chat_size(prompt)
    if pooling := call.pooling:
        chars += len(pooling.instruction) + len(pooling.document or "")
    return chars + (len(constraint.source) if constraint else 0)


def _chat_size(chat: Chat) -> int:
    tools = sum(
        MARKUP_CHARS + len(t.name) + len(t.description or "") + len(t.parameters or b"")
        for t in chat.tools
    )
    return tools + len(chat.template_kwargs) + sum(map(_message_size, chat.messages))


def _message_size(message: ChatMessage) -> int:
    texts = (message.role, message.content, message.name, message.reasoning, message.tool_call_id)
    calls = sum(MARKUP_CHARS + len(c.id + c.name) + len(c.arguments) for c in message.tool_calls)
    return MARKUP_CHARS + calls + sum(len(text) for text in texts if text)


TOKENIZER = Actor(Role.TOKENIZER, ToTokenizer, run)
PRELOADS = (load_encoder,)
