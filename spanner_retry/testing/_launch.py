"""Finding an emulator, starting it, and making sure that it stops."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from ..errors import SpannerRetryError

HOST_VARIABLE = "SPANNER_EMULATOR_HOST"
BINARY_VARIABLE = "SPANNER_EMULATOR_BINARY"
IMAGE = "gcr.io/cloud-spanner-emulator/emulator:1.5.28"

_HOW_TO_GET_ONE = f"""\
No Cloud Spanner emulator was found. Do one of these:
  - install Google's: `gcloud components install cloud-spanner-emulator`,
    or the apt package google-cloud-cli-spanner-emulator;
  - set {BINARY_VARIABLE} to the path of its emulator_main;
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
    """Yields a host:port. Flags need an emulator of their own."""
    if not flags and (host := os.environ.get(HOST_VARIABLE)):
        return nullcontext(_check_running(host))
    binary = _find_binary()
    return _native(binary, flags) if binary else _container(flags)


def _check_running(host: str) -> str:
    if host.rsplit(":", 1)[0].rstrip(".").lower().endswith("googleapis.com"):
        raise EmulatorUnavailable(f"{HOST_VARIABLE}={host} is not an emulator. Unset it.")
    if not _wait_for_port(host, 2):
        raise EmulatorUnavailable(
            f"Nothing answers at {HOST_VARIABLE}={host}. Start an emulator at that host:port, "
            "or unset the variable to have one started."
        )
    return host


def _find_binary() -> str | None:
    if named := os.environ.get(BINARY_VARIABLE):
        if found := shutil.which(named):
            return found
        raise EmulatorUnavailable(
            f"{BINARY_VARIABLE}={named} is not an executable file. Point it at emulator_main."
        )
    if found := shutil.which("emulator_main"):
        return found
    if gcloud := shutil.which("gcloud"):
        return shutil.which(Path(gcloud).resolve().parent / "cloud_spanner_emulator/emulator_main")
    return None


@contextmanager
def _native(binary: str, flags: Sequence[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        host = f"127.0.0.1:{placeholder.getsockname()[1]}"
    command = [sys.executable, "-I", "-S", "-c", _SUPERVISOR, binary, "--host_port", host, *flags]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        ) as supervisor,
    ):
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
    try:
        from testcontainers.core.container import DockerContainer

        container = DockerContainer(IMAGE, docker_client_kw={"timeout": 5})
        container.with_command(["./emulator_main", "--host_port", "0.0.0.0:9010", *flags])
        # The emulator has no authentication, so a local daemon publishes it on loopback only.
        is_local = container.get_docker_client().host() in ("localhost", "127.0.0.1")
        container.ports["9010"] = ("127.0.0.1", None) if is_local else None  # type: ignore[assignment]
        container.start()
    except Exception as error:
        raise EmulatorUnavailable(f"{_HOW_TO_GET_ONE}\nTrying Docker gave: {error!r}") from None
    try:
        yield f"{container.get_container_host_ip()}:{container.get_exposed_port(9010)}"
    finally:
        container.stop()


def _wait_for_port(host: str, seconds: float, alive: Callable[[], bool] = lambda: True) -> bool:
    name, _, port = host.rpartition(":")
    until = time.monotonic() + seconds
    while alive() and time.monotonic() < until and port.isdigit():
        with suppress(OSError), socket.create_connection((name.strip("[]"), int(port)), 1):
            return True
        time.sleep(0.02)
    return False
