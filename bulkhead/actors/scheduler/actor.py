"""The shell around the scheduler's core."""

import trio

from bulkhead.actors.child import Actor
from bulkhead.actors.mailbox import Mailbox
from bulkhead.actors.scheduler.core import Scheduler
from bulkhead.messages.base import Role
from bulkhead.messages.inboxes import ToScheduler
from bulkhead.messages.lifecycle import Launch, Ready


async def run(mailbox: Mailbox[ToScheduler], launch: Launch) -> None:
    scheduler = Scheduler(launch.config)
    mailbox.send(Role.SUPERVISOR, Ready())
    async for burst in mailbox:
        now = trio.current_time()
        for message in burst:
            mailbox.send_all(scheduler.receive(message, now))
        mailbox.send_all(scheduler.advance(now))


SCHEDULER = Actor(Role.SCHEDULER, ToScheduler, run)
