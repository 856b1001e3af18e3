"""The shell around the scheduler's core."""

import trio

from bulkhead.actors.child import Actor
from bulkhead.actors.mailbox import Mailbox
from bulkhead.actors.scheduler.core import Scheduler
from bulkhead.messages.base import Role
from bulkhead.messages.inboxes import ToScheduler
from bulkhead.messages.lifecycle import Launch, Ready

TICK_S = 0.1


async def run(mailbox: Mailbox[ToScheduler], launch: Launch) -> None:
    scheduler = Scheduler(launch.config)
    mailbox.send(Role.SUPERVISOR, Ready())

    async def keep_deadlines() -> None:
        while launch.config.scheduler.queue_timeout_s is not None:
            await trio.sleep(TICK_S)
            mailbox.send_all(scheduler.advance(trio.current_time()))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_deadlines)
        async for burst in mailbox:
            now = trio.current_time()
            for message in burst:
                mailbox.send_all(scheduler.receive(message, now))
            mailbox.send_all(scheduler.advance(now))


SCHEDULER = Actor(Role.SCHEDULER, ToScheduler, run)
