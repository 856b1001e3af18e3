"""The blocking steps between slots and a backend. Threads run them, several at a time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, TypeAlias

import attrs
import numpy as np

from bulkhead.actors.storage.host_pages import HostPages
from bulkhead.actors.storage.loan import Loan
from bulkhead.messages.tiers import ROOT_KEY, Key, PageInfo
from bulkhead.storage import Backend, values
from bulkhead.storage.keys import Namespace
from bulkhead.storage.values import HEADER_BYTES, Condition

Outcome: TypeAlias = Literal["fetched", "missing", "corrupt"]

PART_BYTES = 4 << 20
PART_PAGES = 256
"""A batch is cut into parts of at most these, or of one page, to spread it over threads."""


@attrs.define
class Store:
    backend: Backend
    _namespace: Namespace
    _pages: HostPages
    _puts: dict[object, list[Key]] = attrs.field(factory=dict)

    @property
    def value_bytes(self) -> int:
        return HEADER_BYTES + self._pages.page_bytes

    def parts(self, pages: int) -> list[slice]:
        step = max(1, min(PART_PAGES, PART_BYTES // self.value_bytes))
        return [slice(first, first + step) for first in range(0, pages, step)]

    def being_written(self) -> set[Key]:
        """By any thread, abandoned or not."""
        return {key for keys in self._puts.copy().values() for key in keys}

    def present(self, keys: Sequence[Key]) -> list[bool]:
        answers = self.backend.exists(self._stored(keys))
        return [bool(answer) for _, answer in zip(keys, answers, strict=True)]

    def count_leading(self, keys: Sequence[Key]) -> int:
        """Asks about few at first, since most prompts are not stored at all."""
        count, step = 0, 1
        while count < len(keys):
            answers = self.present(keys[count : count + step])
            if not all(answers):
                return count + answers.index(False)
            count, step = count + len(answers), min(8 * step, PART_PAGES)
        return count

    def refresh(self, keys: Sequence[Key]) -> set[Key]:
        """Returns those that are stored."""
        present = [key for key, there in zip(keys, self.present(keys), strict=True) if there]
        self.backend.touch(self._stored(present))
        return set(present)

    def fetch(self, keys: Sequence[Key], slots: Sequence[int], loan: Loan) -> list[Outcome]:
        stored = self._stored(keys)
        buffers = [_buffer(self.value_bytes + 1) for _ in keys]  # a longer value fills it
        lengths = self.backend.get(stored, buffers)
        outcomes: dict[bytes, Outcome] = {}
        for key, slot, buffer, length in zip(stored, slots, buffers, lengths, strict=True):
            value = buffer[:length]
            if length is None:
                outcomes[key] = "missing"
            elif length == self.value_bytes and values.examine(value, key) is Condition.INTACT:
                loan.write(slot, value[HEADER_BYTES:])
                outcomes[key] = "fetched"
            else:
                outcomes[key] = "corrupt"
        with suppress(Exception):  # a store that cannot be written to still serves
            self.backend.delete([key for key in stored if outcomes[key] == "corrupt"])
            self.backend.touch([key for key in stored if outcomes[key] == "fetched"])
        return [outcomes[key] for key in stored]

    def seal(self, pages: Mapping[int, PageInfo], loan: Loan) -> dict[int, memoryview]:
        """The value for each slot that still matches its checksums."""
        sealed = {}
        for slot, page in pages.items():
            value = _buffer(self.value_bytes)
            loan.read(slot, value[HEADER_BYTES:])
            if self._pages.is_intact(value[HEADER_BYTES:], page):
                key, parent = self._stored([page.key, page.parent])
                values.seal(value, key, None if page.parent == ROOT_KEY else parent)
                sealed[slot] = value
        return sealed

    def put(self, sealed: Mapping[Key, memoryview], loan: Loan) -> int:
        keys, call = list(sealed), object()
        with loan.held():  # once the request is answered, no write begins unseen
            self._puts[call] = keys
        try:
            count = self.backend.put(dict(zip(self._stored(keys), sealed.values(), strict=True)))
        finally:
            del self._puts[call]
        if not 0 <= count <= len(keys):
            raise ValueError(f"put says that it stored {count} of {len(keys)} values")
        return int(count)

    def erase(self, keys: Sequence[Key]) -> None:
        self.backend.delete(self._stored(keys))

    def _stored(self, keys: Sequence[Key]) -> list[bytes]:
        return [self._namespace.stored_key(key) for key in keys]


def _buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data  # unlike a bytearray, it is not zeroed under the GIL
