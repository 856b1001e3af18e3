"""Chat templates. They come with the checkpoint, so they run in a sandbox.

Templates are written against transformers, and may use whatever it offers them.
"""

import json
import time
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bulkhead.messages.config import StartError
from bulkhead.messages.requests import Chat, ChatMessage


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(special_tokens, raise_exception=_reject, strftime_now=_now)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartError(
                f"the chat template does not compile: line {error.lineno}: {error.message}"
            ) from None
        except SyntaxError as error:  # Jinja leaves a stray `break` for Python to find
            raise StartError(f"the chat template does not compile: {error.msg}") from None

    def render(self, chat: Chat) -> str:
        """The prompt for the assistant's next turn. A template can raise anything."""
        return self._template.render(
            messages=[_fields(message) for message in chat.messages],
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )


def _fields(message: ChatMessage) -> dict[str, str]:
    fields = {"role": message.role, "content": message.content}
    return fields if message.name is None else {**fields, "name": message.name}


class _GenerationTag(Extension):
    """`{% generation %}` marks what training takes a loss on. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> Node:
        opening = parser.stream.expect("name:generation")
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return Scope(body, lineno=opening.lineno)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(format: str) -> str:
    return time.strftime(format)
