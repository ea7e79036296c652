"""Ordered and delayed messages, beside the real code of the release that knew neither."""

import json
import os
import subprocess
import sys

import pytest

from spanner_retry.outbox import Relay

from ..harness import ROOT
from ..outbox.kit import Mail, stored
from ..outbox.test_order import fails_on, id_of, ordered, series, table

pytestmark = [pytest.mark.with_tables, pytest.mark.long]

RELEASE = "ad309e9"
HOOKS = """
import time
from spanner_retry.outbox import durable

def send(to):
    print("sent", to, flush=True)
    time.sleep(0.6)  # A drain saves its floor only if it has taken a second.

for name in "plain", "later", "mail":
    durable(name, inline=False)(send)
"""


@pytest.fixture
def released(tmp_path, direct, spanner_emulator):
    """Runs a command of that release, and returns what it printed."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "spanner_retry"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tmp_path, check=True)
    (tmp_path / "hooks.py").write_text(HOOKS)
    assert (tmp_path / "spanner_retry/_relay").is_dir()

    def command(*words):
        return subprocess.check_output(
            [sys.executable, "-m", "spanner_retry", *words, "--database", direct.name],
            cwd=tmp_path,
            env=os.environ | {"SPANNER_EMULATOR_HOST": spanner_emulator.host},
            text=True,
            timeout=60,
        )

    return command


def test_its_relay_delivers_all_but_ordered_messages_and_hides_none(direct, released):
    plain, later, mail = Mail("plain", inline=False), Mail("later", delay=0.1), ordered()
    plain.queue(direct, "p0")
    mail.queue(direct, "a0", "a1")
    plain.queue(direct, "p1"), later.queue(direct, "l0")
    printed = released("relay", "--import", "hooks", "--drain", "--concurrency", "1")
    sent = [line.split()[1] for line in printed.splitlines() if line.startswith("sent")]
    assert sorted(sent) == ["l0", "p0", "p1"]
    assert table(direct, "SELECT id FROM spanner_retry_floors") == [["outbox"]]
    assert Relay(direct).drain() == 2 and mail.sent == ["a0", "a1"]


def test_its_commands_cannot_reorder_a_line_or_strand_it(direct, released):
    (mail := ordered(then=fails_on("a0"))).queue(direct, *series("a", 4))
    Relay(direct).drain()
    assert json.loads(released("outbox", "status", "--json"))["dead"] == 1
    released("outbox", "retry", "--dead")
    assert "sent" not in released("relay", "--import", "hooks", "--drain").split()
    assert stored(direct, "lane") == [3, 4, 4, 4]
    released("outbox", "discard", id_of(direct, "a0"), id_of(direct, "a1"))
    assert Relay(direct).drain() == 2 and mail.sent == ["a0", "a2", "a3"]
