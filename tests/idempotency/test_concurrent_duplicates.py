"""A keyed attempt that fails because a rival with the same key committed meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanner_retry import RetryPolicy, current_attempt, transactional
from spanner_retry._core.context import this_attempt
from spanner_retry.errors import KeyReused

from ..harness import apart, as_plain_function, done

pytestmark = pytest.mark.with_tables
ONE_ATTEMPT = RetryPolicy(max_attempts=1, deadline=1, grace=0.2)


class Declined(Exception):
    pass


@pytest.fixture
def pay(bank):
    """`pay.meanwhile` runs once the key has been read, and the callback then declines."""

    def rival(amount=10):
        """The emulator runs one at a time, so the attempt first loses its locks, on the wire."""
        attempt = this_attempt().attempt
        api = bank.direct.spanner_api
        api.rollback(session=attempt.session, transaction_id=attempt.transaction_id)
        with ThreadPoolExecutor() as thread:
            apart(thread.submit, paying(False), amount).result()

    def paying(is_async, **options):
        async def pay(txn, amount):
            if not is_async and threading.current_thread() is not threading.main_thread():
                return "the rival's receipt"
            bank.note()
            call.meanwhile()
            return call.decline()

        database = bank.database if options else bank.direct
        options |= {"idempotency_key": lambda _: "key", "idempotency_fingerprint": lambda n: n}
        decorate = transactional(database, join=True, **options)
        return decorate(pay if is_async else as_plain_function(pay))

    def call(policy=ONE_ATTEMPT):
        return paying(bank.is_async, policy=policy)(10)

    def decline():
        raise Declined

    call.rival = call.meanwhile = rival
    call.decline = decline
    return call


def test_the_caller_gets_the_rivals_result_without_another_attempt(bank, pay):
    assert bank.finish(pay()) == "the rival's receipt"
    assert (bank.attempts, bank.receipts) == ([1], [])


def test_a_call_that_asked_for_a_rollback_gets_the_rivals_result(bank, pay):
    pay.decline = lambda: this_attempt().attempt.ask_for_rollback(True)
    assert bank.finish(pay()) == "the rival's receipt"


def test_the_rivals_fingerprint_is_checked(bank, pay):
    pay.meanwhile = lambda: pay.rival(amount=11)
    with pytest.raises(KeyReused):
        bank.finish(pay())


def test_the_key_of_a_joined_function_reruns_the_attempt(bank, pay):
    async def outer(txn):
        return current_attempt().number, await done(pay())

    assert bank.run(outer) == (2, "the rival's receipt")


def test_with_no_rival_the_error_is_left_as_it_is(bank, pay):
    pay.meanwhile = lambda: None
    with pytest.raises(Declined) as raised:
        bank.finish(pay())
    assert not hasattr(raised.value, "__notes__")
    assert [rpc.method for rpc in bank.wire()][-2:] == ["Rollback", "Read"]


@pytest.mark.parametrize("fault", ["outage", "hang"])
def test_if_the_key_cannot_be_read_the_error_says_so(bank, pay, fault):
    options = {"times": None} if fault == "hang" else {}
    pay.meanwhile = lambda: getattr(bank.faults, fault)("read", **options)
    with pytest.raises(Declined) as raised:
        bank.finish(pay())
    assert "Call again with the same key" in raised.value.__notes__[0]


def test_an_interruption_does_not_wait_for_a_look(bank, pay):
    class Stop(BaseException):
        pass

    def stop():
        raise Stop

    pay.decline = stop
    with pytest.raises(Stop):
        bank.finish(pay())
    assert len(bank.wire("read")) == 1
