"""The multi-turn load, with every answer checked. Together its histories outgrow the pool."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.server import tiny
from tests.server.tiers import new_salt

CLIENTS, CONVERSATIONS, TURNS, NEW_TOKENS = 3, 4, 3, 200


class Conversations:
    """They go on until the block ends, each client taking turns in several at once."""

    def __init__(self, server, cold):
        self._server, self._cold = server, cold
        self._scripts = [list(self._script(seed)) for seed in range(CONVERSATIONS)]
        self._over = threading.Event()
        self.hits = []
        """The cached tokens of each turn, by tier."""

    def __enter__(self):
        self._threads = ThreadPoolExecutor(CLIENTS)
        self._clients = [self._threads.submit(self._talk, seed) for seed in range(CLIENTS)]
        return self

    def __exit__(self, *_):
        self._over.set()
        self._threads.shutdown()
        for client in self._clients:
            client.result()

    def wait_for_host_hits(self, count):
        def has_had_them():
            hits = sum(bool(each["host"]) for each in self.hits[earlier:])
            return hits >= count or any(each.done() for each in self._clients)

        earlier = len(self.hits)
        self._server.until(has_had_them, f"{count} turns that hit in the host tier")

    def _script(self, seed):
        history = []
        for turn in range(TURNS):
            history = history + tiny.prompt(f"{seed} {turn}", NEW_TOKENS)
            yield history
            history = history + self._cold.answer(history).tokens

    def _talk(self, seed):
        draw = random.Random(seed)
        while True:
            salted = [(script, new_salt()) for script in self._scripts]
            for turn in range(TURNS):
                for script, salt in draw.sample(salted, len(salted)):
                    if self._over.is_set():
                        return
                    self.hits.append(self._cold.check(self._server, script[turn], cache_salt=salt))
