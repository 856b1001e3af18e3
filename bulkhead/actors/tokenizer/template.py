"""Chat templates. They come with the checkpoint, so they run in a sandbox.

Templates are written against transformers, and may use whatever it offers them.
"""

import json
import time
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bulkhead.actors.tokenizer.refusal import Blame, Refusal
from bulkhead.messages.config import StartError
from bulkhead.messages.requests import Chat, ChatMessage, Tool, ToolCall

_CUT_HERE = "\ue000cut\ue000"
"""Ends a message that is to be continued, so that whatever the template adds can be dropped."""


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
        """The prompt for the assistant's turn. Raises `Refusal`."""
        messages = [_message(message) for message in chat.messages]
        if chat.continue_final_message and messages:
            messages[-1]["content"] += _CUT_HERE
        ours = {
            "messages": messages,
            "tools": [_tool(tool) for tool in chat.tools] or None,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        variables = {"documents": None} | self._client_variables(chat, reserved=ours) | ours
        try:
            text = self._template.render(variables)
        except Exception as error:  # a template can raise anything
            raise Refusal(f"the chat template rejected the messages: {error}") from None
        if not chat.continue_final_message:
            return text
        text, cut, _ = text.rpartition(_CUT_HERE)
        if not cut:
            raise Refusal("the chat template drops the final message, so it cannot be continued")
        return text

    def _client_variables(self, chat: Chat, reserved: Collection[str]) -> dict[str, Any]:
        """Plain JSON values, which give a template nothing new to call."""
        variables = _load(chat.template_kwargs, "template variables", "template_kwargs")
        if not isinstance(variables, dict):
            raise Refusal("template variables must be a JSON object", "template_kwargs")
        for name in variables:
            if name in reserved or name in self._template.globals:
                raise Refusal(f"the server sets the template variable {name}", "template_kwargs")
        return variables


def _load(text: bytes | str, what: str, blame: Blame) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"cannot read {what}: {error}", blame) from None


def _present(**fields: object) -> dict[str, Any]:
    """Templates ask whether a key is there, not whether it is null."""
    return {key: value for key, value in fields.items() if value is not None}


def _message(message: ChatMessage) -> dict[str, Any]:
    return _present(
        role=message.role,
        content=message.content,
        name=message.name,
        reasoning_content=message.reasoning,
        thinking=message.reasoning,  # gpt-oss's name for it
        tool_calls=[_call(call) for call in message.tool_calls] or None,
        tool_call_id=message.tool_call_id,
    )


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = _load(call.arguments or "{}", f"the arguments of a call to {call.name}", "prompt")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool(tool: Tool) -> dict[str, Any]:
    schema = tool.parameters and _load(tool.parameters, f"the parameters of {tool.name}", "tools")
    function = _present(name=tool.name, description=tool.description or "", parameters=schema)
    return {"type": "function", "function": function}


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
