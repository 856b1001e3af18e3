"""How a request chooses a LoRA adapter on any route, and the routes that load and unload them.

Names are resolved apart from the rest of a body, since they may change while its request lives.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, TypeAlias

import attrs
import msgspec
from msgspec.structs import replace

from bulkhead.gateway.api.common.settings import MAX_PROMPTS
from bulkhead.gateway.api.reply import Call
from bulkhead.gateway.core.models import ServedModels, base_names
from bulkhead.gateway.http import body as bodies
from bulkhead.gateway.http.auth import Access
from bulkhead.gateway.http.errors import HttpError
from bulkhead.gateway.http.exchange import HttpExchange
from bulkhead.gateway.http.router import TEXT, Route
from bulkhead.messages.config import Config
from bulkhead.messages.lora import Adapter, BadAdapter

Parse: TypeAlias = Callable[[bodies.Fields, Config, str], Call]

RESOLVED = "lora_id"
"""The field for what the names resolved to. As in SGLang, only the server may set it."""


class _Names(msgspec.Struct):
    model: str = ""
    lora_path: str | Annotated[list[str | None], msgspec.Meta(max_length=MAX_PROMPTS)] = ""


class _Resolved(msgspec.Struct):
    model: str
    """The name that the reply carries."""
    adapters: Adapter | list[Adapter | None] | None


def resolve_names(
    fields: bodies.Fields,
    models: ServedModels,
    remember: Callable[[Callable[[], bytes]], bytes] = lambda find: find(),
) -> bodies.Fields:
    """Returns the fields for `parse_resolved`. A server without adapters takes any `model`."""
    if models.config.lora is None:
        return fields
    names = bodies.convert(fields, _Names, unsupported={RESOLVED: ("",)})
    resolved = remember(lambda: msgspec.json.encode(_resolve(names, models)))
    return fields | {"lora_path": None, RESOLVED: resolved.decode()}


def parse_resolved(parse: Parse, fields: bodies.Fields, config: Config, default_id: str) -> Call:
    if config.lora is None:
        return parse(fields, config, default_id)
    resolved = msgspec.json.decode(str(fields[RESOLVED]), type=_Resolved)
    config = replace(config, gateway=replace(config.gateway, model_name=resolved.model))
    call = parse(fields | {RESOLVED: None}, config, default_id)
    count, given = len(call.prompts), resolved.adapters
    if len(adapters := given if isinstance(given, list) else [given] * count) != count:
        raise HttpError.invalid("lora_path", f"has {len(adapters)} entries for {count} prompts")
    pairs = zip(call.prompts, adapters, strict=True)
    return attrs.evolve(call, prompts=[prompt.with_adapter(each) for prompt, each in pairs])


def parse_call(parse: Parse, fields: bodies.Fields, models: ServedModels) -> Call:
    """Both steps, for a caller that keeps no journal."""
    return parse_resolved(parse, resolve_names(fields, models), models.config, "")


def _resolve(names: _Names, models: ServedModels) -> _Resolved:
    adapters, gateway, given = models.adapters, models.config.gateway, names.lora_path
    name = names.model
    if name in base_names(gateway):
        name = ""
    elif name not in adapters:
        name = name.partition(":")[2] or name  # BASE:ADAPTER, with any name for the base
        if name not in adapters:
            raise _unknown("model", names.model)

    def named_by(path: str) -> str:
        by_folder = (name for name, adapter in adapters.items() if adapter.source == path)
        if (found := path if path in adapters else next(by_folder, None)) is None:
            raise _unknown("lora_path", path)
        return found

    if name and given and (isinstance(given, list) or named_by(given) != name):
        raise HttpError.invalid("lora_path", "differs from the adapter that `model` names")
    if isinstance(given, list) and given:
        return _Resolved(gateway.model_name, [adapters[named_by(p)] if p else None for p in given])
    if isinstance(given, str) and given:
        name = named_by(given)
    return _Resolved(name or gateway.model_name, adapters.get(name))


def _unknown(field: str, name: str) -> HttpError:
    reason = f"there is no model or adapter {name[:200]!r}; /v1/models lists them"
    return HttpError(404, f"{field}: {reason}", field)


class UnloadBody(msgspec.Struct):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False
    """Replaces an adapter of the same name."""


class LoraUpdate(msgspec.Struct, kw_only=True):
    success: bool = True
    error_message: str = ""
    loaded_adapters: dict[str, str]
    """Each adapter's folder, by its name."""


async def load(models: ServedModels, body: LoadBody) -> LoraUpdate:
    with _as_http_errors(f"cannot load the adapter {body.lora_name[:200]!r}"):
        await models.load(body.lora_name, body.lora_path, replace=body.load_inplace)
    return _update(models)


async def unload(models: ServedModels, body: UnloadBody) -> LoraUpdate:
    with _as_http_errors(f"cannot unload the adapter {body.lora_name[:200]!r}"):
        try:
            models.unload(body.lora_name)
        except KeyError:
            raise _unknown("lora_name", body.lora_name) from None
    return _update(models)


def _update(models: ServedModels) -> LoraUpdate:
    return LoraUpdate(loaded_adapters={name: each.source for name, each in models.adapters.items()})


@contextmanager
def _as_http_errors(what: str) -> Iterator[None]:
    try:
        yield
    except (BadAdapter, OSError) as error:
        raise HttpError(400 if isinstance(error, BadAdapter) else 500, f"{what}: {error}") from None


@attrs.frozen
class LoraRoutes:
    """SGLang's routes answer with JSON, and vLLM's, under /v1, with a line of text."""

    _models: ServedModels

    # fmt: off
    def routes(self) -> list[Route]:
        loads = partial(Route, handler=self._load, summary="Load a LoRA adapter from a folder",
                        access=Access.CONTROL, body=LoadBody)
        unloads = partial(Route, handler=self._unload, summary="Unload a LoRA adapter",
                          access=Access.CONTROL, body=UnloadBody)
        return [
            loads("POST /load_lora_adapter", reply=LoraUpdate),
            unloads("POST /unload_lora_adapter", reply=LoraUpdate),
            loads("POST /v1/load_lora_adapter", reply=str, media=TEXT),
            unloads("POST /v1/unload_lora_adapter", reply=str, media=TEXT),
        ]
    # fmt: on

    async def _load(self, exchange: HttpExchange) -> None:
        body = bodies.read(exchange.body, LoadBody)
        _respond(exchange, await load(self._models, body), f"'{body.lora_name}' added")

    async def _unload(self, exchange: HttpExchange) -> None:
        body = bodies.read(exchange.body, UnloadBody)
        _respond(exchange, await unload(self._models, body), f"'{body.lora_name}' removed")


def _respond(exchange: HttpExchange, update: LoraUpdate, outcome: str) -> None:
    if exchange.path.startswith("/v1/"):
        exchange.respond_as(TEXT, f"Success: LoRA adapter {outcome} successfully.".encode())
    else:
        exchange.respond(update)
