"""The gateway's shell: feeds the inbox to the ledger, and serves HTTP beside it."""

import math
import os
import socket

import trio

from bulkhead.actors.child import Actor
from bulkhead.actors.mailbox import Mailbox
from bulkhead.gateway.ledger import Ledger
from bulkhead.gateway.routes import Routes
from bulkhead.gateway.server import Door, serve
from bulkhead.messages.base import Role
from bulkhead.messages.inboxes import ToGateway
from bulkhead.messages.lifecycle import (
    Drained,
    IncidentsChanged,
    Launch,
    MakeWay,
    Ready,
    ServerStatus,
    Shutdown,
)

LAST_FLUSH_S = 1.0
"""How long a shutdown waits for slow clients to take their error."""


async def run(mailbox: Mailbox[ToGateway], launch: Launch) -> None:
    ledger = Ledger(launch.config, launch.epoch)
    routes = Routes(ledger, mailbox, launch)
    informed = trio.Event()
    door = Door()

    async def listen() -> None:
        # A replacement must not answer "starting" to clients of a server that is ready.
        await informed.wait()
        # Only our duplicate is closed: the socket and its backlog outlive every gateway.
        with socket.socket(fileno=os.dup(launch.descriptors[0])) as listener:
            await serve(listener, routes.handle, door)
        mailbox.send(Role.SUPERVISOR, Drained())

    async def drain(patience_s: float) -> None:
        with trio.move_on_after(patience_s):
            await routes.quiet()
        mailbox.send(Role.SUPERVISOR, Drained())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(listen)
        mailbox.send(Role.SUPERVISOR, Ready())
        async for burst in mailbox:
            now = trio.current_time()
            for message in burst:
                match message:
                    case IncidentsChanged():
                        routes.note_incidents(message.incidents)
                        continue
                    case MakeWay():
                        door.close()
                        continue
                    case ServerStatus():
                        informed.set()
                        if message.state == "draining" and ledger.status.state != "draining":
                            nursery.start_soon(drain, math.inf)
                    case Shutdown():
                        nursery.start_soon(drain, LAST_FLUSH_S)
                ledger.receive(message, now)
            mailbox.send_all(ledger.advance(now))


GATEWAY = Actor(Role.GATEWAY, ToGateway, run)
