"""Starts, watches and reaps the processes of one node, and reports on them. It decides nothing."""

from collections.abc import Callable

import trio

from bulkhead.actors.mailbox import Port
from bulkhead.actors.supervisor.effects import Spawn
from bulkhead.actors.supervisor.liveness import Liveness
from bulkhead.actors.supervisor.processes import Host
from bulkhead.messages.base import Epoch, Role
from bulkhead.messages.faults import Faulted, FaultKind
from bulkhead.messages.inboxes import ToSupervisor
from bulkhead.messages.lifecycle import Heartbeat, Ready
from bulkhead.messages.nodes import Exited, Report, Said, Started

TICK_S = 0.25


class Keeper:
    def __init__(
        self,
        host: Host,
        port: Port[ToSupervisor],
        report: Callable[[Report], None],
        nursery: trio.Nursery,
    ) -> None:
        self.running: dict[Epoch, Role] = {}
        self._host, self._port, self._report, self._nursery = host, port, report, nursery
        self._liveness: dict[Epoch, Liveness] = {}
        self._starting: set[Epoch] = set()
        nursery.start_soon(self._listen)
        nursery.start_soon(self._watch)

    def spawn(self, order: Spawn) -> None:
        epoch = order.epoch
        try:
            pid = self._host.spawn(order)
        except OSError as error:  # out of processes, memory or descriptors, perhaps not for long
            self._report(Said(epoch, Faulted(FaultKind.CRASH, f"cannot be started: {error}")))
            self._report(Exited(epoch, 1))
            return
        self.running[epoch] = order.role
        self._starting.add(epoch)
        if pid is not None:
            self._liveness[epoch] = Liveness(pid, order.config.supervisor.watchdog_timeout_s)
            self._report(Started(epoch, pid))
        self._nursery.start_soon(self._reap, epoch)

    def kill(self, epoch: Epoch) -> None:
        if epoch in self.running:
            self._host.kill(epoch)

    async def _reap(self, epoch: Epoch) -> None:
        status = await self._host.wait(epoch)
        del self.running[epoch]
        self._liveness.pop(epoch, None)
        self._starting.discard(epoch)
        self._port.forget(epoch, unlink=True)
        self._report(Exited(epoch, status))

    async def _listen(self) -> None:
        while True:
            for sender, message in await self._port.receive():
                if liveness := self._liveness.get(sender):
                    liveness.heard()
                if isinstance(message, Ready):
                    self._starting.discard(sender)
                if not isinstance(message, Heartbeat):
                    self._report(Said(sender, message))

    async def _watch(self) -> None:
        while True:
            now = trio.current_time()
            for epoch, liveness in self._liveness.items():
                if fault := liveness.check(now, starting=epoch in self._starting):
                    self._report(Said(epoch, fault))
            await trio.sleep(TICK_S)
