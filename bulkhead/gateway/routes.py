"""What each path does."""

import time
from collections.abc import Callable
from functools import partial

import msgspec
import trio

from bulkhead.actors.mailbox import Mailbox
from bulkhead.gateway import bodies
from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.exchange import Exchange
from bulkhead.gateway.ledger import Ledger
from bulkhead.gateway.protocols.completions import parse_chat, parse_completion
from bulkhead.gateway.protocols.generate import parse_generate
from bulkhead.gateway.protocols.settings import check_token_ids
from bulkhead.gateway.replies import Call, Reply
from bulkhead.gateway.server import Handler
from bulkhead.messages.base import Role
from bulkhead.messages.config import Config
from bulkhead.messages.faults import Incident, Inject, InjectedKind
from bulkhead.messages.inboxes import ToGateway
from bulkhead.messages.lifecycle import MAX_INCIDENTS, Launch

MODEL_PREFIX = "/v1/models/"


class FaultBody(msgspec.Struct):
    kind: InjectedKind
    rank: int = 0
    token_id: int | None = None


class Routes:
    def __init__(self, ledger: Ledger, mailbox: Mailbox[ToGateway], launch: Launch) -> None:
        self._ledger = ledger
        self._mailbox = mailbox
        self._config = launch.config
        self._control = launch.directory
        self._started = int(time.time())
        self._incidents: dict[str, Incident] = {}
        self._open_replies = 0
        self._awaiting_quiet = trio.lowlevel.ParkingLot()
        self._table: dict[str, tuple[str, Handler]] = {
            "/v1/chat/completions": ("POST", partial(self._generate, parse_chat)),
            "/v1/completions": ("POST", partial(self._generate, parse_completion)),
            "/generate": ("POST", partial(self._generate, parse_generate)),
            "/v1/models": ("GET", self._list_models),
            MODEL_PREFIX: ("GET", self._show_model),
            "/health": ("GET", self._health),
            "/status": ("GET", self._status),
            "/incidents": ("GET", self._list_incidents),
            "/faults": ("POST", self._inject_fault),
        }

    async def handle(self, exchange: Exchange) -> None:
        path = MODEL_PREFIX if exchange.path.startswith(MODEL_PREFIX) else exchange.path
        if path not in self._table:
            raise HttpError(404, f"no such route: {path[:200]}")
        method, handler = self._table[path]
        allowed = [method, "HEAD"] if method == "GET" else [method]
        if exchange.method not in allowed:
            raise HttpError(405, f"{path} takes {method}", headers=[("Allow", ", ".join(allowed))])
        await handler(exchange)

    def note_incidents(self, incidents: list[Incident]) -> None:
        self._incidents.update((incident.id, incident) for incident in incidents)
        for oldest in list(self._incidents)[:-MAX_INCIDENTS]:
            del self._incidents[oldest]

    async def quiet(self) -> None:
        """Waits until no generation has a reply left to write."""
        if self._open_replies:
            await self._awaiting_quiet.park()

    async def _generate(
        self, parse: Callable[[bodies.Fields, Config], Call], exchange: Exchange
    ) -> None:
        call = parse(bodies.parse(exchange.body), self._config)
        exchange.body.clear()
        order = self._ledger.admit(call.prompts, Reply(exchange, call.format, call.stream))
        self._open_replies += 1
        try:
            self._mailbox.send_all(self._ledger.advance(trio.current_time()))
            await exchange.written()
        finally:
            self._ledger.cancel(order)
            self._mailbox.send_all(self._ledger.advance(trio.current_time()))
            self._open_replies -= 1
            if not self._open_replies:
                self._awaiting_quiet.unpark_all()

    def _model_card(self) -> object:
        if self._ledger.status.state == "starting":  # clients poll this to learn when to begin
            raise HttpError(503, "the server is starting")
        name = self._config.gateway.model_name
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "bulkhead",
            "root": name,
            "max_model_len": self._ledger.capacity_tokens,
        }

    async def _list_models(self, exchange: Exchange) -> None:
        exchange.respond({"object": "list", "data": [self._model_card()]})

    async def _show_model(self, exchange: Exchange) -> None:
        card, name = self._model_card(), exchange.path.removeprefix(MODEL_PREFIX)
        if name != self._config.gateway.model_name:
            raise HttpError(404, f"no such model: {name[:200]}", "model")
        exchange.respond(card)

    async def _health(self, exchange: Exchange) -> None:
        if outage := self._ledger.outage:
            raise HttpError.of(outage)
        exchange.respond(None)

    async def _status(self, exchange: Exchange) -> None:
        status, load = self._ledger.status, self._ledger.load
        waiting = load.waiting + self._ledger.unsubmitted
        exchange.respond(
            {
                "state": status.state,
                "actors": status.actors,
                "requests": {"running": load.running, "waiting": waiting},
                "pages": {
                    "total": load.total_pages,
                    "free": load.free_pages,
                    "cached": load.cached_pages,
                    "in_use": load.used_pages,
                },
                "degraded": status.degraded,
                "standbys": self._config.supervisor.standbys,
                "fault_injection": self._config.gateway.fault_injection,
                "control": self._control,
            }
        )

    async def _list_incidents(self, exchange: Exchange) -> None:
        exchange.respond(list(self._incidents.values()))

    async def _inject_fault(self, exchange: Exchange) -> None:
        if not self._config.gateway.fault_injection:
            raise HttpError(403, "fault injection is off; start with --enable-fault-injection")
        if b"origin" in exchange.headers:  # any page that the operator opens could post here
            raise HttpError(403, "faults cannot be injected from a web page")
        fault = bodies.convert(bodies.parse(exchange.body), FaultBody, unsupported={})
        actors = self._ledger.status.actors
        ranks = {0} | {actor.rank or 0 for actor in actors if actor.role is Role.EXECUTOR}
        if fault.rank not in ranks:
            raise HttpError.invalid("rank", f"must be one of {sorted(ranks)}")
        if (fault.kind == "poison") != (fault.token_id is not None):
            raise HttpError.invalid("token_id", "is required for kind `poison`, and only for that")
        if fault.token_id is not None:
            check_token_ids([fault.token_id], self._config.model, "token_id")
        self._mailbox.send(Role.SUPERVISOR, Inject(fault.kind, fault.rank, fault.token_id))
        exchange.respond(fault)
