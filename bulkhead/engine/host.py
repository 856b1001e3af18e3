"""A supervisor on a thread of the caller's process, with the clerk as its gateway."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress

import trio

from bulkhead.actors.mailbox import Mailbox, Port
from bulkhead.actors.supervisor.actor import Shell
from bulkhead.actors.supervisor.effects import Spawn
from bulkhead.actors.supervisor.processes import Processes, private_directory
from bulkhead.engine.clerk import Clerk
from bulkhead.messages.base import SUPERVISOR_EPOCH, Epoch, Role
from bulkhead.messages.config import Config
from bulkhead.messages.inboxes import ToGateway, ToSupervisor
from bulkhead.messages.lifecycle import Launch


class _Host(Processes):
    """Starts every actor as a process but the gateway, which is a task."""

    def __init__(self, directory: str, clerk: Clerk) -> None:
        super().__init__(directory, listener=None)
        self._clerk = clerk
        self._gateway: Launch | None = None

    def spawn(self, order: Spawn) -> int | None:
        if order.role is not Role.GATEWAY:
            return super().spawn(order)
        self._gateway = Launch(order.config, self._directory, order.epoch)
        return None

    async def wait(self, epoch: Epoch) -> int:
        if self._gateway is not None and epoch == self._gateway.epoch:
            with Port[ToGateway](self._directory, epoch, ToGateway) as port:
                await self._clerk.run(Mailbox(port), self._gateway)
        return await super().wait(epoch)


class Background:
    """The actors die with this thread, and so with the process, however that ends."""

    def __init__(self, config: Config) -> None:
        self.settled = threading.Event()
        """It is ready, or has ended."""
        self.error: str | None = None
        """Why it has ended."""
        self.clerk = Clerk(self.settled.set)
        self._config = config
        self._token: trio.lowlevel.TrioToken | None = None
        self._stopping = False
        self._scope = trio.CancelScope()
        self._thread = threading.Thread(target=self._main, name="bulkhead", daemon=True)
        self._thread.start()

    def call_soon(self, function: Callable[[], None]) -> None:
        with suppress(trio.RunFinishedError):
            if self._token is not None:
                self._token.run_sync_soon(function)

    def stop(self) -> None:
        self._stopping = True
        self.call_soon(self._scope.cancel)
        self._thread.join()

    def _main(self) -> None:
        error = "the engine's supervisor failed"
        try:
            with (
                private_directory() as directory,
                Port[ToSupervisor](directory, SUPERVISOR_EPOCH, ToSupervisor) as port,
                closing(_Host(directory, self.clerk)) as host,
            ):
                error = trio.run(self._supervise, port, host) or "the engine has been shut down"
        finally:
            self.error = error
            self.settled.set()

    async def _supervise(self, port: Port[ToSupervisor], host: _Host) -> str | None:
        self._token = trio.lowlevel.current_trio_token()
        with self._scope:
            if not self._stopping:  # a stop may have come before there was a loop to tell
                return (await Shell(self._config, port, host).run()).error
        return None
