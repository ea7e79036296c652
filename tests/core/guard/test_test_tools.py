"""Other test tools keep working, whether they start before the first guarded call or after it."""

import pytest

SUITE = """
import datetime, os, socket, time

import freezegun, pytest, pytest_socket

from spanner_retry import *
from spanner_retry.testing import FakeDatabase

REAL = os.path.abspath("real")


def guarded(effect=int):
    return run_with_retry(FakeDatabase(aborts=1), lambda txn: effect())


def is_stopped(effect):
    with pytest.raises(SideEffectError):
        guarded(effect)
    return True


if {guard_first}:
    guarded()

from os import remove


def check_pyfakefs(request):
    open(REAL, "w").close()
    fs = request.getfixturevalue("fs")
    fs.create_file(REAL)
    assert is_stopped(lambda: os.remove(REAL)) and is_stopped(lambda: open(REAL, "w"))
    remove(REAL)
    assert not os.path.exists(REAL)
    guarded(lambda: after_commit(os.mkdir, REAL + "-folder"))


def check_pytest_socket(request):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as earlier:
        pytest_socket.disable_socket()
        assert is_stopped(lambda: earlier.connect(server.getsockname()))
        with pytest.raises(pytest_socket.SocketBlockedError):
            socket.socket()
        pytest_socket.enable_socket()
        pytest_socket.socket_allow_hosts(["127.0.0.2"])
        guarded()
        with pytest.raises(pytest_socket.SocketConnectBlockedError):
            socket.create_connection(server.getsockname())


def check_freezegun(request):
    global monitor
    with freezegun.freeze_time("2001-02-03") as frozen:
        monitor = HealthMonitor()
        assert guarded(datetime.date.today) == datetime.date(2001, 2, 3)
        assert guarded(lambda: frozen.tick(3600) and current_attempt().remaining) > 0
        assert is_stopped(lambda: open(REAL, "w"))


def test_the_tool(request):
    check_{tool}(request)


def test_afterwards():
    assert os.path.exists(REAL) == ("{tool}" == "pyfakefs")
    assert not os.path.exists(REAL + "-folder")
    assert is_stopped(lambda: os.remove(REAL)) and is_stopped(lambda: open(REAL, "w"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert is_stopped(lambda: socket.create_connection(server.getsockname()))
        socket.create_connection(server.getsockname()).close()
    if "{tool}" == "freezegun":
        monitor.resume()
        monitor._states._enter(Health.DEGRADED)
"""


@pytest.mark.parametrize("tool", ["pyfakefs", "pytest_socket", "freezegun"])
@pytest.mark.parametrize("guard_first", [False, True])
@pytest.mark.long
def test_a_tool_and_the_guard_both_work(pytester, tool, guard_first):
    pytester.makepyfile(SUITE.format(tool=tool, guard_first=guard_first))
    pytester.runpytest_subprocess().assert_outcomes(passed=2)
