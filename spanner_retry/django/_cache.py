"""What the guard does about Django's cache, whatever the backend does on a socket or in files.

A read is no side effect. A cache holds rate limits and one-time codes as well as copies, so a write
is one, even to memory. But a write that only keeps or drops a copy is held back until the call
ends. Meanwhile the attempt reads the cache as if it had been made.

Backends are imported on first use, so each class is wrapped when it makes an instance.
"""

import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from .._core.guard.watch import QUEUE_IT, Effect, Unwatched, Watch, check, lifted, watched
from .._core.runtime.callables import cached_by_class, printable
from .._core.runtime.drivers import ASYNCIO, THREADED
from .._core.runtime.patches import wrap_once
from .._core.runtime.wrappers import around, in_place_of
from .._core.state.attempt import Attempt, Stage
from .._core.state.commit_state import CommitState

# Each operation, with the names of its positional parameters.
_READS = {"get": "key default version", "get_many": "keys version", "has_key": "key version"}
_OPERATIONS = _READS | {
    **dict.fromkeys(["add", "set"], "key value timeout version"),
    **dict.fromkeys(["touch", "incr", "decr", "incr_version", "decr_version"], "key _ version"),
    "set_many": "keys timeout version",
    "delete": "key version",
    "delete_many": "keys version",
    **dict.fromkeys(["delete_pattern", "clear"], ""),
}
# The methods of `base` only call other methods, and `dummy` keeps nothing. `db` runs SQL,
# which either is a part of the transaction or is stopped as a write to another database.
_WRITES_NOTHING_ITSELF = [f"django.core.cache.backends.{name}" for name in ("base", "dummy", "db")]
# These modules use `set` only to keep a copy of what they could compute again.
_KEEP_COPIES = (
    *("django.contrib.sessions.backends.cached_db", "django.templatetags.cache"),
    *("django.middleware.cache", "django.utils.cache"),
)
# Where backends keep their location. Each thread has its own instance of one cache.
_LOCATIONS = "_servers", "_server", "_dir", "_lock"
_COMMITTED = CommitState.COMMITTED
_USES_THE_ANSWER = Effect("relying on the answer of a delete from Django's cache", QUEUE_IT)


def guard_every_backend() -> None:
    """Guard each cache class that exists, and each later one as it makes an instance."""
    from django.core.cache.backends.base import BaseCache

    wrap_once(BaseCache, "__init__", _guarding_its_class)
    kinds = BaseCache.__subclasses__()
    while kinds:
        kind = kinds.pop()
        _guard(kind)
        kinds += kind.__subclasses__()


@around
def _guarding_its_class(initialize: Any, cache: Any, /, *args: Any, **kwargs: Any) -> None:
    _guard(type(cache))
    initialize(cache, *args, **kwargs)


@cached_by_class
def _guard(kind: type) -> None:
    """Wrap the methods of one cache class, once."""
    for operation in _OPERATIONS:
        backend = getattr(getattr(kind, operation, None), "__module__", "")
        if operation in _READS or backend not in _WRITES_NOTHING_ITSELF:
            wrap = functools.partial(_guarded, operation=operation, backend=backend)
            for name in operation, f"a{operation}":
                if inspect.isfunction(getattr(kind, name, None)):
                    wrap_once(kind, name, wrap, on_top=True)


def _guarded(method: Callable[..., Any], *, operation: str, backend: str) -> Callable[..., Any]:
    """Wrap one method of a cache, sync or async."""

    driver = ASYNCIO if inspect.iscoroutinefunction(method) else THREADED

    def call(cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch = watched.get() or lifted.get()
        if watch is None or not watch.is_on():
            return method(cache, *args, **kwargs)
        request = _Request(watch, cache, operation, args, kwargs)
        return driver.run_or_return_awaitable(answer(request, cache, kwargs))

    async def answer(request: _Request, cache: Any, kwargs: dict[str, Any]) -> Any:
        if request.must_wait(backend):
            return request.hold_back()
        with Unwatched():
            return request.corrected(await driver.call(method, cache, *request.args, **kwargs))

    return in_place_of(method, call)


class _Change:
    """An attempt's held-back change to one key. Calling it makes the change in the cache.

    It is also the answer of a `delete`. A one-time code may hang on that answer, so the callback
    may not use it: two requests would both find that they had deleted the code.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.drop: Callable[[], object] | None = None
        self.keep: Callable[[], object] | None = None
        self.pickled: bytes | None = None  # What a read is to find, if anything.
        self._attempt = attempt
        self._was_there = False

    def __call__(self) -> None:
        """Drop the old copy however the call ended, and store the new one unless it rolled back."""
        drop, keep, self.drop, self.keep = self.drop, self.keep, None, None
        attempt = self._attempt
        with Unwatched():
            if drop is not None:
                self._was_there = bool(drop())
            if keep and (attempt.stage is Stage.CALLBACK or attempt.commit_state is _COMMITTED):
                keep()

    def __bool__(self) -> bool:
        check(_USES_THE_ANSWER)
        self()
        return self._was_there


class _Request:
    """One call of a cache's method in an attempt."""

    def __init__(self, watch: Watch, cache: Any, operation: str, args: Any, kwargs: Any) -> None:
        self._watch, self._cache, self._operation = watch, cache, operation
        self._held: dict[object, Any] = watch.let_through.held_back
        self.args = [list(args[0]), *args[1:]] if args and isinstance(args[0], Iterator) else args
        if isinstance(kwargs.get("keys"), Iterator):
            kwargs["keys"] = list(kwargs["keys"])
        self._named = dict(zip(_OPERATIONS[operation].split(), self.args, strict=False)) | kwargs
        keys = [self._named["key"]] if "key" in self._named else self._named.get("keys", ())
        location = str([vars(cache)[name] for name in _LOCATIONS if name in vars(cache)] or cache)
        version = self._named.get("version")
        self._keys = {(location, cache.make_key(key, version=version)): key for key in keys}

    def must_wait(self, backend: str) -> bool:
        """Tell whether the operation is a write that has to be held back.

        Any other write is put to the guard. If that lets it through, the earlier held-back changes
        to its keys are made first.
        """
        watch = self._watch
        if self._operation in _READS:
            return False
        if watched.get() is not None:
            stack = watch.stack(backend)
            writer = stack.module_behind(["django.core.cache", "asgiref", backend])
            # A lock that was taken at once must be released at once, or a rerun would find it.
            is_direct = not watch.let_through.made.isdisjoint(self._keys)
            is_direct |= stack.is_plumbing() or stack.is_allowed(watch.allow_modules)
            if not is_direct and self._is_about_a_copy(writer, stack.caller().function):
                return True
            check(_write_by(printable(writer)), backend)
        watch.let_through.made.update(self._keys)
        for slot in self._keys or list(self._held):  # An earlier change must not undo this one.
            if isinstance(self._held.get(slot), _Change):
                self._held.pop(slot)()
        return False

    def _is_about_a_copy(self, writer: str, function: str) -> bool:
        """Tell whether the write only keeps or drops a copy of data, judging by its caller."""
        if self._operation == "add":
            return function in ("get_or_set", "aget_or_set")
        if self._operation == "set":
            return writer in _KEEP_COPIES
        return self._operation in ("delete", "delete_many")

    def hold_back(self) -> object:
        """Note the write for the end of the call, and return the answer for its caller."""
        options = {name: self._named[name] for name in self._named.keys() & {"timeout", "version"}}
        for slot, key in self._keys.items():
            change = self._held.setdefault(slot, _Change(self._watch.attempt))
            change.keep = change.pickled = None
            # A `set` drops too, so that no old copy outlives a commit whose outcome is unknown.
            if self._operation != "add":
                version = options.get("version")
                change.drop = functools.partial(self._cache.delete, key, version=version)
            if "value" in self._named and options.get("timeout") != 0:
                change.pickled = pickle.dumps(self._named["value"])
                write, value = getattr(self._cache, self._operation), pickle.loads(change.pickled)
                change.keep = functools.partial(write, key, value, **options)
        return change if self._operation == "delete" else None

    def corrected(self, answer: Any) -> Any:
        """Return what a read would have found, had the attempt's writes not been held back."""
        for slot, key in self._keys.items():
            if (change := self._held.get(slot)) is None:
                continue
            found = {} if change.pickled is None else {key: pickle.loads(change.pickled)}
            if self._operation == "get_many":
                answer = {name: value for name, value in answer.items() if name != key} | found
            elif self._operation == "get":
                answer = found.get(key, self._named.get("default"))
            else:
                answer = bool(found)
        return answer


def _write_by(writer: str) -> Effect:
    return Effect(
        f"a write to Django's cache by {writer}",
        advice=f"{QUEUE_IT} If the view is not yours, name its package in the setting "
        "SPANNER_RETRY_EXEMPT, which leaves it under Django's own atomic. Or use a DatabaseCache "
        "in this database, whose writes are a part of the transaction. If the module caches only "
        "copies of data, and no counters, limits or one-time codes, allow it: "
        f'RetryPolicy(allow_modules=("{writer}",)).',
    )
