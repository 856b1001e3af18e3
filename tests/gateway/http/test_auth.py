"""Keys, CORS, and what a web page can reach."""

import errno
import socket
from unittest import mock

import pytest

from bulkhead.messages.config import key_digest
from bulkhead.messages.lifecycle import ServerStatus
from bulkhead.messages.requests import CacheFlushed, FlushCache
from tests.gateway.harness import GENERATE, gateway

API = {"api_key_digests": (key_digest(b"user-key"),)}
ADMIN = {"admin_key_digest": key_digest(b"admin-key")}
OPEN_PATHS = {"/version", "/health", "/health_generate", "/ready", "/metrics", "/"}
CONTROL_PATHS = {f"{root}/{un}load_lora_adapter" for root in ("", "/v1") for un in ("", "un")}
CONTROL_PATHS |= {"/pause", "/resume", "/sleep", "/wake_up", "/update_weight_version"}
CONTROL_PATHS |= {f"/{verb}_generation" for verb in ("pause", "continue")}
CONTROL_PATHS |= {f"/update_weights_from_{source}" for source in ("disk", "distributed", "tensor")}
CONTROL_PATHS |= {f"/{verb}_weights_update_group" for verb in ("init", "destroy")}
CONTROL_PATHS |= {f"/{verb}_weight_update" for verb in ("begin", "end")}
CONTROL_PATHS |= {f"/{verb}_memory_occupation" for verb in ("release", "resume")}
ADMIN_PATHS = {"/faults", "/flush_cache", "/hicache/storage-backend/clear", *CONTROL_PATHS}
REMOTE, OWN = "192.0.2.9", "192.0.2.1"
BROWSER = {"User-Agent": "Mozilla/5.0"}
SITE = "https://chat.example"
EVERYONE = {"abort_all": True}
STARTING = ServerStatus("starting")


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_a_key_guards_every_route_but_the_few_that_are_named():
    async with gateway(state=None, gateway=API | ADMIN) as gw:
        gw.supervisor.send(STARTING)
        paths = (await gw.ask("GET", "/openapi.json", headers=bearer("user-key"))).json["paths"]
        for path, operations in [*paths.items(), ("/not/yet/invented", ["get"])]:
            for method in map(str.upper, operations):
                keyless = await gw.ask(method, path)
                as_user = await gw.ask(method, path, headers=bearer("user-key"))
                as_admin = await gw.ask(method, path, headers=bearer("admin-key"))
                public = path in OPEN_PATHS or path.startswith("/page/")
                assert (keyless.status == 401) is not public, path
                assert as_user.status != 401 and as_admin.status != 401, path
                assert (b"needs the admin" in as_user.body) is (path in ADMIN_PATHS), path
                assert b"needs the admin" not in as_admin.body


@pytest.mark.parametrize(
    ("keys", "headers", "client", "admin"),
    [
        ({}, bearer("anything"), 200, 200),
        (API, {}, 401, 401),
        (API, bearer("user-key"), 200, 403),
        (API, {"Authorization": "bearer  user-key"}, 200, 403),
        (API, {"x-api-key": "user-key"}, 200, 403),
        (API, {"x-api-key": "user-key", **bearer("stale")}, 200, 403),
        (API, bearer("user-ke"), 401, 401),
        (API, {"Authorization": "Basic user-key"}, 401, 401),
        (API, {"Authorization": b"Bearer \xff"}, 401, 401),
        (API, {**bearer("user-key"), **BROWSER, "Host": "llm.example", "Origin": SITE}, 200, 403),
        (ADMIN, {}, 200, 401),
        (ADMIN, bearer("admin-key"), 200, 200),
        (API | {"admin_key_digest": key_digest(b"user-key")}, bearer("user-key"), 200, 200),
        (API | ADMIN, bearer("user-key"), 200, 403),
        (API | ADMIN, {"x-api-key": "admin-key"}, 200, 200),
    ],
)
async def test_which_key_opens_what(keys, headers, client, admin):
    async with gateway(state=None, gateway=keys) as gw:
        gw.supervisor.send(STARTING)
        answer = await gw.ask("GET", "/status", headers=headers)
        assert answer.status == client
        assert answer.headers.get("www-authenticate") == ("Bearer" if client == 401 else None)
        assert (await gw.ask("POST", "/abort_request", EVERYONE, headers)).status == admin


async def test_without_an_admin_key_no_client_changes_the_server():
    async with gateway(state=None, gateway=API | {"fault_injection": True}) as gw:
        gw.supervisor.send(STARTING)
        for path in [*ADMIN_PATHS, "/abort_request"]:
            answer = await gw.ask("POST", path, EVERYONE, bearer("user-key"))
            assert answer.status == 403, path
            assert "the server has none; --admin-api-key" in answer.error["message"]


async def test_the_key_is_checked_before_the_body_is_asked_for():
    async with gateway(state=None, gateway=API) as gw:
        gw.supervisor.send(STARTING)
        for expectation in (b"", b"Expect: 100-continue\r\n"):
            stream = (await gw.connect()).stream
            head = b"POST /generate HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n"
            await stream.send_all(head + expectation + b"\r\n")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 401")


async def test_a_malformed_header_is_not_quoted_back():
    async with gateway() as gw:
        stream = (await gw.connect()).stream
        await stream.send_all(b"GET / HTTP/1.1\r\nAuthorization : Bearer user-key\r\n\r\n")
        reply = b"".join([data async for data in stream])
    assert reply.startswith(b"HTTP/1.1 400") and b"user-key" not in reply


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
@pytest.mark.parametrize("origins", [(), ("*",)])
async def test_no_page_can_change_a_keyless_server(host, origins):
    """`host` is only what the gateway is told: its socket is always on loopback."""
    attempts = [
        ("POST", {"Origin": SITE, "Content-Type": "text/plain"}),  # a form, or a simple fetch
        ("POST", {"Origin": "null"}),  # from a sandbox, or without a referrer
        ("POST", {"Host": "rebound.example", "Origin": "http://rebound.example"}),
        ("GET", {"Host": "localhost", "Sec-Fetch-Site": "cross-site"}),  # an image
        ("GET", {"Host": "localhost", "Sec-Fetch-Site": "none"}),  # a link in a mail
        ("GET", {"Host": "0.0.0.0:30000", **BROWSER}),  # not a secure context, so no Sec-Fetch
        ("GET", {"Host": "rebound.example:30000", "User-Agent": "curl/8"}),
    ]
    async with gateway(gateway={"host": host, "allowed_origins": origins}) as gw:
        for method, headers in attempts:
            for path in [*ADMIN_PATHS, "/abort_request"]:
                answer = await gw.ask(method, path, headers=headers)
                assert answer.status == 403 and "no API key" in answer.error["message"], headers


@pytest.mark.parametrize(
    ("listens", "method", "host"),
    [
        ("127.0.0.1", "GET", "127.0.0.1:30000"),
        ("127.0.0.1", "GET", "localhost:30000"),
        ("::1", "GET", "[::1]:30000"),
        ("0.0.0.0", "GET", "gpu-box:30000"),
        ("0.0.0.0", "POST", "llm.svc.cluster.local"),
    ],
)
async def test_programs_can(listens, method, host):
    async with gateway(gateway={"host": listens}) as gw:
        caller = await gw.connect()
        await caller.send(method, "/flush_cache", headers={"Host": host, "X-Forwarded-For": REMOTE})
        gw.scheduler.send(CacheFlushed((await gw.scheduler.expect(FlushCache)).ticket, True))
        assert (await caller.answer()).status == 200


async def ask_from(gw, client, server, path="/pause", headers=()):
    """Calls over loopback, with these addresses mocked. The bad body gets 400 if it is let in."""
    caller = await gw.connect()
    with (
        mock.patch.object(socket.socket, "getpeername", side_effect=[client]),
        mock.patch.object(socket.socket, "getsockname", return_value=(server, 30000)),
    ):
        await caller.send("POST", path, b"{", headers)
        return await caller.answer()


async def test_another_machine_cannot_control_a_keyless_server():
    async with gateway(gateway={"host": "0.0.0.0", "fault_injection": True}) as gw:
        for path in {*ADMIN_PATHS, "/abort_request", GENERATE} - {"/flush_cache"}:
            answer = await ask_from(gw, (REMOTE, 1), OWN, path)
            assert answer.status == (403 if path in CONTROL_PATHS else 400), path
        message = (await ask_from(gw, (REMOTE, 1), OWN)).error["message"]
    for word in (f"came from {REMOTE}", "--admin-api-key", "--allow-remote-admin"):
        assert word in message


async def test_which_addresses_are_of_the_servers_machine():
    local = [("127.0.0.1", "127.0.1.1"), ("::1", "::1"), (OWN, OWN), (f"::ffff:{OWN}",) * 2]
    local.append(("::ffff:127.0.0.1",) * 2)
    foreign = [(f"::ffff:{REMOTE}", f"::ffff:{OWN}"), ("2001:db8::9", "2001:db8::1")]
    foreign += [("127.0.0.6", OWN), (REMOTE, "127.0.0.1")]  # a sidecar; a port that NAT forwards
    async with gateway() as gw:
        for client, server in local + foreign:
            answer = await ask_from(gw, (client, 1), server)
            assert answer.status == (400 if (client, server) in local else 403), client
        assert (await ask_from(gw, OSError(errno.ENOTCONN, "reset"), OWN)).status == 403


async def test_a_call_through_a_proxy_on_the_servers_machine_is_not_local():
    async with gateway() as gw:
        assert (await gw.ask("POST", "/pause", b"{")).status == 400
        for header in ("Forwarded", "Via", "X-Real-IP", "X-Forwarded-For", "X-Forwarded-Proto"):
            answer = await gw.ask("POST", "/pause", b"{", {header: "127.0.0.1"})
            assert answer.status == 403 and header.lower() in answer.error["message"]


@pytest.mark.parametrize(("remedy", "page"), [(ADMIN, 401), ({"allow_remote_admin": True}, 403)])
async def test_the_admin_key_or_the_flag_lets_in_other_machines_but_no_page(remedy, page):
    headers = bearer("admin-key") | {"X-Forwarded-For": REMOTE}
    async with gateway(state=None, gateway=remedy) as gw:
        gw.supervisor.send(STARTING)
        assert (await ask_from(gw, (REMOTE, 1), OWN, headers=headers)).status == 400
        assert (await ask_from(gw, (REMOTE, 1), OWN, headers={"Origin": SITE})).status == page


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({}, {"Origin": SITE}, 403),
        ({}, {"Origin": SITE, "Sec-Fetch-Site": "same-origin"}, 200),  # a proxy changed Host
        ({}, {"Host": "rebound.example", **BROWSER}, 403),
        ({}, {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({}, {"Host": "proxied.example"}, 200),
        ({"host": "0.0.0.0"}, {"Host": "gpu.corp.example", **BROWSER}, 200),
        ({"allowed_origins": (SITE,)}, {"Host": "chat.example", **BROWSER}, 200),
        ({"allowed_origins": (SITE,)}, {"Origin": SITE + ".evil.example"}, 403),
    ],
)
async def test_other_sites_cannot_use_a_keyless_server(settings, headers, status):
    async with gateway(gateway=settings) as gw:
        assert (await gw.ask("GET", "/incidents", headers=headers)).status == status


@pytest.mark.parametrize(
    ("origins", "shared_with"),
    [((), None), (("https://other.example",), None), ((SITE,), SITE), (("*",), "*")],
)
async def test_cors_is_opt_in(origins, shared_with):
    asking = {
        "Origin": SITE,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    async with gateway(state=None, gateway=API | {"allowed_origins": origins}) as gw:
        gw.supervisor.send(STARTING)
        preflight = await gw.ask("OPTIONS", GENERATE, headers=asking)
        refusal = await gw.ask("POST", GENERATE, headers={"Origin": SITE})
    assert (preflight.status, refusal.status) == (200 if shared_with else 403, 401)
    for answer in (preflight, refusal):
        assert answer.headers.get("access-control-allow-origin") == shared_with
        assert answer.headers.get("vary") == ("Origin" if origins else None)
    if shared_with:
        assert preflight.headers["access-control-allow-headers"] == "authorization, x-stainless-os"
        assert "X-Request-Id" in refusal.headers["access-control-expose-headers"]
