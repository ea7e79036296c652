"""A real Prometheus on loopback, with our rules. A minute in them lasts a second here."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess

import pytest
import requests

from ...harness import ROOT, eventually

RULES = (ROOT / "prometheus/alerts.yml").read_text()


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/api/v1"

    def query(self, text):
        reply = requests.get(f"{self._url}/query", {"query": text}, timeout=10)
        return [each["metric"] for each in reply.json()["data"]["result"]]

    def is_scraping(self):
        with contextlib.suppress(requests.RequestException):
            return bool(self.query("up == 1"))

    def firing(self, database):
        found = self.query(f'ALERTS{{alertstate="firing", db_namespace="{database.name}"}}')
        return {each["alertname"] for each in found}

    def have_fired(self, database):
        alerts = f'ALERTS{{alertstate="firing", db_namespace="{database.name}"}}'
        return {each["alertname"] for each in self.query(f"last_over_time({alerts}[1h])")}

    def broken_rules(self):
        [group] = requests.get(f"{self._url}/rules", timeout=10).json()["data"]["groups"]
        return [rule for rule in group["rules"] if rule["health"] != "ok"]


@contextlib.contextmanager
def scraping(port, folder):
    path = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/prometheus/bin")])
    if not (program := shutil.which("prometheus", path=path)):
        (pytest.fail if os.getenv("CI") else pytest.skip)("prometheus is not on PATH")
    (folder / "rules.yml").write_text(re.sub(r"\b(\d+)m\b", r"\1s", RULES).replace(" * 60", ""))
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [
            {"job_name": "app", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        ],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        own_port = free.getsockname()[1]
    command = [
        *(program, "--config.file=config.yml", "--storage.tsdb.path=data", "--log.level=warn"),
        f"--web.listen-address=127.0.0.1:{own_port}",
    ]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            eventually((prometheus := Prometheus(own_port)).is_scraping, seconds=60)
            yield prometheus
        finally:
            process.kill()
