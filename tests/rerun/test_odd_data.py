"""Programs that are right on the plain client, and whose data is awkward to copy or to compare."""

import asyncio
import io
import time

import flask
import pydantic
import pytest

from spanner_retry import run_with_retry_async
from spanner_retry.testing import FakeDatabase

from .test_checks import refused, run


class Meter:
    """A number in `self` that moves in each attempt, so that the work is compared."""

    def __init__(self, start=0):
        self.used = start

    def measure(self, txn, result):
        self.used += 5
        return result


def test_a_dict_may_grow_past_what_is_copied_around_a_wait():
    async def wait(txn, cache):
        await asyncio.sleep(0)

    async def main():
        asyncio.get_running_loop().call_soon(cache.setdefault, 100)
        await run_with_retry_async(FakeDatabase(aborts=1), wait, cache)

    cache = dict.fromkeys(range(100))
    asyncio.run(main())
    assert len(cache) == 101


def test_comparing_a_long_text_takes_no_quadratic_time():
    began = time.process_time()
    run(Meter().measure, "x" * 40_000)
    assert time.process_time() - began < 1


def test_a_number_that_no_float_can_hold_may_move():
    assert run(Meter(10**400).measure, "done") == "done"


def test_the_keys_of_an_unchanged_dict_are_not_hashed():
    class Row:
        is_deleted = False

        def __hash__(self):
            assert not self.is_deleted, "Like a Django instance, it then has no hash."
            return 1

    counts = {(row := Row()): 1}
    row.is_deleted = True
    assert run(lambda txn, counts: len(counts), counts) == 1


def test_a_pydantic_field_that_is_given_back_counts_as_set():
    class Patch(pydantic.BaseModel):
        total: int = 1

    class Importer:
        has_enriched = False

        def save(self, txn, patch):
            if not self.has_enriched:
                patch.total, self.has_enriched = 5, True

    with refused("patch"):
        run(Importer().save, patch := Patch())
    assert patch.model_dump(exclude_unset=True) == {"total": 5}


@pytest.mark.parametrize("aborts", [1, 2])
class TestAnArgumentThatRemembersWhatItRead:
    class Source:
        def __init__(self, source):
            self.source, self.memo = source, None

        def first_item(self):
            if self.memo is None:
                self.memo = next(self.source)
            return self.memo

        def body(self):
            if self.memo is None:
                self.memo = self.source.read()
            return self.memo

        def body_and_close(self):
            if self.memo is None:
                with self.source:
                    self.memo = self.source.read()
            return self.memo

    def test_the_memo_of_an_iterator_stays(self, aborts):
        source = self.Source(iter("abc"))
        assert run(lambda txn, source: source.first_item(), source, aborts=aborts) == "a"

    def test_the_memo_of_a_file_goes_back_with_the_file(self, aborts):
        source = self.Source(io.BytesIO(b"abc"))
        assert run(lambda txn, source: source.body(), source, aborts=aborts) == b"abc"

    def test_a_rerun_that_would_read_the_closed_file_is_refused(self, aborts):
        source = self.Source(io.BytesIO(b"abc"))
        with refused("source"):
            run(lambda txn, source: source.body_and_close(), source, aborts=aborts)


def test_a_class_that_is_only_named_like_a_protobuf_message_is_not_copied_as_one():
    message = type("Message", (), {"__module__": "google.cloud.pubsub_v1", "data": b"x"})()

    def collects(txn, message, found):
        found.append(message.data)
        return found

    assert run(collects, message, []) == [b"x"]


def test_flasks_session_is_not_taken_for_an_iterator():
    app = flask.Flask("shop")
    app.secret_key = "secret"
    with app.test_request_context():
        flask.session["user"] = "alice"
        found = run(lambda txn: dict(flask.session))
    assert found == {"user": "alice"}
