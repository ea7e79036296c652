"""What a call costs when nothing goes wrong."""

import os
import time
import timeit
from statistics import median
from unittest import mock

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from spanner_retry import run_with_retry
from spanner_retry._guard.wrappers import WrappedBuiltin, wrap_function

from . import report
from .counter import fresh_counter, increment

PAIRS = 2000


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def latencies(emulator, multiplexed, traced):
    """The plain client's median and ours, in milliseconds, from calls that alternate."""
    options = {}
    if traced:
        options["tracer_provider"] = TracerProvider()
        options["tracer_provider"].add_span_processor(BatchSpanProcessor(Discard()))
    variable = {"GOOGLE_CLOUD_SPANNER_MULTIPLEXED_SESSIONS_FOR_RW": str(multiplexed)}
    with fresh_counter(emulator, 2 * PAIRS) as direct, mock.patch.dict(os.environ, variable):
        database = emulator.connect(direct, observability_options=options)
        calls = database.run_in_transaction, lambda *args: run_with_retry(database, *args)
        times = [], []
        for _ in range(PAIRS):
            for call, samples in zip(calls, times, strict=True):
                started = time.perf_counter()
                call(increment, [])
                samples.append((time.perf_counter() - started) * 1000)
    return [median(samples) for samples in times]


def wrapper_cost(wrap):
    """Nanoseconds that a guard wrapper adds outside callbacks, around a call with no I/O."""

    def best(fn):
        return min(timeit.repeat(lambda: fn(1, 2), number=100_000, repeat=15)) / 100_000 * 1e9

    return best(wrap(max, None)) - best(max)


def run(emulator):
    got = {
        (multiplexed, traced): latencies(emulator, multiplexed, traced)
        for traced in (False, True)
        for multiplexed in (True, False)
    }
    report.table(
        "No contention, guard on: median latency",
        ["Session", "Tracing", "Plain client, ms", "Ours, ms", "Ratio"],
        [
            [
                "multiplexed" if multiplexed else "pooled",
                "on" if traced else "off",
                *(f"{plain:.2f}", f"{ours:.2f}", f"{ours / plain:.3f}x"),
            ]
            for (multiplexed, traced), (plain, ours) in got.items()
        ],
    )
    worst = max(ours / plain for (_, traced), (plain, ours) in got.items() if not traced)
    report.target("at most 1.05x the plain client, untraced", f"{worst:.3f}x", worst <= 1.05)

    costs = wrapper_cost(wrap_function), wrapper_cost(WrappedBuiltin)
    measured = "{:.0f} ns on a method, {:.0f} ns on a builtin".format(*costs)
    report.target("a guard wrapper adds under 1 microsecond", measured, max(costs) < 1000)
