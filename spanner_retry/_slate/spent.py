"""Refusing a rerun that would find an iterator or a file used up."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

from .._runtime.callables import printable
from .._runtime.code.paths import Path, everything_in
from .._runtime.code.scopes import Role
from .._runtime.interruptions import ignoring
from .files import FilePosition
from .iterators import Recordings, is_one_shot
from .kinds import note_for, services_on, stream_of
from .own_data import CannotRerun
from .survey import Survey

_ENDLESS = itertools.count, itertools.cycle, itertools.repeat
_READS = "read", "fetch", "chunks", "send", "asend", "one", "to_", "__next__", "__anext__"
_STARTS_ANEW = "seek", "truncate"


def check_nothing_is_spent(
    survey: Survey, recordings: Recordings, files: Mapping[int, FilePosition], rewound: set[int]
) -> None:
    """Raise `CannotRerun`. `files` are those that were noted, by id, and `rewound` has ids too."""
    positioned = [path for path, method in survey.receivers if method in _STARTS_ANEW]
    is_fine = rewound | {id(stream_of(each)) for path in positioned for each in _objects(path)}
    for path, value in _consumed(survey):
        stream = stream_of(value)
        if stream is not None:
            is_spent = id(stream) not in is_fine and _was_read(stream, files.get(id(stream)))
        else:
            is_spent = is_one_shot(value) and not recordings.can_replay(path, value)
        if is_spent:
            raise CannotRerun(
                f"An aborted attempt may have used up a {printable(type(value).__name__)} in "
                f"`{printable(path.root.name)}`, which cannot be read again as it was",
                "Read it into a list before the call, or open it inside the function",
            )


def _consumed(survey: Survey) -> list[tuple[Path, Any]]:
    """What the function may have read from. Of what it shares, only what it has looped over."""
    found = []
    for path in survey.loops():
        for each in _objects(path):
            if _is_its_own(path) or not (type(each) in _ENDLESS or stream_of(each)):
                found.append((path, each))
    for path, method in survey.receivers:
        if method.startswith(_READS) and _is_its_own(path):
            found += [(path, each) for each in _objects(path)]
    for path in filter(_is_its_own, survey.handed_on):
        found += [(path, each) for each in everything_in(_objects(path))]
    kinds = {type(each): each for _, each in found}
    one_shots = {kind for kind, each in kinds.items() if is_one_shot(each) or note_for(kind)}
    return [(path, each) for path, each in found if type(each) in one_shots or stream_of(each)]


def _objects(path: Path) -> list[Any]:
    return [] if path.wraps else path.root.at(path.steps)


def _is_its_own(path: Path) -> bool:
    """Whether it was given, and is not kept by a service."""
    return path.root.role is not Role.SHARED and not services_on(path)


def _was_read(stream: Any, noted: FilePosition | None) -> bool:
    if stream in (sys.stdout, sys.stderr):
        return False
    with ignoring(OSError, ValueError):  # It is closed.
        if not stream.readable():
            return False
    return noted is None or not noted.is_where_it_was()
