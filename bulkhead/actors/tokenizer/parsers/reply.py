"""What the parsers have found, until it is taken to be sent."""

from typing import Literal

import attrs

from bulkhead.messages.requests import Parsing, ToolCallDelta


@attrs.define
class Reply:
    _parsing: Parsing
    thinking: bool = False
    calls: int = 0
    last_call: Literal["named", "open", "whole"] | None = None
    _text: str = ""
    _reasoning: str = ""
    _deltas: list[ToolCallDelta] = attrs.field(factory=list)

    def say(self, text: str) -> None:
        self._text += text

    def think(self, text: str) -> None:
        if self._parsing.separate_reasoning:
            self._reasoning += text
        else:
            self.say(text)

    def begin_call(self, name: str) -> None:
        self.calls += 1
        self.last_call = "named"
        self._deltas.append(ToolCallDelta(self.calls - 1, name))

    def add_arguments(self, text: str) -> None:
        if text:
            self.last_call = "open"
            last = self._deltas.pop() if self._deltas else ToolCallDelta(self.calls - 1)
            self._deltas.append(ToolCallDelta(last.index, last.name, last.arguments + text))

    def end_call(self) -> None:
        if self.last_call == "named":
            self.add_arguments("{}")
        self.last_call = "whole"

    def take_text(self) -> str:
        text, self._text = self._text, ""
        return text

    def take_reasoning(self) -> str:
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def take_deltas(self) -> tuple[ToolCallDelta, ...]:
        deltas, self._deltas = self._deltas, []
        return tuple(d for d in deltas if self._parsing.parallel_calls or d.index == 0)
