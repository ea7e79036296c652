"""The same rules in every framework."""

import contextlib
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from spanner_retry import Health, HealthMonitor, RetryPolicy, TransactionUsageError
from spanner_retry._core.context import this_attempt
from spanner_retry.idempotency import run_once

from ...harness import Bank, apart
from ...wire_faults import inject
from .fastapi_shop import FastApiShop

pytestmark = pytest.mark.with_tables
REPLAYED = "Idempotent-Replayed"
QUICK = "FastAPI", "function"
SLOWER = "FastAPI async", "class", "DRF class", "DRF function"
SLOWER += "function, middleware", "DRF class, middleware", "DRF function, middleware"


@pytest.fixture(params=[*QUICK, *[pytest.param(each, marks=pytest.mark.long) for each in SLOWER]])
def unstarted(request, threads_bank):
    if request.param == "FastAPI async":
        database = request.getfixturevalue("spanner_async_database")
        return FastApiShop(Bank(database, threads_bank.direct, threads_bank.faults, loop=True))
    if request.param == "FastAPI":
        return FastApiShop(threads_bank)
    pytest.importorskip("django")
    from .django_shop import DjangoShop

    return DjangoShop(threads_bank, request.param)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def shop(unstarted, stack):
    unstarted.start(stack)
    return unstarted


def seen(reply):
    skipped = "set-cookie", REPLAYED.lower()
    headers = {name.lower(): value for name, value in reply.headers.items()}
    return reply.status_code, reply.content, {n: v for n, v in headers.items() if n not in skipped}


def is_a_problem(reply, status):
    assert reply.headers["Content-Type"] == "application/problem+json"
    return reply.status_code == json.loads(reply.content)["status"] == status


def test_a_repeat_gets_the_first_response_but_for_its_cookies(shop):
    shop.faults.abort("commit", times=2)
    first, repeat = shop.post(key="a\\b"), shop.post(key=' "a\\\\b" ')
    assert seen(first) == seen(repeat) and first.status_code == 201
    assert (
        len(first.headers["X-Receipt"]) == 32 and first.headers["Set-Cookie"].count("secret") == 1
    )
    assert (first.headers.get(REPLAYED), repeat.headers[REPLAYED]) == (None, "true")
    assert "Set-Cookie" not in repeat.headers
    assert "secret" not in str(shop.bank.table("SELECT result FROM spanner_retry_keys"))
    assert (shop.paid(), shop.runs, shop.hooks) == (1, [1, 2, 3], ["sent"])


def test_a_bad_key_is_400(shop):
    for key in None, "", "  ", '""', '" "', "x" * 256:
        assert is_a_problem(shop.post(key=key), 400)
    assert shop.post(key=f'"{"x" * 255}"').status_code == 201 and shop.paid() == 1


def test_another_request_with_the_key_is_422(shop):
    first = shop.post(body='{"a": 1, "b": [1.50]}', url="/pay?x=1&y=2")
    assert seen(shop.post(body='{"b":[1.5],\n"a":1}', url="/pay?y=%32&x=1")) == seen(first)
    same = {"body": '{"a": 1, "b": [1.50]}', "url": "/pay?x=1&y=2"}
    changes = (
        {"method": "PUT"},
        {"url": "/other?x=1&y=2"},
        {"url": "/pay?x=1"},
        {"body": '{"a":"z"}'},
    )
    for change in changes:
        reply = shop.post(**same | change)
        assert is_a_problem(reply, 422) and b'"z"' not in reply.content
    assert shop.paid() == 1


def multipart(boundary, *parts):
    body = "".join(
        f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n{value}\r\n'
        for name, value, more in parts
    )
    kind = f"multipart/form-data; boundary={boundary}"
    return {"body": f"{body}--{boundary}--\r\n", "content_type": kind}


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_forms_are_compared_by_content(shop, method):
    def status(key, **request):
        return shop.post(key=key, method=method, **request).status_code

    field, file = ("a", "1", ""), ("f", "text", '; filename="f.txt"')
    assert status("m", **multipart("one", field, file)) == 201
    assert status("m", **multipart("two", file, field)) == 201
    assert status("m", **multipart("one", field, ("f", "test", file[2]))) == 422
    form = {"content_type": "application/x-www-form-urlencoded"}
    bodies = "a=1&b=x+y", "b=x%20y&a=1", "a=2&b=x+y"
    assert [status("u", body=body, **form) for body in bodies] == [201, 201, 422]
    assert shop.paid() == 2


def test_each_scope_has_its_own_keys_and_authentication_comes_first(shop):
    anns_key = hashlib.sha256(b"ann").hexdigest() + ":k"  # The text that her request's key has.
    run_once(shop.bank.direct, anns_key, lambda txn, n: n, 1)
    pairs = ("ann", "k"), ("bob", "k"), ("a", "b:c"), ("a:b", "c")
    replies = [shop.post(user=user, key=key) for user, key in pairs]
    assert [reply.status_code for reply in replies] == [201] * 4
    assert len({reply.content for reply in replies}) == 4
    assert shop.post(user="banned").status_code == 403
    for user in None, " ":
        with pytest.raises(TransactionUsageError, match="scope of an @idempotent endpoint"):
            shop.post(user=user)
    assert shop.paid() == 4


@pytest.mark.parametrize(
    ("end", "status", "paid", "is_stored"),
    [
        ("raise", 404, 0, True),
        ("raise", 400, 0, True),
        ("raise", 403, 0, False),
        ("response", 402, 1, True),
        ("response", 429, 1, True),
        ("response", 500, 0, False),
        ("rollback", 402, 0, True),
        ("rollback", 200, 0, False),
    ],
)
def test_which_declines_and_failures_are_stored(shop, end, status, paid, is_stored):
    if end == "rollback" and isinstance(shop, FastApiShop):
        end, paid, is_stored = "response", 1, True  # Only Django can ask for one.
    first, repeat = (shop.post({"end": end, "status": status}) for _ in range(2))
    assert (first.status_code, repeat.status_code, first.headers.get(REPLAYED)) == (
        status,
        status,
        None,
    )
    assert (shop.paid(), len(shop.hooks), len(shop.runs)) == (paid, paid, 2 - is_stored)
    assert (REPLAYED in repeat.headers) == is_stored
    assert seen(first) == seen(repeat) or not is_stored


def test_any_other_exception_reaches_the_framework(shop):
    for _ in range(2):
        with pytest.raises(LookupError):
            shop.post({"end": "crash"})
    assert (shop.paid(), len(shop.runs)) == (0, 2)


@pytest.mark.parametrize("order", [{"end": "stream"}, {"end": "bytes", "size": 2**20 + 1}])
def test_a_response_that_cannot_be_stored_is_refused(shop, order):
    with pytest.raises(TransactionUsageError, match="cannot stream or be over 1 MiB"):
        shop.post(order)
    assert shop.paid() == 0


def test_a_response_of_a_whole_mebibyte_is_stored(shop):
    replies = [shop.post({"end": "bytes", "size": 2**20}) for _ in range(2)]
    assert [reply.content for reply in replies] == [b"\xff" * 2**20] * 2 and shop.paid() == 1


def test_a_hook_that_fails_is_logged(shop, caplog):
    assert shop.post({"hook": "fails"}).status_code == 201
    assert shop.paid() == 1 and "a hook raised ZeroDivisionError" in caplog.text


def test_trouble_with_the_database_says_to_come_back(unstarted, stack):
    shop = unstarted
    shop.start(stack, RetryPolicy(deadline=1, grace=0.3, max_attempts=2))
    shop.faults.abort("commit", times=2)
    assert is_a_problem(reply := shop.post(), 503) and reply.headers["Retry-After"]

    shop.faults.outage("commit")
    assert is_a_problem(reply := shop.post(), 504) and b"same Idempotency-Key" in reply.content
    shop.faults.clear()
    assert (shop.post().status_code, shop.paid()) == (201, 1)


def test_a_halted_monitor_gives_a_503(unstarted, stack):
    unstarted.start(stack, RetryPolicy(health=(monitor := HealthMonitor())))
    monitor._update(lambda states: states._enter(Health.HALTED))
    assert is_a_problem(unstarted.post(), 503)


@pytest.mark.parametrize("when", ["in the attempt", "before it is stored"])
def test_a_decline_gives_way_to_a_rivals_success(threads_bank, stack, when):
    shop, rivals = FastApiShop(threads_bank), []
    shop.start(stack)

    def rival():
        shop.work = lambda order: ("return", 201)
        with ThreadPoolExecutor() as thread:
            rivals.append(apart(thread.submit, shop.post, order).result())

    def lose_the_locks_to_a_rival():
        attempt = this_attempt().attempt
        api = threads_bank.direct.spanner_api
        api.rollback(session=attempt.session, transaction_id=attempt.transaction_id)
        rival()

    def after_the_look_for_a_rival(rpc):
        replies = list(rpc.forward())
        rival()
        return replies

    if when == "in the attempt":
        shop.meanwhile = lose_the_locks_to_a_rival
    else:
        inject(
            shop.faults, "read", after_the_look_for_a_rival, when=lambda rpc: rpc.method == "Read"
        )
    reply = shop.post(order := {"end": "raise", "status": 404})
    assert seen(reply) == seen(rivals[0]) and (reply.status_code, shop.paid()) == (201, 1)


@pytest.mark.parametrize("sessions", ["pooled"], indirect=True)
def test_concurrent_repeats_get_one_answer(sessions, threads_bank, stack):
    (shop := FastApiShop(threads_bank)).start(stack)
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: shop.post(), range(6)))
    assert [seen(each) for each in replies] == [seen(replies[0])] * 6
    assert sum(REPLAYED in each.headers for each in replies) == 5
    assert (shop.paid(), shop.hooks) == (1, ["sent"])
