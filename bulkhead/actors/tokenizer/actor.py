"""The tokenizer's shell. Every stream passes through its loop, so long prompts go to threads."""

from collections.abc import Iterable
from contextlib import aclosing
from pathlib import Path
from typing import TypeAlias

import attrs
import trio

from bulkhead.actors.child import Actor
from bulkhead.actors.grammars import GrammarError
from bulkhead.actors.mailbox import Mailbox
from bulkhead.actors.tokenizer.detokenizers import vocabulary_of
from bulkhead.actors.tokenizer.encoder import Encoder
from bulkhead.actors.tokenizer.files import TokenizerFiles
from bulkhead.actors.tokenizer.grammar.checker import GrammarChecker
from bulkhead.actors.tokenizer.grammar.compose import grammar_refusal
from bulkhead.actors.tokenizer.router import Router
from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.inboxes import ToTokenizer
from bulkhead.messages.lifecycle import Launch, Ready
from bulkhead.messages.requests import (
    Chat,
    ChatMessage,
    Detokenize,
    Detokenized,
    Encode,
    Encoded,
    EncodeRefused,
)

INLINE_CHARS = 4096
"""How much of one burst is encoded on the loop, which takes a millisecond or two."""

HUGE_CHARS = 256 * 1024
"""Larger prompts take turns on a thread of their own: they need much memory, and nobody else
should wait behind them."""

ORDINARY_THREADS = 4
MARKUP_CHARS = 64
"""About what a template adds to each message, tool or call."""

Question: TypeAlias = Encode | Detokenize
Answer: TypeAlias = Encoded | EncodeRefused | Detokenized


@attrs.frozen
class _Shell:
    """`asker` is the gateway that asked: a later one may use the same ticket for another prompt."""

    _mailbox: Mailbox[ToTokenizer]
    _nursery: trio.Nursery
    _router: Router
    _encoder: Encoder
    _checker: GrammarChecker
    _ordinary: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(ORDINARY_THREADS))
    _huge: trio.CapacityLimiter = attrs.Factory(lambda: trio.CapacityLimiter(1))

    def receive(self, burst: Iterable[ToTokenizer]) -> None:
        budget_chars = INLINE_CHARS
        for message in burst:
            if not isinstance(message, Encode | Detokenize):
                self._mailbox.send_all(self._router.receive(message))
            elif (chars := _size(message)) <= budget_chars:
                budget_chars -= chars
                self._conclude(message, self._answer(message), self._router.gateway)
            else:
                lane = self._huge if chars > HUGE_CHARS else self._ordinary
                self._nursery.start_soon(self._answer_aside, message, self._router.gateway, lane)

    def _answer(self, question: Question) -> Answer:
        if isinstance(question, Detokenize):
            return self._encoder.detokenize(question)
        return self._encoder.answer(question)

    async def _answer_aside(
        self, question: Question, asker: Epoch | None, lane: trio.CapacityLimiter
    ) -> None:
        async with lane:
            if self._router.gateway != asker:
                return
            answer = await trio.to_thread.run_sync(self._answer, question, abandon_on_cancel=True)
        self._conclude(question, answer, asker)

    def _conclude(self, question: Question, answer: Answer, asker: Epoch | None) -> None:
        if isinstance(question, Encode) and isinstance(answer, Encoded) and answer.grammar:
            self._nursery.start_soon(self._check_grammar, question, answer, asker)
        else:
            self._send(answer, asker)

    async def _check_grammar(self, request: Encode, encoded: Encoded, asker: Epoch | None) -> None:
        try:
            await self._checker.check(encoded.grammar)
        except GrammarError as error:
            self._send(grammar_refusal(request, error).answer(request.ticket), asker)
        else:
            self._send(encoded, asker)

    def _send(self, answer: Answer, asker: Epoch | None) -> None:
        if self._router.gateway == asker:
            self._mailbox.send(Role.GATEWAY, answer)


async def run(mailbox: Mailbox[ToTokenizer], launch: Launch) -> None:
    config = launch.config.tokenizer
    files = await trio.to_thread.run_sync(TokenizerFiles.load, Path(config.folder))
    router, encoder = Router(vocabulary_of(files.tokenizer)), Encoder.from_files(files, config)
    mailbox.send(Role.SUPERVISOR, Ready())
    async with aclosing(GrammarChecker(launch.config)) as checker, trio.open_nursery() as nursery:
        shell = _Shell(mailbox, nursery, router, encoder, checker)
        async for burst in mailbox:
            shell.receive(burst)


def _size(question: Question) -> int:
    """In characters. A packed token has about as many bytes as its text."""
    if isinstance(question, Detokenize):
        return len(question.tokens)
    prompt, constraint = question.prompt, question.constraint
    chars = len(prompt) if isinstance(prompt, str) else _chat_size(prompt)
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
