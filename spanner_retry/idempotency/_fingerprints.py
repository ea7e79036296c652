"""A digest of what a call asks for, which is the same in any process and in any later release.

Fingerprints are stored, so the canonical form below is a format: see docs/reference/tables.md.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from uuid import UUID

from .._core.options import Callback
from .._core.runtime.callables import cached_by_class, innermost, name_of, package_of, signature_of
from .._core.runtime.interruptions import ignoring
from .._core.runtime.objects import attribute_of, has_a_namespace, is_record, namespace_of
from .._rerun.code.binding import Objects
from .._rerun.code.paths import Path
from .._rerun.code.scopes import read
from .._stored.encoding import Location, Unfit, is_cached
from .._stored.objects import built_in_base, take_apart
from ._hidden_inputs import Inputs

_FIX = "Pass idempotency_fingerprint=, with a plain value that stands for the request"
_TRANSACTION = object()
MOST_BYTES = 256 << 20  # Well over the 100 MiB that one commit can carry.
_MOST_REPEATED = 64 << 20  # Objects that share their children double in size with each level.
_WORTH_KEEPING = 1 << 10  # The text of a shared value is reused if it is longer than this.
_BYTES_BETWEEN_CHECKS = 1 << 14  # The deadline is checked once in this many bytes.


class Request(NamedTuple):
    """What a call asks for: a function with its arguments, or just one value."""

    arguments: dict[str, object]
    name: str | None = None  # The function's bare name, which keys of formats 1 and 2 hash.
    full_name: str = ""


def digest_of(
    request: Request, check_deadline: Callable[[], None], *, with_attributes: bool = True
) -> str:
    """Hash a request. Keys before format 4 were hashed with `with_attributes=False`."""
    writer, arguments = _Writer(check_deadline, with_attributes), request.arguments.items()
    if request.name is None:
        text = _list('"value"', *[writer.whole(each, name) for name, each in arguments])
    else:
        passed = _object({name: writer.whole(each, f"`{name}`") for name, each in arguments})
        text = _list('"call"', _json(request.full_name), passed)
    return hashlib.sha256(text.encode()).hexdigest()


def of_value(value: object) -> Request:
    """Describe a request by the value of its `idempotency_fingerprint`."""
    return Request({"idempotency_fingerprint": value})


def of_call(call: Callback) -> Request:
    """Describe a function and its arguments, or refuse one whose inputs are hidden."""
    fn, kwargs = call.given, call.kwargs
    before, after = call.args[: call.before], call.args[call.before :]
    while isinstance(fn, functools.partial):
        before, kwargs = (*fn.args, *before), fn.keywords | kwargs
        fn = fn.func
    passed = _by_name(fn, (*before, _TRANSACTION, *after), kwargs)
    has_self = bool(before) and next(iter(passed), None) in ("self", "cls")
    receiver = passed.pop(next(iter(passed))) if has_self else None
    names = [_full_name(fn, receiver)]
    holds_values = has_self or _may_hold_values(fn)
    if holds_values or hasattr(fn, "__wrapped__"):
        objects = Objects(fn, package_of(innermost(fn)), before, before=len(before))
        inputs = read(Inputs, objects)
        _refuse_hidden_inputs(fn, inputs, objects, passed)
        # A wrapper stands for the functions that it holds and passes all of its arguments on to.
        held = [_held_function(path, method, objects) for path, method in inputs.passes_all_to]
        names += sorted(set(filter(None, held)))
    if not passed and holds_values:
        raise Unfit(
            f"{name_of(fn)} is a closure or a method and was given no arguments, so nothing tells "
            "one request from another",
            "Pass its inputs as arguments, or pass idempotency_fingerprint=",
        )
    return Request(passed, getattr(fn, "__name__", type(fn).__name__), " ".join(names))


def _refuse_hidden_inputs(
    fn: Callable[..., Any], inputs: Inputs, objects: Objects, passed: dict[str, object]
) -> None:
    if not inputs.is_readable:
        raise Unfit(
            f"This release cannot read the code of {name_of(fn)} on this version of Python, to "
            "see whether it has inputs besides its arguments",
            _FIX,
        )
    variable = inputs.hidden_one(objects, passed.keys())
    if variable:
        raise Unfit(
            f"{name_of(fn)} reads `{variable}`, which is not one of its arguments, so a request "
            "with another value there could be given this one's result",
            "Pass it as an argument, or pass idempotency_fingerprint= with all that defines the "
            "request",
        )


def _full_name(fn: Any, receiver: object = None) -> str:
    """Return a callable's module and name. A method is named after its instance's class."""
    method = inspect.unwrap(fn, stop=inspect.ismethod)
    if inspect.ismethod(method):
        receiver = method.__self__
    elif not hasattr(fn, "__qualname__"):  # `fn` is a callable instance.
        receiver = fn
    if receiver is None:
        return f"{_module_name(fn)}:{fn.__qualname__}"
    kind = receiver if issubclass(type(receiver), type) else type(receiver)
    return f"{_full_name(kind)}.{getattr(fn, '__name__', '__call__')}"


def _module_name(definition: object) -> str:
    """Name a definition's module, alike whether it was imported or run as a script."""
    name = str(getattr(definition, "__module__", None))
    if name not in ("__main__", "__mp_main__"):
        return name
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if spec:
        return str(spec.name)
    return PurePath(getattr(module, "__file__", "__main__")).stem


def _held_function(path: Path, attribute: str, objects: Objects) -> str | None:
    """Name a called function that is held by the closure, by an object in it, or by `self`.

    A method of an object in `self`, such as a repository, does not count.
    """
    origin = path.root
    if path.steps or origin.is_global:
        return None
    if origin.name == "self":
        held = namespace_of(objects.top(path)).get(attribute)
    else:
        held = objects.top(path) if origin.is_enclosed else None
        held = attribute_of(held, attribute) if attribute else held
    while isinstance(held, functools.partial):
        held = held.func
    return _full_name(held) if type(held) in (FunctionType, MethodType) else None


def _by_name(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, object]:
    """Map parameter names to the arguments passed. An unnamed one is keyed by its position."""
    names: list[str] = []
    with ignoring(TypeError, ValueError):
        parameters = signature_of(fn).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"*{index}" for index in range(len(args))]
    # A keyword can repeat the name of a positional-only parameter.
    named = {n: value for n, value in zip(names, args, strict=False) if value is not _TRANSACTION}
    return named | {f"**{name}" if name in named else name: v for name, v in kwargs.items()}


def _may_hold_values(fn: Callable[..., Any]) -> bool:
    """Tell whether a callable can carry values of its own, as a closure or a method can."""
    if inspect.ismethod(fn):
        return True
    fn = inspect.unwrap(fn)
    if not inspect.isfunction(fn):
        return True
    is_made_at_run_time = "<" in fn.__qualname__  # A lambda, or among another function's locals.
    captures_by_default = is_made_at_run_time and (fn.__defaults__ or fn.__kwdefaults__)
    return bool(fn.__closure__ or captures_by_default)


class _Writer:
    """Writes the canonical JSON. `None`, `bool` and `str` are plain, and the rest `[kind, ...]`."""

    def __init__(self, check_deadline: Callable[[], None], with_attributes: bool) -> None:
        self._with_attributes = with_attributes
        self._check_deadline = check_deadline
        self._size = self._checked_at_size = self._repeated = 0
        # Long values by id. Holding a value keeps its id taken. Its text is kept once it recurs.
        self._long_texts: dict[int, tuple[object, str]] = {}

    def whole(self, value: object, name: str) -> str:
        """Write one whole argument. `name` is how an error refers to it."""
        self._path = Location(name, _FIX)
        return self._text_with_attributes(value)

    def _part(self, value: object, key: object = None) -> str:
        """Write a nested value. The text of a long, shared value is built at most twice."""
        is_shared = id(value) in self._long_texts
        text = self._long_texts[id(value)][1] if is_shared else ""
        if text:
            self._repeated += len(text)
            if self._repeated > _MOST_REPEATED:
                raise Unfit(f"{self._path.root} repeats over 64 MiB through shared parts", _FIX)
            return text
        self._path.enter(key)
        text = self._text_with_attributes(value)
        self._path.leave()
        if len(text) > _WORTH_KEEPING and not isinstance(value, str | bytes):
            self._long_texts[id(value)] = value, text if is_shared else ""
        return text

    def _text_with_attributes(self, value: Any) -> str:
        """Write a value, and any attributes that it holds besides its fields."""
        text, kind = self._text(value), type(value)
        if not (self._with_attributes and _may_have_attributes(kind)):
            return text
        attributes = take_apart(value).attributes.items()
        texts = {name: self._part(v, name) for name, v in attributes if not is_cached(kind, name)}
        return _list('"with"', text, _object(texts)) if texts else text

    def _text(self, value: Any) -> str:
        """Write one value in its canonical form."""
        kind = type(value)
        self._count(len(value) if isinstance(value, str | bytes) else 1)
        if isinstance(value, enum.Enum):  # `auto()` renumbers, so use the name. Flags have none.
            which = self._part(value.value) if isinstance(value, enum.Flag) else _json(value.name)
            return _list('"enum"', _json(kind.__name__), which)
        if value is None or isinstance(value, bool | str):
            return _json(value)
        # Other subclasses of the containers can hold more than they show.
        if kind in (list, tuple):
            items = [self._part(item, index) for index, item in enumerate(value)]
            return _list(_json(kind.__name__), _list(*items))
        if kind in (set, frozenset):
            return _unordered("set", [self._part(item) for item in value])
        if kind in (dict, OrderedDict, defaultdict):
            pairs = [_list(self._part(k), self._part(v, k)) for k, v in value.items()]
            return _unordered("dict", pairs)
        fields = _fields(value)
        if fields is not None:
            texts = {name: self._part(item, name) for name, item in fields.items()}
            return _list('"object"', _json(kind.__name__), _object(texts))
        scalar = _scalar(value)
        if scalar is None:
            raise Unfit(f"{self._path} is a {name_of(kind)}, which cannot be fingerprinted", _FIX)
        if isinstance(value, int | Decimal):  # Like text, these numbers can be of any size.
            self._count(len(str(scalar[1])) // 2)
        return _json(scalar)

    def _count(self, size: int) -> None:
        self._size += size or 1
        if self._size > MOST_BYTES:
            raise Unfit(f"{self._path.root} takes the request over 256 MiB", _FIX)
        if self._size - self._checked_at_size > _BYTES_BETWEEN_CHECKS:
            self._checked_at_size = self._size
            self._check_deadline()


_json = json.JSONEncoder(separators=(",", ":")).encode


def _list(*texts: str) -> str:
    return f"[{','.join(texts)}]"


def _unordered(kind: str, texts: Iterable[str]) -> str:
    return _list(_json(kind), _list(*sorted(texts)))


def _object(texts: dict[str, str]) -> str:
    return "{" + ",".join([f"{_json(name)}:{texts[name]}" for name in sorted(texts)]) + "}"


@cached_by_class
def _may_have_attributes(kind: type) -> bool:
    is_a_subclass = built_in_base(kind) not in (None, kind) and not issubclass(kind, enum.Enum)
    return is_record(kind) or (is_a_subclass and has_a_namespace(kind))


def _fields(value: Any) -> dict[str, object] | None:
    """Return the fields of a dataclass, a named tuple or a model, or else `None`."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if not hasattr(kind, "model_fields"):
        return None
    # As with parameters, a field that was left to its default was not passed.
    fields = {name: getattr(value, name) for name in kind.model_fields}
    for name in fields.keys() - value.model_fields_set:
        field = kind.model_fields[name]
        is_empty = field.default_factory in (list, dict, set) and not fields[name]
        if is_empty or fields[name] == field.default:  # Keep a generated or mutated default.
            del fields[name]
    return fields | (value.model_extra or {})


def _scalar(value: object) -> list[object] | None:
    """Return the kind and the canonical value of a scalar, or else `None`."""
    match value:
        case int():
            return ["int", f"{value:x}"]
        case float():
            return ["float", (value + 0.0).hex()]
        case bytes():
            return ["bytes", value.hex()]
        case Decimal():
            return ["decimal", _without_trailing_zeros(value)]
        case UUID():
            return ["uuid", value.hex]
        case datetime():
            nanoseconds = getattr(value, "nanosecond", 0) % 1000
            zone = None if value.utcoffset() is None else UTC
            microseconds = (value - datetime(1970, 1, 1, tzinfo=zone)) // timedelta(microseconds=1)
            return ["moment" if zone else "datetime", microseconds * 1000 + nanoseconds]
        case date() | time():
            return ["date" if isinstance(value, date) else "time", value.isoformat()]
        case timedelta():
            return ["timedelta", value // timedelta(microseconds=1)]
    # A model's fields are often parsed into URLs, addresses and paths.
    if type(value).__module__.startswith(("pydantic.networks", "ipaddress", "pathlib")):
        return ["text", str(value)]
    return None


def _without_trailing_zeros(value: Decimal) -> str:
    """Write equal decimals alike. `normalize` would round to the thread's precision."""
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        return str(value)
    kept = "".join(map(str, digits)).rstrip("0")
    return f"{'-' * sign}{kept}e{exponent + len(digits) - len(kept)}" if kept else "0"
