"""The guide's way from a slow trace to a `contention_key`, held against real spans."""

import re
from pathlib import Path

from .test_why import wounded

GUIDE = (Path(__file__).parents[3] / "docs/guide/tuning.md").read_text()
SHOWN = "outcome", "db.collection.name", "conflict.key_range", "contention_key"


def outline(backend, call):
    lines = [call.name]
    for span in sorted(backend.spans(), key=lambda each: each.start_time):
        if span.parent and span.parent.span_id == call.context.span_id:
            found = {k.removeprefix("spanner_retry."): v for k, v in span.attributes.items()}
            lines.append(
                "  ".join(["", span.name, *[f"{k}={found[k]}" for k in SHOWN if k in found]])
            )
    return "\n".join(lines) + "\n"


def test_the_guides_traces_are_those_of_its_examples(threads_bank, backend):
    threads_bank.faults.abort(message=wounded("alice"))
    examples = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)[:2]
    exec("\n".join(examples), {"database": threads_bank.database})

    traces = [outline(backend, call) for call in backend.spans("credit")]
    assert traces == re.findall(r"```text\n(.*?)```", GUIDE, re.DOTALL)
