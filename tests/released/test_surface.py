"""A program written against any release keeps working. Add to these lists, and never take away."""

import base64
import json
import pickle
import pkgutil
from pathlib import Path

import pytest

from spanner_retry import RetryPolicy, current_attempt, transactional

from . import surface

RELEASES = [
    json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("[0-9]*.json"))
]
NAMES = [entry for release in RELEASES for entry in release["names"].items()]
PICKLES = [entry for release in RELEASES for entry in release["pickles"].items()]


@pytest.mark.parametrize(("name", "released"), NAMES, ids=[name for name, _ in NAMES])
def test_a_name_takes_what_it_took(name, released):
    if name.startswith("spanner_retry.django"):
        pytest.importorskip("django")
    now = surface.parameters(pkgutil.resolve_name(name))

    assert [parameter for parameter in now if parameter in released] == released
    for index, (added, kind, default) in enumerate(now):
        if [added, kind, default] not in released:
            assert default is not None, f"{added} is new, and has no default"
            assert kind == "KEYWORD_ONLY" or index >= len(released), f"{added} moves the others"


@pytest.mark.parametrize(("kind", "released"), PICKLES, ids=[kind for kind, _ in PICKLES])
def test_a_pickle_still_loads(kind, released):
    value = pickle.loads(base64.b64decode(released["base64"]))

    assert type(value).__name__ == kind
    assert {name: repr(getattr(value, name)) for name in released["attributes"]} == released[
        "attributes"
    ]
    assert repr(value)


def test_a_pickled_policy_equals_one_built_today():
    released = pickle.loads(base64.b64decode(dict(PICKLES)["RetryPolicy"]["base64"]))
    assert released == RetryPolicy(deadline=5, backoff=released.backoff)


def test_the_options_of_a_call_are_fixed(threads_bank):
    """A new one would take a keyword away from users' callbacks."""
    options = [
        *("policy", "contention_key", "timeout_secs", "default_retry_delay", "transaction_tag"),
        *("isolation_level", "read_lock_mode", "max_commit_delay", "commit_request_options"),
        *("exclude_txn_from_change_streams", "client_context"),
    ]
    others = dict.fromkeys(["join", "deadline", "database", "fn", *vars(RetryPolicy())])

    assert threads_bank.run(lambda txn, **rest: rest, **dict.fromkeys(options), **others) == others
    assert transactional(threads_bank.database, **dict.fromkeys(options))(lambda txn: 7)() == 7


def test_current_attempt(threads_bank):
    attempt = threads_bank.run(lambda txn: current_attempt())
    assert (attempt.number, attempt.commit_timestamp) == (1, None)
    assert attempt.remaining > 0


@pytest.mark.long
def test_the_plugins_fixtures_flag_and_marker(pytester):
    listing = pytester.runpytest_subprocess("--fixtures").stdout.str().split()
    assert set(listing) >= {
        *("spanner_emulator", "spanner_ddl", "spanner_dialect", "spanner_faults"),
        *("spanner_database", "spanner_async_database", "spanner_no_backoff", "spanner_hooks"),
    }
    result = pytester.runpytest_subprocess("--spanner-replay", "--markers")
    assert "@pytest.mark.spanner_replay(enabled=True)" in result.stdout.str()
