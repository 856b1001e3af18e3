"""Who may call a route. Everything here is decided from the head, before a body is read.

Where a route has a key, the key alone decides: no browser adds it by itself. Where it has none,
the danger is a web page in the browser of someone who can reach the server. A page can send a GET
or a simple POST anywhere without asking, and it can read the answers too if its owner points the
page's own name at the server (DNS rebinding).
"""

import hmac
import ipaddress
import re

from bulkhead.gateway.errors import HttpError
from bulkhead.gateway.exchange import Exchange
from bulkhead.gateway.route import Access
from bulkhead.messages.config import GatewayConfig, key_digest

PREFLIGHT_LIFE_S = 600


class Guard:
    def __init__(self, config: GatewayConfig) -> None:
        self._api_key = config.api_key_digest
        self._admin_key = config.admin_key_digest
        self._origins = config.allowed_origins
        self._local = _is_loopback(config.host)

    def check(self, exchange: Exchange, access: Access) -> None:
        if access is Access.ADMIN:
            if needed := self._admin_key or self._api_key:
                self._check_key(exchange, needed)
            else:
                self._refuse_browsers(exchange)
        elif access is Access.CLIENT:
            if self._api_key:
                self._check_key(exchange, self._api_key)
            else:
                self._refuse_other_sites(exchange)

    def share(self, exchange: Exchange) -> None:
        """Lets an allowed page read the reply, whatever that will be."""
        if self._origins:
            exchange.reply_headers.append(("Vary", "Origin"))
        if (origin := exchange.header(b"origin")) is not None and self._allows(origin):
            exchange.reply_headers += [
                ("Access-Control-Allow-Origin", origin if origin in self._origins else "*"),
                ("Access-Control-Expose-Headers", "X-Request-Id, Retry-After"),
            ]

    def answer_preflight(self, exchange: Exchange) -> None:
        """It carries no key, so it gets the same answer for every path."""
        if not self._allows(exchange.header(b"origin") or ""):
            raise HttpError(403, "this origin is not among --allowed-origins")
        wanted = re.findall(
            rb"[\w-]+", exchange.headers.get(b"access-control-request-headers", b"")
        )
        headers = [
            ("Access-Control-Allow-Methods", "GET, POST"),
            ("Access-Control-Allow-Headers", b", ".join(wanted).decode()),
            ("Access-Control-Max-Age", str(PREFLIGHT_LIFE_S)),
        ]
        exchange.respond(None, headers=headers)

    def _allows(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins

    def _check_key(self, exchange: Exchange, needed: bytes) -> None:
        scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
        bearer = token.strip() if scheme.lower() == b"bearer" else b""
        # Digests are compared, so the time shows neither a key's content nor its length.
        offered = [key_digest(bearer), key_digest(exchange.headers.get(b"x-api-key", b""))]

        def has(key: bytes | None) -> bool:
            return key is not None and any(hmac.compare_digest(key, each) for each in offered)

        if has(needed) or has(self._admin_key):
            return
        if has(self._api_key):
            raise HttpError(403, "this route needs the admin API key")
        challenge = [("WWW-Authenticate", "Bearer")]
        raise HttpError(401, "the API key is missing or wrong", headers=challenge)

    def _refuse_browsers(self, exchange: Exchange) -> None:
        # A browser's POST always has an Origin. Its GET may have no sign but the user agent, which
        # a rebound page can change; then the name in Host is the only one left.
        signed = exchange.method == "POST"
        if _is_marked(exchange) or (not signed and _is_browser(exchange)):
            raise HttpError(403, "a browser cannot change a server that has no API key")
        if (self._local or not signed) and _is_domain(exchange.header(b"host") or ""):
            raise HttpError(
                403, "a server that has no API key takes this only under its address or localhost"
            )

    def _refuse_other_sites(self, exchange: Exchange) -> None:
        origin, host = exchange.header(b"origin"), (exchange.header(b"host") or "").lower()
        # The origin of a GET from the page's own site is not sent.
        if self._allows(origin or f"http://{host}") or self._allows(origin or f"https://{host}"):
            return
        if origin is not None:
            # A proxy may have rewritten Host, but it leaves the browser's own judgement alone.
            own = exchange.header(b"sec-fetch-site") == "same-origin"
            if not own and origin.partition("://")[2] != host:
                raise HttpError(403, "this origin is not among --allowed-origins")
        if self._local and _is_domain(host) and (_is_marked(exchange) or _is_browser(exchange)):
            raise HttpError(403, "this host name is not among --allowed-origins")


def _is_marked(exchange: Exchange) -> bool:
    return b"origin" in exchange.headers or b"sec-fetch-site" in exchange.headers


def _is_browser(exchange: Exchange) -> bool:
    return exchange.headers.get(b"user-agent", b"").startswith(b"Mozilla/")


def _is_domain(authority: str) -> bool:
    """Whether a stranger could own the name, and so decide where it leads."""
    name = re.sub(r":\d*$", "", authority).lower()
    address = name.startswith("[") or re.fullmatch(r"[\d.]+", name)
    return "." in name and not address and not name.endswith(".localhost")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
