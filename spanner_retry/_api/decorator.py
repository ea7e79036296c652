"""`@transactional`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from .._engine.arguments import Callback
from .._engine.call import Call
from .._engine.options import RESERVED, contention_keys, parse
from .._runtime import callables
from .._runtime.drivers import ASYNCIO, THREADED
from ..errors import TransactionUsageError
from .run import check_callback, run_in_this_thread

if TYPE_CHECKING:
    from google.cloud.spanner_v1._async.database import Database as AsyncDatabase
    from google.cloud.spanner_v1._async.transaction import Transaction as AsyncTransaction
    from google.cloud.spanner_v1.database import Database
    from google.cloud.spanner_v1.transaction import Transaction

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")


class _Decorator(Protocol):
    @overload
    def __call__(self, f: Callable[Concatenate[Transaction, P], R], /) -> Callable[P, R]: ...
    @overload
    def __call__(self, f: Callable[Concatenate[AsyncTransaction, P], R], /) -> Callable[P, R]: ...
    @overload
    def __call__(
        self, f: Callable[Concatenate[S, Transaction, P], R], /
    ) -> Callable[Concatenate[S, P], R]: ...
    @overload
    def __call__(
        self, f: Callable[Concatenate[S, AsyncTransaction, P], R], /
    ) -> Callable[Concatenate[S, P], R]: ...


def transactional(
    database: Database | AsyncDatabase | Callable[..., Any], **options: Any
) -> _Decorator:
    """Turn `f(txn, *args, **kwargs)` into `f(*args, **kwargs)`, run as one transaction.

    In a method, whose first parameter is `self` or `cls`, `txn` comes second.

    Args:
        database: A database, or a callable that returns one for each call. On a method, the
            callable may take the instance.
        options: Those of `run_with_retry`. `contention_key` may also be a function of the
            call's arguments.
    """
    if unknown := options.keys() - RESERVED:
        raise TransactionUsageError(
            f"@transactional has no option `{min(unknown)}`. "
            f"Its options are {', '.join(sorted(RESERVED))}."
        )
    if callable(database) and callables.keyword_parameters(database) & {"txn", "transaction"}:
        raise TransactionUsageError("@transactional needs a database: @transactional(database).")
    key_of = options.pop("contention_key") if callable(options.get("contention_key")) else None
    parsed = parse(options)

    def decorate(f: Callable[..., Any], /) -> Callable[..., Any]:
        if type(f) in (classmethod, staticmethod):
            raise TransactionUsageError(f"Put @{type(f).__name__} above @transactional.")
        driver = ASYNCIO if callable(f) and callables.is_coroutine_function(f) else THREADED
        check_callback(f, driver)
        name = callables.name_of(f)
        signature, before = _without_transaction(f)
        source_takes = before if callable(database) and not callables.accepts(database, 0) else 0

        def find_database(args: tuple[Any, ...]) -> Any:
            return database(*args[:source_takes]) if callable(database) else database

        def prepare(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            settings = parsed
            if key_of is not None:
                settings = dataclasses.replace(
                    parsed, keys=contention_keys(key_of(*args, **kwargs))
                )
            callback = Callback(f, name, args[:before], args[before:], kwargs)
            return Call(driver, target, callback, settings)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            target = find_database(args)
            if callable(database) and inspect.isawaitable(target):
                target = await target
            call = prepare(target, args, kwargs)
            try:
                await call.run()
            except BaseException as interruption:  # It arrived in this frame, outside `run`.
                await call.run(interruption)
            if call.outcome.error is not None:
                raise call.outcome.error
            return call.outcome.result

        def call_sync(*args: Any, **kwargs: Any) -> Any:
            return run_in_this_thread(prepare(find_database(args), args, kwargs))

        wrapper: Any = functools.wraps(f)(call_async if driver.asynchronous else call_sync)
        wrapper.__signature__ = signature
        return cast(Callable[..., Any], wrapper)

    return cast(_Decorator, decorate)


def _without_transaction(f: Callable[..., Any]) -> tuple[inspect.Signature, int]:
    """The signature that callers see, and the number of arguments that come before `txn`."""
    signature = inspect.signature(f)
    parameters = list(signature.parameters.values())
    before = int(bool(parameters) and parameters[0].name in ("self", "cls"))
    if len(parameters) == before:
        raise TransactionUsageError(
            f"{callables.name_of(f)} has no parameter for the transaction. "
            "Write it as f(txn, ...), and decorate it with @transactional(database)."
        )
    if parameters[before].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[before]
    return signature.replace(parameters=parameters), before
