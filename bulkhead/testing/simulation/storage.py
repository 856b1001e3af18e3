"""A simulated storage actor, over a backend that is slow, fails and loses pages.

Like an executor, a dying storage actor continues the copies that it has begun until it has exited.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from random import Random
from typing import assert_never

from bulkhead.actors.scheduler.recovery import CANARY_PROMPT_TOKENS
from bulkhead.messages.base import Epoch, Message, Role, pack, unpack
from bulkhead.messages.cache_spec import PageLayout
from bulkhead.messages.faults import CANARY_OUTPUT_TOKENS
from bulkhead.messages.inboxes import ToStorage
from bulkhead.messages.lifecycle import PeerDown, PeerUp
from bulkhead.messages.nodes import Spawn
from bulkhead.messages.page_key import CacheKey, Key, chain_of, snapshot_key
from bulkhead.messages.requests import SamplingParams
from bulkhead.messages.tiers import (
    ClearStorage,
    Erase,
    Fetch,
    Fetched,
    Persist,
    Persisted,
    Probe,
    Probed,
)
from bulkhead.testing.simulation import images, model
from bulkhead.testing.simulation.damage import Tainted, causes_of
from bulkhead.testing.simulation.memory import Memory, Page
from bulkhead.testing.simulation.scenario import Scenario
from bulkhead.testing.simulation.world import QUICK_S, Process, World


class Backend:
    def __init__(self, scenario: Scenario, rng: Random) -> None:
        self.right: dict[Key, Page] = {}
        """Every page that the scenario's requests can compute."""
        self.pages: dict[Key, Page] = {}
        layout = PageLayout.of(scenario.config)
        self.blank = Page(*[[0] * layout.page_size * len(layout.pools)] * 2)
        """The contents that a short read leaves in a slot."""
        for call in scenario.calls:
            for prompt, asked in zip(call.prompts, call.tokens, strict=True):
                known = rng.random() < scenario.stored_share  # from another server
                inputs = images.embedded(asked, prompt.image_urls)
                cache_key = prompt.cache_key.with_images(map(images.decode, prompt.image_urls))
                for sampling in model.choices(prompt.sampling, prompt.choices):
                    output = model.continuation(inputs, sampling)
                    values = model.key_values(inputs + output, sampling)
                    chain = _chain(asked + output, values, cache_key, layout)
                    self.right |= chain
                    sparse = [key for key in map(snapshot_key, chain) if key in chain]
                    absent = {key for key in sparse if rng.random() < 0.6}
                    self.pages |= {key: chain[key] for key in chain if known and key not in absent}
        canary = SamplingParams(CANARY_OUTPUT_TOKENS)
        for length in range(1, CANARY_PROMPT_TOKENS + 1):
            tokens = [0] * length + model.continuation([0] * length, canary)
            self.right |= _chain(tokens, model.key_values(tokens, canary), CacheKey(), layout)


def _chain(
    tokens: list[int], values: list[int], cache_key: CacheKey, layout: PageLayout
) -> dict[Key, Page]:
    chain, size = {}, layout.page_size
    for info in chain_of(cache_key, pack(tokens), size):
        span = slice(info.position, info.position + size)
        if model.NAN in values[span] or model.TRAP in tokens[span]:
            break
        chain[info.key] = Page.of(values[span] * len(layout.pools), tokens[span], info.position)
        if layout.snapshot:
            state, last = model.recur(0, values[: span.stop]), span.stop - 1
            snapshot = Page.of([state], [tokens[last]], last).repeated(size * len(layout.pools))
            chain[snapshot_key(info.key)] = snapshot
    return chain


class StorageProcess(Process[ToStorage]):
    def __init__(
        self, world: World, spawn: Spawn, actor: Epoch, hosts: list[Memory], backend: Backend
    ) -> None:
        """`hosts` has the host tier of each of the replica's ranks on this node."""
        super().__init__(world, spawn, actor)
        self.hosts, self._backend = hosts, backend
        assert spawn.config.tiers and spawn.config.tiers.storage
        self._withheld: set[Key] = set()
        """The keys that have been erased since the last `Persist` began."""
        self._io_timeout_s = spawn.config.tiers.storage.io_timeout_s

    def receive(self, message: ToStorage) -> None:
        match message:
            case Probe():
                search = self._to_last if message.sparse else self._leading
                answer = Probed(message.ticket, search(message.keys))
                wait_s = self._io_timeout_s if self._fails() else 5 * QUICK_S
                self.world.within(wait_s, self.send, Role.CACHE_CONTROLLER, answer)
            case Fetch():
                self._fetch(message)
            case Persist():
                self._persist(message)
            case Erase():
                self._withheld.update(message.keys)
                for key in message.keys:
                    self._backend.pages.pop(key, None)
            case ClearStorage():
                raise AssertionError("no simulated client asks for this")
            case PeerUp() | PeerDown():
                pass
            case _:
                assert_never(message)

    def gone(self) -> None:
        for host in self.hosts:
            host.release_all(self)

    def _fails(self) -> bool:
        return self.world.rng.random() < self.world.scenario.storage_failure_share

    def _leading(self, keys: list[Key]) -> int:
        if keys and self._fails():
            self.world.note("page lost from storage")
            self._backend.pages.pop(self.world.rng.choice(keys), None)
        return 0 if self._fails() else len(list(takewhile(self._backend.pages.__contains__, keys)))

    def _to_last(self, keys: list[Key]) -> int:
        stored = (count for count, key in enumerate(keys, 1) if key in self._backend.pages)
        return 0 if self._fails() else max(stored, default=0)

    def _fetch(self, request: Fetch) -> None:
        count, slots = self._leading(request.keys), unpack(request.slots)
        assert len(slots) == len(request.keys), "a fetch has not one slot for each page"
        contents = [self._backend.pages[key] for key in request.keys[:count]]
        contents += [self._backend.blank] * (len(slots) - count)
        pages = list(zip(slots, contents, strict=True))
        moves = [partial(host.write, *page) for page in pages for host in self.hosts]
        self._copy(slots, moves, lambda: Fetched(request.ticket, count), writes=True)

    def _persist(self, request: Persist) -> None:
        slots, damaged, taken = unpack(request.slots), [], not self._fails()
        self._withheld.clear()

        def move(index: int) -> None:
            info, shares = request.pages[index], [host.read(slots[index]) for host in self.hosts]
            if info.is_snapshot:
                shares = [share.snapshot() for share in shares]
            if not all(share.passes(unpack(info.tokens), info.position) for share in shares):
                self.world.note("damaged slot kept from storage")
                damaged.append(slots[index])
                return
            right = self._backend.right.get(info.key)
            assert right, "a wrong page reached storage"
            expected = right.snapshot() if info.is_snapshot else right
            assert all(share == expected for share in shares), "a wrong page reached storage"
            if causes := causes_of(value for share in shares for value in share.values):
                right = Page([Tainted.of(value, causes) for value in right.values], right.checksums)
            if taken and info.key not in self._withheld:
                self._backend.pages[info.key] = right

        assert len(slots) == len(request.pages), "a persist has not one slot for each page"
        moves = [partial(move, index) for index in range(len(slots))]
        self._copy(
            slots, moves, lambda: Persisted(request.ticket, pack(damaged), taken), writes=False
        )

    def _copy(
        self,
        slots: Sequence[int],
        moves: Sequence[Callable[[], None]],
        answer: Callable[[], Message],
        *,
        writes: bool,
    ) -> None:
        purpose = "a fetch" if writes else "a persist"
        claims = {host: host.claim(self, purpose, slots, writes=writes) for host in self.hosts}
        left = list(moves)

        def make(move: Callable[[], None]) -> None:
            if self.exited:
                return
            move()
            left.remove(move)
            if not self.running:
                self.world.note("copy by a dying storage actor")
            if not left:
                for host, claim in claims.items():
                    host.release(claim)
                self.send(Role.CACHE_CONTROLLER, answer())

        pace_s = self._io_timeout_s if self._fails() else self.world.copy_s()
        for move in moves:
            self.world.within(pace_s, make, move)
