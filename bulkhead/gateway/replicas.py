"""What the gateway knows of each replica, and where a request is best sent."""

from collections.abc import Sequence

import attrs
from msgspec.structs import replace

from bulkhead.gateway.orders import Request
from bulkhead.gateway.routing import Routing
from bulkhead.messages.config import Config
from bulkhead.messages.lifecycle import ReplicaStatus, ServerStatus
from bulkhead.messages.requests import Load, RequestId


@attrs.define
class Replica:
    index: int
    load: Load
    status: ReplicaStatus = attrs.field(factory=lambda: ReplicaStatus("ready"))
    requests: set[RequestId] = attrs.field(factory=set)
    """Those that it has been handed. Unlike `load`, this is never late."""

    @property
    def lost(self) -> bool:
        return self.status.state == "lost"

    @property
    def full(self) -> bool:
        return len(self.requests) >= self.load.seats

    @property
    def busy(self) -> int:
        """Those without a seat count twice."""
        return len(self.requests) + max(len(self.requests) - self.load.seats, 0)


class Replicas:
    def __init__(self, config: Config) -> None:
        count = config.parallelism.replicas
        self._config = config
        self.each = [Replica(index, self._no_load(index)) for index in range(count)]
        self.routing = Routing(count)

    @property
    def serving(self) -> list[Replica]:
        """All but the lost."""
        return [replica for replica in self.each if not replica.lost]

    @property
    def seats(self) -> int:
        return sum(replica.load.seats for replica in self.serving)

    @property
    def load(self) -> Load:
        """Of them all."""
        loads = [replica.load for replica in self.each]
        counts = {
            name: sum(getattr(load, name) for load in loads) for name in Load.__struct_fields__
        }
        total, usage = replace(loads[0], **counts), counts["window_usage"] / len(loads)
        return replace(total, window_usage=usage, speculating=bool(total.speculating), replica=0)

    @property
    def why_lost(self) -> str | None:
        """If they all are."""
        if self.serving:
            return None
        reasons = dict.fromkeys(replica.status.reason for replica in self.each)
        return f"no replica can serve: {'; '.join(reasons)}"

    def note_status(self, status: ServerStatus) -> None:
        for replica, news in zip(self.each, status.replicas, strict=False):
            replica.status = news
            if replica.lost:
                self.routing.forget(replica.index)
        config = self._config
        pools = max(config.tiers.host_ratio, 1) if config.tiers else 1
        cached = status.pool_tokens * pools if config.scheduler.prefix_cache else 0
        self.routing.capacity_tokens = int(cached)

    def lose_scheduler(self, index: int) -> None:
        self.each[index].load = self._no_load(index)
        self.routing.forget(index)

    def choose(self, request: Request, among: Sequence[Replica]) -> int:
        ready = [replica for replica in among if replica.status.state == "ready"]
        seated = [replica for replica in ready if not replica.full]
        busy = {replica.index: replica.busy for replica in seated or ready or among}
        return self.routing.choose(request.tokens, request.prompt.salt, busy)

    def _no_load(self, index: int) -> Load:
        return Load(seats=self._config.limits.rows, replica=index)
