"""The gateway's shell: feeds the inbox to the ledger, and serves HTTP beside it."""

import math
import os
import socket

import trio

from bulkhead.actors.child import Actor
from bulkhead.actors.mailbox import Mailbox
from bulkhead.gateway.ledger import Ledger
from bulkhead.gateway.ops.desk import Desk
from bulkhead.gateway.ops.openapi import with_document
from bulkhead.gateway.router import Router
from bulkhead.gateway.routes import Generation
from bulkhead.gateway.server import Door, serve
from bulkhead.gateway.uplink import Uplink
from bulkhead.messages.base import Role
from bulkhead.messages.inboxes import ToGateway
from bulkhead.messages.lifecycle import (
    Drained,
    Launch,
    MakeWay,
    Ready,
    ServerStatus,
    Shutdown,
)

LAST_FLUSH_S = 1.0
"""How long a shutdown waits for slow clients to take their error."""

LAST_LINES_S = 0.5
"""And then for whoever reads the log."""


async def run(mailbox: Mailbox[ToGateway], launch: Launch) -> None:
    ledger = Ledger(launch.config, launch.epoch)
    uplink = Uplink(mailbox, ledger)
    desk = Desk(launch, uplink)
    routes = [*Generation(launch.config, uplink, desk.journal).routes(), *desk.routes]
    router = Router(with_document(routes), launch.config, desk.journal)
    informed = trio.Event()
    door = Door()

    async def listen() -> None:
        # A replacement must not answer "starting" to clients of a server that is ready.
        await informed.wait()
        # Only our duplicate is closed: the socket and its backlog outlive every gateway.
        with socket.socket(fileno=os.dup(launch.descriptors[0])) as listener:
            await serve(listener, router.handle, door)
        await sign_off()

    async def drain(patience_s: float) -> None:
        with trio.move_on_after(patience_s):
            await router.quiet()
        await sign_off()

    async def sign_off() -> None:
        with trio.move_on_after(LAST_LINES_S):
            await desk.journal.flush()
        mailbox.send(Role.SUPERVISOR, Drained())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(listen)
        nursery.start_soon(desk.run)
        mailbox.send(Role.SUPERVISOR, Ready())
        async for burst in mailbox:
            now = trio.current_time()
            for message in burst:
                desk.overhear(message)
                match message:
                    case MakeWay():
                        door.close()
                    case ServerStatus():
                        informed.set()
                        if message.state == "draining" and ledger.status.state != "draining":
                            nursery.start_soon(drain, math.inf)
                    case Shutdown():
                        nursery.start_soon(drain, LAST_FLUSH_S)
                uplink.receive(message, now)
            uplink.advance()


GATEWAY = Actor(Role.GATEWAY, ToGateway, run)
