"""llguidance, set up alike for the tokenizer, which checks grammars, and the executor."""

from pathlib import Path

from llguidance import LLMatcher, LLTokenizer

from bulkhead.actors.tokenizer.files import read_text
from bulkhead.messages.config import Config, StartError

COMPILE_DEADLINE_S = 10.0


class GrammarError(Exception):
    """The text is for the client."""


def load_vocabulary(config: Config) -> LLTokenizer:
    """Takes up to a second. Raises `GrammarError` for a tokenizer that llguidance cannot read."""
    try:
        return LLTokenizer(
            read_text(Path(config.tokenizer.folder, "tokenizer.json")),
            n_vocab=config.model.vocab_size,
            eos_token=list(config.model.end_token_ids),
        )
    except (StartError, ValueError) as error:
        raise GrammarError(f"this model's tokenizer does not support grammars: {error}") from None


def compile_grammar(vocabulary: LLTokenizer, grammar: str, output: list[int]) -> LLMatcher:
    """A matcher that has read `output` and can go on. The GIL is released for most of the work."""
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    matcher.consume_tokens(output)
    matcher.compute_bitmask()  # some grammars fail only here
    if matcher.is_error():
        raise GrammarError(error_of(matcher))
    return matcher


def error_of(matcher: LLMatcher) -> str:
    """The other lines quote the grammar, or dump the parser's state."""
    first, *others = matcher.get_error().split("\n")
    if first.startswith("NoExtension"):
        return "no text can satisfy it"
    causes = [line.removeprefix("error: ") for line in others if line.startswith("error: ")]
    return " ".join(line[:200] for line in (first, *causes[:1]))
