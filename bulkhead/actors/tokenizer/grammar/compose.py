"""One grammar for a whole output: free reasoning, and then the answer or the calls."""

import json
import re
from collections.abc import Mapping

import msgspec
from llguidance import LLMatcher

from bulkhead.actors.grammars import GrammarError
from bulkhead.actors.tokenizer.grammar.gbnf import gbnf_to_lark, is_gbnf
from bulkhead.actors.tokenizer.grammar.lark import ANSWER, Lark, Schema, check_size
from bulkhead.actors.tokenizer.parsers import harmony, think
from bulkhead.actors.tokenizer.parsers.base import Calls
from bulkhead.actors.tokenizer.parsers.families import answer_parser, uses_think
from bulkhead.actors.tokenizer.refusal import Refusal
from bulkhead.messages.requests import Chat, Constraint, Encode, Parsing, Tool

_SAMPLING_OPTION = re.compile(
    r"^[ \t]*+[\w?!.-]++[ \t]*+\[[^\]\n]*?\b(stop|max_tokens|temperature)\s*=", re.MULTILINE
)
"""Options of a Lark rule that a mask cannot honour."""


def grammar_refusal(request: Encode, error: GrammarError) -> Refusal:
    forced = isinstance(request.prompt, Chat) and request.prompt.tool_choice == "required"
    if forced or request.constraint is None:
        return Refusal(f"the tools' parameters cannot be enforced: {error}", "tools")
    return Refusal(f"the {request.constraint.kind} cannot be enforced: {error}", "constraint")


def compose_grammar(request: Encode, parsing: Parsing, tokens: Mapping[str, int]) -> str:
    """Nothing if the output is free. The result has yet to be checked. Raises `Refusal`."""
    lark, constraint = Lark(tokens), request.constraint
    try:
        if constraint is not None and _spells_out_reasoning(constraint):
            parsing = msgspec.structs.replace(parsing, reasoning="over")
        chat = request.prompt if isinstance(request.prompt, Chat) and parsing.tools else None
        if not (body := _write_body(lark, chat, constraint, parsing)):
            return ""
        reasoning = _write_reasoning(lark, parsing)
        return lark.finish(f"{reasoning} ({body})" if reasoning else body)
    except GrammarError as error:
        raise grammar_refusal(request, error) from None
    except RecursionError:
        raise grammar_refusal(request, GrammarError("it is nested too deeply")) from None


def _spells_out_reasoning(constraint: Constraint) -> bool:
    source = "" if constraint.kind == "json_schema" else constraint.source.replace("\\", "")
    return think.CLOSE in source or harmony.CHANNEL in source


def _write_reasoning(lark: Lark, parsing: Parsing) -> str:
    if parsing.reasoning == "over":
        return ""
    if answer_parser(parsing) is harmony.Harmony:
        return harmony.Harmony.write_reasoning(lark, parsing)
    return think.Think.write_reasoning(lark, parsing) if uses_think(parsing) else ""


def _write_body(
    lark: Lark, chat: Chat | None, constraint: Constraint | None, parsing: Parsing
) -> str:
    """`chat` is given if the model may call its tools."""
    syntax = answer_parser(parsing)
    is_pattern = constraint is not None and constraint.kind != "json_schema"
    if chat is not None and chat.tool_choice == "required":
        if is_pattern:
            raise GrammarError("a required call cannot also follow a regex or an EBNF grammar")
        tools = {t.name: _parameters(t) for t in chat.tools if chat.forced_tool in (None, t.name)}
        return syntax.write_calls(lark, Calls(tools, parsing.parallel_calls, after_text=False))
    if constraint is not None:
        answer = syntax.write_answer(lark, parsing, _write_constraint(lark, constraint))
        if chat is None or is_pattern:
            return answer
    elif chat is None or not any(tool.strict for tool in chat.tools):
        return ""
    tools = {
        # Without the names of the parameters, a pythonic call could have none.
        tool.name: _parameters(tool)
        if tool.strict or parsing.tool_call_parser == "pythonic"
        else {"type": "object"}
        for tool in chat.tools
    }
    calls = Calls(tools, parsing.parallel_calls, after_text=constraint is None)
    if constraint is None:
        answer = syntax.write_answer(lark, parsing, syntax.write_text(lark, calls))
    return f"{answer} | {syntax.write_calls(lark, calls)}"


def _write_constraint(lark: Lark, constraint: Constraint) -> str:
    source = constraint.source
    check_size(len(source))
    if constraint.kind == "json_schema":
        return lark.json(_schema(source), ANSWER)
    if constraint.kind == "regex":
        [grammar] = json.loads(LLMatcher.grammar_from_regex(source))["grammars"]
        return lark.lark(grammar["lark_grammar"], ANSWER)
    if is_gbnf(source):
        return lark.lark(gbnf_to_lark(source), ANSWER)
    if option := _SAMPLING_OPTION.search(source):
        raise GrammarError(f"the rule option {option[1]} is not supported")
    return lark.lark(source, ANSWER)


def _parameters(tool: Tool) -> Schema:
    if tool.parameters is None:
        return {"type": "object", "additionalProperties": False}
    check_size(len(tool.parameters))
    schema = {"type": "object"} | _schema(tool.parameters)
    if schema["type"] != "object":
        raise GrammarError(f"{tool.name}: the type must be object")
    return schema


def _schema(source: str | bytes) -> Schema:
    try:
        schema = msgspec.json.decode(source)
    except (msgspec.DecodeError, ValueError) as error:
        raise GrammarError(str(error)) from None
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise GrammarError("a schema must be a JSON object")
    return schema
