"""python -m benchmarks [part ...] [--plot FILE]"""

import argparse
import logging
import os
import platform
from importlib.metadata import version

from spanner_retry.testing import Emulator

from . import (
    costs,
    exactly_once,
    hot_row,
    load,
    locks,
    model,
    orm,
    outbox,
    overhead,
    reading,
    report,
)

ON_THE_EMULATOR = {
    "hot-row": hot_row.run,
    "orm": orm.run,
    "variants": hot_row.run_variants,
    "overhead": overhead.run,
    "exactly-once": exactly_once.run,
    "outbox": outbox.run,
    "order": outbox.run_ordered,
    "load": load.run,
    "costs": costs.run,
}
PARTS = ["model", "reading", "locks", *ON_THE_EMULATOR]


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    figure.suptitle("One hot row on the emulator, 16 threads")
    titles = "Commits per second", "Median latency, ms", "p99 latency, ms"
    for column, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        values = [row[column] for row in results.values()]
        bars = axes.barh(list(results), values, color=["#999", "#999", *["#1a73e8"] * 2])
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=titles[column], xticks=[], xlim=(0, max(values) * 1.2), ylim=(3.6, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--plot", metavar="FILE", help="draw the hot row's results")
    arguments = parser.parse_args()
    if unknown := set(parts := arguments.parts or PARTS) - set(PARTS):
        parser.error(f"no part named {min(unknown)}")

    logging.getLogger("spanner_retry").setLevel(logging.ERROR)
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, "
        f"google-cloud-spanner {version('google-cloud-spanner')}"
    )
    if "model" in parts:
        model.run()
    if "reading" in parts:
        reading.run()
    if "locks" in parts:
        locks.run()
    for name, run in ON_THE_EMULATOR.items():
        if name in parts:
            with Emulator() as emulator:  # A new one for each part, since it slows down with use.
                results = run(emulator)
            if name == "hot-row" and arguments.plot:
                plot(results, arguments.plot)
    print(f"\n{len(report.missed)} target(s) missed")


if __name__ == "__main__":
    main()
