"""`spanner-retry relay` and `spanner-retry outbox`."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

from spanner_retry.__main__ import main
from spanner_retry.outbox import Relay
from spanner_retry.outbox._inspection import Outbox

from ..harness import Fixed, eventually
from ..wire_faults import rpcs_seen
from .kit import Gate, Mail, both_dialects, edit, refuse, relaying, stored

pytestmark = pytest.mark.with_tables

HOOKS = """
import multiprocessing, os, time
from spanner_retry.outbox import current_delivery, durable

@durable("mail", lease=0.3, max_deliveries=2)
def send(to):
    time.sleep(0 if to == "poison" else 0.02)
    os.write(1, f"{to} {current_delivery().number}\\n".encode())
    if to == "poison":
        os._exit(9)
    time.sleep({"slow": 1, "hung": 600}.get(to, 0))

@durable("pool")
def use_a_pool(to):
    for _ in range(5):
        with multiprocessing.Pool(2) as pool:  # Leaving the block sends them SIGTERM.
            pool.apply_async(time.sleep, [600])
            pool.apply(abs, [1])
    os.write(1, b"done\\n")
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


@pytest.mark.long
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
        assert outbox("status").splitlines()[-2].split() == ["(all)", "1", "1", "2", "1", "0"]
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
        ("outbox discard --dead --database {name}", "--dead needs a --name"),
        ("outbox discard {id} --name mail --database {name}", "--name goes with --dead"),
        ("outbox list --database {name} --database {name}x", "only once"),
        ("relay --database {name} --import json --name mial", "function is named 'mial'"),
        ("relay --database {name} --import json --shutdown-timeout -1", "shutdown_timeout must"),
        ("relay --database {name} --import json --health-address here", "HOST:PORT"),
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


def test_a_hooks_child_process_can_be_terminated(direct, start):
    Mail("pool", inline=False).queue(direct, 1)
    relay = start("myapp.hooks", "--drain")
    assert relay.communicate(timeout=30)[0] == "done\nDelivered 1 message(s).\n"


@pytest.mark.long
def test_the_relay_command_serves_its_health_and_stops_within_its_shutdown_timeout(direct, start):
    def health():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://{address}/health", timeout=10).status_code

    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        refused = start("myapp.hooks", "--health-address", address)
        assert "could not listen" in refused.communicate(timeout=30)[1]
    Mail("pool", inline=False).queue(direct, 1)
    Mail(inline=False).queue(direct, "hung")
    relay = start("myapp.hooks", "--health-address", address, "--shutdown-timeout=1", "--name=mail")
    assert (relay.stdout.readline(), health()) == ("hung 1\n", 200)
    relay.send_signal(signal.SIGTERM)
    eventually(lambda: health() == 503)
    assert (relay.wait(20), stored(direct, "name, deliveries")) == (0, [["mail", 1], ["pool", 0]])


def test_a_name_selects_what_is_listed_retried_and_discarded(direct, outbox):
    for name in "abc":
        Mail(name, refuse, max_deliveries=1).queue(direct, 1, 2)
    listed = outbox("list", "--name", "a", "--name", " c ", "--json")
    assert sorted(each["name"] for each in listed) == list("aacc")
    assert outbox("retry", "--dead", "--name", "a").startswith("2 message")
    assert outbox("discard", "--dead", "--name", "a", "--name", "b").startswith("2 message")
    assert stored(direct, "name, lane") == [["a", 0], ["a", 0], ["c", 3], ["c", 3]]


@pytest.mark.parametrize(
    "command", ["outbox status", "schema --apply", "relay --import json --drain"]
)
def test_every_command_can_act_as_a_role(direct, spanner_faults, monkeypatch, command):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Mail()
    main([*command.split(), "--database", direct.name, "--database-role", "relay"])
    sessions = [rpc.request for rpc in rpcs_seen(spanner_faults) if rpc.method == "CreateSession"]
    assert {request.session.creator_role for request in sessions} == {"relay"}


def test_discarding_the_dead_spares_a_message_that_was_revived_meanwhile(direct, monkeypatch):
    Mail(then=refuse, inline=False, max_deliveries=1).queue(direct, "revived", "dead")
    Relay(direct).drain()
    list_them = Outbox.entries

    async def and_then_revive_one(*args, **options):
        entries = await list_them(*args, **options)
        edit(direct, "lane = 0", "arguments LIKE '%revived%'")
        return entries

    monkeypatch.setattr(Outbox, "entries", and_then_revive_one)
    main(["outbox", "discard", "--dead", "--name", "mail", "--database", direct.name])
    assert "revived" in "".join(stored(direct, "arguments")) and len(stored(direct)) == 1
