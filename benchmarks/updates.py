"""Measures a weight update from the page cache beside a start, and the memory after a release.

    python -m benchmarks.updates qwen3-8b

Writes a checkpoint of random weights, and serves it twice: with room for a second copy of the
weights, and with the default KV pool, which leaves none on a GPU. Prints lines of JSON.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measure import show
from benchmarks.random_weights import write_weights
from benchmarks.shapes import SHAPES, write_shape
from bulkhead import Engine

ENDLESS = {"max_new_tokens": None, "ignore_eos": True}
TOKENS_AFTER = 8


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return round(time.monotonic() - began, 2)


def update_under_a_stream(engine: Engine, folder: str) -> dict[str, float]:
    """The pause is the stream's longest gap, which includes computing its KV again."""
    with ThreadPoolExecutor(1) as trainer:
        update, last, pause_s, left = None, 0.0, 0.0, TOKENS_AFTER
        for _ in engine.generate(input_ids=[1] * 64, sampling_params=ENDLESS, stream=True):
            now = time.monotonic()
            pause_s, last = max(pause_s, now - (last or now)), now
            update = update or trainer.submit(
                timed, lambda: engine.update_weights_from_disk(folder)
            )
            if not (left := left - update.done()):
                return {"update_s": update.result(), "pause_s": round(pause_s, 3)}
    raise SystemExit("the stream ended before the update")


def used_gib() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return round(int(subprocess.check_output(query)) / 1024, 2)


def measure(folder: str, device: str, **flags: Any) -> None:
    began = time.monotonic()
    with Engine(folder, device=device, **flags) as engine:
        show({"start_s": round(time.monotonic() - began, 1), **flags})
        while sum(actor["state"] == "ready" for actor in engine.status()["actors"]) < 6:
            time.sleep(0.5)  # a standby that is warming up would share the device
        for _ in range(2):
            show(update_under_a_stream(engine, folder))
        if not flags:
            show({"release_s": timed(engine.release_memory_occupation)})
            if device == "cuda":
                show({"released_gib": used_gib()})
            show({"resume_s": timed(engine.resume_memory_occupation)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES, help="one that `random_weights` can write")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_shape(arguments.shape, Path(folder))
        write_weights(Path(folder))
        measure(folder, arguments.device, max_total_tokens=65536)
        measure(folder, arguments.device)


if __name__ == "__main__":
    main()
