"""A child process has only the thread that forked it, so what other threads held must be reset."""

import os
from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")
C = TypeVar("C", bound=MutableMapping[Any, Any])

_resets: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_caches: list[MutableMapping[Any, Any]] = []


def reset_now_and_after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` now, and again in each child process while `owner` lives."""
    reset(owner)
    _resets[owner] = reset


def clear_after_fork(cache: C) -> C:
    """Have a mapping emptied in each child process, since no gRPC channel survives a fork."""
    _caches.append(cache)
    return cache


def _reset_all() -> None:
    for owner, reset in list(_resets.items()):
        reset(owner)
    for cache in _caches:
        cache.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
