"""A run of tokens, taken one by one and put together again."""

import itertools
from collections.abc import Callable

from msgspec.structs import replace

from bulkhead.messages.requests import Output, Share, ToolCallDelta


def fill_by_token(run: Output, fill: Callable[[Output], Output]) -> Output:
    """The run ends with the first token that `fill` finishes."""
    shares = []
    for count, token in enumerate(run.tokens, start=1):
        finish = run.finish if count == len(run.tokens) else None
        last = fill(replace(run, tokens=[token], finish=finish))
        shares.append(Share(last.text, last.reasoning, last.tool_calls))
        if last.finish is not None:
            break
    deltas = (delta for share in shares for delta in share.tool_calls)
    calls = itertools.groupby(deltas, key=lambda delta: delta.index)
    return replace(
        last,
        tokens=run.tokens[: len(shares)],
        text="".join(share.text for share in shares),
        reasoning="".join(share.reasoning for share in shares),
        tool_calls=tuple(_joined(*call) for _, call in calls),
        shares=tuple(shares),
    )


def _joined(first: ToolCallDelta, *others: ToolCallDelta) -> ToolCallDelta:
    return replace(first, arguments=first.arguments + "".join(each.arguments for each in others))
