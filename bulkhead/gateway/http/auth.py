"""Decides who may call a route, from the request's head alone, before its body is read.

If a route has a key, the key alone decides, since no browser adds it by itself. If it has none, the
danger is a web page in the browser of someone who can reach the server. A page can send a GET or a
simple POST anywhere without a preflight. It can read the replies too if its owner points the page's
host name at the server (DNS rebinding). Without a key, the routes that stop the server or change
what it serves are also closed to other machines.
"""

import enum
import hmac
import re

from bulkhead.gateway.http.errors import HttpError
from bulkhead.gateway.http.exchange import Caller, HttpExchange
from bulkhead.messages.config import GatewayConfig, is_loopback, key_digest

PREFLIGHT_LIFE_S = 600

_PROXY_HEADER = re.compile(rb"forwarded|via|x-real-ip|x-forwarded-(for|host|proto)")


class Access(enum.Enum):
    PUBLIC = enum.auto()
    CLIENT = enum.auto()
    """Needs an API key, if there is one."""
    OWNER = enum.auto()
    """Acts on the caller's own requests. Without API keys to tell clients apart, it is ADMIN."""
    ADMIN = enum.auto()
    """Changes the server. Needs the admin key, unless the server has no key at all."""
    CONTROL = enum.auto()
    """Stops generation, or changes the weights or the adapters. It is ADMIN, except that a server
    without a key takes it only from its own machine, unless --allow-remote-admin is set."""

    @property
    def is_admin(self) -> bool:
        return self in (Access.ADMIN, Access.CONTROL)


class Auth:
    def __init__(self, config: GatewayConfig) -> None:
        self._config = config
        self._api_keys = config.api_key_digests
        self._admin_key = config.admin_key_digest
        self._origins = config.allowed_origins
        self._local = is_loopback(config.host)

    def check(self, exchange: HttpExchange, access: Access) -> Caller:
        """Returns who is calling, or raises if they may not call a route with this access."""
        caller = self._identify(exchange)
        if access is Access.PUBLIC:
            return caller
        if access is Access.OWNER and not self._api_keys:
            access = Access.ADMIN
        if self._api_keys or (self._admin_key and access.is_admin):
            if not caller.tenant:
                challenge = [("WWW-Authenticate", "Bearer")]
                raise HttpError(401, "the API key is missing or wrong", headers=challenge)
            if access.is_admin and not caller.is_admin:
                raise admin_only("this route", self._config)
        elif access.is_admin:
            self._refuse_browsers(exchange)
            if access is Access.CONTROL and not self._config.allow_remote_admin:
                _refuse_other_machines(exchange)
        else:
            self._refuse_other_sites(exchange)
        return caller

    def add_cors_headers(self, exchange: HttpExchange) -> None:
        """Lets a page from an allowed origin read the reply, whatever its status."""
        if self._origins:
            exchange.reply_headers.append(("Vary", "Origin"))
        if (origin := exchange.header(b"origin")) is not None and self._allows(origin):
            exchange.reply_headers += [
                ("Access-Control-Allow-Origin", origin if origin in self._origins else "*"),
                ("Access-Control-Expose-Headers", "X-Request-Id, Retry-After"),
            ]

    def answer_preflight(self, exchange: HttpExchange) -> None:
        """A preflight carries no key, so it gets the same answer for every path."""
        if not self._allows(exchange.header(b"origin") or ""):
            raise HttpError(403, "this origin is not among --allowed-origins")
        wanted = exchange.headers.get(b"access-control-request-headers", b"")
        headers = [
            ("Access-Control-Allow-Methods", "GET, POST, DELETE"),
            ("Access-Control-Allow-Headers", b", ".join(re.findall(rb"[\w-]+", wanted)).decode()),
            ("Access-Control-Max-Age", str(PREFLIGHT_LIFE_S)),
        ]
        exchange.respond(None, headers=headers)

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins

    def _identify(self, exchange: HttpExchange) -> Caller:
        if not (self._api_keys or self._admin_key):
            return Caller(is_admin=True)
        scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        # Digests are compared, so the time shows neither a key's content nor its length.
        offered = [key_digest(bearer), key_digest(exchange.headers.get(b"x-api-key", b""))]
        known = filter(None, [self._admin_key, *self._api_keys])
        matches = (key for key in known for given in offered if hmac.compare_digest(key, given))
        tenant = next(matches, b"")
        return Caller(tenant, tenant == self._admin_key, has_own_cache=len(self._api_keys) > 1)

    def _refuse_browsers(self, exchange: HttpExchange) -> None:
        # A browser's POST always has an Origin. Its GET may have no sign but the user agent, which
        # a rebound page can change; then the name in Host is the only one left.
        is_post = exchange.method == "POST"
        if _has_browser_headers(exchange) or (not is_post and _is_browser(exchange)):
            raise HttpError(403, "a browser cannot change a server that has no API key")
        if (self._local or not is_post) and _is_domain(exchange.header(b"host") or ""):
            raise HttpError(
                403, "a server that has no API key takes this only under its address or localhost"
            )

    def _refuse_other_sites(self, exchange: HttpExchange) -> None:
        origin, host = exchange.header(b"origin"), (exchange.header(b"host") or "").lower()
        # The origin of a GET from the page's own site is not sent.
        if self._allows(origin or f"http://{host}") or self._allows(origin or f"https://{host}"):
            return
        if origin is not None:
            # A proxy may have rewritten Host, but it does not change Sec-Fetch-Site.
            own = exchange.header(b"sec-fetch-site") == "same-origin"
            if not own and origin.partition("://")[2] != host:
                raise HttpError(403, "this origin is not among --allowed-origins")
        from_browser = _has_browser_headers(exchange) or _is_browser(exchange)
        if self._local and _is_domain(host) and from_browser:
            raise HttpError(403, "this host name is not among --allowed-origins")


def admin_only(what: str, config: GatewayConfig) -> HttpError:
    """The refusal for a caller who has only a client's key."""
    state = "" if config.admin_key_digest else ", and the server has none"
    return HttpError(403, f"{what} needs the admin API key{state}; --admin-api-key sets it")


def _refuse_other_machines(exchange: HttpExchange) -> None:
    # A proxy on this machine connects as a local program does, so only its headers show it. Their
    # values are never read, since a client can forge them.
    if header := next(filter(_PROXY_HEADER.fullmatch, exchange.headers), None):
        cause = f"came through a proxy (it has the header {header.decode()})"
    elif (addresses := exchange.connection.addresses()) is None:
        cause = "came over a connection that has closed"
    elif not _is_one_machine(*addresses):
        cause = f"came from {addresses[0]}"
    else:
        return
    raise HttpError(
        403,
        f"a server that has no API key takes this only from its own machine, and the call {cause}; "
        "set --admin-api-key and send that key, or start with --allow-remote-admin to let in "
        "anyone who reaches the port",
    )


def _is_one_machine(client: str, server: str) -> bool:
    """Whether a connection between these addresses was made by a program on the server's machine.

    Such a program's call to one of the machine's addresses comes from that address, in IPv4-mapped
    form too. A call from loopback to another address is from a sidecar proxy.
    """
    return client == server or (is_loopback(client) and is_loopback(server))


def _has_browser_headers(exchange: HttpExchange) -> bool:
    return b"origin" in exchange.headers or b"sec-fetch-site" in exchange.headers


def _is_browser(exchange: HttpExchange) -> bool:
    return exchange.headers.get(b"user-agent", b"").startswith(b"Mozilla/")


def _is_domain(authority: str) -> bool:
    """Whether an attacker could own the host name, and so decide what it resolves to."""
    name = re.sub(r":\d*$", "", authority).lower()
    address = name.startswith("[") or re.fullmatch(r"[\d.]+", name)
    return "." in name and not address and not name.endswith(".localhost")
