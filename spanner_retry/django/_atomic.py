"""`@atomic`, in place of Django's `@transaction.atomic`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar, overload

from django.db import DEFAULT_DB_ALIAS, connections

from .._api.decorator import transactional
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


class _Atomic:
    def __init__(self, alias: str, decorate: Callable[[Any], Any]) -> None:
        self._alias = alias
        self._decorate = decorate

    def __call__(self, f: Callable[P, R], /) -> Callable[P, R]:
        if isinstance(f, classmethod | staticmethod):
            raise TransactionUsageError(f"Put @{type(f).__name__} above @atomic.")
        if callable(f) and callables.is_coroutine_function(f):
            raise TransactionUsageError(
                "Django's transactions are synchronous. Put @atomic on a plain def, and call that "
                "through sync_to_async()."
            )
        check_callback(f, THREADED)
        decorated: Any = self._decorate(_taking_a_connection(f))
        decorated.__wrapped__ = f
        vars(decorated)[_ALIASES] = {*vars(decorated).get(_ALIASES, ()), self._alias}
        return decorated  # type: ignore[no-any-return]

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
) -> _Atomic: ...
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
    checks.instance("using", alias := DEFAULT_DB_ALIAS if using is None else using, str)
    options.setdefault("join", not durable)
    return _Atomic(alias, transactional(lambda: connections[alias], **options))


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
