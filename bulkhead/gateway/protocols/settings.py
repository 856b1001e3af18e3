"""The settings that all generation routes share, and how they become a `Prompt`."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta

from bulkhead.gateway.bodies import Unsupported, join
from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.orders import FieldNames, Prompt
from bulkhead.messages.base import Packed, pack
from bulkhead.messages.config import ModelSpec
from bulkhead.messages.requests import Chat, Sampling, TextOptions

MAX_CHOICES = 128
MAX_PROMPTS = 2048
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_NAME_CHARACTERS = 256
MAX_TEMPERATURE = 1000.0
GREEDY_BELOW = 1e-5
"""A temperature or top-p under this leaves one token, and could overflow or vanish in float32."""

INT64_MAX = 2**63 - 1

Length: TypeAlias = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seed: TypeAlias = Annotated[int, Meta(ge=-INT64_MAX - 1, le=INT64_MAX)]
Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME_CHARACTERS)]
StopString: TypeAlias = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Source: TypeAlias = str | Chat | Packed

UNSUPPORTED: Unsupported = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "json_schema": ("",),
    "regex": ("",),
    "ebnf": ("",),
    "structural_tag": ("",),
    "stop_regex": ("", []),
    "lora_path": ("",),
    "custom_logit_processor": ("",),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
}


class Settings(msgspec.Struct, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=INT64_MAX)] = -1
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Seed | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOPS)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=MAX_STOP_TOKENS)] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    no_stop_trim: bool = False

    def prompt_from(
        self,
        model: ModelSpec,
        name: str,
        source: tuple[str, Source],
        length: tuple[str, int | None],
        default_length: int,
        path: str = "",
    ) -> Prompt:
        """`source` and `length` come with the names of their fields. `path` leads to these."""
        if not name.isprintable():  # it is written to logs
            raise HttpError.invalid("rid", "must be printable")
        check_token_ids(self.stop_token_ids, model, join(path, "stop_token_ids"))
        (source_field, content), (length_field, max_tokens) = source, length
        sampling = self._sampling(model, max_tokens or default_length)
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        text = TextOptions(tuple(filter(None, stops)), self.skip_special_tokens, self.no_stop_trim)
        asked = msgspec.msgpack.encode((content, sampling, text, self.n, self.seed))
        seed = secrets.randbits(63) if self.seed is None else self.seed
        return Prompt(
            name=name,
            source=content,
            sampling=msgspec.structs.replace(sampling, seed=seed),
            text=text,
            choices=self.n,
            fingerprint=hashlib.sha256(asked).hexdigest()[:32],
            clip=max_tokens is None,
            fields=FieldNames(source_field, join(path, length_field)),
        )

    def _sampling(self, model: ModelSpec, max_tokens: int) -> Sampling:
        ends = () if self.ignore_eos else model.end_token_ids
        stop_token_ids = tuple(sorted({*self.stop_token_ids, *ends}))
        if self.top_k == 1 or min(self.temperature, self.top_p) < GREEDY_BELOW:
            return Sampling(max_tokens, stop_token_ids=stop_token_ids)
        return Sampling(
            max_tokens,
            temperature=self.temperature,
            top_k=min(max(self.top_k, 0), model.vocab_size),
            top_p=self.top_p,
            min_p=self.min_p,
            stop_token_ids=stop_token_ids,
        )


def check_token_ids(ids: Sequence[int], model: ModelSpec, field: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < model.vocab_size:
        raise HttpError.invalid(field, f"token ids must be from 0 to {model.vocab_size - 1}")


def split_prompts(
    given: str | Sequence[str | int | list[int]], model: ModelSpec, field: str
) -> list[tuple[str, Source]]:
    """A text, a list of token ids, or a batch of these; each with the name of its field."""
    if isinstance(given, str):
        return [(field, given)]
    ids = [item for item in given if isinstance(item, int)]
    if len(ids) == len(given):
        return [(field, _packed(ids, model, field))]
    if len(given) > MAX_PROMPTS:
        raise HttpError.invalid(field, f"a batch has at most {MAX_PROMPTS} prompts")
    sources: list[tuple[str, Source]] = []
    for index, item in enumerate(given):
        place = f"{field}[{index}]"
        if isinstance(item, int):
            raise HttpError.invalid(place, "a batch holds texts or lists of token ids")
        sources.append((place, item if isinstance(item, str) else _packed(item, model, place)))
    return sources


def _packed(ids: list[int], model: ModelSpec, field: str) -> Packed:
    check_token_ids(ids, model, field)
    return pack(ids)
