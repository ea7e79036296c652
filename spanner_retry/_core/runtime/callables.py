"""What can be told about a user's function without calling it."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from google import api_core

from .interruptions import function_behind, ignoring, raise_if_interruption

T = TypeVar("T")

_LONGEST_NAME = 128
# The folder that holds our own dependencies holds libraries, whatever that folder is called.
_DEPENDENCIES = f"{Path(api_core.__file__).parents[2]}{os.sep}"
_LIBRARIES = sysconfig.get_path("stdlib"), _DEPENDENCIES, "<frozen"
_GENERATES = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class StandIn:
    """A wrapper that compares, hashes and prints as the function that it replaces."""

    _fn: Callable[..., Any]

    def __eq__(self, other: object) -> bool:
        return other is self or other == self._fn

    def __hash__(self) -> int:
        return hash(self._fn)

    def __repr__(self) -> str:
        return repr(self._fn)


class Lookalike(StandIn):
    """A stand-in that also has its function's class and attributes.

    `inspect`, and tools such as pyfakefs that look for functions to replace, take it for one.
    """

    __call__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn)
        self._fn = fn

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._fn.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fn, name)


def printable(text: str) -> str:
    """Escape a text, if it has a character that could break a log line."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def short_name(text: str) -> str:
    """Cut a name to a safe length, and escape it for a log line."""
    return printable(text[:_LONGEST_NAME])


def name_of(fn: object) -> str:
    """Name a function for a message or a span, with no argument and no address in the name."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None)
    if not isinstance(name, str):
        name = type(fn).__qualname__
    outer, _, inner = name.rpartition(".<locals>.")
    if outer and inner == "<lambda>":
        inner = f"{outer.rpartition('.<locals>.')[2]}.<lambda>"
    return short_name(inner)


def cached_by_class(fn: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class.

    The cache is bounded, because some programs make classes without end, as mocks do.
    """
    return functools.lru_cache(maxsize=512)(fn)


def class_names(kind: type) -> list[str]:
    """List `package.Class` for a class and its bases, to recognise a class without an import."""
    return [f"{base.__module__}".partition(".")[0] + f".{base.__name__}" for base in kind.__mro__]


def innermost(fn: Any) -> Any:
    """Find the function under any decorators and partials."""
    fn = inspect.unwrap(fn)
    while isinstance(fn, functools.partial):
        fn = inspect.unwrap(fn.func)
    return fn


def package_of(fn: object) -> str:
    """Return the top-level package in which a function is defined."""
    return str(getattr(fn, "__module__", None)).partition(".")[0]


def is_library_file(name: str) -> bool:
    """Return whether a file belongs to Python or to an installed library."""
    return "site-packages" in name or "dist-packages" in name or name.startswith(_LIBRARIES)


@cached_by_class
def is_defined_by_a_library(kind: type) -> bool:
    """Return whether a class comes from Python or a library, and not from the user."""
    module = str(kind.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or is_library_file(file)


def is_plain_function(fn: object, *, may_await: bool) -> bool:
    """Return whether `fn` is an ordinary, undecorated function, which needs no more checks."""
    unusual = _GENERATES if may_await else _GENERATES | inspect.CO_COROUTINE
    return type(fn) is FunctionType and not (fn.__code__.co_flags & unusual or vars(fn))


def is_coroutine_function(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` is an `async def`, looking through partials and `__call__`."""
    return inspect.iscoroutinefunction(function_behind(fn))


def is_generator_function(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` is a sync or async generator, through partials and `__call__`."""
    flags = getattr(getattr(function_behind(fn), "__code__", None), "co_flags", 0)
    return bool(flags & _GENERATES)


# From Python 3.14 an annotation is evaluated when it is read, and may name what is not defined:
# the class that is being made, or what only a type checker imports. Read them only through these.
if sys.version_info >= (3, 14):
    from annotationlib import Format

    signature_of = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
    annotations_of = functools.partial(inspect.get_annotations, format=Format.FORWARDREF)
else:
    signature_of = inspect.signature
    annotations_of = inspect.get_annotations


def keyword_parameters(fn: Callable[..., Any]) -> set[str]:
    """Return the names of the parameters that `fn` accepts by keyword."""
    with ignoring(TypeError, ValueError):
        parameters = signature_of(fn).parameters.values()
        return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return set()


def accepts(fn: Callable[..., Any], count: int) -> bool | None:
    """Return whether `fn` takes `count` positional arguments, or `None` if it has no signature."""
    try:
        signature_of(fn).bind(*[None] * count)
    except (TypeError, ValueError) as error:
        raise_if_interruption(error)
        return False if isinstance(error, TypeError) else None
    return True


def is_mock_object(value: object) -> bool:
    """Return whether `value` is a mock of `unittest.mock`.

    Only the type is examined, so a lazy proxy is not made to find its target.
    """
    return "NonCallableMock" in [kind.__name__ for kind in type(value).__mro__]


def is_mock(value: object) -> bool:
    """Return whether `value` is a mock, or the function that `autospec` builds around a mock."""
    if type(value) is MethodType:
        value = value.__func__
    if type(value) is FunctionType:
        return "mock" in vars(value) and is_mock_object(vars(value)["mock"])
    return is_mock_object(value)


def parameters_of(code: CodeType) -> tuple[str, ...]:
    """List the names: the positional, the keyword-only, and then any `*args` and `**kwargs`."""
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def defaults_of(function: FunctionType) -> dict[str, Any]:
    """Map the names of a function's parameters to their defaults."""
    last_first = reversed(function.__code__.co_varnames[: function.__code__.co_argcount])
    defaults = dict(zip(last_first, reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})
