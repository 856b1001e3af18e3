"""Starts a server on random weights, and measures its throughput and its stalls at faults.

    python -m benchmarks.measure qwen3-8b --faults illegal_access kill -- --quantization fp8
    python -m benchmarks.measure qwen3-8b --figures latency sampler
    python -m benchmarks.measure --port 8000

The last form measures a server that is already running, such as vLLM. Each measurement is printed
as a line of JSON when it is made, with the seconds since the start. Flags after `--` go to
`bulkhead serve`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from typing import Any

from benchmarks.shapes import SHAPES, write_shape
from bulkhead.bench.workloads import STANDARD

STARTED = time.monotonic()
BULKHEAD = (sys.executable, "-m", "bulkhead")
SHORT = ("--input-len", "128", "--output-len", "8", "--num-prompts", "30", "--max-concurrency", "1")
POISSON = "--input-len 1024 --output-len 256 --num-prompts 350 --request-rate 15.5"
"""That is about 70% of the rate that saturates the 8B shape on an H100."""
SETTINGS = {
    "plain": "{}",
    "penalty": '{"repetition_penalty": 1.1}',
    "schema": Path(__file__).with_name("schema.json").read_text(),
}
DRILL = ("--streams", "64", "--input-len", "1024")
REPORTED = ("fault", "lost", "longest_gap_ms", "stalled_ms")


@contextmanager
def serve(flags: Sequence[str], checkout: Path | None) -> Iterator[tuple[str, float]]:
    """Runs a server, and yields its port and the seconds that it took to start."""
    command = [*BULKHEAD, "serve", "--port", "0", *flags]
    # The actors do not import from the working directory.
    search_path = os.pathsep.join([str((checkout or Path()).resolve()), *sys.path])
    env = os.environ | {"PYTHONPATH": search_path}
    with subprocess.Popen(command, stderr=PIPE, text=True, cwd=checkout, env=env) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.search(r"ready in (\S+) s at .*:(\d+)", line):
                    break
            else:
                raise SystemExit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            yield ready[2], float(ready[1])
        finally:
            server.terminate()
            server.wait()


def run(port: str, *words: str) -> Any:
    return json.loads(subprocess.check_output([*BULKHEAD, *words, "--port", port, "--json"]))


def wait_for_standby(port: str) -> None:
    """A standby that is warming up would share the GPU with the measurement."""
    while any(actor["state"] != "ready" for actor in run(port, "status")["actors"]):
        time.sleep(0.5)


def throughput(port: str) -> Iterator[dict[str, float]]:
    for workload in STANDARD:
        [result] = run(port, "bench", "--workload", workload)
        counted = "input" if workload == "prefill" else "output"
        yield {workload: round(result[f"{counted}_tokens_per_s"])}
    [short] = run(port, "bench", *SHORT)
    yield {"short_ms": round(short["first_token_ms"]["p50"], 1)}


def latency(port: str) -> Iterator[dict[str, object]]:
    [result] = run(port, "bench", *POISSON.split())
    yield {name: result[name] for name in ("first_token_ms", "inter_token_ms")}


def show(figures: Mapping[str, object]) -> None:
    print(json.dumps({**figures, "at_s": round(time.monotonic() - STARTED, 1)}), flush=True)


def sampler_costs(port: str) -> Iterator[dict[str, float]]:
    """The output tokens/s of *batch* with each of the `SETTINGS` on every request, and the loss."""
    rates = {}
    for name, body in SETTINGS.items():
        # A grammar needs its end token. This one does not allow it within the workload's lengths.
        own = ["--extra-body", body, *["--no-ignore-eos"] * (name == "schema")]
        [result] = run(port, "bench", "--workload", "batch", *own)
        rates[name] = round(result["output_tokens_per_s"])
        yield {name: rates[name], "loss_%": round(100 - 100 * rates[name] / rates["plain"], 1)}


FIGURES: dict[str, Callable[[str], Iterator[Mapping[str, object]]]] = {
    "throughput": throughput,
    "latency": latency,
    "sampler": sampler_costs,
}


def measure(port: str, arguments: argparse.Namespace) -> None:
    for name in arguments.figures * arguments.runs:
        for figure in FIGURES[name](port):
            show(figure)
    for fault in arguments.faults:
        [outcome] = run(port, "drill", *DRILL, "--faults", fault)
        show({key: outcome[key] for key in REPORTED})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("shape", nargs="?", choices=SHAPES)
    server.add_argument("--port", help="of a running server")
    parser.add_argument("--figures", nargs="*", choices=FIGURES, default=["throughput"])
    parser.add_argument("--runs", type=int, default=2, help="of each workload")
    parser.add_argument("--faults", nargs="+", default=[], help="for `bulkhead drill`")
    parser.add_argument("--checkout", type=Path, help="serve from this other checkout")
    own, _, serve_flags = "\0".join(sys.argv[1:]).partition("\0--\0")
    arguments = parser.parse_args(own.split("\0"))
    if arguments.port:
        measure(arguments.port, arguments)
        return

    with tempfile.TemporaryDirectory() as folder:
        write_shape(arguments.shape, Path(folder))
        flags = ["--model-path", folder, "--load-format", "dummy", "--enable-fault-injection"]
        flags += filter(None, serve_flags.split("\0"))
        with serve(flags, arguments.checkout) as (port, ready_s):
            show({"ready_s": ready_s})
            wait_for_standby(port)
            show({"standby": "ready"})
            measure(port, arguments)


if __name__ == "__main__":
    main()
