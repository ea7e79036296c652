"""Django closes broken and old connections around each request. A relay has no requests."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import close_old_connections

from .._runtime.interruptions import ignoring


def with_fresh_connections(hook: Callable[[], Any]) -> Any:
    if not settings.configured:
        return hook()
    _close_old_connections()
    try:
        result = hook()
    finally:
        _close_old_connections()
    return _awaiting(result) if inspect.isawaitable(result) else result


async def _awaiting(result: Awaitable[object]) -> object:
    """The queries of an async hook run on a thread of `sync_to_async`."""
    await sync_to_async(_close_old_connections)()
    try:
        return await result
    finally:
        await sync_to_async(_close_old_connections)()


def _close_old_connections() -> None:
    with ignoring(Exception):  # A delivery that has succeeded must not be repeated for this.
        close_old_connections()
