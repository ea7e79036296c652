"""python -m tests.simulation [--seeds N] [--first SEED] [--calls N]"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from .run import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--calls", type=int, default=1000, help="for each seed")
    given = parser.parse_args()
    totals, began = Counter(), time.process_time()
    gc.freeze()
    gc.set_threshold(100_000)
    for seed in range(given.first, given.first + given.seeds):
        try:
            simulation = simulate(seed, given.calls)
        except Exception:
            violations = [traceback.format_exc()]
        else:
            violations = list(simulation.history.violations.values())
            totals += simulation.history.counts + simulation.network.counts
            totals.update(calls=len(simulation.calls), virtual_seconds=round(simulation.seconds))
        if violations:
            totals["failed seeds"] += 1
            again = f"{parser.prog} --first {seed} --seeds 1 --calls {given.calls}"
            print(
                f"Seed {seed} failed. To repeat it: {again}",
                *violations,
                sep="\n  ",
                flush=True,
            )
    for name, count in sorted(totals.items()):
        print(f"{count:>12,}  {name}")
    print(f"{totals['failed seeds']} seeds failed, in {time.process_time() - began:.0f} s of CPU.")
    sys.exit(bool(totals["failed seeds"]))


main()
