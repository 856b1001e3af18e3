"""The table of routes, and the checks that every request passes before its handler."""

from collections.abc import Callable, Iterable, Mapping

import attrs
import trio

from bulkhead.gateway.core.ledger import Ledger
from bulkhead.gateway.core.request import Failure
from bulkhead.gateway.http.auth import Access, Auth
from bulkhead.gateway.http.body import BodyLimiter
from bulkhead.gateway.http.errors import HttpError
from bulkhead.gateway.http.exchange import HttpExchange
from bulkhead.gateway.http.records import fingerprint
from bulkhead.gateway.http.server import Handler, OpenCalls
from bulkhead.gateway.observability.request_log import RequestLog
from bulkhead.messages.config import Config

JSON = "application/json"
TEXT = "text/plain; charset=utf-8"


@attrs.frozen
class Route:
    """One entry of the table that the router and the OpenAPI document both read."""

    usage: str
    """The methods, then the path and its aliases. A path may have one `{parameter}`."""
    handler: Handler
    """Gets an exchange that has passed authentication, with its body read."""
    summary: str
    access: Access = Access.CLIENT
    body: object = None
    reply: object = None
    """`body` and `reply` are types. A `reply` of None means an empty reply."""
    media: str = JSON
    query: Mapping[str, object] = attrs.field(factory=dict)
    """The type of each query parameter."""
    streams: bool = False
    error_shape: Callable[[HttpError], object] | None = None
    """Builds the body of an error, if that is not an `ErrorBody`."""
    repeatable: bool = attrs.Factory(lambda self: not self.access.is_admin, takes_self=True)
    """Whether a gateway may call the handler for a request that its predecessor had begun."""

    @property
    def methods(self) -> list[str]:
        return [word for word in self.usage.split() if not word.startswith("/")]

    @property
    def paths(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("/")]


class Router:
    def __init__(
        self, routes: Iterable[Route], config: Config, ledger: Ledger, request_log: RequestLog
    ) -> None:
        self.calls, self.unrepeatable = OpenCalls(), OpenCalls()
        """The calls that have a reply left to write, and the handlers that must not be cut off."""
        self.resumed = trio.Event()
        """New calls wait for this, so that an abort finds its request and an id is seen in use."""
        self._ledger = ledger
        self._auth = Auth(config.gateway)
        self._request_log = request_log
        self._body_limiter = BodyLimiter(config.limits.context_length)
        self._takes_images = config.model.vision is not None
        self._exact: dict[str, Route] = {}
        self._patterns: list[tuple[str, str, Route]] = []
        """The text before and after a parameter. Those with more after it come first."""
        for route in routes:
            for path in route.paths:
                prefix, parameter, rest = path.partition("{")
                if parameter:
                    self._patterns.append((prefix, rest.partition("}")[2], route))
                else:
                    self._exact[path] = route
        self._patterns.sort(key=lambda pattern: -len(pattern[1]))

    async def handle(self, exchange: HttpExchange) -> None:
        self._auth.add_cors_headers(exchange)
        if exchange.method == "OPTIONS" and b"access-control-request-method" in exchange.headers:
            self._auth.answer_preflight(exchange)
        elif (route := self._find(exchange)) is None:
            self._auth.check(exchange, Access.CLIENT)
            raise HttpError(404, f"no such route: {exchange.path[:200]}")
        elif "POST" in route.methods or exchange.method == "DELETE":
            await self._call(route, exchange)
        else:  # reads are not logged, since probes and status pages send them constantly
            await self._receive(route, exchange)
            await self._await_takeover(route, exchange)
            await self._run(route, exchange)

    def _find(self, exchange: HttpExchange) -> Route | None:
        if route := self._exact.get(path := exchange.path):
            return route
        for prefix, suffix, route in self._patterns:
            if path.startswith(prefix) and path[len(prefix) :].endswith(suffix):
                exchange.path_parameter = path[len(prefix) :].removesuffix(suffix)
                return route
        return None

    async def _await_takeover(self, route: Route, exchange: HttpExchange) -> None:
        """Lets probes pass, and inherited requests, whose turns are what the others wait for."""
        connection = exchange.connection
        if not (self.resumed.is_set() or connection.past.opened or route.access is Access.PUBLIC):
            connection.waiting.set()
            await self.resumed.wait()

    async def _receive(self, route: Route, exchange: HttpExchange) -> None:
        exchange.error_shape = route.error_shape
        exchange.caller = self._auth.check(exchange, route.access)
        allowed = ["GET", "HEAD"] if route.methods == ["GET"] else route.methods
        if exchange.method not in allowed:
            problem = f"{exchange.path[:200]} takes {' or '.join(route.methods)}"
            raise HttpError(405, problem, headers=[("Allow", ", ".join(allowed))])
        await exchange.read_body(takes_images=self._takes_images)

    async def _call(self, route: Route, exchange: HttpExchange) -> None:
        with self._request_log.recording(exchange):
            await self._receive(route, exchange)
            with self.calls:
                await self._await_takeover(route, exchange)
                if not exchange.connection.past.admitted:  # or its pause would prolong a takeover
                    await self._body_limiter.await_turn(exchange.body)
                self._refuse_quarantined(exchange)
                await self._run(route, exchange)
                await exchange.written()

    def _refuse_quarantined(self, exchange: HttpExchange) -> None:
        connection, refusals = exchange.connection, self._ledger.status.refusals
        is_new = connection.past.opened is None
        if refusals and is_new and (incident := refusals.get(fingerprint(connection.journal))):
            raise HttpError.of(Failure.quarantined(incident))

    async def _run(self, route: Route, exchange: HttpExchange) -> None:
        if not exchange.connection.already_sent:  # or else the replay ends the stream with it
            HttpError.raise_for(exchange.connection.past.conviction)
        if route.repeatable:
            await route.handler(exchange)
        elif exchange.start_once():
            with self.unrepeatable:
                await route.handler(exchange)
        else:
            raise HttpError(500, "the gateway died during this call, which may have taken effect")
