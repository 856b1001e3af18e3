"""What NGRAM gains on a prompt whose answer is mostly a copy, and what it costs on one that is not.

    python benchmarks/ngram.py [--blocks 4 8 16] [--dtype float32] [--model-path MODEL]

Each figure is the best of a few greedy requests to a whole server, one at a time, with the prompt
already cached. The servers take turns, since a machine's speed drifts. In 16 bits a near tie may go
the other way in a block, so the tokens are sure to be the same only in float32.
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial
from operator import attrgetter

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
    tokens: list[int]


def time_once(engine: Engine, prompt: str) -> Timing:
    started = time.perf_counter()
    reply = engine.generate(prompt, {"temperature": 0, "max_new_tokens": TOKENS})
    return Timing(time.perf_counter() - started, reply["output_ids"])


def measure(engines: dict[str, Engine], prompt: str, repeats: int) -> dict[str, Timing]:
    for engine in engines.values():
        engine.generate(prompt, {"max_new_tokens": 1})
    turns = [
        {kind: time_once(each, prompt) for kind, each in engines.items()} for _ in range(repeats)
    ]
    return {kind: min((turn[kind] for turn in turns), key=attrgetter("wall_s")) for kind in engines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model-path", default=MODEL)
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--repeats", type=int, default=5)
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
    start = partial(Engine, flags.model_path, standby=0, log_level="warning", dtype=flags.dtype)
    table = [["prompt", "decoding", "tokens/s", "speed-up", "same tokens"]]
    with ExitStack() as running:
        engines = {"plain": running.enter_context(start())}
        for block in flags.blocks:
            drafting = start(speculative_algorithm="NGRAM", speculative_num_draft_tokens=block)
            engines[f"block {block}"] = running.enter_context(drafting)
        for name, prompt in prompts.items():
            timings = measure(engines, prompt, flags.repeats)
            plain = timings["plain"]
            for kind, each in timings.items():
                rate, gain = len(each.tokens) / each.wall_s, plain.wall_s / each.wall_s
                same = "yes" if each.tokens == plain.tokens else "no"
                table.append([name, kind, f"{rate:.1f}", f"{gain:.2f}", same])
    print(columns(table))


if __name__ == "__main__":
    main()
