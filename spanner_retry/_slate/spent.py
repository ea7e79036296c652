"""What a function may use up, and refusing a rerun that would find an iterator or a file so.

The survey says what the function's code loops over, reads from, or hands to a library. Before a
rerun, each iterator among those must have been replayed, and each file must be back where it was.
"""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

from .._runtime.callables import printable
from .._runtime.code.paths import Path, everything_in
from .._runtime.code.scopes import Role
from .._runtime.interruptions import ignoring
from .files import FilePosition
from .frameworks import is_a_file, note_for, services_on, stream_of
from .iterators import Recordings, is_one_shot
from .own_data import CannotRerun
from .survey import Survey

_ENDLESS = itertools.count, itertools.cycle, itertools.repeat
_READS = "read", "fetch", "chunks", "send", "asend", "one", "to_", "__next__", "__anext__"
_STARTS_ANEW = "seek", "truncate"


def check_nothing_is_spent(
    survey: Survey, recordings: Recordings, files: Mapping[int, FilePosition], rewound: set[int]
) -> None:
    """Raise `CannotRerun` if the attempt has read something that cannot be read again.

    `files` are those that were noted, by id, and `rewound` has ids too.
    """
    is_fine = rewound | files_it_positions(survey)
    consumed = _consumed(survey) + _files_on(_read_from(survey))
    for path, file in _files_on(survey.handed_on):
        stream = stream_of(file)
        if not _may_be_a_log(stream, files.get(id(stream))):
            consumed.append((path, file))
    for path, value in consumed:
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


def files_it_may_read(survey: Survey) -> list[tuple[Path, Any]]:
    """The files and uploads that the function reads or hands on, whoever holds them."""
    return _files_on([*_read_from(survey), *survey.handed_on])


def files_it_positions(survey: Survey) -> set[int]:
    """The ids of the streams that each attempt starts anew by itself."""
    paths = [path for path, method in survey.receivers if method in _STARTS_ANEW]
    return {id(stream_of(each)) for path in paths for each in _objects(path)}


def _files_on(paths: list[Path]) -> list[tuple[Path, Any]]:
    """The files and uploads at the ends of those paths that can be read, each with its path."""
    found = []
    for path in paths:
        kinds = set(map(type, path.root.some_at(path.steps)))
        if any(map(is_a_file, kinds)):
            found += [(path, each) for each in _objects(path) if _is_readable(stream_of(each))]
    return found


def _read_from(survey: Survey) -> list[Path]:
    """What the function's own code loops over, or calls a reading method of."""
    read = [path for path, method in survey.receivers if method.startswith(_READS)]
    return survey.loops() + read


def _consumed(survey: Survey) -> list[tuple[Path, Any]]:
    """What the function may have read from. Of what it shares, only what it has looped over."""
    found = []
    for path in survey.loops():
        for each in _objects(path):
            if _is_its_own(path) or type(each) not in _ENDLESS:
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


def _is_readable(stream: Any) -> bool:
    if stream in (None, sys.stdout, sys.stderr):
        return False
    with ignoring(OSError, ValueError):  # It is closed, and may have been read before that.
        return bool(stream.readable())
    return True


def _was_read(stream: Any, noted: FilePosition | None) -> bool:
    return _is_readable(stream) and (noted is None or not noted.is_where_it_was())


def _may_be_a_log(stream: Any, noted: FilePosition | None) -> bool:
    """Whether a library that was handed it may have moved it by writing, and not by reading."""
    if noted is not None and noted.can_rewind():
        return False
    with ignoring(OSError, ValueError):
        return bool(stream.writable())
    return False
