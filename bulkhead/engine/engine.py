"""`bulkhead.Engine`: the Python API. It takes and returns what the HTTP routes do."""

import os
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, closing
from functools import partial
from http import HTTPStatus
from typing import Any, Self, TypeAlias

import msgspec
from tqdm import tqdm

from bulkhead.config.args import FLAGS, ServerArgs
from bulkhead.config.parse import from_keywords
from bulkhead.engine import calls, pooling
from bulkhead.engine.calls import Fields, Request, Requests
from bulkhead.engine.job import Job
from bulkhead.engine.runtime import SupervisorThread, engine_config
from bulkhead.gateway.api import lora
from bulkhead.gateway.api import updates as training
from bulkhead.gateway.api.admin import flush_cache
from bulkhead.gateway.api.pooling.scores import RerankBody, ScoreBody, parse_rerank, parse_score
from bulkhead.gateway.api.reply import Call
from bulkhead.gateway.http.body import convert
from bulkhead.gateway.http.errors import HttpError
from bulkhead.messages.config import Config, StartError

Prompts: TypeAlias = str | Iterable[str] | None
TokenIds: TypeAlias = Iterable[int] | Iterable[Iterable[int]] | None
Settings: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Conversation: TypeAlias = Sequence[Mapping[str, Any]]


class Engine:
    """A model, served to this program alone. Any thread may call its methods.

    Keywords are the flags of `bulkhead serve`, as in `Engine(path, page_size=64)`. A whole
    `ServerArgs` may stand in place of the path. A bad flag raises `ValueError`, and a model that
    cannot start raises `RuntimeError`.
    """

    def __init__(self, model_path: str | os.PathLike[str] | ServerArgs, **flags: object) -> None:
        self._supervisor = SupervisorThread(configure(model_path, flags))
        self._finalize = weakref.finalize(self, self._supervisor.close)
        try:
            self._supervisor.wait_ready()
        except BaseException:
            self.shutdown()
            raise
        self._models = self._supervisor.gateway.models

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends the actors and frees the device. It also happens when the program exits."""
        self._finalize()

    def generate(
        self,
        prompt: Prompts = None,
        sampling_params: Settings = None,
        input_ids: TokenIds = None,
        *,
        progress: bool = True,
        **fields: Any,
    ) -> Any:
        """Takes and returns what `/generate` does: a result, or a list for a batch or `n` above 1.

        With `stream=True` it returns an iterator over the route's events.

        A bad setting raises `ValueError` before any work. A single prompt that fails later raises
        `ValueError` if it is invalid, such as too long, and otherwise `RuntimeError`. In a batch,
        such a prompt is logged and has a `finish_reason` of type "abort", and the rest are served.
        """
        given = {"text": prompt, "input_ids": input_ids, "sampling_params": sampling_params}
        return self._run(calls.generation(fields | given, self._models), progress)

    async def async_generate(
        self,
        prompt: Prompts = None,
        sampling_params: Settings = None,
        input_ids: TokenIds = None,
        **fields: Any,
    ) -> Any:
        """`generate` for asyncio or trio. A stream is an asynchronous iterator."""
        given = {"text": prompt, "input_ids": input_ids, "sampling_params": sampling_params}
        return await self._run_async(calls.generation(fields | given, self._models))

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Settings = None,
        *,
        progress: bool = True,
        **fields: Any,
    ) -> Any:
        """Takes and returns what `/v1/chat/completions` does, or a list for several conversations.

        Errors are those of `generate`. A batch's failed conversation has the route's error body.
        """
        given = {"messages": messages, "sampling_params": sampling_params}
        return self._run(calls.conversations(fields | given, self._models), progress)

    async def async_chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: Settings = None,
        **fields: Any,
    ) -> Any:
        """`chat` for asyncio or trio. A stream is an asynchronous iterator."""
        given = {"messages": messages, "sampling_params": sampling_params}
        return await self._run_async(calls.conversations(fields | given, self._models))

    def as_completed(
        self,
        prompts: Iterable[str | Iterable[int] | Mapping[str, Any]],
        sampling_params: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Iterator[tuple[int, Any]]:
        """Yields each prompt's index and result as it finishes, and reads `prompts` only as needed.

        A prompt is a text, token ids, or a mapping with the fields of `generate` or of `chat`. One
        that is bad or fails gets a result as in a batch. Leaving the loop cancels the rest.
        """
        if isinstance(prompts, str | Mapping):
            raise ValueError("prompts: expected an iterable of prompts, not one prompt")
        if fields.get("stream"):
            raise ValueError("stream: as_completed yields whole results")
        shared = fields | {"sampling_params": sampling_params}
        return self._as_completed(calls.from_items(prompts, shared, self._models))

    def encode(
        self,
        prompt: Prompts = None,
        input_ids: TokenIds = None,
        *,
        progress: bool = True,
        **fields: Any,
    ) -> Any:
        """Takes and returns what `/encode` does: an embedding's result, or a list for a batch.

        A batch may be of any size. If one of its inputs is invalid, such as too long, it raises
        `ValueError`, and if one fails, `RuntimeError`.
        """
        given = {"text": prompt, "input_ids": input_ids}
        encoding, parts = pooling.Encoding.of(fields | given, self._models.config), {}
        total = sum(len(call.prompts) for call in encoding.calls)
        with (
            closing(iter(Job(self._supervisor, encoding.calls))) as updates,
            tqdm(
                desc="Encoding", total=total, unit="input", disable=not progress or total < 2
            ) as bar,
        ):
            for update in updates:
                parts[update.index] = encoding.read(update)
                bar.update(len(parts[update.index]))
        return encoding.join(parts)

    async def async_encode(
        self, prompt: Prompts = None, input_ids: TokenIds = None, **fields: Any
    ) -> Any:
        """`encode` for asyncio or trio."""
        given = {"text": prompt, "input_ids": input_ids}
        encoding = pooling.Encoding.of(fields | given, self._models.config)
        async with aclosing(aiter(Job(self._supervisor, encoding.calls))) as updates:
            return encoding.join({each.index: encoding.read(each) async for each in updates})

    def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> Any:
        """Takes and returns what `/v1/rerank` does. Errors are those of `encode`."""
        fields |= {"query": query, "documents": documents}
        return self._answer(pooling.scoring(parse_rerank, RerankBody, fields, self._models))

    def score(self, query: object, items: object, **fields: Any) -> Any:
        """Takes SGLang's fields of `/v1/score`, and returns a list of scores for each item."""
        fields |= {"query": query, "items": items}
        return self._answer(pooling.scoring(parse_score, ScoreBody, fields, self._models))["scores"]

    def abort_request(self, rid: str = "", abort_all: bool = False) -> None:
        """Ends the request or batch with this `rid`, or all. Each returns its output so far."""
        if not (rid or abort_all):
            raise ValueError("give a rid, or abort_all=True")
        self._supervisor.check_alive()
        abort = partial(self._supervisor.gateway.abort, None if abort_all else rid)
        self._supervisor.call_soon(abort)

    def flush_cache(self, timeout: float = 0) -> bool:
        """Empties the prefix cache. Returns False if requests were live for `timeout` seconds."""
        return self._supervisor.run(lambda actors: flush_cache(actors, timeout))

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], *, load_inplace: bool = False
    ) -> None:
        """Serves the PEFT adapter in a folder under this name. A bad one raises `ValueError`."""
        body = lora.LoadBody(lora_name, os.path.abspath(lora_path), load_inplace)
        self._administer(partial(lora.load, self._models, body))

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Requests that have begun still finish with it. An unknown name raises `ValueError`."""
        self._administer(partial(lora.unload, self._models, lora.UnloadBody(lora_name)))

    def _administer(self, change: Callable[[], Awaitable[object]]) -> None:
        try:
            self._supervisor.run(lambda _: change())
        except HttpError as error:
            mistaken = error.status < HTTPStatus.INTERNAL_SERVER_ERROR
            raise (ValueError if mistaken else RuntimeError)(str(error)) from None

    def status(self) -> dict[str, Any]:
        """The engine's state, its `actors` with their process ids, and the state of its weights."""
        self._supervisor.check_alive()
        status = self._supervisor.gateway.actors.ledger.status
        fields = "state", "actors", "weight_version", "paused", "released", "needs_update"
        return {name: msgspec.to_builtins(getattr(status, name)) for name in fields}

    def pause_generation(self, mode: str = "abort") -> None:
        """Stops running steps. "abort" ends the live requests, and "retract" keeps them."""
        self._control(training.PauseBody, mode=mode)

    def continue_generation(self) -> None:
        self._control(training.ContinueBody)

    def update_weights_from_disk(self, model_path: str | os.PathLike[str], **fields: Any) -> str:
        """Serves the weights in a folder, and returns their version.

        Like the methods below, it takes its route's fields. It raises `ValueError` for a bad one,
        and `RuntimeError` if the update fails.
        """
        return self._control(training.DiskBody, model_path=os.fspath(model_path), **fields)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        **fields: Any,
    ) -> None:
        """Joins a trainer's process group. It blocks until the trainer has joined too."""
        place = {"master_address": master_address, "master_port": master_port}
        self._control(
            training.JoinBody, **place, rank_offset=rank_offset, world_size=world_size, **fields
        )

    def destroy_weights_update_group(self, group_name: str = training.GROUP) -> None:
        self._control(training.LeaveBody, group_name=group_name)

    def begin_weight_update(self, **fields: Any) -> None:
        self._control(training.BeginBody, **fields)

    def update_weights_from_distributed(
        self,
        names: Iterable[str],
        dtypes: Iterable[object],
        shapes: Iterable[Iterable[int]],
        **fields: Any,
    ) -> None:
        """Blocks until the trainer has broadcast these tensors. They serve once the update ends."""
        tensors = {"names": [*names], "dtypes": [*map(str, dtypes)], "shapes": [*map(list, shapes)]}
        self._control(training.TensorsBody, **tensors, **fields)

    def end_weight_update(self, **fields: Any) -> str:
        """Serves the tensors that were received, and returns their version."""
        return self._control(training.EndBody, **fields)

    def release_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        """Frees all of the device's memory. Requests wait until it is resumed."""
        self._control(training.ReleaseBody, tags=[*(tags or ())])

    def resume_memory_occupation(self, tags: Iterable[str] | None = None) -> None:
        self._control(training.ResumeBody, tags=[*(tags or ())])

    def _control(self, shape: type[training.Body], **fields: Any) -> str:
        try:
            body = convert(fields, shape, unsupported={})
            command = body.command(self._models.config)
        except HttpError as error:
            raise ValueError(str(error)) from None
        if body.aborts:  # the ledger does not know of a job's backlog
            self.abort_request(abort_all=True)
        outcome = self._supervisor.run(lambda actors: training.control(actors, body, command))
        if not outcome.success:
            raise RuntimeError(outcome.message)
        return outcome.weight_version

    def _answer(self, call: Call) -> Any:
        (update,) = Job(self._supervisor, [call])
        return pooling.reply_of(update)

    def _run(self, requests: Requests, progress: bool) -> Any:
        job = Job(self._supervisor, requests.calls)
        if requests.is_streamed:
            return _stream(job, requests)
        total, hidden = len(requests.members), not (progress and requests.is_batch)
        updates = []
        with (
            closing(iter(job)) as finished,
            tqdm(desc="Generating", total=total, unit="prompt", disable=hidden) as bar,
        ):
            for update in finished:
                updates.append(update)
                bar.update()
        return requests.results(updates)

    async def _run_async(self, requests: Requests) -> Any:
        job = Job(self._supervisor, requests.calls)
        if requests.is_streamed:
            return _stream_async(job, requests)
        return requests.results([update async for update in job])

    def _as_completed(self, requests: Iterator[Request]) -> Iterator[tuple[int, Any]]:
        live: dict[int, Request] = {}

        def remembered() -> Iterator[Call | HttpError]:
            for index, request in enumerate(requests):
                live[index] = request
                yield request.call

        job = Job(self._supervisor, remembered(), self._supervisor.gateway.most_live)
        with closing(iter(job)) as updates:
            for update in updates:
                yield update.index, live.pop(update.index).result(update)


def _stream(job: Job, requests: Requests) -> Iterator[Fields]:
    with closing(iter(job)) as updates:
        for update in updates:
            yield from requests.events(update)


async def _stream_async(job: Job, requests: Requests) -> AsyncIterator[Fields]:
    async with aclosing(aiter(job)) as updates:
        async for update in updates:
            for event in requests.events(update):
                yield event


def configure(model: str | os.PathLike[str] | ServerArgs, flags: Mapping[str, object]) -> Config:
    """Checks and resolves `Engine`'s arguments. Raises `ValueError`."""
    if isinstance(model, ServerArgs):  # it was built by hand, so its fields are not yet checked
        given = {name: getattr(model, name) for name in FLAGS}
    else:
        given = {"model_path": os.fspath(model)}
    try:
        return engine_config(from_keywords({**given, **flags, "port": 0}))
    except StartError as error:
        raise ValueError(str(error)) from None
