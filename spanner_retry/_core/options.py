"""The arguments of a call: the options that are ours, and those that go to its callback."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from datetime import datetime, timedelta
from typing import Any

from ..errors import TransactionUsageError
from ..policy import RetryPolicy
from . import client
from .runtime import callables, checks
from .telemetry import logs

_OURS = {"contention_key", "policy"}
RESERVED = client.OPTIONS | _OURS | {"default_retry_delay", "timeout_secs"}
KEY_OPTIONS = {"idempotency_key", "idempotency_fingerprint", "idempotency_retention"}
DECORATOR_OPTIONS = {"join", "read_only", *KEY_OPTIONS}
READ_OPTIONS = {"policy", "exact_staleness", "read_timestamp"}
SINGLE_READ_BOUNDS = {"max_staleness", "min_read_timestamp"}  # Of the client's snapshots.
_POLICY_FIELDS = {field.name for field in dataclasses.fields(RetryPolicy)}


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of one call, checked, and sorted by who acts on them."""

    policy: RetryPolicy
    default_retry_delay: float
    keys: frozenset[Hashable]
    for_the_client: dict[str, Any]
    as_the_client_took_them: dict[str, Any]  # For a mock of the database.
    is_read_only: bool = False


def parse(options: Mapping[str, Any]) -> Options:
    """Check the options of a read-write call. `timeout_secs` becomes a part of its policy."""
    if not options:
        return _defaults
    given = options.get("policy")
    policy = _defaults.policy if given is None else checks.instance("policy", given, RetryPolicy)
    timeout = checks.seconds_or("timeout_secs", options.get("timeout_secs"), None)
    if timeout == 0:
        policy = dataclasses.replace(policy, max_attempts=1)
    elif timeout is not None:
        policy = dataclasses.replace(policy, deadline=timeout)
    if (tag := options.get("transaction_tag")) is not None:
        checks.instance("transaction_tag", tag, str)
    return Options(
        policy,
        checks.seconds_or("default_retry_delay", options.get("default_retry_delay"), 0.0),
        contention_keys(options.get("contention_key")),
        {name: options[name] for name in client.OPTIONS & options.keys()},
        {name: value for name, value in options.items() if name not in _OURS},
    )


def parse_for_a_read(options: Mapping[str, Any]) -> Options:
    """Check the options of a read-only call."""
    given = {name: value for name, value in options.items() if value is not None}
    if bounds := given.keys() & SINGLE_READ_BOUNDS:
        raise TransactionUsageError(f"{advice_on(min(bounds))} Nothing was sent.")
    if unfit := given.keys() - READ_OPTIONS:
        raise TransactionUsageError(
            f"A read-only call takes no `{min(unfit)}`, and nothing was sent. Leave it out. Its "
            "options are policy, which has the deadline, exact_staleness and read_timestamp."
        )
    bound = {name: given[name] for name in given.keys() - {"policy"}}
    if len(bound) > 1:
        raise ValueError("Give either exact_staleness or read_timestamp, not both")
    if "exact_staleness" in bound:
        seconds = checks.seconds("exact_staleness", bound["exact_staleness"], allow_zero=True)
        bound["exact_staleness"] = timedelta(seconds=seconds)
    elif "read_timestamp" in bound:
        checks.instance("read_timestamp", bound["read_timestamp"], datetime)
        if bound["read_timestamp"].utcoffset() is None:
            raise ValueError("read_timestamp must have a time zone, as datetime.now(UTC) does")
    policy = parse({"policy": given.get("policy")}).policy
    return Options(policy, 0.0, frozenset(), bound, bound, is_read_only=True)


def contention_keys(key: object) -> frozenset[Hashable]:
    """Turn what was given as `contention_key` into a set of keys."""
    if key is None:
        return frozenset()
    if callable(key):
        raise TransactionUsageError(
            "contention_key can be a function only on @transactional. Pass the key itself."
        )
    if isinstance(key, Iterator):  # Hashable, but equal to nothing else.
        raise TransactionUsageError("contention_key cannot be an iterator. Pass set(keys).")
    try:
        return frozenset(key if isinstance(key, Set) else [key])
    except TypeError:
        raise TransactionUsageError(
            f"contention_key must be hashable, and this {type(key).__name__} is not. "
            "Pass a tuple for one key of several parts, or a set for several keys."
        ) from None


def advice_on(keyword: str) -> str | None:
    """Return advice on a setting of ours that was given where it does not belong."""
    if keyword in _POLICY_FIELDS:
        return f"`{keyword}` is a field of RetryPolicy: pass policy=RetryPolicy({keyword}=...)."
    if keyword in SINGLE_READ_BOUNDS:
        return (
            f"Spanner takes `{keyword}` only for a single read, and a read-only call may make "
            "several. Pass exact_staleness, or read_timestamp, in its place."
        )
    if keyword in RESERVED or keyword in DECORATOR_OPTIONS:
        return (
            f"`{keyword}` is an option of the decorator: @transactional(database, {keyword}=...)."
        )
    return None


def set_default_policy(policy: RetryPolicy | None) -> None:
    """Set the policy of every later call that names none.

    Args:
        policy: The new default, for the whole process. `None` restores the built-in one.

    Raises:
        TypeError: `policy` is not a `RetryPolicy`.

    Example:
        set_default_policy(RetryPolicy(deadline=5))
    """
    global _defaults
    if policy is not None:
        checks.instance("policy", policy, RetryPolicy)
    _defaults = _BUILT_IN if policy is None else dataclasses.replace(_BUILT_IN, policy=policy)
    logs.messages_by_default = _defaults.policy.error_messages


_BUILT_IN = _defaults = Options(RetryPolicy(), 0.0, frozenset(), {}, {})


# A user's function, with the arguments that every attempt passes to it.


@dataclasses.dataclass(eq=False, repr=False)
class Callback:
    """A user's function and its arguments. The transaction goes in after `before` of them."""

    given: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    before: int = 0
    # What an attempt gets in place of the function or of an argument, by the id of that.
    stand_ins: dict[int, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.function = self.given  # Without a partial, whose arguments are passed again too.
        self._bound: tuple[Any, ...] = ()
        self._keywords: dict[str, Any] = {}
        if type(fn := self.given) is functools.partial:
            self.function, self._bound, self._keywords = fn.func, fn.args, fn.keywords
        self.name, self.package = callables.name_of(fn), callables.package_of(self.function)

    def __call__(self, txn: Any) -> Any:
        args = *self._bound, *self.args[: self.before], txn, *self.args[self.before :]
        kwargs = self._keywords | self.kwargs
        if not self.stand_ins:
            return self.function(*args, **kwargs)
        fn, *others = [self.stand_ins.get(id(each), each) for each in (self.function, *args)]
        kwargs = {name: self.stand_ins.get(id(each), each) for name, each in kwargs.items()}
        return fn(*others, **kwargs)

    def explain(self, error: BaseException) -> None:
        """If the function refused a keyword that was meant for us, say where that belongs."""
        if type(error) is not TypeError:
            return
        for name in self.kwargs:
            advice = advice_on(name)
            if advice and f"unexpected keyword argument '{name}'" in str(error):
                error.add_note(f"spanner_retry: {advice} Other keywords go to the function.")

    def arguments(self) -> list[Any]:
        """List every argument but the transaction, with those of a partial."""
        return [*self._bound, *self.args, *(self._keywords | self.kwargs).values()]
