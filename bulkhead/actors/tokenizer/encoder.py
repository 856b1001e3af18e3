"""Prompts to tokens. Nothing here changes after start-up, so any thread may call it."""

from typing import Self

import attrs
from tokenizers import Tokenizer

from bulkhead.actors.tokenizer.files import TokenizerFiles
from bulkhead.actors.tokenizer.template import ChatTemplate
from bulkhead.messages.base import pack
from bulkhead.messages.requests import Encode, Encoded, EncodeRefused

NO_TEMPLATE = "this model has no chat template; use /v1/completions or /generate"


@attrs.frozen
class Encoder:
    _tokenizer: Tokenizer
    _template: ChatTemplate | None

    @classmethod
    def from_files(cls, files: TokenizerFiles) -> Self:
        template = ChatTemplate(files.template, files.special_tokens) if files.template else None
        return cls(files.tokenizer, template)

    def answer(self, request: Encode) -> Encoded | EncodeRefused:
        if isinstance(request.prompt, str):
            return self._encode(request.ticket, request.prompt, add_special_tokens=True)
        if self._template is None:
            return EncodeRefused(request.ticket, NO_TEMPLATE)
        try:
            text = self._template.render(request.prompt)
        except Exception as error:
            return _refusal(request.ticket, "the chat template rejected the messages", error)
        # A template writes its own start token.
        return self._encode(request.ticket, text, add_special_tokens=False)

    def _encode(self, ticket: int, text: str, add_special_tokens: bool) -> Encoded | EncodeRefused:
        try:
            # Unlike `encode`, this releases the GIL and skips the offsets.
            [encoding] = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except Exception as error:  # the library raises nothing narrower
            return _refusal(ticket, "the prompt cannot be tokenized", error)
        return Encoded(ticket, pack(encoding.ids))


def _refusal(ticket: int, what: str, error: Exception) -> EncodeRefused:
    # A lone surrogate in the reason would make the reply itself fail to encode.
    return EncodeRefused(ticket, f"{what}: {error}"[:500].encode(errors="replace").decode())
