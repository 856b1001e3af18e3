"""Prompts to tokens. Nothing here changes after start-up, so any thread may call it."""

from typing import Self

import attrs
from tokenizers import Tokenizer

from bulkhead.actors.tokenizer.files import TokenizerFiles
from bulkhead.actors.tokenizer.refusal import Refusal
from bulkhead.actors.tokenizer.template import ChatTemplate
from bulkhead.messages.base import Packed, pack, unpack
from bulkhead.messages.requests import Detokenize, Detokenized, Encode, Encoded, EncodeRefused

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
        try:
            return Encoded(request.ticket, self._tokens(request))
        except Refusal as refusal:
            return refusal.answer(request.ticket)

    def detokenize(self, request: Detokenize) -> Detokenized:
        # Unlike `decode`, this releases the GIL.
        [text] = self._tokenizer.decode_batch(
            [unpack(request.tokens).tolist()], skip_special_tokens=request.skip_special_tokens
        )
        return Detokenized(request.ticket, text)

    def _tokens(self, request: Encode) -> Packed:
        if isinstance(request.prompt, bytes):
            return request.prompt
        if isinstance(request.prompt, str):
            return self._encode(request.prompt, request.add_special_tokens)
        if self._template is None:
            raise Refusal(NO_TEMPLATE)
        # A template writes its own start token.
        return self._encode(self._template.render(request.prompt), add_special_tokens=False)

    def _encode(self, text: str, add_special_tokens: bool) -> Packed:
        try:
            # Unlike `encode`, this releases the GIL and skips the offsets.
            [encoding] = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except Exception as error:  # the library raises nothing narrower
            raise Refusal(f"the prompt cannot be tokenized: {error}") from None
        return pack(encoding.ids)
