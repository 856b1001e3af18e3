"""What NGRAM gains on a prompt whose answer is mostly a copy, and what it costs on one that is not.

    python benchmarks/ngram.py [--blocks 4 8 16] [--dtype float32] [--model-path MODEL]

Each figure is the best of a few greedy requests to a whole server, one at a time, with the prompt
already cached. CPU time is that of all the server's processes. In 16 bits a near tie may go the
other way in a block, so the tokens are sure to be the same only in float32.
"""

import argparse
import os
import time
from functools import partial
from pathlib import Path

import attrs
from transformers import AutoTokenizer

from bulkhead import Engine
from bulkhead.cli.display import columns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 200
CODE = '''\
def summarize(orders):
    """Return the number of orders, their total and the largest one."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        count += 1
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    return {"count": count, "total": total, "largest": largest}


def report(orders, title):
    """Print a short report about the orders."""
    summary = summarize(orders)
    print(title)
    print("Orders:", summary["count"])
    print("Total:", round(summary["total"], 2))
    if summary["largest"] is not None:
        print("Largest:", summary["largest"].name)
'''
QUESTIONS = {
    "edit": f"Rename the variable `total` to `amount` in this code.\n\n```python\n{CODE}```",
    "story": "Write a long story about a lighthouse keeper.",
}


@attrs.frozen
class Timing:
    wall_s: float
    cpu_s: float
    tokens: list[int]


def children_cpu_s() -> float:
    ticks = 0
    for listing in Path("/proc/self/task").glob("*/children"):
        for pid in listing.read_text().split():
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def time_once(engine: Engine, prompt: str) -> Timing:
    started, cpu_s = time.perf_counter(), children_cpu_s()
    reply = engine.generate(prompt, {"temperature": 0, "max_new_tokens": TOKENS})
    return Timing(time.perf_counter() - started, children_cpu_s() - cpu_s, reply["output_ids"])


def measure(
    model: str, prompts: dict[str, str], repeats: int, **flags: object
) -> dict[str, Timing]:
    best = {}
    with Engine(model, standby=0, log_level="warning", **flags) as engine:
        for name, prompt in prompts.items():
            engine.generate(prompt, {"max_new_tokens": 1})
            timings = [time_once(engine, prompt) for _ in range(repeats)]
            best[name] = min(timings, key=lambda each: each.wall_s)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="auto")
    flags = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(flags.model_path)
    prompts = {
        name: str(
            tokenizer.apply_chat_template(
                [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
            )
        )
        for name, question in QUESTIONS.items()
    }
    timed = partial(measure, flags.model_path, prompts, flags.repeats, dtype=flags.dtype)
    results = {"plain": timed()}
    for block in flags.blocks:
        drafting = {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": block}
        results[f"block {block}"] = timed(**drafting)
    table = [["prompt", "decoding", "tokens/s", "speed-up", "in CPU time", "same tokens"]]
    for name, plain in results["plain"].items():
        for kind, timings in results.items():
            each = timings[name]
            rate = f"{len(each.tokens) / each.wall_s:.1f}"
            gains = f"{plain.wall_s / each.wall_s:.2f}", f"{plain.cpu_s / each.cpu_s:.2f}"
            table.append([name, kind, rate, *gains, "yes" if each.tokens == plain.tokens else "no"])
    print(columns(table))


if __name__ == "__main__":
    main()
