"""Django's model instances that a call saves, and that outlive its attempts."""

import copy
import weakref
from numbers import Number
from typing import Any

from django.db.models.base import ModelState

from ..._core.context import AttemptContext
from ..._core.participant import Participant
from ..._slate import puts_back


class _NotReloaded(ModelState):  # type: ignore[misc]
    """An instance's `_state` in a retry, until `refresh_from_db()` assigns to it."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _set_class(self, ModelState)


def _set_class(state: Any, kind: type) -> None:
    object.__setattr__(state, "__class__", kind)


class SavedInstances(Participant):
    """The instances that one call has saved, each as it was just before its first save.

    Django does not take a save back, so after an attempt that did not commit, a new instance would
    no longer be `adding`. For an instance that the clean slate does not reach, such as a global, we
    cannot undo what the callback did before the save, and can only notice it done twice.
    """

    def __init__(self) -> None:
        self._snapshots: dict[
            int, _InstanceState
        ] = {}  # By id, since an instance hashes by its key.
        self._restored: dict[int, _InstanceState] = {}

    def note(self, instance: Any, context: AttemptContext) -> None:
        known = self._restored.get(id(instance))
        if known is not None and known.instance() is instance and (name := known.changed_again()):
            raise context.attempt.misuse(
                f"A retry saved an instance of {type(instance).__name__} from outside the callback "
                f"again, and an aborted attempt has changed its `{name}`",
                "Pass it as an argument, load it inside the callback, or call its "
                "refresh_from_db() there first",
            )
        known = self._snapshots.get(id(instance))
        if known is None or known.instance() is not instance:
            self._snapshots[id(instance)] = _InstanceState(instance, puts_back(context, instance))

    def restore(self) -> None:
        for snapshot in self._snapshots.values():
            snapshot.restore()
        self._restored |= {
            key: snapshot for key, snapshot in self._snapshots.items() if not snapshot.is_put_back
        }
        self._snapshots = {}

    def watch_for_reloads(self, is_watching: bool) -> None:
        for snapshot in self._restored.values():
            if (instance := snapshot.instance()) is not None:
                _set_class(instance._state, _NotReloaded if is_watching else ModelState)


class _InstanceState:
    def __init__(self, instance: Any, is_put_back: bool) -> None:
        self.is_put_back = is_put_back  # By the clean slate, before each rerun.
        self.instance = weakref.ref(instance)
        names = {field.attname for field in instance._meta.concrete_fields} & vars(instance).keys()
        self._values: dict[str, Any] = {name: _copy(vars(instance)[name]) for name in sorted(names)}
        self._state = instance._state.adding, instance._state.db

    def restore(self) -> None:
        if (instance := self.instance()) is not None:
            vars(instance).update({name: _copy(value) for name, value in self._values.items()})
            instance._state.adding, instance._state.db = self._state

    def changed_again(self) -> str | None:
        """The name of a field whose value may build on the one that an aborted attempt left."""
        instance: Any = self.instance()
        if not isinstance(instance._state, _NotReloaded):
            return None
        for name, before in self._values.items():
            if name != instance._meta.pk.attname and _may_build_on(
                before, vars(instance).get(name)
            ):
                return name
        return None


def _copy(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, dict | list) else value


def _may_build_on(before: object, now: object) -> bool:
    """A new time, token or password hash differs on each attempt too, and does no harm."""
    if isinstance(before, str) and isinstance(now, str):
        return before != now and before in now
    return isinstance(before, Number | dict | list) and before != now
