"""`spanner-retry relay` and `spanner-retry outbox`."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from spanner_retry.__main__ import main
from spanner_retry.outbox import Relay

from ..harness import Fixed, eventually
from .kit import Gate, Mail, both_dialects, edit, refuse, relaying, stored

pytestmark = pytest.mark.with_tables

HOOKS = """
import os, time
from spanner_retry.outbox import current_delivery, durable

@durable("mail", lease=0.3, max_deliveries=2)
def send(to):
    time.sleep(0 if to == "poison" else 0.02)
    os.write(1, f"{to} {current_delivery().number}\\n".encode())
    if to == "poison":
        os._exit(9)
    time.sleep(1 if to == "slow" else 0)
"""


@pytest.fixture
def start(direct, tmp_path):
    (tmp_path / "myapp").mkdir()
    (tmp_path / "myapp/hooks.py").write_text(HOOKS)
    started = []

    def start(*arguments):
        program = Path(sys.executable).parent / "spanner-retry"
        command = [program, "relay", "--database", direct.name, "--import", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_sigterm_lets_the_running_hook_finish(direct, start):
    Mail(inline=False).queue(direct, "slow", "slow")
    relay = start("myapp.hooks", "--concurrency", "1")
    assert relay.stdout.readline() == "slow 1\n"
    relay.send_signal(signal.SIGTERM)
    assert (relay.wait(20), relay.stdout.read(), stored(direct, "deliveries")) == (0, "", [0])


def test_a_hook_that_kills_its_relay_dies_alone(direct, start):
    Mail(inline=False).queue(direct, "poison", *range(5))
    lines = []
    while (relay := start("./myapp/hooks.py", "--drain")).wait(60) == 9:
        lines += relay.stdout.read().splitlines()
    output, errors = relay.communicate()
    lines += output.splitlines()

    assert [line for line in lines if "poison" in line] == ["poison 1", "poison 2"]
    assert {line.split()[0] for line in lines} == {"poison", "Delivered", *"01234"}
    assert stored(direct, "lane, last_error") == [[3, "LeaseExpired"]]
    assert "ERROR" in errors and "is dead" in errors


@pytest.fixture
def outbox(direct, capsys):
    def run(*arguments):
        main(["outbox", *arguments, "--database", direct.name])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


@both_dialects
def test_status_and_list_show_each_state(direct, outbox):
    Mail("dead", refuse, max_deliveries=1).queue(direct, 1)
    Mail("waiting", refuse, backoff=Fixed(600)).queue(direct, 2, 3)
    running = Mail("running", gate := Gate(), inline=False)
    running.queue(direct, 4)
    with relaying(direct, concurrency=1):
        eventually(lambda: running.sent)
        Mail("due", inline=False).queue(direct, "secret")
        time.sleep(0.05)
        status, listed, text = outbox("status", "--json"), outbox("list", "--json"), outbox("list")
        assert outbox("status").splitlines()[-2].split() == ["(all)", "1", "1", "2", "1"]
        with pytest.raises(SystemExit, match="being delivered"):
            outbox("retry", running.deliveries[0].id)
        gate.open()

    assert [status[state] for state in ("due", "running", "waiting", "dead")] == [1, 1, 2, 1]
    assert status["oldest_due_seconds"] >= 0.05 and status["names"]["waiting"]["waiting"] == 2
    assert [each["state"] for each in listed] == [each["name"] for each in listed]
    assert len(listed) == 5 and "secret" not in text + str(listed)
    [dead] = outbox("list", "--dead", "--arguments", "--json")
    assert (dead["last_error"], dead["arguments"]) == (
        "ConnectionError",
        '{"args":[1],"kwargs":{}}',
    )


def test_stored_text_cannot_reach_the_terminal(direct, outbox):
    Mail(inline=False).queue(direct, "\x9b\x7f\u202e")
    edit(direct, r"name = '\x1b[2J\n', last_error = '\x07'")
    for command in ["status"], ["list", "--arguments"]:
        assert r"\x1b[2J\n" in (printed := outbox(*command))
        assert printed.replace("\n", "").isprintable()


def test_retry_and_discard(direct, outbox):
    is_down = [True]
    mail = Mail(then=lambda to: is_down and refuse(to), max_deliveries=1)
    mail.queue(direct, "a", "b", "c", "d")
    a, b, *_ = [delivery.id for delivery in mail.deliveries]
    is_down.clear()

    outbox("discard", f" '{a.upper()}',\n")
    outbox("retry", b, b)
    assert (Relay(direct).drain(), mail.sent[4:], mail.numbers[4:]) == (1, ["b"], [1])
    assert outbox("retry", "--dead").startswith("2 message")
    assert (Relay(direct).drain(), stored(direct)) == (2, [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("outbox status --database {name}x", "could not read the outbox"),
        ("outbox list --database orders", "projects/P/instances/I/databases/D"),
        ("outbox discard {id} 0123 --database {name}", "there is no message 0123"),
        ("outbox retry \x1b --database {name}", "32 hexadecimal digits"),
        ("outbox retry --database {name}", "either message ids or --dead"),
        ("relay --database {name} --import no.such", "could not import no.such"),
        ("relay --database {name}x --import json", "could not read the outbox"),
        ("relay --database {name} --import json --concurrency 0", "concurrency must be"),
    ],
)
def test_a_mistake_gets_one_clear_line(direct, capsys, monkeypatch, arguments, words):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Mail(inline=False).queue(direct, "bob")
    with pytest.raises(SystemExit) as caught:
        main(arguments.format(name=direct.name, id=stored(direct, "id")[0]).split(" "))
    code = caught.value.code
    line = code if isinstance(code, str) else capsys.readouterr().err.splitlines()[-1]
    assert code and words in line and line.isprintable()
    assert stored(direct, "deliveries") == [0]


def test_a_module_with_no_hooks_is_a_mistake(start):
    relay = start("json")
    assert relay.wait(30) == 1 and relay.stderr.read().count("\n") == 1
