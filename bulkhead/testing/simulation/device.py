"""One rank's simulated pools and row tables, and the effect of a step on them."""

from collections.abc import Collection, Container, Iterator, Sequence
from random import Random

import attrs

from bulkhead.messages.base import Packed, cdiv, unpack
from bulkhead.messages.cache_spec import PageLayout, cache_groups, pool_pages
from bulkhead.messages.config import Config
from bulkhead.messages.requests import SamplingParams
from bulkhead.messages.steps import NOT_FINITE, RESERVED_PAGE, Admission, Step, Verify
from bulkhead.messages.updates import DEFAULT_VERSION
from bulkhead.testing.simulation import images, model
from bulkhead.testing.simulation.damage import (
    Damage,
    Tainted,
    broken_by,
    causes_of,
    mark_of,
    version_of,
)
from bulkhead.testing.simulation.memory import Memory, checksum


@attrs.define
class Row:
    admission: Admission
    tokens: list[int]
    length: int

    @property
    def sampling(self) -> SamplingParams:
        return self.admission.sampling

    @property
    def prompt_length(self) -> int:
        return self.admission.prompt_length

    @property
    def num_admitted(self) -> int:
        return len(unpack(self.admission.tokens))

    def append(self, run: list[int]) -> None:
        """Adds the sampled tokens, unless the step was a chunk in the middle of the prompt."""
        if self.length >= len(self.tokens):
            self.tokens += [max(token, 0) for token in run]


@attrs.define
class Table:
    """Every row's pages in one cache group."""

    _page_size: int
    _lookback: int | None
    pages: dict[int, list[int]] = attrs.field(factory=dict)

    def first_seen(self, position: int) -> int:
        """The first position that the token at `position` reads."""
        return max(0, position - self._lookback + 1) if self._lookback else 0

    def between(self, row: int, start: int, end: int) -> list[int]:
        return self.pages[row][start // self._page_size : cdiv(end, self._page_size)]

    def slot(self, row: int, position: int) -> int:
        index, offset = divmod(position, self._page_size)
        return self.pages[row][index] * self._page_size + offset

    def edit(self, triples: Packed) -> None:
        edits = unpack(triples)
        places = list(zip(edits[::3], edits[1::3], strict=True))
        assert len(set(places)) == len(places), "a page table entry is edited twice"
        for (row, index), page in zip(places, edits[2::3], strict=True):
            self.pages[row][index : index + 1] = [page]


class Rows:
    """The row tables. The real host check has seen each step before they do.

    The device reaches a step when those before it are done, so its lengths are exact.
    """

    def __init__(self, config: Config) -> None:
        size = config.limits.page_size
        self.tables = [Table(size, group.lookback) for group in cache_groups(config)]
        self._rows: dict[int, Row] = {}

    def __getitem__(self, row: int) -> Row:
        return self._rows[row]

    def apply(self, step: Step) -> list[tuple[int, int]]:
        """Returns each row of the batch, with how many tokens it computes."""
        for new in step.admissions:
            self._rows[new.row] = Row(new, unpack(new.tokens).tolist(), new.computed)
            for table, pages in zip(self.tables, new.pages, strict=True):
                table.pages[new.row] = unpack(pages).tolist()
        for group, triples in enumerate(step.page_edits):
            self.tables[group].edit(triples)
        inputs = unpack(step.inputs)
        for row, token in zip(inputs[::2], inputs[1::2], strict=True):
            self[row].tokens[self[row].length :] = [token]
        batch = list(zip(unpack(step.rows), unpack(step.counts), strict=True))
        for row, count in batch[step.drafted :]:
            known = len(self[row].tokens)
            assert self[row].length + count <= known, "a row computes tokens that it does not have"
        return batch


class Device:
    """A rank's held memory, which outlives its executors."""

    def __init__(self, config: Config, tokens: int, host_pages: int, fill: int) -> None:
        sizes = zip(cache_groups(config), pool_pages(config, tokens), strict=True)
        self._size = size = config.limits.page_size
        self.pools = [
            Memory(group.name, pages + 1, size // group.tokens_per_slot(size), fill=fill)
            for group, pages in sizes
        ]
        """A pool for each cache group."""
        layout = PageLayout.of(config)
        self.kv_pools, self.host_pages = len(layout.pools), host_pages
        slots = host_pages + layout.host_snapshots(host_pages)
        self.host = Memory("slot", slots, size, self.kv_pools) if config.tiers else None
        self.tokens = tokens
        self.writer: object = None
        self.spoiled = False
        self.weights: dict[int, Damage] = {}
        """The damage to the weights, by its offset."""
        self.half_loaded = False
        self.version = DEFAULT_VERSION

    def scribble(self, rng: Random) -> None:
        for pool in rng.sample(self.pools, rng.randint(1, len(self.pools))):
            pool.scribble(rng)

    def damaged(
        self, part: int, pages: Sequence[int], request: Verify
    ) -> Iterator[tuple[int, list[int]]]:
        """The indices in `request` of this pool's damaged pages, each with its wrong values."""
        pool, size, tokens = self.pools[part], self._size, unpack(request.tokens)
        for at, (page, start) in enumerate(zip(pages, unpack(request.positions), strict=True)):
            held, end = pool.read(page), start + size
            expected = tokens[at * size : (at + 1) * size][-pool.page_size :]
            positions = range(end - pool.page_size, end)
            wrong = [
                value
                for value, recorded, token, position in zip(
                    held.values, held.checksums, expected, positions, strict=True
                )
                if token >= 0
                and (
                    recorded != checksum(value, token, position)
                    or (isinstance(value, Tainted) and value.broken)
                )
            ]
            if page != RESERVED_PAGE and wrong:
                assert model.TORN not in wrong, "a request has lost its state to a torn write"
                yield at, wrong


class Recurrence:
    """One row's recurrent state during a step, which starts from a snapshot and its inputs."""

    def __init__(self, pools: list[Memory], tables: list[Table], number: int, start: int) -> None:
        self._snapshots, self._inputs = pools
        self._saves, self._pages = (table.pages[number] for table in tables)
        index, within = divmod(start, self._inputs.page_size)
        read = self._saves[index - 1 : index] if index else []
        self._snapshots.check("a step", read, writes=False)
        inputs = self._inputs.gather(self._pages[index : index + 1])[:within]
        self.read = [self._snapshots.values[read[0]] if read else 0, *inputs]
        self.state = model.recur(self.read[0], inputs)

    def advance(self, value: int, token: int, position: int) -> None:
        self.state = model.recur(self.state, [value])
        if isinstance(value, Tainted):
            self.state = Tainted.of(self.state, value.causes)
        for pool, slot in self.written(position):
            held = value if pool is self._inputs else self.state
            pool.values[slot], pool.checksums[slot] = held, checksum(held, token, position)

    def written(self, position: int) -> Iterator[tuple[Memory, int]]:
        """The slots that the token at this position writes."""
        index, within = divmod(position, size := self._inputs.page_size)
        if (page := self._pages[index]) != RESERVED_PAGE:
            yield self._inputs, page * size + within
        if (page := self._saves[index]) != RESERVED_PAGE and within == size - 1:
            self._snapshots.check("a step", [page], writes=True)
            yield self._snapshots, page


class Pass:
    """Runs one row through one rank's layers, a token at a time, from what its pages hold."""

    def __init__(self, device: Device, rows: Rows, number: int, count: int) -> None:
        self.row, self._number = rows[number], number
        kv = device.kv_pools
        self._pools = list(zip(device.pools[:kv], rows.tables[:kv], strict=True))
        start, end = self.row.length, self.row.length + count
        for pool, table in self._pools:
            pool.check("a step", table.between(number, table.first_seen(start), end), writes=False)
            pool.check("a step", table.between(number, start, end), writes=True)
        self._held = [pool.gather(table.pages[number])[:start] for pool, table in self._pools]
        self._kv_spoiled_from = self._spoiled_from = end
        self.causes = frozenset[Damage]()
        self._embeddings: dict[int, int] = {}
        """By position, what the model reads in place of a placeholder."""
        self.positions, self._recurrence = range(start, end), None
        if device.pools[kv:]:
            self._recurrence = Recurrence(device.pools[kv:], rows.tables[kv:], number, start)
            self._right_state = model.recur(0, self._held[0])

    @property
    def key_values(self) -> list[int]:
        """The KV of every position so far."""
        return self._held[0]

    def read_images(self, files: Container[str]) -> None:
        """As on a real device, an image whose file is gone has features that are not finite."""
        for image in self.row.admission.images:
            value = images.embedding(image) if image.path in files else model.OVERFLOW
            self._embeddings |= dict.fromkeys(images.positions(image), value)

    def trace(self, weights: Collection[Damage]) -> None:
        """Finds the damage that the pass reads, which then taints all that it writes."""
        start, read = self.row.length, self._recurrence.read if self._recurrence else []
        for (_, table), values in zip(self._pools, self._held, strict=True):
            read += values[table.first_seen(start) :]
        self.causes = causes_of(read).union(weights)
        if any(self.row.tokens[: self.row.prompt_length]):  # or it is the canary
            for damage in *broken_by(read), *weights:
                damage.readers.add(f"r{self.row.sampling.seed}")

    def check_version(self, version: str) -> None:
        """Asserts that these weights computed the KV that the pass reads, and marks its own."""
        for (_, table), values in zip(self._pools, self._held, strict=True):
            seen = values[table.first_seen(self.row.length) :]
            read = (value for value in seen if value not in (model.NAN, model.GARBAGE))
            assert {*map(version_of, read)} <= {version}, "a step reads KV of other weights"
        if version != DEFAULT_VERSION:
            self.causes |= {mark_of(version)}

    def tear(self) -> None:
        """Leaves all the recurrent state that the pass would write half written."""
        if self._recurrence:
            for position in self.positions:
                for pool, slot in self._recurrence.written(position):
                    pool.values[slot] = model.TORN

    def spoil(self, rng: Random, *, drafted: bool) -> None:
        """Makes the logits not finite from some position on, and perhaps the KV too."""
        start, end = self.row.length, self._spoiled_from
        self._spoiled_from = rng.randrange(start, end) if drafted else start
        self._kv_spoiled_from = rng.choice([self._spoiled_from, end])

    def compute(self, token: int) -> None:
        position = len(self._held[0])
        embedding = self._embeddings.get(position, token)
        value = model.key_value(self._seen_from(position), embedding, self.row.sampling)
        if position >= self._kv_spoiled_from:
            value = model.NAN
        if self.causes:
            value = Tainted.of(value, self.causes)
        for (pool, table), values in zip(self._pools, self._held, strict=True):
            slot = table.slot(self._number, position)
            pool.values[slot], pool.checksums[slot] = value, checksum(value, token, position)
            values.append(value)
        if self._recurrence:
            self._recurrence.advance(value, token, position)
            self._right_state = model.recur(self._right_state, [value])

    def draw(self) -> int:
        """Samples after the last computed token, as if the other ranks held the same KV."""
        if (position := len(self._held[0]) - 1) >= self._spoiled_from:
            return NOT_FINITE
        return model.draw(self._seen_from(position), self.row.sampling)

    def _seen_from(self, position: int) -> list[int]:
        seen = self._held[0]
        for (_, table), values in zip(self._pools[1:], self._held[1:], strict=True):
            seen = model.attended(seen, values[table.first_seen(position) :])
        # As with a window, a right state adds nothing, and any other changes all that follows.
        if self._recurrence and self._recurrence.state != self._right_state:
            seen = [*seen, self._recurrence.state]
        return seen
