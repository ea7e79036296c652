"""`spanner-retry emulator install`, against a server of our own on loopback."""

import base64
import hashlib
import http.server
import io
import os
import platform
import runpy
import sys
import tarfile
import threading
from pathlib import Path

import google_crc32c
import pytest

from spanner_retry.__main__ import main
from spanner_retry.testing import Emulator, EmulatorUnavailable, _launch
from spanner_retry.testing import _install as command

NEED_EMULATOR = str(Path(__file__).parents[2] / ".ci/need_emulator.py")
LOCAL_BINARY = _launch._find_binary()


def archive(**files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as members:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            members.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def md5(content):
    return "md5=" + base64.b64encode(hashlib.md5(content).digest()).decode()


def crc32c(content):
    return "crc32c=" + base64.b64encode(google_crc32c.Checksum(content).digest()).decode()


SMALL = archive(**{"gateway_main": b"gateway", "../outside": b"x", "./emulator_main": b"main"})


class Releases(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, content, hashes, missing = self.server.reply
        self.send_response(status)
        self.send_header("Content-Length", str(len(content) + missing))
        for each in hashes:
            self.send_header("x-goog-hash", each)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """A bare Linux machine, whose only way out is this server."""
    for name in "SPANNER_EMULATOR_HOST", "SPANNER_EMULATOR_BINARY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setitem(sys.modules, "testcontainers.core.container", None)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    with http.server.HTTPServer(("127.0.0.1", 0), Releases) as server:
        server.asked, server.reply = [], (200, SMALL, [md5(SMALL)], 0)
        monkeypatch.setattr(command, "_RELEASES", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.long
@pytest.mark.skipif(LOCAL_BINARY is None, reason="there is no emulator_main to serve")
def test_make_installs_an_emulator_that_is_then_found(server):
    content = archive(emulator_main=Path(LOCAL_BINARY).read_bytes())
    server.reply = 200, content, [md5(content)], 0
    runpy.run_path(NEED_EMULATOR)
    runpy.run_path(NEED_EMULATOR)
    assert len(server.asked) == 1
    with Emulator() as emulator, emulator.create_database().snapshot() as snapshot:
        assert list(snapshot.execute_sql("SELECT 1")) == [[1]]


@pytest.mark.parametrize(("machine", "build"), [("x86_64", "amd64"), ("aarch64", "arm64")])
@pytest.mark.parametrize(
    "hashes",
    [[crc32c(SMALL), md5(SMALL)], [f"{crc32c(SMALL)}, {md5(SMALL)}"], [crc32c(SMALL)]],
    ids=["two headers", "one header", "no md5"],
)
def test_only_the_pinned_emulator_main_is_installed_and_only_once(
    server, tmp_path, monkeypatch, hashes, machine, build
):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    server.reply = 200, SMALL, hashes, 0
    main(["emulator", "install"])
    main(["emulator", "install"])
    assert server.asked == [f"/1.5.28/cloud-spanner-emulator_linux_{build}-1.5.28.tar.gz"]
    [binary] = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert (binary, binary.read_bytes()) == (_launch.installed_binary(), b"main")
    assert os.access(binary, os.X_OK)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, SMALL, [md5(b"other")], 0), "no hash that matches"),
        ((200, SMALL, [crc32c(b"other")], 0), "no hash that matches"),
        ((200, SMALL, [], 0), "no hash that matches"),
        ((200, SMALL, [md5(SMALL)], 10), "IncompleteRead"),
        ((404, b"", [], 0), "404"),
        ((200, b"text", [md5(b"text")], 0), "could not be opened"),
        ((200, empty := archive(other=b""), [md5(empty)], 0), "has no emulator_main"),
    ],
    ids=["wrong md5", "wrong crc32c", "no hash", "cut off", "not found", "no archive", "empty"],
)
def test_a_failed_install_says_why_and_leaves_nothing(server, tmp_path, reply, cause):
    server.reply = reply
    with pytest.raises(SystemExit, match=cause):
        main(["emulator", "install"])
    assert list(tmp_path.iterdir()) == []


def test_without_a_build_make_stops_with_two_lines_about_docker(server, monkeypatch, capsys):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(SystemExit, match="start Docker") as stop:
        runpy.run_path(NEED_EMULATOR)
    assert len((capsys.readouterr().out + stop.value.code).splitlines()) == 2
    assert server.asked == []


def test_the_library_never_downloads_by_itself(server):
    with pytest.raises(EmulatorUnavailable), Emulator():
        pass
    assert server.asked == []
