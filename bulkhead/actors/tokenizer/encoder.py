"""Prompts to tokens. Nothing here changes after start-up, so any thread may call it."""

from typing import Self

import attrs
from msgspec.structs import replace
from tokenizers import Tokenizer

from bulkhead.actors.tokenizer.chats import check_tools, plan_parsing
from bulkhead.actors.tokenizer.detokenizers import Vocabulary, vocabulary_of
from bulkhead.actors.tokenizer.files import TokenizerFiles
from bulkhead.actors.tokenizer.grammar.compose import compose_grammar
from bulkhead.actors.tokenizer.refusal import Refusal
from bulkhead.actors.tokenizer.template import ChatTemplate
from bulkhead.messages.base import Packed, pack, unpack
from bulkhead.messages.config import TokenizerConfig
from bulkhead.messages.requests import (
    Chat,
    Detokenize,
    Detokenized,
    Encode,
    Encoded,
    EncodeRefused,
    Parsing,
)

NO_TEMPLATE = "this model has no chat template; use /v1/completions or /generate"


@attrs.frozen
class Encoder:
    _config: TokenizerConfig
    _tokenizer: Tokenizer
    _vocabulary: Vocabulary
    _template: ChatTemplate | None
    _tool_template: ChatTemplate | None
    _added_tokens: dict[str, int]
    _special_tokens: dict[str, int]

    @classmethod
    def from_files(cls, files: TokenizerFiles, config: TokenizerConfig) -> Self:
        def compiled(own: str | None) -> ChatTemplate | None:
            source = config.chat_template or own
            return ChatTemplate(source, files.special_tokens) if source else None

        template = compiled(files.template)
        added = files.tokenizer.get_added_tokens_decoder().items()
        return cls(
            config,
            files.tokenizer,
            vocabulary_of(files.tokenizer),
            template,
            compiled(files.tool_template) if files.tool_template else template,
            {token.content: number for number, token in added},
            {token.content: number for number, token in added if token.special},
        )

    def answer(self, request: Encode) -> Encoded | EncodeRefused:
        """The grammar, if there is one, has yet to be checked."""
        try:
            parsing = None
            if request.tokens is not None:
                tokens = request.tokens
            elif isinstance(request.prompt, str):
                tokens = self._encode(request.prompt, request.add_special_tokens)
            else:
                tokens, parsing = self._encode_chat(request.prompt)
            grammar = compose_grammar(request, parsing or Parsing(), self._added_tokens)
        except Refusal as refusal:
            return refusal.answer(request.ticket)
        ids = unpack(tokens)
        pieces = list(map(self._vocabulary.piece, ids)) if len(ids) <= request.spell_up_to else []
        return Encoded(request.ticket, tokens, grammar, parsing, pieces)

    def detokenize(self, request: Detokenize) -> Detokenized:
        # Unlike `decode`, this releases the GIL.
        [text] = self._tokenizer.decode_batch(
            [unpack(request.tokens).tolist()], skip_special_tokens=request.skip_special_tokens
        )
        return Detokenized(request.ticket, text)

    def _encode_chat(self, chat: Chat) -> tuple[Packed, Parsing | None]:
        if chat.tool_choice == "none":
            chat = replace(chat, tools=())
        template = self._tool_template if chat.tools else self._template
        if template is None:
            raise Refusal(NO_TEMPLATE)
        check_tools(chat, self._config, template.shows_tools)
        text = template.render(chat)
        # A template writes its own start token.
        tokens = self._encode(text, add_special_tokens=False)
        return tokens, plan_parsing(chat, text, self._config, self._special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> Packed:
        try:
            # Unlike `encode`, this releases the GIL and skips the offsets.
            [encoding] = self._tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except Exception as error:  # the library raises nothing narrower
            raise Refusal(f"the prompt cannot be tokenized: {error}") from None
        return pack(encoding.ids)
