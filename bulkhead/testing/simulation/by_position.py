"""What a request may ask to be told of each position: its logprobs and its routed experts.

Here both are made of the KV at that position, so one that is lost, repeated or shifted shows.
"""

from bulkhead.messages.base import pack
from bulkhead.messages.requests import Logprobs
from bulkhead.messages.steps import SAMPLED, RowLogprobs
from bulkhead.testing.simulation.device import Pass
from bulkhead.testing.simulation.model import records


def logprobs_of(index: int, forward: Pass, run: list[int]) -> list[RowLogprobs]:
    """What the executor reports for the row at this index of a step, which has sampled `run`."""
    row, values, computed = forward.row, forward.key_values, forward.positions
    found = []
    if (wanted := row.admission.logprobs_from) is not None:
        first, end = max(wanted, computed.start + 1), min(computed.stop + 1, row.prompt_length)
        if first < end:
            scored = Logprobs(pack(row.tokens[first:end]), records(values[first - 1 : end - 1]))
            found.append(RowLogprobs(index, first, scored))
    if row.sampling.logprobs and computed.stop >= row.num_admitted:
        sampled_from = values[row.length - len(run) : row.length]
        found.append(RowLogprobs(index, SAMPLED, Logprobs(pack(run), records(sampled_from))))
    return found


def routed_experts_of(forward: Pass) -> bytes:
    """The records that no earlier step has reported, with those of any rejected drafts."""
    row, computed = forward.row, forward.positions
    if (first := row.sampling.routed_experts_from) is None or computed.stop < row.num_admitted:
        return b""
    if computed.stop > row.num_admitted:
        first = computed.start
    elif row.num_admitted > row.prompt_length:
        first = row.num_admitted - 1
    return records(forward.key_values[first:])
