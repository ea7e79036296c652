import os
import socket
import subprocess
import sys

import pytest

from spanner_retry.testing import Emulator, EmulatorUnavailable, _launch

from ..harness import eventually


def is_listening(host):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(host.split(":")[1]))) == 0


@pytest.fixture
def bare_machine(monkeypatch, tmp_path):
    """No variable, nothing on PATH, and no way to Docker."""
    monkeypatch.delenv("SPANNER_EMULATOR_HOST", raising=False)
    monkeypatch.delenv("SPANNER_EMULATOR_BINARY", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "testcontainers.core.container", None)


def script(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho I am {path.parent.name}/{path.name}\n")
    path.chmod(0o755)
    return path


def test_with_no_emulator_the_error_says_how_to_get_one(bare_machine):
    with pytest.raises(EmulatorUnavailable, match="spanner-retry emulator install"), Emulator():
        pass


def test_the_launcher_prefers_the_host_then_the_binary_then_path_cache_and_gcloud(
    spanner_emulator, bare_machine, tmp_path, monkeypatch
):
    def starts(name):
        with pytest.raises(EmulatorUnavailable, match=f"I am {name}"), Emulator():
            pass

    (tmp_path / "gcloud").symlink_to(script(tmp_path / "sdk/bin/gcloud"))
    script(tmp_path / "sdk/bin/cloud_spanner_emulator/emulator_main")
    starts("cloud_spanner_emulator/emulator_main")
    script(_launch.installed_binary())
    starts(f"emulator-{_launch.VERSION}/emulator_main")
    script(tmp_path / "emulator_main")
    starts(f"{tmp_path.name}/emulator_main")
    monkeypatch.setenv("SPANNER_EMULATOR_BINARY", str(script(tmp_path / "named/one")))
    starts("named/one")
    monkeypatch.setenv("SPANNER_EMULATOR_HOST", spanner_emulator.host)
    with Emulator() as emulator:
        assert emulator.host == spanner_emulator.host
    assert is_listening(spanner_emulator.host)


def test_a_variable_that_is_wrong_is_named(bare_machine, monkeypatch, tmp_path):
    monkeypatch.setenv("SPANNER_EMULATOR_BINARY", str(tmp_path / "missing"))
    with pytest.raises(EmulatorUnavailable, match="SPANNER_EMULATOR_BINARY"), Emulator():
        pass
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("SPANNER_EMULATOR_HOST", f"127.0.0.1:{reserved.getsockname()[1]}")
        with pytest.raises(EmulatorUnavailable, match="Nothing answers"), Emulator():
            pass


def test_real_spanner_is_refused_before_any_connection(monkeypatch):
    monkeypatch.setattr(_launch, "_wait_for_port", lambda *_: pytest.fail("it tried to connect"))
    monkeypatch.setenv("SPANNER_EMULATOR_HOST", "spanner.googleapis.com:443")
    with pytest.raises(EmulatorUnavailable, match="not an emulator"), Emulator():
        pass


def test_leaving_the_block_stops_the_emulator_and_restores_the_environment():
    before = dict(os.environ)
    with Emulator("--log_requests=false") as emulator:
        assert os.environ["SPANNER_EMULATOR_HOST"] == emulator.host
        assert is_listening(emulator.host)
    assert not is_listening(emulator.host)
    assert dict(os.environ) == before


def test_the_kits_client_looks_up_no_host_and_a_kill_leaves_no_emulator():
    code = """
import socket, sys
elsewhere, look_up = [], socket.getaddrinfo
def loopback_only(host, *args, **kwargs):
    if host != "127.0.0.1":
        elsewhere.append(host)
        raise OSError("stopped before any packet is sent")
    return look_up(host, *args, **kwargs)
socket.getaddrinfo = loopback_only
from spanner_retry.testing import Emulator
with Emulator("--log_requests=false") as emulator:
    emulator.connect_async(emulator.create_database())
    print(emulator.host, len(elsewhere), flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as owner:
        host, lookups = owner.stdout.readline().split()
        assert (is_listening(host), lookups) == (True, "0")
        owner.kill()
    eventually(lambda: not is_listening(host))


def test_the_emulators_instance_can_be_reloaded(spanner_emulator):
    instance = spanner_emulator.create_database()._instance
    instance.reload()
    assert instance.display_name == instance.instance_id
