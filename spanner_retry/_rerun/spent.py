"""What a function may use up, and refusing a rerun that would find an iterator or a file so.

The survey says what the function's code loops over, reads from, or hands to a library. Before a
rerun, each iterator among those must have been replayed, and each file must be back where it was.
"""

from typing import Any

from .._core.runtime.callables import printable
from .._core.runtime.objects import by_class, everything_in
from .code.binding import Objects, Role
from .code.paths import Attribute, Item, Path
from .files import FilePosition, is_readable
from .frameworks import is_a_file, stream_of
from .iterators import ENDLESS, Recordings, is_one_shot
from .services import ordinary_owners
from .survey import Survey, Touch, way_of
from .verdict import CannotRerun

Files = dict[int, FilePosition]  # By the id of the stream.
_READS = "read", "fetch", "chunks", "send", "asend", "one", "to_", "__next__", "__anext__"
_DRAINS_NOTHING = {"next", "anext", "partial", "__init__", "__setattr__"}


def refuse_spent(survey: Survey, objects: Objects, replays: Recordings, files: Files) -> None:
    """Raise `CannotRerun` if the attempt has read something that cannot be read again."""
    is_sought = _started_anew(survey, objects)
    for path, value in _consumed(survey, objects, files):
        noted = files.get(id(stream := stream_of(value)))
        if stream is None:
            is_spent = is_one_shot(value) and not replays.can_replay(value, objects.top(path))
        elif is_readable(stream):
            is_spent = id(stream) not in is_sought and not (noted and noted.is_where_it_was())
        else:  # If the attempt has closed it, only a memo can do without it.
            is_spent = noted is not None and noted.was_readable and not noted.is_behind_a_memo
        if is_spent:
            raise CannotRerun(
                f"An aborted attempt may have used up a {printable(type(value).__name__)} in "
                f"`{printable(path.root.name)}`, which cannot be read again as it was",
                "Read it into a list before the call, or open it inside the function",
            )
    if survey.guessed:
        refuse_spent(survey.guessed, objects, replays, files)


def _consumed(survey: Survey, objects: Objects, files: Files) -> list[tuple[Path, Any]]:
    """List the files and iterators that the function may read, and does not make anew."""
    found = [(path, each) for path in survey.loops for each in _objects(path, objects)]
    for path, names, method_call, _ in survey.touches:
        is_its_own, values = _is_its_own(path, objects), _objects(path, objects)
        if method_call is not None:
            values = values if min(names).startswith(_READS if is_its_own else "read") else []
        elif is_its_own:
            values = everything_in(values)
        else:
            values = [each for each in values if _is_drained(each, names, files)]
        found += [(path, each) for each in values]
    kinds = {type(each): each for _, each in found}
    one_shots = {kind for kind, each in kinds.items() if is_one_shot(each) or is_a_file(kind)}
    anew = {way_of(c.path, c.part) for c in survey.changes if c.assigns and not c.is_read_first}
    found = [(path, each) for path, each in found if type(each) in one_shots]
    finite = [(p, v) for p, v in found if not (type(v) in ENDLESS or way_of(p) in anew)]
    return [(path, each) for path, each in found if _is_its_own(path, objects)] + finite


def _is_drained(shared: object, by: frozenset[str], files: Files) -> bool:
    """Tell whether a function with a name in `by` is likely to use up a shared source.

    `next` only draws from an iterator, as from a source of ids, and `partial` only keeps it.
    A file that has grown is a log.
    """
    if (stream := stream_of(shared)) is None:
        return _DRAINS_NOTHING.isdisjoint(by)
    return id(stream) not in files or not files[id(stream)].was_written()


def _started_anew(survey: Survey, objects: Objects) -> set[int]:
    """Find the ids of the streams that the function seeks in before its first read."""
    is_first_moved: dict[int, bool] = {}
    for touch in sorted(survey.touches, key=lambda touch: touch.order):
        moves = _goes_to_a_fixed_position(touch)
        reads = [name for name in touch.names - {"readable"} if name.startswith(_READS)]
        if moves or reads or touch.method_call is None:
            for each in files_on(touch.path, objects):
                is_first_moved.setdefault(id(stream_of(each)), moves)
    return {key for key, moves in is_first_moved.items() if moves}


def _goes_to_a_fixed_position(touch: Touch) -> bool:
    if touch.method_call is None or touch.names.isdisjoint(["seek", "truncate"]):
        return False
    arguments = [path.steps[-1] if path.steps else path.root for path in touch.method_call.passed]
    return {"SEEK_CUR", Attribute("SEEK_CUR")}.isdisjoint(arguments)


def files_on(path: Path, objects: Objects) -> list[Any]:
    """List the files and uploads on a path, if its first few objects include one."""
    return _objects(path, objects) if by_class(objects.at(path, "some"), is_a_file) else []


def _objects(path: Path, objects: Objects) -> list[Any]:
    """List what is on a path. Of a shared container, which may be large, only a few items."""
    may_be_large = path.root.role is Role.SHARED and Item in map(type, path.steps)
    return objects.at(path, "some" if may_be_large else "all")


def _is_its_own(path: Path, objects: Objects) -> bool:
    """Tell whether a path starts at the function's own data and passes no ordinary object."""
    return path.root.role is not Role.SHARED and not ordinary_owners(path, objects)
