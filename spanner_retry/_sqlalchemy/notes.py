"""How to copy SQLAlchemy's objects, so that a rerun finds them as they were.

Any class of SQLAlchemy's leads here, so the ORM is imported only once a mapped object is met.
"""

import functools
from typing import Any

from .._rerun.frameworks import MAPPED_CLASS, Memory, Note, note_attributes
from .._rerun.states import Keeper


def _mapped_object(memory: Memory, value: object) -> None:
    """Note a mapped object and its related objects, unless a live session has the object."""
    from sqlalchemy import inspect

    from .mapped import MappedState

    state = inspect(value, raiseerr=False)
    if state is not None and state.session is None:
        snapshot, firsts = MappedState(state), Memory()
        for name in snapshot.collections:
            firsts.copy(first := state.dict[name])  # It goes back, since the caller may hold it.
            memory.copy(first, Keeper(functools.partial(_places, state.dict, name), None))
        note_attributes(memory, value)
        memory.own(*snapshot.related)
        memory.after_restoring += firsts.restore, functools.partial(snapshot.restore, state)


def _places(attributes: dict[str, Any], name: str, first: object) -> dict[int, None]:
    """Describe a collection by its length. Each rerun gets a new object in place of the `first`."""
    return dict.fromkeys(range(len(attributes.get(name, first))))


NOTES = {
    MAPPED_CLASS: Note(_mapped_object, is_stored=True),
    "sqlalchemy.Row": Note(lambda memory, row: memory.own(*row)),
}
