"""The layers below the features know none of them."""

import re

from ..harness import ROOT


def test_the_core_and_the_edges_name_no_table_and_no_feature():
    folders = "_core", "_client", "_guard", "_telemetry", "_rules", "_runtime"
    files = [file for each in folders for file in (ROOT / "spanner_retry" / each).glob("*.py")]
    named = re.compile(r"\bspanner_retry_[a-z]|key_hash|\b_(once|outbox|orm|load)\b")
    assert files and not [file.name for file in files if named.search(file.read_text())]
