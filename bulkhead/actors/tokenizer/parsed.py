"""A chat's output, split as it arrives.

`ParsedOutput` is a detokenizer that gives only the answer's text, so stop strings see nothing else.
The reasoning and the calls wait here for the next output. Like the text, they depend on the tokens
alone.
"""

from collections.abc import Sequence
from typing import Self

import attrs
from msgspec.structs import replace

from bulkhead.actors.tokenizer.detokenizers import Detokenizer, Vocabulary
from bulkhead.actors.tokenizer.parsers.base import Parser
from bulkhead.actors.tokenizer.parsers.families import open_parser
from bulkhead.actors.tokenizer.parsers.reply import Reply
from bulkhead.messages.requests import Finish, Output, Parsing


@attrs.define
class ParsedOutput:
    _detokenizer: Detokenizer
    _parser: Parser
    _reply: Reply
    _hidden: tuple[str, ...]
    """Special tokens that were kept for the parser, and that it may find out of place."""
    _reasoning_tokens: int = 0

    @classmethod
    def open(
        cls, vocabulary: Vocabulary, prompt: Sequence[int], parsing: Parsing, skip_special: bool
    ) -> Self:
        reply, kept = Reply(parsing), parsing.special_markers
        parser = open_parser(parsing, reply)
        parser.feed("")  # learns whether it begins in the reasoning
        hidden = tuple(vocabulary.piece(token).decode() for token in kept if skip_special)
        return cls(vocabulary.open(prompt, skip_special, kept), parser, reply, hidden)

    def push(self, token: int) -> str:
        was_thinking = self._reply.thinking
        self._parser.feed(self._detokenizer.push(token))
        self._reasoning_tokens += was_thinking or self._reply.thinking
        return self._plain(self._reply.take_text())

    def unsettled(self, limit: int) -> str:
        return ""

    def flush(self) -> str:
        self._parser.feed(self._detokenizer.flush())
        self._parser.close()
        return self._plain(self._reply.take_text())

    def forget(self) -> None:
        """Drops what an earlier attempt has already sent."""
        self._reply.take_reasoning()
        self._reply.take_deltas()

    def fill(self, output: Output) -> Output:
        """Adds what the output's tokens held besides text."""
        reply, finish = self._reply, output.finish
        if finish is not None and finish.reason == "stop" and reply.calls:
            if reply.last_call == "open":
                finish = Finish("length")
            else:
                reply.end_call()
                finish = Finish("tool_calls", finish.matched)
        return replace(
            output,
            finish=finish,
            reasoning=self._plain(reply.take_reasoning()),
            reasoning_tokens=self._reasoning_tokens,
            tool_calls=reply.take_deltas(),
        )

    def _plain(self, text: str) -> str:
        for marker in self._hidden:
            text = text.replace(marker, "")
        return text
