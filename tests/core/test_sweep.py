import itertools

import pytest

from ..sweep import Sweep, TimeLimit

# A trap between the creation of a coroutine and its `await` drops it.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


@pytest.mark.long
@pytest.mark.parametrize("path", ["commit", "fail"])
def test_a_time_limit_at_any_function_entry(bank, path):
    points, problems = Sweep(bank, path, TimeLimit).run(itertools.count())
    assert problems == []
    assert points > 200


@pytest.mark.long
def test_a_time_limit_at_any_function_entry_of_a_read(bank):
    points, problems = Sweep(bank, "read", TimeLimit).run(itertools.count())
    assert problems == []
    assert points > 150


@pytest.mark.with_tables
@pytest.mark.parametrize(
    "path",
    ["abort", "abort, then fail", "settled", "health probe", "read, lost session"],
)
@pytest.mark.long
def test_ctrl_c_at_every_fifth_function_entry(bank, path):
    """`make soak` tries them all."""
    points, problems = Sweep(bank, path, KeyboardInterrupt).run(itertools.count(step=5))
    assert problems == []
    assert points > 40


@pytest.mark.with_tables
@pytest.mark.long
def test_a_durable_hook_is_never_lost(bank):
    points, problems = Sweep(bank, "durable", TimeLimit).run(itertools.count(step=3))
    assert problems == []
    assert points > 40
