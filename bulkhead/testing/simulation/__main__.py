"""`python -m bulkhead.testing.simulation --seeds 0 1000`."""

import argparse
import logging
import sys
import time
from collections import Counter

from bulkhead.testing.simulation import SimulationFailed, simulate


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bulkhead.testing.simulation")
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=(0, 1000), metavar=("FIRST", "END"), help="half-open"
    )
    parser.add_argument("--trace", action="store_true", help="print every message and death")
    arguments = parser.parse_args()
    logging.disable()

    seeds, failures, started = range(*arguments.seeds), 0, time.monotonic()
    seen: Counter[str] = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed, trace=print if arguments.trace else None)
        except SimulationFailed as failure:
            if arguments.trace:
                raise
            failures += 1
            print(failure, flush=True)
    for what, count in sorted(seen.items()):
        print(f"{count:10}  {what}")
    print(f"{failures} of {len(seeds)} seeds failed, in {time.monotonic() - started:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
