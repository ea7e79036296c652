"""The layers below the features know none of them."""

import re

import pytest

from ..harness import ROOT


@pytest.mark.parametrize(
    "folder", ["_call", "_client", "_guard", "_runtime", "_state", "_telemetry"]
)
def test_the_core_and_the_edges_name_no_table_and_no_feature(folder):
    files = list((ROOT / "spanner_retry" / folder).rglob("*.py"))
    named = re.compile(r"\bspanner_retry_[a-z]|key_hash|\b_(once|outbox|orm|load)\b")
    assert files and not [file.name for file in files if named.search(file.read_text())]
