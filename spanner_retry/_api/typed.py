"""The options of the entry points and the decorators, as a type checker sees them.

Python's types cannot say "the arguments of `fn`, and also these keywords". So each entry point has
overloads, which a type checker tries in this order:

1. There is no option. Every argument is checked against `fn`.
2. The arguments are all positional. They are checked against `fn`, and the options are checked.
3. Options are mixed with keywords for `fn`. This needs `policy` or another common option to be
   among them, or a misspelt keyword would pass. At most the first argument is checked.
"""

from collections.abc import Awaitable, Callable, Collection, Hashable, Set
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypedDict, TypeVar, TypeVarTuple
from uuid import UUID

from .._core.runtime.checks import Duration
from ..policy import RetryPolicy

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")
V = TypeVar("V", bound=float | Collection[Any] | None)  # A result that cannot be a coroutine.
Key = str | UUID | int
Policy = RetryPolicy | None
HotKey = Hashable | Set[Any]
Takes = Callable[Concatenate[Any, P], R]  # A callback, with the parameters after `txn`.
TakesFirst = Callable[Concatenate[Any, A, ...], R]
TakesEach = Callable[[Any, *Ts], R]
TakesAny = Callable[..., R]
Later = Awaitable[R]  # What an async callback returns.

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1.database import Database

    from .._core.overrides import Fake
    from .._orm import Orm

    Db = Database | Orm | Fake
    AsyncDb = AsyncDatabase | Fake


class ReadOptions(TypedDict, total=False):
    """The options of `read_with_retry`."""

    policy: Policy
    exact_staleness: Duration | None
    read_timestamp: datetime | None


class WriteOptions(TypedDict, total=False):
    """The options of `run_with_retry`. All but the first two are the client's."""

    policy: Policy
    contention_key: HotKey
    timeout_secs: Duration | None
    default_retry_delay: Duration | None
    transaction_tag: str | None
    isolation_level: int | str | None
    read_lock_mode: int | str | None
    exclude_txn_from_change_streams: bool | None
    max_commit_delay: timedelta | None
    commit_request_options: Any
    client_context: Any


class KeyOptions(WriteOptions, total=False):
    """The options of `run_once`."""

    idempotency_fingerprint: object
    idempotency_retention: Duration | None


class EndpointOptions(WriteOptions, total=False):
    """The options of `@idempotent`, whose key comes with the request."""

    idempotency_retention: Duration | None


class DecoratorOptions(EndpointOptions, ReadOptions, total=False):
    """The options of `@transactional` and `@atomic`."""

    join: bool
    read_only: bool
    idempotency_key: Callable[..., Key] | None
    idempotency_fingerprint: Callable[..., object] | None
