"""`@atomic`, in place of Django's `@transaction.atomic`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

from django.db import DEFAULT_DB_ALIAS, connections

from .._api.decorator import Transactional, transactional_of
from .._api.run import check_callback
from .._runtime import callables, checks
from .._runtime.code.scopes import DROPPED_PARAMETER
from .._runtime.drivers import THREADED
from ..errors import TransactionUsageError

P = ParamSpec("P")
R = TypeVar("R")

# An attribute of what `@atomic` returns. Django's decorators and `as_view()` copy it outwards.
_ALIASES = "_spanner_retry_aliases"


def is_under_atomic(f: object, alias: str) -> bool:
    return alias in getattr(f, _ALIASES, ())


class Atomic:
    """What `atomic(...)` returns."""

    def __init__(self, alias: str, options: dict[str, Any]) -> None:
        checks.instance("using", alias, str)
        self._alias = alias
        self._make = transactional_of(lambda: connections[alias], **options)

    def __call__(self, f: Callable[P, R], /) -> Callable[P, R]:
        decorated = self.marked(self.transactional(f).wrapper())
        vars(decorated)["__wrapped__"] = f
        return decorated

    def transactional(self, f: Callable[..., Any]) -> Transactional:
        if isinstance(f, classmethod | staticmethod):
            raise TransactionUsageError(f"Put @{type(f).__name__} above @atomic.")
        if callable(f) and callables.is_coroutine_function(f):
            raise TransactionUsageError(
                "Django's transactions are synchronous. Put @atomic on a plain def, and call that "
                "through sync_to_async()."
            )
        check_callback(f, THREADED)
        return self._make(_taking_a_connection(f))

    def marked(self, view: Callable[..., Any]) -> Callable[..., Any]:
        """Tell the middleware that this has a transaction of its own."""
        vars(view)[_ALIASES] = {*vars(view).get(_ALIASES, ()), self._alias}
        return view

    def __enter__(self) -> NoReturn:
        raise TransactionUsageError(
            "A `with atomic():` block cannot be run again after an abort. Move its body into a "
            "function, and decorate that with @atomic."
        )

    def __exit__(self, *_: object) -> None:
        pass


@overload
def atomic(using: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def atomic(
    using: str | None = None, *, savepoint: bool = True, durable: bool = False, **options: Any
) -> Atomic: ...
def atomic(
    using: Any = None, *, savepoint: bool = True, durable: bool = False, **options: Any
) -> Any:
    """Run a function or a view as one transaction, and again if Spanner aborts it.

    Inside another call on the same database, it joins that call's transaction.

    Args:
        using: The alias of the database.
        savepoint: Has no effect, since Spanner has none.
        durable: As in Django, refuse to run inside another transaction.
        options: Those of `@transactional`.
    """
    if callable(using) or isinstance(using, classmethod):
        return atomic(savepoint=savepoint, durable=durable, **options)(using)
    options.setdefault("join", not durable)
    return Atomic(DEFAULT_DB_ALIAS if using is None else using, options)


def _taking_a_connection(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, with one more parameter where `@transactional` expects it."""
    signature = inspect.signature(f)
    parameters = list(signature.parameters.values())
    place = int(bool(parameters) and parameters[0].name in ("self", "cls"))

    @functools.wraps(f)
    def callback(*args: Any, **kwargs: Any) -> Any:
        return f(*args[:place], *args[place + 1 :], **kwargs)

    kind = parameters[0].kind if place else inspect.Parameter.POSITIONAL_ONLY
    parameters.insert(place, inspect.Parameter(DROPPED_PARAMETER, kind))
    vars(callback)["__signature__"] = signature.replace(parameters=parameters)
    return callback
