"""The tokenizer's shell. Every stream passes through its loop, so long prompts go to threads."""

from pathlib import Path

import trio

from bulkhead.actors.child import Actor
from bulkhead.actors.mailbox import Mailbox
from bulkhead.actors.tokenizer.detokenizers import vocabulary_of
from bulkhead.actors.tokenizer.encoder import Encoder
from bulkhead.actors.tokenizer.files import TokenizerFiles
from bulkhead.actors.tokenizer.router import Router
from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.inboxes import ToTokenizer
from bulkhead.messages.lifecycle import Launch, Ready
from bulkhead.messages.requests import Chat, Detokenize, Encode

INLINE_CHARS = 4096
"""How much of one burst is encoded on the loop, which takes a millisecond or two."""

HUGE_CHARS = 256 * 1024
"""Larger prompts take turns on a thread of their own: they need much memory, and nobody else
should wait behind them."""

ORDINARY_THREADS = 4
MARKUP_CHARS = 64
"""About what a template adds to each message."""


async def run(mailbox: Mailbox[ToTokenizer], launch: Launch) -> None:
    folder = Path(launch.config.tokenizer.folder)
    files = await trio.to_thread.run_sync(TokenizerFiles.load, folder)
    encoder = Encoder.from_files(files)
    router = Router(vocabulary_of(files.tokenizer))
    ordinary, huge = trio.CapacityLimiter(ORDINARY_THREADS), trio.CapacityLimiter(1)

    async def encode_aside(
        request: Encode, asker: Epoch | None, lane: trio.CapacityLimiter
    ) -> None:
        # A later gateway may use the same ticket for another prompt.
        async with lane:
            if router.gateway != asker:
                return
            answer = await trio.to_thread.run_sync(encoder.answer, request, abandon_on_cancel=True)
        if router.gateway == asker:
            mailbox.send(Role.GATEWAY, answer)

    mailbox.send(Role.SUPERVISOR, Ready())
    async with trio.open_nursery() as nursery:
        async for burst in mailbox:
            budget_chars = INLINE_CHARS
            for message in burst:
                if isinstance(message, Detokenize):
                    mailbox.send(Role.GATEWAY, encoder.detokenize(message))
                elif not isinstance(message, Encode):
                    mailbox.send_all(router.receive(message))
                elif (chars := _size(message.prompt)) <= budget_chars:
                    budget_chars -= chars
                    mailbox.send(Role.GATEWAY, encoder.answer(message))
                else:
                    lane = huge if chars > HUGE_CHARS else ordinary
                    nursery.start_soon(encode_aside, message, router.gateway, lane)


def _size(prompt: str | bytes | Chat) -> int:
    if not isinstance(prompt, Chat):
        return len(prompt)
    return sum(
        MARKUP_CHARS + len(m.role) + len(m.content) + len(m.name or "") for m in prompt.messages
    )


TOKENIZER = Actor(Role.TOKENIZER, ToTokenizer, run)
