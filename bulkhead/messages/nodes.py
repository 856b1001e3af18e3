"""What a node's supervisor reports of its processes, and what passes on the link between nodes."""

from typing import TypeAlias

from bulkhead.messages.base import Epoch, Message
from bulkhead.messages.inboxes import ToSupervisor


class Started(Message, frozen=True):
    epoch: Epoch
    pid: int


class Said(Message, frozen=True):
    """By a process to the supervisor, or on behalf of one that cannot speak."""

    epoch: Epoch
    message: ToSupervisor


class Exited(Message, frozen=True):
    epoch: Epoch
    status: int


Report: TypeAlias = Started | Said | Exited
