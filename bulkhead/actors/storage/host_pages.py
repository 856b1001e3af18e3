"""The host tiers of a node's ranks, as one row of slots that each hold a page to store."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from bulkhead.actors.storage.checksums import is_intact
from bulkhead.gpu.host_tier import map_for_cpu
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.layout import PageLayout
from bulkhead.messages.tiers import PageInfo
from bulkhead.storage.shares import node_shares


class HostPages:
    def __init__(self, config: DeviceConfig, descriptors: Sequence[int], slots: int) -> None:
        self.slots, self.page_bytes = slots, 0
        self._shares: list[tuple[slice, PageLayout, list[NDArray[np.uint8]]]] = []
        for share, ranks in node_shares(config).items():
            tiers = [map_for_cpu(own, descriptors[own.rank - config.rank], slots) for own in ranks]
            span = slice(self.page_bytes, self.page_bytes + share.layout.page_bytes)
            self._shares.append((span, share.layout, tiers))
            self.page_bytes = span.stop

    def read(self, slot: int, into: memoryview) -> None:
        for part, (tier, *_) in self._parts(into):
            np.copyto(part, tier[slot])

    def write(self, slot: int, data: memoryview) -> None:
        for part, tiers in self._parts(data):
            for tier in tiers:
                np.copyto(tier[slot], part)

    def is_intact(self, data: memoryview, page: PageInfo) -> bool:
        return all(is_intact(data[span], page, layout) for span, layout, _ in self._shares)

    def _parts(
        self, data: memoryview
    ) -> Iterator[tuple[NDArray[np.uint8], list[NDArray[np.uint8]]]]:
        return ((np.frombuffer(data[span], np.uint8), tiers) for span, _, tiers in self._shares)
