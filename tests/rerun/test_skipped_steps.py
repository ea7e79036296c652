"""A memo that stays can make a rerun skip what we undid in the objects of FastAPI and Flask."""

import asyncio
import json

import flask
import pytest
from starlette.background import BackgroundTasks
from starlette.requests import Request
from starlette.responses import Response

from spanner_retry import (
    RetryPolicy,
    TransactionUsageError,
    allow_side_effects,
    current_attempt,
    run_with_retry,
    run_with_retry_async,
)
from spanner_retry.testing import FakeDatabase

from ..harness import DEBIT, Fixed

app = flask.Flask(__name__)
app.secret_key = "for tests"


def a_request():
    async def receive():
        return {"type": "http.request", "body": json.dumps({"lines": [], "total": 30}).encode()}

    return Request({"type": "http", "headers": [], "session": {}}, receive)


def a_parsed_request():
    asyncio.run((request := a_request()).json())
    request.state.total = 0
    return request


def set_status(response):
    response.status_code += 1


def add_to_the_state(request):
    request.state.total += 1


# Each makes an object, changes it, and counts the changes that it has.
STARLETTE = {
    "a background task": (BackgroundTasks, lambda v: v.add_task(print), lambda v: len(v.tasks)),
    "a cookie": (Response, lambda v: v.set_cookie("a"), lambda v: len(v.raw_headers) - 1),
    "a status": (Response, set_status, lambda v: v.status_code - 200),
    "the state": (a_parsed_request, add_to_the_state, lambda v: v.state.total),
    "the session": (
        a_request,
        lambda v: v.session.setdefault(str(len(v.session)), True),
        lambda v: len(v.session),
    ),
}
STEPS = STARLETTE | {
    "a flash": (lambda: None, lambda _: flask.flash("Paid"), lambda _: flashes()),
}


def flashes():
    return len(flask.session.get("_flashes", []))


@pytest.fixture(autouse=True)
def in_a_request():
    with app.test_request_context("/?page=1"):
        yield


class Orders:
    def __init__(self, step):
        self.step, self.is_done = step, False

    def once(self, txn, value):
        if not self.is_done:
            self.step(value)
            self.is_done = True

    def always(self, txn, value):
        self.step(value)
        self.is_done = True

    def once_and_always(self, txn, value):
        self.once(txn, value)
        self.step(value)

    def once_with_a_charge(self, txn, value):
        with allow_side_effects():
            self.once(txn, value)

    def once_and_then_fail(self, txn, value):
        self.once(txn, value)
        if current_attempt().number > 1:
            raise LookupError


def run(fn, *args, aborts=1, **settings):
    policy = RetryPolicy(backoff=Fixed(0), **settings)
    return run_with_retry(FakeDatabase(aborts=aborts), fn, *args, policy=policy)


@pytest.mark.parametrize("aborts", [1, 2])
@pytest.mark.parametrize("step", STEPS)
def test_a_rerun_that_skips_the_step_is_refused(step, aborts):
    make, change, _ = STEPS[step]
    with pytest.raises(TransactionUsageError, match="did not make it again"):
        run(Orders(change).once, make(), aborts=aborts)


@pytest.mark.parametrize("step", STEPS)
def test_a_rerun_that_does_the_step_again_commits(step):
    make, change, count = STEPS[step]
    run(Orders(change).always, value := make(), aborts=2)
    assert count(value) == 1


@pytest.mark.parametrize("step", STEPS)
def test_under_warn_the_step_is_given_back_and_stays(step, caplog):
    make, change, count = STEPS[step]
    run(Orders(change).once, value := make(), side_effects="warn")
    assert count(value) == 1 and "did not make it again" in caplog.text


def test_another_task_does_not_stand_for_the_one_that_was_skipped():
    with pytest.raises(TransactionUsageError, match="did not make it again"):
        run(Orders(lambda tasks: tasks.add_task(print)).once_and_always, BackgroundTasks())


def test_a_task_is_given_back_if_the_rerun_raises():
    with pytest.raises(LookupError):
        run(Orders(lambda v: v.add_task(print)).once_and_then_fail, tasks := BackgroundTasks())
    assert len(tasks.tasks) == 1


def test_an_aborted_attempts_flash_is_not_shown_after_an_error():
    flask.flash("Welcome")
    with pytest.raises(LookupError):
        run(Orders(lambda _: flask.flash("Paid")).once_and_then_fail, None)
    assert flask.get_flashed_messages() == ["Welcome"]


def test_with_no_memo_a_rerun_may_take_another_branch():
    def place(txn, tasks, response):
        if current_attempt().number == 1:
            tasks.add_task(print)
            flask.flash("Paid")
        else:
            response.status_code = 402

    run(place, tasks := BackgroundTasks(), response := Response())
    assert (tasks.tasks, flashes(), response.status_code) == ([], 0, 402)


def test_a_flag_on_starlettes_request_goes_back_with_the_step():
    def discount(txn, request, order):
        if not request.is_discounted:
            request.is_discounted = True
            order["total"] -= 10

    request, order = a_request(), {"total": 100}
    request.is_discounted = False
    run(discount, request, order)
    assert order == {"total": 90}


def test_a_parsed_body_that_was_passed_too_is_no_memo():
    def place(txn, request, body):
        if current_attempt().number == 1:
            body["lines"].append("fee")

    body = asyncio.run((request := a_parsed_request()).json())
    run(place, request, body)
    assert body["lines"] == []


@pytest.mark.parametrize(
    "read",
    [
        lambda request: (request.headers, request.cookies, request.session.get("user")),
        lambda _: (flask.request.args["page"], flask.request.form, flask.request.get_data()),
        lambda _: flask.session.get("user"),
    ],
)
def test_a_memo_may_save_the_rerun_a_read(read):
    orders = Orders(read)
    run(orders.once, a_request())
    assert orders.is_done


@pytest.mark.parametrize("step", STARLETTE)
def test_after_a_lifted_guard_starlettes_objects_stay_as_they_are(step):
    make, change, count = STARLETTE[step]
    run(Orders(change).once_with_a_charge, value := make(), aborts=2)
    assert count(value) == 1


@pytest.mark.parametrize("step", STARLETTE)
def test_so_they_do_with_the_guard_off(step):
    make, change, count = STARLETTE[step]
    run(Orders(change).once, value := make(), side_effects="off")
    assert count(value) == 1


@pytest.mark.parametrize("last_of_the_step", [2, 3])
def test_a_step_that_stays_after_a_lifted_guard_is_not_due_again(threads_bank, last_of_the_step):
    """The second attempt charges, and has made the step or was aborted before it."""

    def pay(txn, tasks, order):
        number = current_attempt().number
        if number in (1, last_of_the_step):
            tasks.add_task(print)
            order["lines"].append("fee")
        if number == 2:
            with allow_side_effects():
                order["is_charged"] = True
        txn.execute_update(DEBIT)

    threads_bank.faults.abort("dml", times=2)
    run_with_retry(threads_bank.database, pay, tasks := BackgroundTasks(), order := {"lines": []})
    assert (len(tasks.tasks), order["lines"]) == (1, ["fee"])


@pytest.mark.parametrize("home", ["state", "session", "body", "parsed body"])
def test_a_flag_in_the_request_that_says_already_charged_is_never_cleared(home):
    async def pay(txn, request):
        flags = request.scope[home] if home in request.scope else await request.json()
        if not flags.get("is_charged"):
            with allow_side_effects():
                charges.add(current_attempt().number)
            flags.update(is_charged=True)

    request, charges = a_parsed_request() if home == "parsed body" else a_request(), set()
    request.state.is_charged = False
    asyncio.run(run_with_retry_async(FakeDatabase(aborts=2), pay, request))
    assert charges == {1}
