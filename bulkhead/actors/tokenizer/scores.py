"""What the tokenizer adds to log probabilities: the bytes of each token."""

from collections.abc import Callable

from msgspec.structs import replace

from bulkhead.messages.base import unpack
from bulkhead.messages.requests import Output, Scores

_ENTRY_BYTES = 4


def spell_scores(output: Output, width: int, piece: Callable[[int], bytes]) -> Output:
    """Also drops the scores of tokens that a stop string has cut off."""

    def spelled(scores: Scores, end: int | None = None) -> Scores:
        token_ids = scores.token_ids[:end]
        return Scores(token_ids, scores.logprobs[:end], list(map(piece, unpack(token_ids))))

    kept_bytes = len(output.tokens) * width * _ENTRY_BYTES
    return replace(
        output,
        scores=output.scores and spelled(output.scores, kept_bytes),
        prompt_scores=output.prompt_scores and spelled(output.prompt_scores),
    )
