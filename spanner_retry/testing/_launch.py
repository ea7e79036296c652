"""Finding an emulator, starting it, and making sure that it stops."""

import os
import shutil
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile
from typing import Any

from ..errors import SpannerRetryError

HOST_VARIABLE = "SPANNER_EMULATOR_HOST"
BINARY_VARIABLE = "SPANNER_EMULATOR_BINARY"
VERSION = "1.5.28"
IMAGE = f"gcr.io/cloud-spanner-emulator/emulator:{VERSION}"

_HOW_TO_GET_ONE = f"""\
No Cloud Spanner emulator was found. Do one of these:
  - on Linux, run `spanner-retry emulator install`;
  - set {BINARY_VARIABLE} to the path of Google's emulator_main;
  - start Docker, and install the `testing` extra of spanner-retry;
  - set {HOST_VARIABLE} to the host:port of one that is running."""

# Runs the emulator until our end of its standard input says so, or closes. The pipe closes
# however this process dies, SIGKILL included.
_SUPERVISOR = """
import os, subprocess, sys, threading
child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), child.kill()), daemon=True).start()
sys.exit(child.wait())
"""


class EmulatorUnavailable(SpannerRetryError):
    """No emulator could be found, started or reached."""


def launch(flags: Sequence[str]) -> AbstractContextManager[str]:
    """Return a context manager that finds or starts an emulator, and gives its host:port."""
    host = os.environ.get(HOST_VARIABLE)
    if host and not flags:
        return nullcontext(_check_running(host))
    binary = _find_binary()
    return _native(binary, flags) if binary else _container(flags)


def _check_running(host: str) -> str:
    """Return `host`, unless it is real Spanner or nothing answers there."""
    if host.rsplit(":", 1)[0].rstrip(".").lower().endswith("googleapis.com"):
        raise EmulatorUnavailable(f"{HOST_VARIABLE}={host} is not an emulator. Unset it.")
    if not _wait_for_port(host, 2):
        raise EmulatorUnavailable(
            f"Nothing answers at {HOST_VARIABLE}={host}. Start an emulator at that host:port, "
            "or unset the variable to have one started."
        )
    return host


def installed_binary() -> Path:
    """Return where `spanner-retry emulator install` puts the emulator, in the user's cache."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "spanner-retry", f"emulator-{VERSION}", "emulator_main")


def _find_binary() -> str | None:
    """Look for `emulator_main` where the variable says, on the path, in the cache and in gcloud."""
    named = os.environ.get(BINARY_VARIABLE)
    found = shutil.which(named or "emulator_main")
    if named and not found:
        raise EmulatorUnavailable(
            f"{BINARY_VARIABLE}={named} is not an executable file. Point it at emulator_main."
        )
    found, gcloud = found or shutil.which(installed_binary()), shutil.which("gcloud")
    if found or not gcloud:
        return found
    return shutil.which(Path(gcloud).resolve().parent / "cloud_spanner_emulator/emulator_main")


@contextmanager
def _native(binary: str, flags: Sequence[str]) -> Iterator[str]:
    """Run `emulator_main` on a free port of loopback, for the length of the block."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        host = f"127.0.0.1:{placeholder.getsockname()[1]}"
    command = [sys.executable, "-I", "-S", "-c", _SUPERVISOR, binary, "--host_port", host, *flags]
    options: Any = {"stdin": PIPE, "start_new_session": True}
    with TemporaryFile() as log, Popen(command, stdout=log, stderr=log, **options) as supervisor:
        try:
            if not _wait_for_port(host, 20, lambda: supervisor.poll() is None):
                log.seek(0)
                output = log.read().decode(errors="replace")
                raise EmulatorUnavailable(f"{binary} did not start. It said:\n{output}")
            yield host
        finally:
            supervisor.communicate(b"x")


@contextmanager
def _container(flags: Sequence[str]) -> Iterator[str]:
    """Run the official image, for the length of the block."""
    try:
        from testcontainers.core.container import DockerContainer
        from testcontainers.core.docker_client import DockerClient
        from testcontainers.core.utils import inside_container

        docker = DockerClient(timeout=5)  # Only this first question has to be answered quickly.
        docker.client.ping()
    except Exception as error:
        raise EmulatorUnavailable(f"{_HOW_TO_GET_ONE}\nTrying Docker gave: {error!r}") from None
    name = f"spanner-emulator-{uuid.uuid4().hex}"
    container = DockerContainer(IMAGE).with_name(name)
    container.with_command(["./emulator_main", "--host_port", "0.0.0.0:9010", *flags])
    # The emulator has no authentication, so it is published on loopback if we can reach it there.
    is_local = docker.host() in ("localhost", "127.0.0.1") and not inside_container()
    container.ports["9010"] = ("127.0.0.1", None) if is_local else None  # type: ignore[assignment]
    try:
        try:
            container.start()
            host = f"{container.get_container_host_ip()}:{container.get_exposed_port(9010)}"
        except Exception as error:
            raise EmulatorUnavailable(f"Docker could not start {IMAGE}: {error!r}") from None
        yield host
    finally:
        with suppress(OSError):  # By name, since a start that fails may not have given us its id.
            container.get_docker_client().client.api.remove_container(name, v=True, force=True)


def _wait_for_port(host: str, seconds: float, alive: Callable[[], bool] = lambda: True) -> bool:
    """Tell whether `host` accepts a connection within `seconds`, and while `alive()` is true."""
    name, _, port = host.rpartition(":")
    until = time.monotonic() + seconds
    while alive() and time.monotonic() < until and port.isdigit():
        with suppress(OSError), socket.create_connection((name.strip("[]"), int(port)), 1):
            return True
        time.sleep(0.02)
    return False
