"""How to copy SQLAlchemy's objects, so that a rerun finds them as they were.

Any class of SQLAlchemy's leads here, so the ORM is imported only once a mapped object is met.
"""

from .._core.runtime.objects import container_base
from .._rerun.frameworks import MAPPED_CLASS, Memory, Note, note_attributes
from .._rerun.states import Keeper


def _mapped_object(memory: Memory, value: object) -> None:
    """Note a mapped object and its related objects, unless a live session has the object.

    Each rerun gets new collections, so the checks watch the length of the one that it was `given`.
    The first ones go back too, since the caller may hold them.
    """
    from sqlalchemy import inspect

    from .mapped import MappedState

    def by_length(name: str) -> Keeper:
        return Keeper(lambda _: dict.fromkeys(range(len(given[name]))), None)

    state = inspect(value, raiseerr=False)
    if state is not None and state.session is None:
        snapshot, firsts, given = MappedState(state), Memory(), dict(state.dict)
        for name in [each for each in snapshot.collections if container_base(type(given[each]))]:
            firsts.copy(given[name])
            memory.copy(given[name], by_length(name))
        note_attributes(memory, value)
        memory.own(*snapshot.related)
        memory.after_restoring += firsts.restore, lambda: snapshot.restore(state)
        memory.after_restoring.append(lambda: given.update(state.dict))


NOTES = {
    MAPPED_CLASS: Note(_mapped_object, is_stored=True),
    "sqlalchemy.Row": Note(lambda memory, row: memory.own(*row)),
}
