"""Times a round of speculation against a plain decode step, in one process.

    python benchmarks/rounds.py [--profile] --model-path FOLDER --speculative-algorithm ...

Other flags are those of `bulkhead serve`. The plain step is that of a server that does not
speculate. Two steps are in flight, and the time is the wall's. What is accepted hardly changes a
round's cost, so `--load-format dummy` will do.
"""

import argparse
import itertools
import random
import time
from collections import deque

import torch
from msgspec.structs import replace

from bulkhead.cli.serve import resolve
from bulkhead.gpu.results import Drawn
from bulkhead.gpu.startup import Startup
from bulkhead.messages.base import pack
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.requests import Sampling
from bulkhead.messages.steps import RESERVED_PAGE, Admission, Step

UNTIMED_STEPS, PROFILED_STEPS, PROFILED_KERNELS = 8, 8, 24


class Streams:
    def __init__(self, config: DeviceConfig) -> None:
        self._config, self._prepared = config, Startup(config).load()
        self._prepared.pool.protect(writable=True)
        self._in_flight: deque[Drawn] = deque()
        self._rows = range(0)

    def begin(self, streams: int, prompt_tokens: int, steps: int) -> None:
        """Reads the prompts, and gives each row the pages for so many whole blocks."""
        limits, pages = self._config.limits, itertools.count(RESERVED_PAGE + 1)
        needed = limits.pages_for(prompt_tokens + (UNTIMED_STEPS + steps) * limits.block)
        self._rows = range(streams)
        for row in self._rows:
            prompt = random.Random(row).choices(
                range(self._config.model.vocab_size), k=prompt_tokens
            )
            own = pack(itertools.islice(pages, needed))
            admissions = [Admission(row, pack(prompt), prompt_tokens, 0, own, Sampling(steps))]
            for done in range(0, prompt_tokens, limits.prefill_tokens):
                count = min(limits.prefill_tokens, prompt_tokens - done)
                self._launch(Step(0, [] if done else admissions, b"", pack([row]), pack([count])))

    def milliseconds(self, count: int, steps: int) -> float:
        """Of a step in which each row computes `count` tokens."""
        rows, drafted = self._rows, len(self._rows) * (count > 1)
        step = Step(0, [], b"", pack(rows), pack([count] * len(rows)), drafted=drafted)
        for number in range(UNTIMED_STEPS + steps):
            if number == UNTIMED_STEPS:
                started = time.perf_counter()
            self._launch(step)
        elapsed = time.perf_counter() - started
        self._in_flight.pop().wait(0)
        return 1000 * elapsed / steps

    def _launch(self, step: Step) -> None:
        runner = self._prepared.runner
        self._in_flight.append(runner.sample(runner.forward(runner.check(step))))
        if len(self._in_flight) == 2:
            self._in_flight.popleft().wait(0)


def print_profile(streams: Streams, count: int) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        streams.milliseconds(count, PROFILED_STEPS)
    kernels = sorted(profile.key_averages(), key=lambda each: -each.device_time_total)
    steps = UNTIMED_STEPS + PROFILED_STEPS
    print(f"{sum(each.device_time_total for each in kernels) / steps:9.1f} µs a step in kernels")
    for each in kernels[:PROFILED_KERNELS]:
        print(f"{each.device_time_total / steps:9.1f} {each.count / steps:5.0f}x {each.key[:90]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--input-len", type=int, nargs="+", default=[512])
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--profile", action="store_true", help="the first case, by GPU kernel")
    arguments, flags = parser.parse_known_args()
    config = resolve(["--max-total-tokens", "65536", *flags]).device
    if config.speculation is None:
        parser.error("--speculative-algorithm is needed")
    plain = Streams(replace(config, speculation=None, limits=replace(config.limits, block=1)))
    drafting = Streams(config)
    kinds = {"plain": (plain, 1), "backed off": (drafting, 1), "round": (drafting, config.block)}
    cases = list(itertools.product(arguments.streams, arguments.input_len))
    for size, prompt_tokens in cases:
        times = {}
        for name, (streams, count) in kinds.items():
            streams.begin(size, prompt_tokens, arguments.steps)
            times[name] = streams.milliseconds(count, arguments.steps)
        costs = (f"{name} {ms:.3f} ms ({ms / times['plain']:.3f})" for name, ms in times.items())
        print(f"{size} x {prompt_tokens} tokens:", ", ".join(costs), flush=True)
    for name, (streams, count) in kinds.items() if arguments.profile else ():
        print(name)
        streams.begin(*cases[0], PROFILED_STEPS)
        print_profile(streams, count)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
