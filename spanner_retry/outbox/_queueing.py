"""`after_commit` with a durable hook: checking its arguments, and adding its rows to the Commit."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

from .._core.client.own_rows import Insert
from .._core.context import AttemptContext
from .._core.hooks import Hook
from .._core.overrides import OVERRIDES, Fake, Mocked
from .._core.participant import AttemptParticipant
from .._core.runtime import callables, checks
from .._core.runtime.interruptions import ignoring, raise_if_interruption
from .._core.state.attempt import Attempt
from .._core.state.outcome import Ending, outcome_of
from .._stored.encoding import Unfit, hash_of_key
from . import _inline as inline
from . import _ordering as ordering
from . import _rows as rows
from ._holder import wake_relays_of
from ._messages import Durable, Message, encode_call
from ._telemetry import count_stored

T = TypeVar("T")


def queue_durable(durable: Durable, context: AttemptContext, hook: Hook, call: Hook) -> None:
    """Add a message to the attempt's Commit.

    It is leased to this call if it is to run inline, and waits in line if it has an order key.
    """
    attempt = context.attempt
    arguments = _checked_arguments(durable, context, call)
    delay = _option(durable, "delay", checked_delay, attempt, call) or 0
    key_hash = _option(durable, "order_key", _hash_of_order_key, attempt, call)
    if OVERRIDES.collect_hooks is not None:
        attempt.queue_hook(hook)
        return
    new_rows = context.participant(_NewRows, context)
    message = Message(new_rows.new_id(), durable, arguments, context.telemetry.traceparent)
    row = rows.new(message.id, durable.name, arguments, message.traceparent, delay)
    is_stored = not isinstance(context.sender.database, Fake | Mocked)
    if not is_stored or inline.may_run_inline(durable):
        if holder := inline.deliver_after_commit(message, context, is_stored=is_stored):
            row = rows.leased(row, holder, durable.lease)
    elif key_hash is not None:
        row = rows.in_line(row)
        new_rows.keys[message.id] = key_hash
    new_rows.rows.append(row)


def checked_delay(delay: object) -> float:
    """Check a hook's `delay`, and return the delay in seconds."""
    return within_a_year("delay", checks.seconds_left("delay", delay))


def within_a_year(option: str, seconds: float) -> float:
    if seconds > rows.LONGEST_WAIT:
        raise ValueError(f"{option} must be at most a year, not {seconds:g} s")
    return seconds


def _option(
    durable: Durable, name: str, check: Callable[[object], T], attempt: Attempt, call: Hook
) -> T | None:
    """Return the checked value of an option that may be a function of the hook's arguments."""
    given = getattr(durable, name)
    if given is None:
        return None
    problem = f"The {name} of the durable hook {durable.name!r}"
    try:
        value = _call_with_arguments_of(durable, given, call) if callable(given) else given
    except Exception as error:
        raise_if_interruption(error)
        problem += f" raised {type(error).__name__}"
        raise attempt.misuse(problem, "It must take the hook's arguments") from error
    try:
        return check(value)
    except (TypeError, ValueError) as error:
        raise_if_interruption(error)
        problem += f" will not do: {callables.printable(str(error)[:200])}"
        raise attempt.misuse(problem, "Have it return that") from None


def _call_with_arguments_of(durable: Durable, fn: Callable[..., object], call: Hook) -> object:
    """Call `fn` with a hook's arguments.

    They are passed as given if they fit, or else in the hook's order and with its defaults.
    """
    given: Any = durable.signature.bind(*call.args, **call.keywords)
    given.apply_defaults()
    args, kwargs = given.args, given.kwargs
    with ignoring(TypeError, ValueError):  # A builtin such as `str` has no signature.
        callables.signature_of(fn).bind(*call.args, **call.keywords)
        args, kwargs = call.args, call.keywords
    return fn(*args, **kwargs)


def _checked_arguments(durable: Durable, context: AttemptContext, call: Hook) -> str:
    """Check that a hook can take its arguments, and return the arguments as text to store."""
    attempt = context.attempt
    if durable.inline and not context.asynchronous and callables.is_coroutine_function(durable.fn):
        raise attempt.misuse(
            f"run_with_retry cannot await the durable hook {durable.name!r}",
            "Use run_with_retry_async, or leave it to a relay with inline=False",
        )
    try:
        durable.signature.bind(*call.args, **call.keywords)
    except TypeError as error:
        raise_if_interruption(error)
        problem = f"The arguments do not fit the durable hook {durable.name!r}"
        raise attempt.misuse(
            f"{problem}: {callables.short_name(str(error))}", "Pass those that its function takes"
        ) from None
    try:
        return encode_call(call, durable.fn, durable.signature)
    except Unfit as unfit:
        problem = f"The durable hook {durable.name!r} cannot be stored: {unfit.problem}"
        raise attempt.misuse(problem, unfit.fix) from None


class _NewRows(AttemptParticipant):
    """The messages that one attempt's Commit is to store."""

    def __init__(self, context: AttemptContext) -> None:
        context.attempt.expect_own_rows()
        self.rows: list[rows.Row] = []
        self.keys: dict[str, str] = {}  # Each ordered message's key hash by its id, in queue order.
        self._telemetry = context.telemetry

    def new_id(self) -> str:
        """Make the id of a message.

        Its last digit is its shard. One Commit keeps to one shard, and so touches fewer splits.
        """
        id_ = OVERRIDES.new_id()
        return id_[:-1] + self.rows[0]["id"][-1] if self.rows else id_

    def rows_to_commit(self, attempt: Attempt) -> list[Insert]:
        """Return the inserts of the messages, and of the places of the ordered messages."""
        transaction = next(iter(self.keys), "")  # Any id that no other transaction has.
        places = [
            ordering.new_place(id_, key_hash, transaction, number)
            for number, (id_, key_hash) in enumerate(self.keys.items())
        ]
        return [
            Insert(table.name, list(new[0]), [[*row.values()] for row in new])
            for table, new in ((rows.OUTBOX, self.rows), (rows.PLACES, places))
            if new
        ]

    async def attempts_ended(self, attempt: Attempt) -> None:
        """Count the messages that may be stored, and wake the relays if one is left to them."""
        may_be_stored = outcome_of(attempt).ending in (Ending.COMMITTED, Ending.UNKNOWN)
        stored, self.rows = self.rows, []
        if stored and may_be_stored:
            count_stored(self._telemetry, len(stored))
            if [row for row in stored if not row["deliveries"]]:
                wake_relays_of(attempt.database)


def _hash_of_order_key(key: object) -> str:
    """Hash an order key. A member of an enum is hashed as its value, since the two may be equal."""
    return hash_of_key(key.value if isinstance(key, enum.Enum) else key, "a key")
