"""The body of `/status`, which the gateway writes and the operator's commands read."""

import msgspec

from bulkhead.messages.lifecycle import ActorStatus, ServerState


class Requests(msgspec.Struct, frozen=True):
    running: int
    waiting: int


class Pages(msgspec.Struct, frozen=True):
    total: int
    free: int
    cached: int
    in_use: int


class StatusReport(msgspec.Struct, frozen=True):
    state: ServerState
    actors: list[ActorStatus]
    requests: Requests
    pages: Pages
    degraded: list[str]
    standbys: int
    fault_injection: bool
    control: str
