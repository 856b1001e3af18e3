"""Where the time of a prompt and of a decode step goes, by kernel, in one process.

    python -m benchmarks.steps --model-path FOLDER --load-format dummy [--streams 1 64]

Other flags are those of `bulkhead serve`. Two steps are in flight, and a step's time is the wall's,
with no profiler on. A CPU's profile has only PyTorch's operators, and none of the C kernels.
On Hopper, a kernel's time includes its wait for earlier ones, so the times add up to more.
"""

import argparse
import itertools
import random
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace
from torch.profiler import ProfilerActivity

from bulkhead.config.resolve import resolve_flags
from bulkhead.gpu.runner.startup import Startup
from bulkhead.gpu.runner.unscheduled import UnscheduledTables
from bulkhead.gpu.sampler.output import SamplerOutput
from bulkhead.messages.base import Packed, pack
from bulkhead.messages.cache_spec import state_groups
from bulkhead.messages.config import DeviceConfig
from bulkhead.messages.requests import SamplingParams
from bulkhead.messages.steps import RESERVED_PAGE, Admission, Step

UNTIMED_STEPS, PROFILED_STEPS, PROFILED_KERNELS = 8, 8, 24


class Streams:
    def __init__(self, config: DeviceConfig) -> None:
        self._config, self._prepared = config, Startup(config).load()
        self._prepared.pool.protect(writable=True)
        self._in_flight: deque[SamplerOutput] = deque()
        self._rows = range(0)
        self._admissions: list[Admission] = []
        """Those that the first decode step is still to carry."""

    def begin(self, streams: int, prompt_tokens: int, steps: int) -> None:
        """Reads the prompts, and gives each row the pages for so many whole blocks."""
        limits, pages = self._config.limits, itertools.count(RESERVED_PAGE + 1)
        needed = limits.pages_for(prompt_tokens + (UNTIMED_STEPS + steps) * limits.num_draft_tokens)
        self._rows, self._admissions = range(streams), []
        tables, sampling = UnscheduledTables(self._config), SamplingParams(steps)
        for row in self._rows:
            words, own = range(self._config.model.vocab_size), list(itertools.islice(pages, needed))
            tokens = pack(random.Random(row).choices(words, k=prompt_tokens + 1))
            for done in range(0, prompt_tokens, limits.prefill_tokens):
                count = min(limits.prefill_tokens, prompt_tokens - done)
                held = tables.for_step(row, own, done, done + count)
                admission = Admission(row, tokens, prompt_tokens, done, held, sampling)
                self._launch(Step(0, [admission], [], pack([row]), pack([count])))
            held = self._decode_tables(row, own)
            self._admissions.append(
                Admission(row, tokens, prompt_tokens, prompt_tokens, held, sampling)
            )

    def _decode_tables(self, row: int, pages: list[int]) -> list[Packed]:
        """Recurrent state goes round a few pages. They lack the prompt's, which changes no time."""
        limits, states = self._config.limits, len(state_groups(self._config))
        size = limits.pages_for(2 * limits.num_draft_tokens) + 2
        ring = pack(RESERVED_PAGE + 1 + row * size + index % size for index in range(len(pages)))
        return [pack(pages)] * (len(self._prepared.runner.pools) - states) + [ring] * states

    def milliseconds(self, count: int, steps: int) -> float:
        """Of a step in which each row computes `count` tokens."""
        rows, drafted = self._rows, len(self._rows) * (count > 1)
        step = Step(0, [], [], pack(rows), pack([count] * len(rows)), drafted=drafted)
        for number in range(UNTIMED_STEPS + steps):
            if number == UNTIMED_STEPS:
                started = time.perf_counter()
            self._launch(replace(step, admissions=self._admissions))
            self._admissions = []
        elapsed = time.perf_counter() - started
        self._finish()
        return 1000 * elapsed / steps

    def profile_steps(self, count: int) -> None:
        with self.profiled(UNTIMED_STEPS + PROFILED_STEPS, "a step"):
            self.milliseconds(count, PROFILED_STEPS)

    @contextmanager
    def profiled(self, repeats: int, unit: str) -> Iterator[None]:
        """Prints the kernels that the block launches, the dearest first."""
        on_gpu = self._config.executor.device == "cuda"
        self._finish()
        activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
        with torch.profiler.profile(activities=[activity]) as profile:
            yield
            self._finish()
        spent, launches = defaultdict[str, float](float), Counter[str]()
        for name, microseconds in _own_times(profile.events(), on_gpu):
            spent[name] += microseconds / repeats
            launches[name] += 1
        print(f"{sum(spent.values()):9.1f} µs {unit} in kernels")
        for name in sorted(spent, key=lambda name: -spent[name])[:PROFILED_KERNELS]:
            print(f"{spent[name]:9.1f} {launches[name] / repeats:5.0f}x {name[:90]}")

    def _finish(self) -> None:
        while self._in_flight:
            self._in_flight.popleft().wait(0)

    def _launch(self, step: Step) -> None:
        runner = self._prepared.runner
        self._in_flight.append(runner.sample(runner.forward(runner.check(step))))
        if len(self._in_flight) == 2:
            self._in_flight.popleft().wait(0)


def _own_times(events: Iterable[Any], on_gpu: bool) -> Iterator[tuple[str, float]]:
    """A kernel may start early and wait for the one before it, which does not count as its time."""
    if not on_gpu:
        yield from ((event.key, event.self_cpu_time_total) for event in events)
        return
    kernels, busy_until = (e for e in events if e.device_type.name == "CUDA"), 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        yield kernel.key, kernel.time_range.end - max(kernel.time_range.start, busy_until)
        busy_until = kernel.time_range.end


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--streams", type=int, nargs="+", default=[1])
    parser.add_argument("--input-len", type=int, nargs="+", default=[512])
    parser.add_argument("--steps", type=int, default=64)
    return parser


def main() -> None:
    arguments, flags = make_parser(__doc__).parse_known_args()
    streams = Streams(resolve_flags(flags).device)
    for size, prompt_tokens in itertools.product(arguments.streams, arguments.input_len):
        streams.begin(size, prompt_tokens, arguments.steps)
        step_ms = streams.milliseconds(1, arguments.steps)
        print(f"{size} x {prompt_tokens} tokens: a step takes {step_ms:.3f} ms")
        with streams.profiled(size, "a prompt"):
            streams.begin(size, prompt_tokens, PROFILED_STEPS)
        streams.profile_steps(1)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
