"""`bulkhead chat`: a conversation with a running server, in the terminal.

Answers go to standard output and all else to standard error, so a pipe carries only the answers.
"""

import argparse
import base64
import importlib
import mimetypes
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import attrs
import msgspec
import trio

from bulkhead.bench.remote import Remote
from bulkhead.cli.connect import ADDRESS, connect
from bulkhead.cli.display import exit_on_broken_pipe, safe
from bulkhead.config import options
from bulkhead.config.options import command, value
from bulkhead.messages.config import StartError

SILENCE_S = 600.0
HINT = (
    "Ctrl-C stops an answer, /image FILE adds a picture to the next question, /clear forgets the "
    "conversation, and Ctrl-D leaves."
)
DIM, PLAIN = "\x1b[2m", "\x1b[0m"

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
"""Control characters but tab and newline, and bidirectional overrides. Prose needs the rest."""

# fmt: off
SAMPLING = [
    value("--max-tokens TOKENS", options.positive, None,
          "The limit on each answer. Default: the room that is left."),
    value("--temperature T", options.from_zero, None,
          "0 is greedy. This and the next four default to the server's."),
    value("--top-p P", options.above_zero, None, "Keep the likeliest tokens that add up to this."),
    value("--top-k N", options.natural, None, "Keep this many of the likeliest tokens."),
    value("--min-p P", options.from_zero, None, "Drop tokens below this share of the likeliest."),
    value("--repetition-penalty X", options.above_zero, None, "Above 1 discourages repeats."),
    value("--seed N", int, None, "Default: a new one for each answer."),
]
GROUPS = {
    "Server": ADDRESS,
    "Conversation": [
        value("--system TEXT", str, None, "The system message."),
        value("--extra-body JSON", options.json_object, "{}",
              "Fields to add to every request, such as chat_template_kwargs."),
    ],
    "Sampling": SAMPLING,
}
# fmt: on


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    finish_reason: str | None = None


class _Error(msgspec.Struct):
    message: str


class _Event(msgspec.Struct):
    choices: tuple[_Choice, ...] = ()
    error: _Error | None = None


@attrs.define
class _TextOutput:
    """Writes the model's text to one stream, with control characters escaped."""

    _stream: TextIO
    _dim: bool = False
    _in_line: bool = False

    def write(self, text: str) -> None:
        self._in_line = not text.endswith("\n")
        text = _CONTROLS.sub(lambda found: safe(found[0]), text)
        # Each piece is dimmed by itself, so that no way of ending leaves the terminal dim.
        text = DIM + text + PLAIN if self._dim else text
        try:
            print(text, end="", file=self._stream, flush=True)
        except BrokenPipeError:  # the HTTP client would take it for a broken connection
            exit_on_broken_pipe(self._stream)

    def end_line(self) -> None:
        if self._in_line:
            self.write("\n")


@attrs.define
class _Answer:
    """One answer, which is printed as it arrives."""

    text: str = ""
    finish_reason: str | None = None
    _content: _TextOutput = attrs.field(factory=lambda: _TextOutput(sys.stdout))
    _reasoning: _TextOutput = attrs.field(
        factory=lambda: _TextOutput(sys.stderr, dim=sys.stderr.isatty())
    )

    def on_event(self, data: bytes) -> None:
        if data.strip() == b"[DONE]":
            return
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise StartError(f"malformed event: {error}") from None
        if event.error is not None:
            raise StartError(event.error.message)
        for choice in event.choices:
            if thought := choice.delta.reasoning_content:
                self._reasoning.write(thought)
            if text := choice.delta.content:
                self.text += text
                self._reasoning.end_line()
                self._content.write(text)
            self.finish_reason = choice.finish_reason

    def close(self) -> None:
        self._reasoning.end_line()
        self._content.end_line()


@attrs.define
class _Conversation:
    _remote: Remote
    _fields: dict[str, Any]
    _opening: list[dict[str, str]]
    _turns: list[dict[str, Any]] = attrs.field(factory=list)
    _images: list[dict[str, Any]] = attrs.field(factory=list)
    """The parts that go before the next question."""

    def clear(self) -> None:
        self._turns.clear()
        self._images.clear()

    def attach(self, name: str) -> None:
        """Takes a URL, or a file, which is read here: the server reads no path."""
        if not re.match("https?://|data:", url := name):
            try:
                data = base64.b64encode(Path(name).expanduser().read_bytes()).decode()
            except (OSError, ValueError, RuntimeError) as error:
                raise StartError(f"/image: {error}") from None
            url = f"data:{mimetypes.guess_type(name)[0] or 'image/png'};base64,{data}"
        self._images.append({"type": "image_url", "image_url": {"url": url}})

    def ask(self, question: str) -> None:
        """An answer that is stopped is kept as far as it got. One that fails is forgotten."""
        images, self._images = self._images, []
        content = [*images, {"type": "text", "text": question}] if images else question
        asked, answer = {"role": "user", "content": content}, _Answer()
        body = {**self._fields, "messages": [*self._opening, *self._turns, asked], "stream": True}
        try:
            trio.run(self._remote.follow, "/v1/chat/completions", body, answer.on_event)
        except* KeyboardInterrupt:  # the connection has closed, which ends the server's work
            answer.finish_reason = "interrupt"
        finally:
            answer.close()
        match answer.finish_reason:
            case None:
                raise StartError("the answer ended early")
            case "interrupt":
                _note("[stopped]")
            case "length":
                _note("[out of tokens]")
        if answer.text:
            self._turns += [asked, {"role": "assistant", "content": answer.text}]


@command(GROUPS)
def chat(flags: argparse.Namespace) -> int:
    remote = connect(flags, SILENCE_S)
    model = trio.run(remote.first_model)
    names = [flag.names[0].removeprefix("--").replace("-", "_") for flag in SAMPLING]
    sampling = {name: given for name in names if (given := getattr(flags, name)) is not None}
    opening = [{"role": "system", "content": flags.system}] if flags.system else []
    conversation = _Conversation(remote, {"model": model, **sampling, **flags.extra_body}, opening)
    if interactive := sys.stdin.isatty():
        _note(f"{model} at {remote.client.url}. {HINT}")
    for line in _typed_lines() if interactive else sys.stdin:
        # Bytes that were not UTF-8 have become lone surrogates, which JSON cannot carry.
        question = line.rstrip().encode(errors="replace").decode()
        try:
            if question == "/clear":
                conversation.clear()
            elif question.startswith("/image "):
                conversation.attach(question.removeprefix("/image ").strip().strip("'\""))
            elif question:
                conversation.ask(question)
        except StartError as error:
            if not interactive:  # a script's later lines count on this answer
                raise
            _note(f"[{error}]")
    return 0


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and a history
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:  # drops the line, as a shell does
            _note("")
        except EOFError:
            _note("")
            return


def _note(text: str) -> None:
    print(safe(text), file=sys.stderr, flush=True)
