"""What a call costs when nothing goes wrong."""

import asyncio
import inspect
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import product
from statistics import median
from unittest import mock

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from spanner_retry import run_with_retry, run_with_retry_async
from spanner_retry._core.guard.watch import WrappedBuiltin, wrap_function

from . import report
from .counter import add, add_async, fresh_counter
from .delay import delayed

ROUNDS = 3000
DRIVERS = "threads", "asyncio"


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


async def alternate(calls, callback):
    """The median wall time and CPU time of each, in milliseconds, from calls that take turns."""
    samples = [([], []) for _ in calls]
    for _ in range(ROUNDS):
        for call, (walls, cpus) in zip(calls, samples, strict=True):
            wall, cpu = time.perf_counter(), time.process_time()
            if inspect.isawaitable(result := call(callback, 1)):
                await result
            cpus.append(time.process_time() - cpu)
            walls.append(time.perf_counter() - wall)
    return [(median(walls) * 1000, median(cpus) * 1000) for walls, cpus in samples]


def compare(emulator, driver, *, multiplexed=True, traced=False, via=None):
    """The plain client against ours."""
    options = {}
    if traced:
        options["tracer_provider"] = TracerProvider()
        options["tracer_provider"].add_span_processor(BatchSpanProcessor(Discard()))
    connect, ours, callback = {
        "threads": (emulator.connect, run_with_retry, add),
        "asyncio": (emulator.connect_async, run_with_retry_async, add_async),
    }[driver]
    variable = {"GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS_FOR_RW": str(multiplexed)}
    with fresh_counter(emulator, 2 * ROUNDS) as direct, mock.patch.dict(os.environ, variable):
        database = connect(direct, via=via, observability_options=options)
        calls = [database.run_in_transaction, partial(ours, database)]
        return asyncio.run(alternate(calls, callback))


def import_time(statement):
    """The median milliseconds that it adds to importing the client, with bytecode cached."""
    script = (
        "import time, google.cloud.spanner; started = time.perf_counter(); "
        f"{statement}; print(time.perf_counter() - started)"
    )
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", script]
        runs = [float(subprocess.check_output(command, env=variables)) for _ in range(8)]
    return median(runs[1:]) * 1000


def wrapper_cost(wrap):
    """Nanoseconds that a guard wrapper adds outside callbacks, around a call with no I/O."""

    def best(fn):
        return min(timeit.repeat(lambda: fn(1, 2), number=100_000, repeat=15)) / 100_000 * 1e9

    return best(wrap(max, None)) - best(max)


def run(emulator):
    rows, ratios = [], []
    for multiplexed, driver, traced in product((True, False), DRIVERS, (False, True)):
        if multiplexed or not traced:
            plain, ours = compare(emulator, driver, multiplexed=multiplexed, traced=traced)
            ratios.append(ours[0] / plain[0])
            setup = "multiplexed" if multiplexed else "pooled", driver, "on" if traced else "off"
            wall = f"{plain[0]:.2f} / {ours[0]:.2f}", f"{ratios[-1]:.3f}x"
            rows.append(
                [*setup, *wall, f"{plain[1]:.2f} / {ours[1]:.2f}", f"{ours[1] / plain[1]:.3f}x"]
            )
    header = ["Session", "Driver", "Tracing", "Wall, ms", "Ratio", "CPU, ms", "Ratio"]
    report.table("No contention, guard on: the plain client / ours", header, rows)

    with delayed(emulator.host, 0.001) as host:
        times = {driver: compare(emulator, driver, via=host) for driver in DRIVERS}
    rows = [
        [driver, f"{plain[0]:.2f} / {ours[0]:.2f}", f"{ours[0] / plain[0]:.3f}x"]
        for driver, (plain, ours) in times.items()
    ]
    report.table("With 1 ms of delay each way", ["Driver", "Wall, ms", "Ratio"], rows)

    print(f"Importing the package adds {import_time('import spanner_retry'):.0f} ms.")

    costs = wrapper_cost(wrap_function), wrapper_cost(WrappedBuiltin)
    measured = "{:.0f} ns on a method, {:.0f} ns on a builtin".format(*costs)
    report.target("a guard wrapper adds under 1 microsecond", measured, max(costs) < 1000)
