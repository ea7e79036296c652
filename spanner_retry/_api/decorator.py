"""`@transactional`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, TypeVar, Unpack, cast, overload

from .._core import options as parsing
from .._core.call import Call
from .._core.children import MustBeAwaited
from .._core.context import JoinedFunction, current
from .._core.options import DECORATOR_OPTIONS, READ_OPTIONS, RESERVED, Callback
from .._core.runtime import callables, checks
from .._core.runtime.drivers import ASYNCIO, THREADED
from ..errors import TransactionUsageError
from . import databases
from .run import Joined, check_callback, new_call, run_in_this_thread, runs_its_call
from .typed import A, DecoratorOptions, P, R

if TYPE_CHECKING:
    from .._orm import Handle
    from ..idempotency._keys import Claim, Keying
    from .typed import AsyncDb, Db


class _TransactionOrSnapshot(Protocol):
    """The client's classes by their shape, since pyright takes the async ones for `Any`."""

    def partition_read(self, *args: Any, **kwargs: Any) -> Any: ...


H = TypeVar("H", bound="_TransactionOrSnapshot | Handle")


class _Decorator(Protocol):
    """Tells a type checker that the decorated function loses its `txn`."""

    @overload
    def __call__(self, f: Callable[Concatenate[H, P], R], /) -> Callable[P, R]: ...
    @overload
    def __call__(
        self, f: Callable[Concatenate[A, H, P], R], /
    ) -> Callable[Concatenate[A, P], R]: ...


def transactional(
    database: Db | AsyncDb | Callable[..., Any], **options: Unpack[DecoratorOptions]
) -> _Decorator:
    """Turn `f(txn, *args, **kwargs)` into `f(*args, **kwargs)`, run as one transaction.

    In a method, whose first parameter is `self` or `cls`, `txn` comes second.

    Args:
        database: What `run_with_retry` takes, or a callable that returns that for each call. On a
            method, the callable may take the instance.
        options: Those of `run_with_retry`, where `contention_key` may also be a function of the
            call's arguments, and these:

            - `join`: Inside a callback on the same database, run as a part of its attempt.
            - `read_only`: Run as `read_with_retry` does, and take its options.
            - `idempotency_key`: A function of the call's arguments. A call whose key has been used
              returns the earlier result, as with `idempotency.run_once`.
            - `idempotency_fingerprint`: A function of the call's arguments, whose value stands
              for the request in their place.
            - `idempotency_retention`: For how long at least a key is kept, 7 days by default.

    Raises:
        TransactionUsageError: An option is unknown, or the function has no parameter for `txn`.
            The decorated function raises what `run_with_retry` does.

    Example:
        @transactional(database)
        def rename(txn, account, name):
            txn.update("accounts", ["id", "name"], [[account, name]])

        rename("alice", "Alice")
    """
    make = transactional_of(database, **options)
    return cast(_Decorator, lambda f, /: make(f).wrapper())


def transactional_of(database: Any, **options: Any) -> Callable[[Any], Transactional]:
    """Check the options of a decorator, and return what applies them to a function."""
    unknown = options.keys() - RESERVED - READ_OPTIONS - DECORATOR_OPTIONS
    if unknown:
        advice = parsing.advice_on(min(unknown))
        raise TransactionUsageError(
            f"@transactional has no option `{min(unknown)}`. "
            + (advice or f"Its options are {', '.join(sorted(RESERVED | DECORATOR_OPTIONS))}.")
        )
    # Only the type is looked at: a proxy may have nothing behind it yet.
    given: Any = database
    is_function = type(given) in (FunctionType, MethodType, functools.partial)
    if is_function and callables.keyword_parameters(given) & {"txn", "transaction"}:
        raise TransactionUsageError("@transactional needs a database: @transactional(database).")
    join = checks.instance("join", options.pop("join", False), bool)
    read_only = checks.instance("read_only", options.pop("read_only", False), bool)
    key = options.pop("idempotency_key", None)
    fingerprint = options.pop("idempotency_fingerprint", None)
    retention = options.pop("idempotency_retention", None)
    keying = None
    if (key, fingerprint, retention) != (None, None, None):
        from ..idempotency._keys import Keying

        keying = Keying(key, fingerprint, retention)
    if read_only:
        parsing.parse_for_a_read(options | {"idempotency_key": key})
    else:
        for name in sorted(READ_OPTIONS - RESERVED):
            if options.pop(name, None) is not None:
                raise TransactionUsageError(f"`{name}` is only for reads. Add read_only=True.")
    key_of = options.pop("contention_key") if callable(options.get("contention_key")) else None
    parsing.parse(options)  # A mistake shows now. The default policy is looked up at each call.

    def make(f: Callable[..., Any]) -> Transactional:
        if type(f) in (classmethod, staticmethod):
            raise TransactionUsageError(f"Put @{type(f).__name__} above @transactional.")
        return Transactional(f, database, options, key_of, keying, join, read_only)

    return make


@dataclasses.dataclass(eq=False, repr=False)
class Transactional:
    """One decorated function, with the decorator's options."""

    f: Callable[..., Any]
    database: Any
    options: dict[str, Any]
    key_of: Callable[..., object] | None  # Gives the `contention_key` of a call.
    keying: Keying | None
    join: bool
    read_only: bool

    def __post_init__(self) -> None:
        f, options, self._name = self.f, self.options, callables.name_of(self.f)
        self._driver = ASYNCIO if callable(f) and callables.is_coroutine_function(f) else THREADED
        check_callback(f, self._driver)
        self.signature, self._before = _without_transaction(f)
        self._given_claim: Claim | None = None
        self._parse = parsing.parse_for_a_read if self.read_only else parsing.parse
        staleness = self._parse(options).for_the_client if self.read_only else {}
        level = options.get("isolation_level")
        self._as_joined = JoinedFunction(self._name, level, self.read_only, staleness)

    def wrapper(self) -> Callable[..., Any]:
        """Build the function that callers get. It joins an attempt, or starts a call."""

        def call_sync(*args: Any, **kwargs: Any) -> Any:
            found = self._database_for(args)
            call = self._prepare(found, Callback(self.f, args, kwargs, self._before))
            if isinstance(call, Call):
                return run_in_this_thread(call)
            result, error = THREADED.run_or_return_awaitable(call)
            if error is not None:
                raise error
            return result

        @runs_its_call
        async def call_async(*args: Any, **kwargs: Any) -> Call | Joined:
            found = self._database_for(args)
            if found is not self.database and inspect.isawaitable(found):
                found = await found
            call = self._prepare(found, Callback(self.f, args, kwargs, self._before))
            return call if isinstance(call, Call) else Joined((await call)[0])

        wrapper: Any = call_async if self._driver.asynchronous else call_sync
        functools.update_wrapper(wrapper, self.f)
        wrapper.__signature__ = self.signature
        if self._driver.asynchronous and self.join:
            wrapper = MustBeAwaited(wrapper, self._name)
        return cast(Callable[..., Any], wrapper)

    def for_one_call(
        self, claim: Claim | None, database: Any = None, **bound: object
    ) -> Callable[..., Any]:
        """Build the wrapper for a call whose key, and maybe its database, come with a request.

        The function also gets the `bound` keywords, which the options that are functions do not.
        """
        one_call = copy.copy(self)
        one_call._given_claim = claim
        one_call.f = functools.partial(self.f, **bound) if bound else self.f
        one_call.database = self.database if database is None else database
        return one_call.wrapper()

    @functools.cached_property
    def _factory_takes(self) -> int:
        return 0 if callables.accepts(self.database, 0) else self._before

    def _database_for(self, args: tuple[Any, ...]) -> Any:
        """Return the database, or what its factory returns for a call with these arguments."""
        given = self.database
        return given(*args[: self._factory_takes]) if databases.is_factory(given) else given

    def _prepare(self, database: Any, call: Callback) -> Call | Coroutine[Any, Any, Any]:
        """Put together a call, or a coroutine that runs the function in its caller's attempt."""
        target = databases.resolve(database, self._driver, to_read=self.read_only)
        if self.join and current.get() is not None:
            from .joining import attempt_to_join, run_joined

            if outer := attempt_to_join(target[0]):
                run = functools.partial(self._run_once, call) if self.keying else call
                return run_joined(outer, self._as_joined, run, target, self._driver)
        settings = self._parse(self.options)
        if self.key_of is not None:
            hot_keys = parsing.contention_keys(self.key_of(*call.args, **call.kwargs))
            settings = dataclasses.replace(settings, keys=hot_keys)
        claim = self.keying.claim(call) if self.keying else self._given_claim
        return new_call(self._driver, target, call, settings, claim)

    def _run_once(self, call: Callback, txn: Any) -> Any:
        """Run a keyed function that joins. A bad key, too, is an error that leaves the function."""
        assert self.keying is not None
        return self.keying.claim(call).run_joined(call, self._driver, txn)


def _without_transaction(f: Callable[..., Any]) -> tuple[inspect.Signature, int]:
    """Return the signature that callers see, and the number of arguments that come before `txn`."""
    signature = callables.signature_of(f)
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
