"""Django's model instances that outlive an attempt, such as `request.user`."""

import copy
import weakref
from numbers import Number
from typing import Any

from django.db.models.base import ModelState

from .._rules.attempt import Attempt


class _NotReloaded(ModelState):  # type: ignore[misc]
    """An instance's `_state` in a retry, until `refresh_from_db()` assigns to it."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _set_class(self, ModelState)


def _set_class(state: Any, kind: type) -> None:
    object.__setattr__(state, "__class__", kind)


class SavedInstances:
    """The instances that one call has saved, each as it was just before its first save.

    Django does not take a save back: a retry would find a new instance no longer `adding`. What
    the callback did before the save is beyond our reach, so we can only notice it done twice.
    """

    def __init__(self) -> None:
        self._snapshots: dict[int, _Snapshot] = {}  # By id, since an instance hashes by its key.
        self._restored: dict[int, _Snapshot] = {}

    def note(self, instance: Any, attempt: Attempt) -> None:
        known = self._restored.get(id(instance))
        if known is not None and known.instance() is instance and (name := known.changed_again()):
            raise attempt.misuse(
                f"A retry saved an instance of {type(instance).__name__} from outside the callback "
                f"again, and an aborted attempt has changed its `{name}`",
                "Make or load it inside the callback, or call its refresh_from_db() there first",
            )
        known = self._snapshots.get(id(instance))
        if known is None or known.instance() is not instance:
            self._snapshots[id(instance)] = _Snapshot(instance)

    def restore(self) -> None:
        for snapshot in self._snapshots.values():
            snapshot.restore()
        self._restored |= self._snapshots
        self._snapshots = {}

    def watch_for_reloads(self, is_watching: bool) -> None:
        for snapshot in self._restored.values():
            if (instance := snapshot.instance()) is not None:
                _set_class(instance._state, _NotReloaded if is_watching else ModelState)


class _Snapshot:
    def __init__(self, instance: Any) -> None:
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
