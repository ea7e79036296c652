"""`@durable`, and the names that a stored message can have run."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast
from uuid import UUID

from .._core.context import AttemptContext
from .._core.guard import side_effect
from .._core.hooks import Hook, plain_hook_checks, stored_functions
from .._core.runtime import callables, checks
from .._core.runtime.objects import carried_by, layers_of
from .._core.runtime.wrappers import in_place_of
from ..backoff import Backoff, FullJitter
from ..errors import TransactionUsageError
from ._frameworks import watch_on_commit
from ._hidden_calls import refuse_a_hidden_call
from ._messages import Durable
from ._queueing import checked_delay, queue_durable, within_a_year
from ._rows import LONGEST_WAIT

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULT_BACKOFF = FullJitter(5, 2, 3600)
_LONGEST_NAME = 128

by_name: dict[str, Durable] = {}
plain_hook_checks.append(refuse_a_hidden_call)


def durable(
    name: str,
    *,
    inline: bool = True,
    lease: checks.Duration = 60.0,
    max_deliveries: int = 20,
    backoff: Backoff = _DEFAULT_BACKOFF,
    timeout: checks.Duration | None = None,
    delay: checks.Duration | Callable[..., checks.Duration] | None = None,
    order_key: Callable[..., str | UUID | int] | None = None,
) -> Callable[[F], F]:
    """Mark a hook that runs at least once if its transaction commits, whatever crashes.

    Args:
        name: What is stored instead of the function, which is therefore free to move.
        inline: Run it right after the commit. If false, only a `Relay` runs it.
        lease: How long a message is left alone after the process that held it went silent.
        max_deliveries: After this many failures the message is dead, and waits for an operator.
        backoff: The wait between deliveries.
        timeout: A delivery that takes longer has failed. An async hook is cancelled, and a sync
            one is left running on its thread.
        delay: How long after the commit it is due, or a function of the hook's arguments that
            returns that. Only a `Relay` runs it.
        order_key: A function of the hook's arguments. Messages with the same key, of any hook, are
            delivered one at a time, in the order of their commits. Only a `Relay` runs them.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is out of range, or both `delay` and `order_key` are given.
        TransactionUsageError: The name is missing or belongs to another function, or the decorated
            object is not a plain or async function.

    Example:
        @durable("send-receipt")
        def send_receipt(order_id: str) -> None: ...

        def pay(txn, order_id):
            after_commit(send_receipt, order_id)
    """
    name = _checked_name(name)
    checks.instance("inline", inline, bool)
    checks.count("max_deliveries", max_deliveries, minimum=1)
    checks.instance("backoff", backoff, Backoff)
    seconds = within_a_year("lease", checks.seconds("lease", lease))

    _check_delay_and_order(delay, order_key)
    inline = inline and delay is None and order_key is None
    limit = None if timeout is None else min(checks.seconds("timeout", timeout), LONGEST_WAIT)

    def decorate(fn: F) -> F:
        if not callable(fn) or isinstance(fn, type | staticmethod):
            raise TransactionUsageError("@durable marks a function. Put it right above the def.")
        if callables.is_generator_function(fn):
            raise TransactionUsageError("A generator function would never run. Remove the yield.")
        import_ = getattr(inspect.unwrap(fn), "__globals__", {}).get("__spec__")
        signature = callables.signature_of(fn, follow_wrapped=False)
        if _takes_anything(signature):  # A decorator that passes its arguments on.
            signature = callables.signature_of(fn)
        options = inline, seconds, max_deliveries, backoff, limit, delay, order_key
        new = Durable(name, fn, signature, *options, import_)
        old = by_name.get(name)
        if old is not None and not _is_same_function(old, new):
            raise TransactionUsageError(
                f"The durable name {name!r} is taken by {old.fn.__module__}."
                f"{callables.name_of(old.fn)}. Give each function its own."
            )
        # The wrapper is new, since `fn` may serve other hooks or be marked already.
        wrapper = side_effect(in_place_of(fn, fn))
        stored_functions[wrapper] = functools.partial(_queue_unless_replaced, new)
        by_name[name] = new
        watch_on_commit()
        return cast(F, wrapper)

    return decorate


def _queue_unless_replaced(given: Durable, context: AttemptContext, hook: Hook, call: Hook) -> None:
    """Queue a message, unless its hook has since been defined for something else.

    A relay runs the latest definition of a name. A factory may have given that other values.
    """
    latest = by_name.get(given.name, given)
    if latest is not given and _is_made_for_something_else(given, latest):
        raise context.attempt.misuse(
            f"The durable hook {given.name!r} has been defined again with other values in its "
            "closure, and a relay would run that definition in place of this one",
            "Pass what differs as an argument of the hook, or give each definition its own name",
        )
    queue_durable(given, context, hook, call)


def _is_made_for_something_else(one: Durable, other: Durable) -> bool:
    """Tell whether two definitions of one name have captured different values.

    A reload, or a script that is also imported, defines the same hook for the same purpose.
    """
    modules = [getattr(inspect.unwrap(each.fn), "__globals__", None) for each in (one, other)]
    if one.import_ is not other.import_ or modules[0] is not modules[1]:
        return False
    return _captured_by(one.fn) != _captured_by(other.fn)


def _captured_by(fn: Callable[..., Any]) -> list[object]:
    """List what a function has captured. Text and numbers are compared, and the rest by id."""
    layers = layers_of(fn)
    values = [each for layer in layers if type(layer) is FunctionType for each in carried_by(layer)]
    own = set(map(id, layers))
    return [v if type(v) in (str, int) else (id(v),) for v in values if id(v) not in own]


def _checked_name(name: str) -> str:
    """Check the name given to `@durable`, and return the name stripped."""
    if callable(name):
        raise TransactionUsageError('@durable needs a name, as in @durable("send-receipt").')
    text = str.strip(checks.instance("name", name, str))
    if not (0 < len(text) <= _LONGEST_NAME and text.isprintable()):
        raise ValueError(f"name must be 1 to {_LONGEST_NAME} printable characters, not {name!r}")
    return text


def _check_delay_and_order(delay: object, order_key: object) -> None:
    """Refuse a `delay` or an `order_key` that could not work."""
    if delay is not None and order_key is not None:
        raise ValueError(
            "delay and order_key cannot be combined, since a delayed message would hold back the "
            "rest of its key. Leave out one of them."
        )
    if delay is not None and not callable(delay):
        checked_delay(delay)
    if order_key is not None and not callable(order_key):
        raise TypeError(
            "order_key must be a function of the hook's arguments, as in "
            f"lambda customer, event: customer, not {order_key!r}"
        )
    if any(map(callables.is_coroutine_function, filter(callable, [delay, order_key]))):
        raise TypeError("delay and order_key cannot be async. Pass a plain function.")


def _takes_anything(signature: inspect.Signature) -> bool:
    return all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values())


def _is_same_function(old: Durable, new: Durable) -> bool:
    """Tell whether a name is being registered again for the same function.

    It may be defined again by a reload, by a factory, or by a script that is also imported.
    """
    first, second = inspect.unwrap(old.fn), inspect.unwrap(new.fn)
    is_same_import = old.import_ is not None and old.import_ is new.import_
    if not (isinstance(first, FunctionType) and isinstance(second, FunctionType)):
        is_namesake = _full_name(first) == _full_name(second) is not None
        return first == second or (is_namesake and not is_same_import)
    if is_same_import:
        return first.__code__ is second.__code__
    same_file = first.__code__.co_filename == second.__code__.co_filename
    same_module = same_file or first.__module__ == second.__module__
    return same_module and first.__qualname__ == second.__qualname__


def _full_name(fn: Any) -> str | None:
    return f"{fn.__module__}.{fn.__qualname__}" if hasattr(fn, "__qualname__") else None
