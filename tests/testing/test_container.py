"""The emulator's image, through the real testcontainers and a fake of Docker's API on loopback."""

import http.server
import json
import os
import subprocess
import sys
import threading
import time

import pytest

GATEWAY, PORT = "127.0.0.9", "4321"

# It runs in a process of its own, since testcontainers reads its settings once. It dials nothing.
SCRIPT = """
import sys
from testcontainers.core import utils
utils.inside_container = lambda: sys.argv[1] == "inside"
from spanner_retry.testing import EmulatorUnavailable, _launch
try:
    with _launch._container(()) as host:
        print(host)
except EmulatorUnavailable as error:
    print(error)
"""


class Docker(http.server.BaseHTTPRequestHandler):
    def answer(self):
        server, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        container = {
            "Id": "one",
            "State": {"Status": "running"},
            "HostConfig": {"NetworkMode": "default"},
            "NetworkSettings": {
                "Networks": {"bridge": {"Gateway": GATEWAY, "IPAddress": "127.0.0.10"}},
                "Ports": {"9010/tcp": [{"HostIp": "", "HostPort": PORT}]},
            },
        }
        status, reply = 200, container | {"ApiVersion": "1.44"}
        if self.command == "DELETE":
            server.containers.clear()
        elif path.endswith("/containers/create"):
            [binding] = json.loads(body)["HostConfig"]["PortBindings"]["9010/tcp"]
            server.published_on = binding["HostIp"]
            server.containers.append("one")
        elif path.endswith("/start"):
            time.sleep(server.seconds_to_start)
            status = server.status_of_a_start
        elif path.endswith(("/containers/json", "/networks")):
            reply = [container] if "containers" in path else []
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def docker():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Docker) as server:
        server.containers, server.seconds_to_start, server.status_of_a_start = [], 0, 200
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def launch(docker, tmp_path):
    def launch(where):
        variables = {k: v for k, v in os.environ.items() if not k.startswith(("DOCKER", "TESTCON"))}
        variables |= {
            "DOCKER_HOST": f"tcp://127.0.0.1:{docker.server_port}",
            "HOME": str(tmp_path),
            "TESTCONTAINERS_RYUK_DISABLED": "true",
            "no_proxy": "*",
        }
        command = [sys.executable, "-c", SCRIPT, where]
        return subprocess.check_output(command, env=variables, text=True).strip()

    return launch


pytestmark = pytest.mark.long


def test_on_a_host_the_emulator_is_published_on_loopback_only(docker, launch):
    assert launch("outside") == f"127.0.0.1:{PORT}"
    assert (docker.published_on, docker.containers) == ("127.0.0.1", [])


def test_inside_a_container_the_emulator_is_published_where_the_gateway_reaches_it(docker, launch):
    assert launch("inside") in (f"{GATEWAY}:{PORT}", f"127.0.0.1:{PORT}")  # By its release.
    assert (docker.published_on, docker.containers) == ("", [])


def test_a_slow_start_is_waited_for(docker, launch):
    docker.seconds_to_start = 6
    assert launch("outside") == f"127.0.0.1:{PORT}"


def test_a_failed_start_is_reported_as_that_and_leaves_no_container(docker, launch):
    docker.status_of_a_start = 500
    assert launch("outside").startswith("Docker could not start")
    assert docker.containers == []
