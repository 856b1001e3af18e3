"""What is held for a replica's ranks, and which process is told of which part."""

import hashlib

import attrs
from msgspec.structs import replace

from bulkhead.messages.config import Config
from bulkhead.messages.lifecycle import HeldMemory


@attrs.define
class Memory:
    ranks: list[HeldMemory] = attrs.field(factory=list)
    """Empty until an executor has made the memory."""
    were_dropped: bool = False

    def __bool__(self) -> bool:
        return bool(self.ranks)

    def drop(self) -> None:
        self.ranks, self.were_dropped = [], True

    def for_executor(self, config: Config) -> list[tuple[Config, HeldMemory | None]]:
        ranks = range(config.parallelism.ranks)
        return [(replace(config, rank=r), self.ranks[r] if self else None) for r in ranks]

    def for_controller(self, config: Config) -> list[tuple[Config, HeldMemory | None]]:
        return self.for_storage(config)[:1]

    def for_storage(self, config: Config) -> list[tuple[Config, HeldMemory | None]]:
        """A process on each node. All name their values by the whole model's weights."""
        digests = [memory.weights_digest for memory in self.ranks]
        digest = digests[0] if len(digests) == 1 else hashlib.sha256(b"".join(digests)).digest()
        return [
            (replace(config, rank=first), replace(self.ranks[first], weights_digest=digest))
            for first, *_ in config.parallelism.by_node(config.replica).values()
        ]
