"""Orders to a supervisor. They go through its private directory, out of HTTP clients' reach."""

from collections.abc import Iterator
from contextlib import contextmanager

from bulkhead.actors.mailbox import Port
from bulkhead.cli import values
from bulkhead.cli.options import value
from bulkhead.cli.remote import Status
from bulkhead.messages.base import OPERATOR_EPOCH, SUPERVISOR_EPOCH, Message
from bulkhead.messages.config import StartError

TIMEOUT = value("--timeout SECONDS", values.above_zero, "600", "How long to wait for the result.")


@contextmanager
def ordering(status: Status, *orders: Message) -> Iterator[None]:
    """Wait for their effect inside the block: leaving it drops any that is still on its way."""
    if not status.within_reach:
        raise StartError(
            f"cannot reach the supervisor through {status.control}: only the user who started the "
            "server can, on its machine and in its container"
        )
    with Port[Message](status.control, OPERATOR_EPOCH, None) as port:
        for order in orders:
            port.send(SUPERVISOR_EPOCH, order)
        yield
