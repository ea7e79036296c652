"""Django's cache: a write is a side effect and a read is not, whatever the backend does for it.

A cache holds rate limits and one-time codes as well as copies, so even a write to memory must not
repeat. Backends are imported on first use, so each class is wrapped when it makes an instance.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._runtime.callables import cached_by_class, printable
from .._runtime.patches import wrap_once
from .watch import QUEUE_IT, Effect, Unwatched, Watch, check, watched

_READS = "get", "get_many", "has_key"
_WRITES = (
    *("add", "set", "set_many", "touch", "incr", "decr", "incr_version", "decr_version"),
    *("delete", "delete_many", "delete_pattern", "clear"),
)
# The methods of the first only call others, and the second keeps nothing. The third runs SQL,
# which either is a part of the transaction or is stopped as a write to another database.
_WRITES_NOTHING_ITSELF = [f"django.core.cache.backends.{name}" for name in ("base", "dummy", "db")]


def guard_every_backend() -> None:
    from django.core.cache.backends.base import BaseCache

    wrap_once(BaseCache, "__init__", _guarding_its_class)
    kinds = BaseCache.__subclasses__()
    while kinds:
        _guard(kind := kinds.pop())
        kinds += kind.__subclasses__()


def _guarding_its_class(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def wrapper(cache: Any, /, *args: Any, **kwargs: Any) -> None:
        _guard(type(cache))
        initialize(cache, *args, **kwargs)

    return wrapper


@cached_by_class
def _guard(kind: type) -> None:
    for operation in *_READS, *_WRITES:
        writes = operation in _WRITES
        for name in operation, f"a{operation}":
            method = getattr(kind, name, None)
            if not inspect.isfunction(method):
                continue
            if not (writes and method.__module__ in _WRITES_NOTHING_ITSELF):
                wrap_once(kind, name, functools.partial(_guarded, writes=writes), on_top=True)


def _guarded(method: Callable[..., Any], *, writes: bool) -> Callable[..., Any]:
    """How the backend goes about it, over the network or in files, is then its own business."""

    def judge() -> None:
        watch = watched.get()
        if writes and watch is not None and watch.is_on():
            check(_write(watch, method.__module__), method.__module__)

    def call(*args: Any, **kwargs: Any) -> Any:
        if watched.get() is None:
            return method(*args, **kwargs)
        judge()
        with Unwatched():
            return method(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        judge()
        with Unwatched():
            return await method(*args, **kwargs)

    return functools.wraps(method)(call_async if inspect.iscoroutinefunction(method) else call)


def _write(watch: Watch, backend: str) -> Effect:
    writer = printable(watch.stack(backend).user_of_the_cache(backend))
    return Effect(
        f"a write to Django's cache by {writer}",
        advice=f"{QUEUE_IT} If the code is not yours, leave its view under Django's own atomic. "
        "If it caches only copies of data, and no counters, limits or one-time codes, allow its "
        f'module: RetryPolicy(allow_modules=("{writer}",)).',
    )
