"""Telling a service, which threads may share, from data that belongs to one call.

A record, a container or a framework's object is always data. Any other object is *ordinary*. It is
a service if the function has it in its closure, or if it holds a lock. What its own methods change
is also left alone if it holds an iterator: that cannot go back, and half an object must not.
"""

from collections import defaultdict
from collections.abc import Set
from types import CellType, SimpleNamespace

from .._core.runtime.callables import cached_by_class, class_names, is_defined_by_a_library
from .._core.runtime.objects import by_class, fields_of, is_data, keeps_items_inside
from .code.binding import Objects, Role
from .code.paths import Attribute, Path
from .frameworks import is_a_file, note_for
from .iterators import ENDLESS, is_one_shot

_LOCKS = "_thread.lock", "Lock", "Semaphore", "Condition"


def ordinary_owners(path: Path, objects: Objects) -> list[object]:
    """List the ordinary objects whose attributes a path goes through, one of each class."""
    owners = [path.first(at) for at, step in enumerate(path.steps) if type(step) is Attribute]
    groups = [by_class(objects.at(each, "sample"), _is_ordinary) for each in owners]
    return [alike[-1] for each in groups for alike in each.values()]


def is_behind_a_service(path: Path, objects: Objects, but_not: Set[int] = frozenset()) -> bool:
    """Tell whether a path goes through a service whose id is not in `but_not`."""
    owners = ordinary_owners(path, objects)
    return any([is_a_service(each, path) for each in owners if id(each) not in but_not])


def is_a_service(value: object, found_on: Path) -> bool:
    """Tell whether to leave an object's state alone, given the path that led to the object."""
    held = fields_of(value).values() if found_on.root.role is Role.RECEIVER else ()
    is_shared = found_on.root.is_enclosed or any(map(_may_run_out, held))
    return _is_ordinary(type(value)) and (is_shared or is_built_to_share(value))


def is_built_to_share(value: object) -> bool:
    """Tell whether an object holds a lock, or is the application behind a request."""
    held = [*fields_of(value).values(), *vars(type(value)).values()]
    is_an_application = "starlette.Starlette" in class_names(type(value))
    return is_an_application or any(map(_is_a_lock, set(map(type, held))))


@cached_by_class
def _is_a_lock(kind: type) -> bool:
    return any([name.endswith(_LOCKS) for name in class_names(kind)])


def _may_run_out(value: object) -> bool:
    return is_one_shot(value) and type(value) not in ENDLESS and not is_a_file(type(value))


@cached_by_class
def changes_with_parts(kind: type) -> bool:
    """Tell whether a class is a protobuf message's, or a dict's that adds what is asked for."""
    is_a_message = hasattr(kind, "SerializePartialToString") or "proto.Message" in class_names(kind)
    return is_a_message or issubclass(kind, defaultdict)


@cached_by_class
def is_looked_into(kind: type) -> bool:
    """Tell whether a class is data or the user's own. A framework's objects go back anyway."""
    is_known = is_data(kind) or kind in (SimpleNamespace, CellType) or keeps_items_inside(kind)
    is_known |= changes_with_parts(kind)
    return (is_known or not is_defined_by_a_library(kind)) and note_for(kind) is None


@cached_by_class
def _is_ordinary(kind: type) -> bool:
    return not (is_data(kind) or note_for(kind) or "starlette.State" in class_names(kind))
