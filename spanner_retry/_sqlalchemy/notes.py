"""How to copy SQLAlchemy's objects, so that a rerun finds them as they were.

Any class of SQLAlchemy's leads here, so the ORM is imported only once a mapped object is met.
"""

import functools

from .._rerun.frameworks import MAPPED_CLASS, Memory, Note, note_attributes
from .._rerun.states import Keeper


def _mapped_object(memory: Memory, value: object) -> None:
    """Note a mapped object and its related objects, unless a live session has the object."""
    from sqlalchemy import inspect

    from .mapped import MappedState, by_position

    state = inspect(value, raiseerr=False)
    if state is not None and state.session is None:
        snapshot = MappedState(state)
        for name in snapshot.collections:  # Putting a collection back replaces the object.
            memory.copy(state.dict[name], Keeper(functools.partial(by_position, state, name), None))
        note_attributes(memory, value)
        memory.own(*snapshot.related)
        memory.after_restoring.append(functools.partial(snapshot.restore, state))


NOTES = {
    MAPPED_CLASS: Note(_mapped_object, is_stored=True),
    "sqlalchemy.Row": Note(lambda memory, row: memory.own(*row)),
}
