"""A chat's reply in one shape, whether it was streamed or whole."""

import json
from dataclasses import dataclass, field

from tests.server.agents import HELLO

CHAT = "/v1/chat/completions"


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    """The name and the arguments of each."""
    scored: list = field(default_factory=list)
    """The bytes of each token that has a log probability."""
    finish: str | None = None
    usage: tuple = ()
    logprobs: list = field(default_factory=list, compare=False)
    """Their last digits depend on the batch."""

    def take(self, event):
        """An event of a stream, or a whole reply."""
        assert "error" not in event, event
        if usage := event.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in event["choices"]:
            message = choice.get("delta") or choice["message"]
            self.content += message.get("content") or ""
            self.reasoning += message.get("reasoning_content") or ""
            for call in message.get("tool_calls") or ():
                if name := call["function"].get("name"):
                    self.calls.append([name, ""])
                self.calls[call["index"]][1] += call["function"]["arguments"]
            for entry in (choice["logprobs"] or {}).get("content", ()):
                self.scored.append(entry["bytes"])
                self.logprobs.append(entry["logprob"])
            self.finish = choice["finish_reason"]
        return self


def events_of(answer):
    for line in answer.content.decode().split("\n"):
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def whole(server, **fields):
    answer = server.post(CHAT, **{"messages": HELLO, "seed": 1, **fields})
    assert answer.status_code == 200, answer.text
    return Reply().take(answer.json())


def in_both_modes(server, **fields):
    """The reply, on which they must agree."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    answer = server.post(CHAT, **{"messages": HELLO, "seed": 1, **fields, **options})
    streamed = Reply()
    for event in events_of(answer):
        streamed.take(event)
    assert streamed == whole(server, **fields)
    return streamed
