import os
import subprocess
import sys

import pytest

from spanner_retry._core.client import Rpc, own_rows
from spanner_retry._core.state.attempt import Attempt
from spanner_retry.idempotency import _keys as keys
from spanner_retry.idempotency import _settling as settling
from spanner_retry.outbox import _holder as holder
from spanner_retry.outbox import _ordering as ordering
from spanner_retry.outbox._messages import Message
from spanner_retry.outbox._relay import polling

from ..harness import ROOT, mostly_long
from .run import simulate


@pytest.mark.parametrize("seed", mostly_long(range(12), every=4))
def test_every_promise_holds_in_the_simulation(seed):
    violations = simulate(seed, calls=200).history.violations
    assert not violations, f"python -m tests.simulation --first {seed} --seeds 1 --calls 200"


@pytest.mark.long
def test_a_seed_repeats_itself_in_any_process():
    def totals(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--seeds=2", "--calls=150"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()[:-1]

    assert len(first := totals("1")) > 20
    assert first == totals("2")


# Faults that are planted, to show that the simulation can fail.


def a_duplicate_is_not_looked_for(patch):
    patch.delattr(keys._Keys, "attempt_declined")


def the_last_statement_is_kept(patch):
    patch.setattr(Attempt, "may_send_last_statement", lambda _: True)


def the_marker_is_upserted(patch):
    send = Rpc.send

    def upserting(rpc, until):
        if rpc.method == "commit" and rpc.message.transaction_id:
            for each in type(rpc.message).pb(rpc.message).mutations:
                if each.insert.table == settling.COMMITS.name:
                    each.insert_or_update.ParseFromString(each.insert.SerializeToString())
        return send(rpc, until)

    patch.setattr(Rpc, "send", upserting)


def the_fence_is_skipped(patch):
    write = own_rows.Outside.write

    async def unless_a_fence(outside, mutation):
        if mutation.get("insert", {}).get("table") != settling.COMMITS.name:
            await write(outside, mutation)

    patch.setattr(own_rows.Outside, "write", unless_a_fence)


def the_lease_is_not_checked(patch):
    class EveryName(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            return True

    write = holder.Holder.write

    def as_every_holder(self, *args, **kwargs):
        self.name = EveryName(self.name)
        return write(self, *args, **kwargs)

    patch.setattr(holder.Holder, "write", as_every_holder)


def the_floor_is_too_high(patch):
    oldest = polling.oldest

    async def past_the_oldest(*args):
        found, empty_until = await oldest(*args)
        return found, found.polled_at if found else empty_until

    patch.setattr(polling, "oldest", past_the_oldest)


def a_line_admits_in_any_order(patch):
    places_up_to = ordering._Lines._places_up_to

    async def by_id(lines, new):
        return sorted(await places_up_to(lines, new))

    patch.setattr(ordering._Lines, "_places_up_to", by_id)


def an_ordered_message_is_deleted_unread(patch):
    patch.setattr(Message, "is_ordered", property(lambda _: False, lambda *_: None))


# Each with the rule that it breaks, and a seed that shows it. After a change, later ones are tried.
PLANTED = [
    (a_duplicate_is_not_looked_for, "A payment that had succeeded was said to have failed", 14),
    (the_last_statement_is_kept, "An error that no fault explains", 0),
    (the_marker_is_upserted, "It committed, and said that it had not", 37),
    (the_fence_is_skipped, "It committed, and said that it had not", 29),
    (the_lease_is_not_checked, "A leased message was changed by another process", 0),
    (the_floor_is_too_high, "A message is under the floor", 2),
    (a_line_admits_in_any_order, "A message started out of turn", 0),
    (an_ordered_message_is_deleted_unread, "It did not finish once the faults had stopped", 0),
]


@pytest.mark.long
@pytest.mark.parametrize(("plant", "rule", "first_seed"), PLANTED)
def test_the_simulation_finds_a_planted_fault(monkeypatch, plant, rule, first_seed):
    plant(monkeypatch)
    seeds = range(first_seed, first_seed + 60)
    assert any(rule in simulate(seed, calls=300).history.violations for seed in seeds)
