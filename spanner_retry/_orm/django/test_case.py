"""A call inside `django.test.TestCase`, whose transaction is open already and never commits.

The call is one on a fake database, whose `txn` is the test's real transaction.
"""

import dataclasses
from typing import Any
from weakref import WeakKeyDictionary

from ..._client.dbapi import open_transaction
from ..._core.options import Options
from ..._core.seam import SEAM, Fake
from ..._rules.attempt import Attempt
from ..._rules.outcome import Ending, outcome_of
from .atomic_block import AtomicBlock

_databases: WeakKeyDictionary[object, Fake] = WeakKeyDictionary()  # By the test's atomic block.


def database_of_the_test(wrapper: Any, real: Any) -> Fake | None:
    """`None` unless a test case has opened every open block. It keeps that test's keys."""
    blocks = wrapper.atomic_blocks
    if not blocks or not all(getattr(block, "_from_testcase", False) for block in blocks):
        return None
    wrapper.validate_no_broken_transaction()
    if (txn := open_transaction(wrapper.connection)) is None:
        return None
    database = _databases.setdefault(blocks[-1], Fake(txn, aborts=0))
    database.txn, database.name = txn, real.name
    return database


def with_one_attempt(options: Options) -> Options:
    """Without savepoints, a rerun would find the writes of the attempt before."""
    return dataclasses.replace(options, policy=dataclasses.replace(options.policy, max_attempts=1))


class BlockInATest(AtomicBlock):
    def attempt_closed(self, attempt: Attempt) -> None:
        super().attempt_closed(attempt)
        outcome = outcome_of(attempt)
        if outcome.ending is Ending.NOT_COMMITTED and not attempt.is_read_only:
            goes_on = [each for each in self._context.participants.all() if each.answers_declines]
            if self._driver.may_have_written or not goes_on:
                self._wrapper.set_rollback(True)
                self._wrapper.rollback_exc = outcome.error
        elif SEAM.collect_hooks is None:
            entries = {id(hook): entry for entry, hook in self._on_commit.hooks}
            for hook in attempt.hooks:
                _, fn, robust = entries.get(id(hook), (None, hook, False))
                self._wrapper.on_commit(fn, robust)
            attempt.drop_hooks(set(map(id, attempt.hooks)))
