"""Calls the routes of a running server, and sends orders to its supervisor.

The benchmark, the drill and the operator's commands use this for all but measured requests.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs
import httpx
import msgspec
import trio

from bulkhead.actors.runtime.mailbox import Port
from bulkhead.bench.client import CONNECT_TIMEOUT_S, Client, SseParser, describe_error, excerpt
from bulkhead.messages.base import OPERATOR_EPOCH, SUPERVISOR_EPOCH, Message, Role
from bulkhead.messages.config import StartError
from bulkhead.messages.faults import Incident
from bulkhead.messages.lifecycle import ActorStatus
from bulkhead.messages.stats import StatusReport

T = TypeVar("T")

POLL_S = 0.1


class Status(StatusReport, frozen=True):
    def of(self, role: Role) -> list[ActorStatus]:
        return [actor for actor in self.actors if actor.role is role]

    @property
    def groups(self) -> list[list[ActorStatus]]:
        """Groups the processes that are replaced together. A role's oldest group is first."""
        groups: list[list[ActorStatus]] = []
        for actor in self.actors:
            last = groups[-1][-1] if groups else None
            alike = last is not None and (last.role, last.replica) == (actor.role, actor.replica)
            if alike and (actor.rank or actor.role is Role.STORAGE):
                groups[-1].append(actor)
            else:
                groups.append([actor])
        return groups

    @property
    def lost_replicas(self) -> set[int]:
        return {index for index, replica in enumerate(self.replicas) if replica.state == "lost"}

    @property
    def all_ready(self) -> bool:
        """Whether every actor is ready and every standby is warm, apart from lost replicas."""
        # A server with a lost replica stays "recovering".
        settled = self.state == ("recovering" if self.lost_replicas else "ready")
        serving = all(replica.state != "recovering" for replica in self.replicas)
        ready = settled and serving and all(actor.state == "ready" for actor in self.actors)
        replicas = (len(self.replicas) or 1) - len(self.lost_replicas)
        return ready and len(self.of(Role.STANDBY)) >= self.standbys * self.ranks * replicas

    @property
    def is_local(self) -> bool:
        """Whether this user runs the server on this machine, so that its pids are valid here."""
        # A container may share the directory and still number its processes differently.
        pids = {actor.role: actor.pid for actor in self.actors}
        supervisor, gateway = pids.get(Role.SUPERVISOR), pids.get(Role.GATEWAY)
        try:
            command = Path(f"/proc/{gateway}/cmdline").read_bytes()
        except OSError:
            return False
        ours = command.endswith(f"bulkhead.gateway\0{supervisor}\0".encode())
        return ours and os.access(self.control, os.W_OK | os.X_OK)

    @contextmanager
    def send_orders(self, *orders: Message) -> Iterator[None]:
        """Sends orders through the supervisor's private directory, which HTTP clients cannot reach.

        Wait for their effect inside the block: leaving it drops any that is still on its way.
        """
        self.check_local()
        with Port[Message](self.control, OPERATOR_EPOCH, None) as port:
            for order in orders:
                port.send(SUPERVISOR_EPOCH, order)
            yield

    def check_local(self) -> None:
        if not self.is_local:
            raise StartError(
                f"cannot reach the supervisor through {self.control}: only the user who started "
                "the server can, on its machine and in its container"
            )


def _error_message(body: bytes) -> str:
    """The message of an error in OpenAI's shape, or else the start of the body."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        match msgspec.json.decode(body):
            case {"error": {"message": str(message)}}:
                return message
    return excerpt(body)


@attrs.frozen
class Remote:
    """One server. Every failure is a `StartError`."""

    client: Client

    async def call(self, path: str, body: object = None) -> Any:
        """GETs `path`, or POSTs `body` to it, and returns the JSON answer."""
        received = await self.read(path, body)
        try:
            return msgspec.json.decode(received) if received else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise StartError(f"{path}: not JSON: {excerpt(received)}") from None

    async def read(self, path: str, body: object = None) -> bytearray:
        received = bytearray()
        await self._request(path, body, received.extend)
        return received

    async def follow(self, path: str, body: object, on_event: Callable[[bytes], object]) -> None:
        """POSTs `body`, and passes the data of each server-sent event to `on_event`."""
        await self._request(path, body, SseParser(on_event).feed)

    async def first_model(self, advice: str = "") -> str:
        match await self.call("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                return name
            case _:
                raise StartError(f"{self.client.url} lists no model{advice}")

    async def status(self) -> Status:
        return await self._get("/status", Status)

    async def incidents(self) -> list[Incident]:
        return await self._get("/incidents", list[Incident])

    async def wait_for(
        self, condition: Callable[[Status], object], what: str, timeout_s: float
    ) -> Status:
        with trio.move_on_after(timeout_s):
            while True:
                if condition(status := await self.status()):
                    return status
                await trio.sleep(POLL_S)
        raise StartError(f"gave up waiting for {what} after {timeout_s:g} s")

    async def _get(self, path: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(await self.call(path), kind)
        except msgspec.ValidationError as error:
            problem = f"{self.client.url} does not answer {path} as Bulkhead does: {error}"
            raise StartError(problem) from None

    async def _request(self, path: str, body: object, on_data: Callable[[bytes], object]) -> None:
        client = self.client
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        # Each call makes a new connection, since the gateway may have been replaced. A proxy from
        # the environment is not used: it would see the key, and the measured streams use none.
        http = httpx.AsyncClient(
            base_url=client.base_url,
            headers=client.headers,
            verify=client.tls or False,  # plain HTTP need not load the certificates
            timeout=httpx.Timeout(client.silence_s, connect=CONNECT_TIMEOUT_S),
            trust_env=False,
        )
        try:
            async with http, http.stream(method, path, content=content) as response:
                if not response.is_success:
                    refusal = (
                        f"HTTP {response.status_code}: {_error_message(await response.aread())}"
                    )
                    raise StartError(f"{method} {path}: {refusal}")
                async with aclosing(response.aiter_bytes()) as chunks:  # type: ignore[type-var]
                    async for data in chunks:
                        on_data(data)
        except (httpx.RequestError, OSError) as error:
            raise StartError(f"cannot reach {client.url}: {describe_error(error)}") from None
