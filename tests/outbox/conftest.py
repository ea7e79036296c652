import json

import pytest

from spanner_retry.__main__ import main


@pytest.fixture
def outbox(direct, capsys):
    def command(*words):
        main(["outbox", *words, "--database", direct.name])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return command
