"""A flag that no copy holds, as in a `global` variable, can make a rerun skip what we undid."""

import contextvars
import sys
import textwrap
import types

import pytest

from spanner_retry import RetryPolicy, TransactionUsageError, run_with_retry
from spanner_retry.testing import FakeDatabase

from .test_checks import Order, is_first, ledger, run
from .test_putting_back import AT_ONCE

# Each defines `is_new()`, which is true only the first time.
FLAGS = {
    "a global": """
        ready = False
        def is_new():
            global ready
            was, ready = ready, True
            return not was
        """,
    "a global that is not there at first": """
        def is_new():
            global ready
            if "ready" in globals():
                return False
            ready = True
            return True
        """,
    "a global that another helper assigns": """
        ready = False
        def remember():
            global ready
            ready = True
        def is_new():
            return not ready and not remember()
        """,
    "a variable in a helper's closure": """
        def once():
            ready = False
            def is_new():
                nonlocal ready
                was, ready = ready, True
                return not was
            return is_new
        is_new = once()
        """,
    "an attribute of a class": """
        class Setup:
            ready = False
        def is_new():
            was, Setup.ready = Setup.ready, True
            return not was
        """,
    "an attribute that a class method adds": """
        class Setup:
            @classmethod
            def is_new(cls):
                was, cls.ready = hasattr(cls, "ready"), True
                return not was
        is_new = Setup.is_new
        """,
    "an attribute of a module": """
        import types
        state = types.ModuleType("state")
        def is_new():
            was, state.ready = getattr(state, "ready", False), True
            return not was
        """,
}
# The same, with a value that is neither `True` nor `False`.
SINGLETONS = {
    "a global that is deleted": """
        pending = "yes"
        def is_new():
            global pending
            try:
                del pending
            except NameError:
                return False
            return True
        """,
    "a global whose new value has a method that is called": """
        class Settings:
            def load(self): pass
        settings = None
        def is_new():
            global settings
            was = settings
            settings = settings or Settings()
            settings.load()
            return was is None
        """,
}
# Each is a statement that changes what we put back, and the expression that shows the change.
STEPS = {
    "an attribute": ("order.total += 40", "order.total"),
    "a constant key": ("extra['total'] = 70", "extra.get('total')"),
    "a context variable": ("total.set(70)", "total.get()"),
}
PROGRAM = """
import contextvars
total = contextvars.ContextVar("total", default=30)
def save(txn, order, extra):
    {reach}
    if is_new() or {always}:
        {step}
    txn.insert_or_update("Ledger", ["Id", "Amount"], [["order", {shown}]])
    return {shown}
def shown(order, extra):
    return {shown}
"""

each_flag = pytest.mark.parametrize("flag", FLAGS)
each_step = pytest.mark.parametrize("step", STEPS)


def program(flag, step, always=False, reach=""):
    step, shown = STEPS[step]
    module = types.ModuleType("flagged")
    text = PROGRAM.format(step=step, shown=shown, always=always, reach=reach)
    exec(textwrap.dedent(flag) + text, vars(module))
    return module


@each_flag
@each_step
def test_a_rerun_that_skips_the_step_is_refused_and_the_change_is_given_back(flag, step):
    module, context, given = program(FLAGS[flag], step), contextvars.Context(), (Order(), {})
    with pytest.raises(TransactionUsageError, match="did not make it again"):
        context.run(run, module.save, *given)
    assert context.run(module.shown, *given) == 70


@pytest.mark.parametrize("flag", SINGLETONS)
def test_any_global_may_keep_a_rerun_from_setting_a_context_variable(flag):
    module, context = program(SINGLETONS[flag], "a context variable"), contextvars.Context()
    with pytest.raises(TransactionUsageError, match="context variable 'total'"):
        context.run(run, module.save, Order(), {})
    assert context[module.total] == 70


@each_flag
@each_step
def test_a_rerun_that_does_the_step_again_commits(flag, step):
    module = program(FLAGS[flag], step, always=True)
    assert contextvars.Context().run(run, module.save, Order(), {}, aborts=2) == 70


@each_step
def test_under_warn_the_call_ends_as_on_the_plain_client(step):
    call = run_with_retry, FakeDatabase(aborts=1), program(FLAGS["a global"], step).save
    policy = RetryPolicy(side_effects="warn")
    assert contextvars.Context().run(*call, Order(), {}, policy=policy) == 70


@each_step
def test_nothing_is_committed(bank, step):
    bank.faults.abort()
    save = program(FLAGS["a global"], step).save

    async def call(txn, order, extra):
        return save(txn, order, extra)

    with pytest.raises(TransactionUsageError, match="did not make it again"):
        contextvars.copy_context().run(bank.run, call, Order(), {}, policy=AT_ONCE)
    assert ledger(bank) == {}


@each_flag
def test_a_flag_in_a_helper_that_is_imported_locally_counts_too(flag, monkeypatch):
    monkeypatch.setitem(sys.modules, "flagged", program(FLAGS[flag], "an attribute"))
    module = program("", "an attribute", reach="from flagged import is_new")
    with pytest.raises(TransactionUsageError, match="did not make it again"):
        run(module.save, Order(), {})


@pytest.mark.parametrize(
    ("setup", "statement"),
    [
        ("ready = True", "global ready; ready = True"),
        ("client = None", "global client; client = client or object()"),
        ("last = object()", "global last; last = object()"),
        ("calls = 0", "global calls; calls += 7"),
        ("name = 'ab'", "global name; name = ''.join(['a', 'b'])"),
        ("class Stats: calls = 0", "Stats.calls += 7"),
    ],
)
def test_a_rerun_may_take_another_branch_if_no_flag_has_flipped(setup, statement):
    helper = f"""
        from spanner_retry import current_attempt
        {setup}
        def is_new():
            {statement}
            return current_attempt().number == 1
        """
    assert run(program(helper, "an attribute").save, Order(), {}) == 30


def test_a_variable_of_its_own_closure_that_went_back_is_no_flag():
    def save(txn, order):
        nonlocal outcome
        outcome = "saved"
        if is_first():
            order.status = "paid"
            region.set("abroad")
        return order.status, region.get()

    outcome, region = None, contextvars.ContextVar("region", default="home")
    assert contextvars.Context().run(run, save, Order()) == ("new", "home")
