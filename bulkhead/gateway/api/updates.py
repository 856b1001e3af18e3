"""The routes for a trainer, with SGLang's names and bodies. `Engine` takes the same bodies."""

import os
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

import attrs
import msgspec
from msgspec import Meta

from bulkhead.gateway.core.actor_client import SUPERVISOR, ActorClient
from bulkhead.gateway.core.request import Failure
from bulkhead.gateway.http import body as bodies
from bulkhead.gateway.http.auth import Access
from bulkhead.gateway.http.errors import HttpError
from bulkhead.gateway.http.exchange import HttpExchange
from bulkhead.gateway.http.router import Route
from bulkhead.messages import updates
from bulkhead.messages.config import Config
from bulkhead.messages.updates import TENSOR_TYPES, Command, Control, Controlled

Label: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]
Size: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Tags: TypeAlias = list[Literal["weights", "kv_cache", "cuda_graph"]]
GROUP = "weight_update_group"


class Body(msgspec.Struct, kw_only=True):
    """A route's body, which knows the supervisor's command for it."""

    @property
    def aborts(self) -> bool:
        """Whether every live request is ended first."""
        return False

    def command(self, config: Config) -> Command:
        """Raises `HttpError`."""
        raise NotImplementedError


class PauseBody(Body):
    mode: Literal["abort", "retract", "in_place", "keep"] = "abort"

    @property
    def aborts(self) -> bool:
        return self.mode == "abort"

    def command(self, config: Config) -> Command:
        return updates.Pause()


class ContinueBody(Body):
    def command(self, config: Config) -> Command:
        return updates.Continue()


class DiskBody(Body):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: Label | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False

    @property
    def aborts(self) -> bool:
        return self.abort_all_requests

    def command(self, config: Config) -> Command:
        _check_generates(config)
        folder = os.path.abspath(self.model_path)
        return updates.UpdateFromDisk(folder, self.weight_version, self.keep_pause)


class VersionBody(Body):
    new_version: Label
    abort_all_requests: bool = True

    @property
    def aborts(self) -> bool:
        return self.abort_all_requests

    def command(self, config: Config) -> Command:
        return updates.Relabel(self.new_version)


class JoinBody(Body):
    master_address: Label
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, lt=2**31)]
    world_size: Size
    group_name: Label = GROUP
    backend: Literal["gloo", "nccl"] | None = None

    def command(self, config: Config) -> Command:
        on_gpu, layout = config.executor.device == "cuda", config.parallelism
        if self.backend == "nccl" and not on_gpu:
            raise HttpError.invalid("backend", "must be gloo, since the server runs on a CPU")
        if self.world_size < self.rank_offset + (ranks := layout.replicas * layout.ranks):
            raise HttpError.invalid("world_size", f"must cover rank_offset and {ranks} more ranks")
        place = self.master_address, self.master_port, self.rank_offset, self.world_size
        return updates.JoinGroup(
            self.group_name, *place, self.backend or ("nccl" if on_gpu else "gloo")
        )


class LeaveBody(Body):
    group_name: Label = GROUP

    def command(self, config: Config) -> Command:
        return updates.LeaveGroup(self.group_name)


class BeginBody(Body):
    selector: Literal["target", "draft", "all"] = "all"

    def command(self, config: Config) -> Command:
        _check_generates(config)
        if self.selector == "draft":
            raise HttpError.invalid("selector", "a drafter's weights cannot be updated")
        return updates.BeginUpdate()


class TensorsBody(Body):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[Size]]
    group_name: Label = GROUP
    weight_version: Label | None = None
    abort_all_requests: bool = False
    load_format: str | None = None

    @property
    def aborts(self) -> bool:
        return self.abort_all_requests

    def command(self, config: Config) -> Command:
        if self.load_format:
            raise HttpError.invalid("load_format", "is not supported; broadcast each tensor alone")
        if not len(self.names) == len(self.dtypes) == len(self.shapes):
            raise HttpError.invalid("names", "must be as many as dtypes and shapes")
        dtypes = [dtype.removeprefix("torch.") for dtype in self.dtypes]
        if not TENSOR_TYPES.keys() >= set(dtypes):
            raise HttpError.invalid("dtypes", f"must be among {', '.join(TENSOR_TYPES)}")
        return updates.ReceiveTensors(
            self.group_name, self.names, dtypes, self.shapes, self.weight_version
        )


class EndBody(Body):
    weight_version: Label | None = None

    def command(self, config: Config) -> Command:
        return updates.EndUpdate(self.weight_version)


class ReleaseBody(Body):
    tags: Tags = []

    def command(self, config: Config) -> Command:
        if self.tags and "weights" not in self.tags:
            raise HttpError.invalid("tags", "must include weights: all memory is released at once")
        return updates.ReleaseDevice()


class ResumeBody(Body):
    tags: Tags = []

    def command(self, config: Config) -> Command:
        return updates.ResumeDevice()


def _check_generates(config: Config) -> None:
    if config.model.pooling is not None:
        raise HttpError(400, "only the weights of a model that generates can be updated")


class Outcome(msgspec.Struct, kw_only=True):
    success: bool
    status: Literal["ok", "error"]
    message: str
    weight_version: str
    num_paused_requests: int


async def control(actors: ActorClient, body: Body, command: Command) -> Outcome:
    """Has the supervisor carry a command out. It does so even if the caller stops waiting."""
    ledger = actors.ledger
    if ledger.status.state == "starting":
        error: str | None = "the server is starting"
    else:
        if body.aborts:
            ledger.abort(None)
        replies = await actors.call([(SUPERVISOR, Control(0, command))])
        if isinstance(replies, Failure):
            error = replies.message
        else:
            assert isinstance(replies[0], Controlled)
            error = replies[0].error
    message = error or "Success."
    if not error and (reason := ledger.status.needs_update):
        message = f"Success, but the server needs a weight update: {reason}"
    return Outcome(
        success=not error,
        status="error" if error else "ok",
        message=message,
        weight_version=ledger.status.weight_version,
        num_paused_requests=ledger.live,
    )


@attrs.frozen
class UpdateRoutes:
    _config: Config
    _actors: ActorClient

    # fmt: off
    def routes(self) -> list[Route]:
        route: Callable[..., Route] = self._route
        return [
            route("/pause_generation /pause", PauseBody, "Stop running steps"),
            route("/continue_generation /resume", ContinueBody, "End a pause"),
            route("/update_weights_from_disk", DiskBody, "Serve the weights in a folder"),
            route("/update_weight_version", VersionBody, "Rename the weights' version"),
            route("/init_weights_update_group", JoinBody, "Join a trainer's process group",
                  repeatable=False),
            route("/destroy_weights_update_group", LeaveBody, "Leave a trainer's process group",
                  repeatable=False),
            route("/begin_weight_update", BeginBody, "Begin an update by broadcast"),
            route("/update_weights_from_distributed", TensorsBody, "Receive tensors by broadcast",
                  repeatable=False),
            route("/end_weight_update", EndBody, "Serve the tensors that were received",
                  repeatable=False),
            route("/release_memory_occupation /sleep", ReleaseBody, "Free the device's memory"),
            route("/resume_memory_occupation /wake_up", ResumeBody, "Take the memory back"),
            Route("POST /update_weights_from_tensor", self._refuse_pickles,
                  "Refused, since its body is a pickle", Access.CONTROL, body=Body),
        ]
    # fmt: on

    def _route(self, paths: str, shape: type[Body], summary: str, repeatable: bool = True) -> Route:
        handler = partial(self._handle, shape)
        return Route(
            f"POST {paths}", handler, summary, Access.CONTROL, shape, Outcome, repeatable=repeatable
        )

    async def _handle(self, shape: type[Body], exchange: HttpExchange) -> None:
        fields: dict[str, Any] = bodies.parse(exchange.body) if exchange.body else {}
        if shape is PauseBody:  # vLLM's /pause has its mode in the query
            fields.setdefault("mode", exchange.query(PauseBody).mode)
        body = bodies.convert(fields, shape, unsupported={})
        outcome = await control(self._actors, body, body.command(self._config))
        exchange.respond(outcome, status=200 if outcome.success else 400)

    async def _refuse_pickles(self, exchange: HttpExchange) -> None:
        raise HttpError(
            400,
            "update_weights_from_tensor is not served, since nothing is ever unpickled; "
            "use update_weights_from_distributed or update_weights_from_disk",
        )
