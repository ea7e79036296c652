import json
import time
from datetime import timedelta

import pytest

from spanner_retry import TransactionUsageError, after_commit
from spanner_retry.__main__ import main
from spanner_retry.outbox import Relay

from ..harness import eventually
from .kit import Mail, both_dialects, relaying, stored

pytestmark = pytest.mark.with_tables


@both_dialects
def test_a_delay_counts_from_the_commit_and_uses_no_delivery(bank):
    arrived = []
    mail = Mail(then=lambda _: arrived.append(time.time()), delay=timedelta(seconds=0.6))

    async def callback(txn):
        after_commit(mail.send, "bob")
        await bank.sleep(0.3)

    bank.run(callback)
    [[created_at, format_version]] = stored(bank.direct, "created_at, format_version")
    with relaying(bank.direct):
        eventually(lambda: arrived)
    assert arrived[0] >= created_at.timestamp() + 0.6
    assert (format_version, mail.numbers) == (5, [1])


def test_a_delay_may_depend_on_the_arguments_and_is_not_overdue(direct, capsys):
    delays = {"now": 0, "late": timedelta(hours=-1), "soon": 3.0, "far": timedelta(days=365)}
    (mail := Mail(delay=lambda to: delays[to], inline=True)).queue(direct, *delays)
    assert mail.sent == []
    assert Relay(direct).drain() == 2 and sorted(mail.sent) == ["late", "now"]
    assert stored(direct, "wait_ms") == [3000, 365 * 86_400_000]
    main(["outbox", "status", "--json", "--database", direct.name])
    status = json.loads(capsys.readouterr().out)
    assert (status["waiting"], status["due"], status["oldest_due_seconds"]) == (2, 0, 0)


@pytest.mark.parametrize("delay", [None, "1h", timedelta(days=366), float("inf"), True])
def test_a_bad_delay_commits_nothing(direct, delay):
    with pytest.raises(TransactionUsageError, match="delay of the durable hook 'mail'"):
        Mail(delay=lambda to: delay).queue(direct, "bob")
    assert not stored(direct)
