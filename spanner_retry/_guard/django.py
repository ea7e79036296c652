"""What the guard does about Django's cache and its mail, where stopping the I/O would be wrong."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._runtime.callables import cached_by_class, printable
from .._runtime.patches import wrap_once
from .._state.attempt import Stage
from .watch import (
    QUEUE_IT,
    Effect,
    Unwatched,
    Watch,
    check,
    watched,
)

# Django's cache: a write is a side effect and a read is not, whatever the backend does for it.
#
# A cache holds rate limits and one-time codes as well as copies, so even a write to memory must not
# repeat. Backends are imported on first use, so each class is wrapped when it makes an instance.


_READS = "get", "get_many", "has_key"
_WRITES = (
    *("add", "set", "set_many", "touch", "incr", "decr", "incr_version", "decr_version"),
    *("delete", "delete_many", "delete_pattern", "clear"),
)
# The methods of the first only call others, and the second keeps nothing. The third runs SQL,
# which either is a part of the transaction or is stopped as a write to another database.
_WRITES_NOTHING_ITSELF = [f"django.core.cache.backends.{name}" for name in ("base", "dummy", "db")]


def guard_every_backend() -> None:
    """Guard each cache class that exists, and each later one as it makes an instance."""
    from django.core.cache.backends.base import BaseCache

    wrap_once(BaseCache, "__init__", _guarding_its_class)
    kinds = BaseCache.__subclasses__()
    while kinds:
        kind = kinds.pop()
        _guard(kind)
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
    """Wrap one method of a cache. How it does its work, on a socket or in files, is not judged."""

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


# Django's `EmailMessage.send`, and so `send_mail`, waits for the commit like a hook.
#
# Reusable apps send their mail in the middle of a view, where their users cannot move it.


# These backends store the mail in the user's database, where it already shares the commit.
_QUEUES = ("mailer.", "post_office.", "django_yubin.")


def after_the_commit(send: Callable[..., int]) -> Callable[..., int]:
    """Wrap `EmailMessage.send`, so that in a callback it queues a copy as a hook."""

    @functools.wraps(send)
    def send_or_queue(message: Any, /, *args: Any, **kwargs: Any) -> int:
        watch = watched.get()
        if watch is None or watch.attempt.stage is not Stage.CALLBACK or watch.attempt.is_read_only:
            return send(message, *args, **kwargs)
        # A log handler's mail about an error must go out even if nothing commits.
        if watch.stack().is_plumbing() or _backend_of(message).startswith(_QUEUES):
            return send(message, *args, **kwargs)
        if not message.recipients():
            return 0
        message.message()  # Raises for a bad header now, where a view expects it.
        watch.attempt.queue_hook(functools.partial(send, _as_it_is_now(message), *args, **kwargs))
        return 1

    return send_or_queue


def _backend_of(message: Any) -> str:
    from django.conf import settings

    connection = getattr(message, "connection", None)
    return str(type(connection).__module__ if connection else settings.EMAIL_BACKEND)


def _as_it_is_now(message: Any) -> Any:
    """Copy a message, which its sender may go on to change and to send to someone else."""
    other = copy.copy(message)
    for name, value in vars(message).items():
        if isinstance(value, list | dict):
            setattr(other, name, copy.copy(value))
    return other
