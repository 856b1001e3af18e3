"""What a node's supervisor reports of its processes, and what passes on the link between nodes."""

from typing import TypeAlias

from bulkhead.messages.base import Epoch, Message, Role
from bulkhead.messages.config import Config
from bulkhead.messages.inboxes import ToSupervisor
from bulkhead.messages.lifecycle import HeldMemory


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


class Hello(Message, frozen=True):
    """Opens a session. Nodes of other versions must be able to read this, and `Refused`."""

    node: int
    incarnation: bytes
    """Tells a node that comes back from one that was started anew."""
    terms: dict[str, str]


class Refused(Message, frozen=True):
    reason: str


class Welcome(Message, frozen=True):
    keep_memory: bool
    """What the node holds was made for this node 0."""


class Beat(Message, frozen=True):
    pass


class Relayed(Message, frozen=True):
    """Actors' messages, as they encoded them."""

    to: Epoch
    frames: list[bytes]


class Present(Message, frozen=True):
    """The processes of node 0 to which those of other nodes may write."""

    epochs: list[Epoch]


class StartProcess(Message, frozen=True):
    role: Role
    epoch: Epoch
    config: Config
    memory: HeldMemory | None


class KillProcess(Message, frozen=True):
    epoch: Epoch


class DropMemory(Message, frozen=True):
    replica: int


class Draining(Message, frozen=True):
    """Node 0 is finishing its requests, so a node that is asked to stop should see them out."""


class Dismissed(Message, frozen=True):
    """The answer to whatever is sent in a session that node 0 has ended."""


class Farewell(Message, frozen=True):
    """The sender is exiting."""

    error: str | None = None


FromNode: TypeAlias = Hello | Beat | Relayed | Report | Farewell
ToNode: TypeAlias = (
    Welcome
    | Refused
    | Beat
    | Relayed
    | Present
    | StartProcess
    | KillProcess
    | DropMemory
    | Draining
    | Dismissed
    | Farewell
)
