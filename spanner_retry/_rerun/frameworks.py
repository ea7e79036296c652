"""Putting back the frameworks' objects: requests, forms, model instances and uploads.

Such an object belongs to one request, so it goes back whoever has changed it. `search` finds them,
`note_for` knows each kind by the name of its class, and a `Memory` holds the copies. An object of
any other kind is left alone.
"""

import functools
import gc
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from .._core.runtime.callables import cached_by_class, class_names
from .._core.runtime.objects import container_base, fields_of, items_of
from .files import Body, FilePosition
from .states import ITEMS, changed_parts, keeps_items_inside

Note = Callable[["Memory", Any], None]  # Notes one object, of a kind that it knows.


class Memory:
    """Copies of objects, and of the containers that they own, to be put back in place."""

    def __init__(self, files: dict[int, FilePosition], users_own: set[int]) -> None:
        self.objects: dict[int, object] = {}  # All that are noted, by id.
        self.files = files  # By the id of the stream. An upload's is added.
        self.before_restoring: list[Callable[[], object]] = []
        self.after_restoring: list[Callable[[], object]] = []
        self._users_own = users_own  # The ids of containers that others hold too.
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._pending: list[tuple[object, bool]] = []

    def note(self, *values: object, skip: Callable[[object], bool] = lambda _: False) -> None:
        """Copy each value of a known kind, and everything that the value owns."""
        self._pending += [(value, False) for value in values if note_for(type(value))]
        while self._pending:
            value, is_stored = self._pending.pop()
            note = note_for(type(value))
            if note is not None:
                if id(value) not in self.objects and not skip(value):
                    self.objects[id(value)] = value
                    note(self, value)
            elif is_stored or id(value) not in self._users_own:
                self.own(*self.copy(value), is_stored=is_stored)

    def copy(self, container: object) -> list[Any]:
        """Copy one container and return its items, or return none if there is a copy already."""
        if id(container) in self._containers:
            return []
        state = ITEMS.copy(container)
        self._containers[id(container)] = container, state
        items = [*state, *state.values()] if type(state) is dict else state
        if keeps_items_inside(type(container)):
            return [*items, *fields_of(container).values()]
        return items

    def holds(self, value: object) -> bool:
        return id(value) in self.objects or id(value) in self._containers

    def own(self, *values: object, is_stored: bool = False) -> None:
        """Queue the containers and the frameworks' objects that a noted object holds.

        What `is_stored`, such as a JSON field's value, goes back even if the user holds it too.
        """
        owned = [each for each in values if container_base(type(each)) or note_for(type(each))]
        self._pending += [(each, is_stored) for each in owned]

    def restore(self) -> None:
        for step in self.before_restoring:
            step()
        for container, state in self._containers.values():
            # One that has not changed is not touched, in case another thread is reading it.
            parts = changed_parts(state, ITEMS.copy(container))
            if parts and ITEMS.restore:
                ITEMS.restore(container, state, parts)
        for step in self.after_restoring:
            step()


# How each kind is noted.


# Where an upload keeps its stream: in Django and Starlette, in a FieldFile, and in Werkzeug.
_STREAM_NAMES = "file", "_file", "stream"


@cached_by_class
def note_for(kind: type) -> Note | None:
    if hasattr(kind, "_sa_class_manager"):
        return _mapped_object
    return next(filter(None, map(_KINDS.get, class_names(kind))), None)


@cached_by_class
def is_stream(kind: type) -> bool:
    return issubclass(kind, io.IOBase) or "tempfile._TemporaryFileWrapper" in class_names(kind)


def is_a_file(kind: type) -> bool:
    """Tell whether a class is a stream's or an upload's."""
    return is_stream(kind) or note_for(kind) is _upload


def is_an_instance(value: object) -> bool:
    """Tell whether a value is an instance of a Django or a SQLAlchemy model."""
    return note_for(type(value)) in (_stored, _mapped_object)


def stream_of(value: object) -> object:
    """Return the stream of a file or of an upload, or else `None`."""
    while note_for(type(value)) is _upload:
        value = next(iter([vars(value)[key] for key in _STREAM_NAMES if key in vars(value)]), None)
    return value if is_stream(type(value)) else None


def current_requests() -> list[object]:
    """List Flask's current request, which no one passes as an argument."""
    flask: Any = sys.modules.get("flask")
    if not hasattr(flask, "has_request_context") or not flask.has_request_context():
        return []
    return [flask.globals.request_ctx._get_current_object()]


def _plain(memory: Memory, value: object) -> None:
    memory.own(*memory.copy(vars(value)))


def _stored(memory: Memory, value: object) -> None:
    """Note a model instance or a session, all of whose contents are written to a store."""
    memory.own(*memory.copy(vars(value)), is_stored=True)
    if container_base(type(value)):
        memory.own(*memory.copy(value), is_stored=True)


def _validator(memory: Memory, value: object) -> None:
    """Note a form or a serializer, and its clean data even if the user holds the same dict."""
    _plain(memory, value)
    memory.own(*map(vars(value).get, ["cleaned_data", "_validated_data"]), is_stored=True)


def _mapped_object(memory: Memory, value: object) -> None:
    from .._sqlalchemy.mapped import MappedState, state_if_free

    state = state_if_free(value)
    if state is not None:
        snapshot = MappedState(state)
        _stored(memory, value)
        memory.own(*snapshot.related)
        memory.after_restoring.append(functools.partial(snapshot.restore, state))


def _view(memory: Memory, view: object) -> None:
    """Remember a class-based view.

    `as_view()` gives all requests the same containers, under names that the class has.
    """
    memory.copy(vars(view))
    for name, value in vars(view).items():
        if not (container_base(type(value)) and hasattr(type(view), name)):
            memory.own(value)


def _lazy_object(memory: Memory, lazy: object) -> None:
    """Note a lazy object such as `request.user`. A lazy service is not made again."""
    attributes = vars(lazy)
    unloaded = sys.modules["django.utils.functional"].empty
    if attributes["_wrapped"] is not unloaded:
        memory.own(attributes["_wrapped"])
        return
    carried = search([attributes["_setupfunc"]], note_for)
    sources = [each for each in carried if note_for(type(each))]
    memory.own(*sources)  # The request caches its user too.

    def unload() -> None:
        if sources or note_for(type(attributes["_wrapped"])):
            attributes["_wrapped"] = unloaded

    memory.after_restoring.append(unload)


def _django_request(memory: Memory, request: Any) -> None:
    attributes = vars(request)
    _body(memory, attributes, "_stream")
    if "_files" not in attributes:  # A rerun will parse uploads of its own.
        memory.before_restoring.append(request.close)
    for name in attributes.keys() & {"META", "scope"}:  # What is in these is the server's.
        memory.copy(attributes[name])
    _plain(memory, request)


def _werkzeug_request(memory: Memory, request: Any) -> None:
    attributes = vars(request)
    if "stream" in attributes:
        _body(memory, attributes, "stream")
    else:
        _body(memory, request.environ, "wsgi.input")
    if "files" not in attributes:
        memory.before_restoring.append(request.close)
    memory.copy(request.environ)
    _plain(memory, request)


def _starlette_request(memory: Memory, request: Any) -> None:
    """Note a request of Starlette's. Its body can be received only once, so that is kept."""
    attributes = vars(request)
    request.state  # noqa: B018  It is made on first use, and the function's code may lead to it.
    state = dict(request.scope["state"])  # What is in it may be the application's.
    memory.own(request.scope.get("session"), attributes.get("_json"), is_stored=True)
    was_parsed = "_json" in attributes
    memory.own(*_uploads_of(request))
    had_a_form = attributes.get("_form") is not None

    def go_back() -> None:
        request.scope["state"].update(state)  # A library may have added a flag, which stays.
        if not was_parsed:
            attributes.pop("_json", None)
        for upload in [] if had_a_form else _uploads_of(request):
            upload.file.seek(0)

    memory.after_restoring.append(go_back)


def _uploads_of(request: Any) -> list[Any]:
    form = vars(request).get("_form")
    return [] if form is None else [v for _, v in form.multi_items() if not isinstance(v, str)]


def _body(memory: Memory, holder: dict[str, Any], name: str) -> None:
    stream = holder.get(name)
    if stream is not None and not getattr(stream, "closed", False):
        holder[name] = body = stream if type(stream) is Body else Body(stream)
        memory.before_restoring.append(body.mark())


def _upload(memory: Memory, upload: Any) -> None:
    _plain(memory, upload)
    stream = stream_of(upload)
    if stream is not None:
        memory.files[id(stream)] = FilePosition(stream)
        if hasattr(type(upload), "temporary_file_path"):
            memory.after_restoring.append(functools.partial(_bring_back_if_moved, stream))


def _bring_back_if_moved(stream: Any) -> None:
    """Write an upload's temporary file again, if the file has been moved.

    Django's storage takes a large upload by moving its file, which we still have open.
    """
    if not stream.closed and not os.path.exists(stream.name):
        with open(stream.name, "xb", opener=functools.partial(os.open, mode=0o600)) as copy:
            stream.seek(0)
            shutil.copyfileobj(stream, copy)


_KINDS: dict[str, Note] = {
    "django.HttpRequest": _django_request,
    "django.SessionBase": _stored,
    "django.BaseStorage": _plain,  # Of messages.
    "django.SimpleLazyObject": _lazy_object,
    "django.File": _upload,
    "django.View": _view,
    "django.BaseForm": _validator,
    "django.BaseFormSet": _plain,
    "django.ErrorList": _plain,
    "django.Model": _stored,
    "django.ModelState": _plain,
    "django.QuerySet": _plain,
    "django.RawQuerySet": _plain,
    "django.Page": _plain,
    "django.BaseManager": lambda memory, manager: memory.own(vars(manager).get("instance")),
    "sqlalchemy.Row": lambda memory, row: memory.own(*row),
    "rest_framework.Request": _plain,
    "rest_framework.BaseSerializer": _validator,
    "rest_framework.BindingDict": _plain,  # A serializer's fields.
    "flask.RequestContext": _plain,
    "flask.SessionMixin": _stored,
    "werkzeug.Request": _werkzeug_request,
    "werkzeug.FileStorage": _upload,
    "starlette.Request": _starlette_request,
    "starlette.Response": _plain,
    "starlette.BackgroundTasks": _plain,
    "starlette.UploadFile": _upload,
}


# Finding the values that a call was given, without running any code of theirs.


# What the function's own code leads to is found in any case. This look is for what a library
# may change, and it must be quick however large an argument is.
DEEPEST = 5  # How many containers may be around a value.
FIRST_LOOK = 1000  # If so many values at each depth hold nothing of interest, the rest is skipped.
_OF_EACH_CONTAINER = 10  # At least so many, so that a long one does not hide those beside it.

_DICT_VIEWS = tuple(map(type, [{}.keys(), {}.values(), {}.items()]))


def search(roots: Iterable[object], is_wanted: Callable[[type], object]) -> list[object]:
    """List the roots, what functions among them carry, and the contents of the containers."""
    found: list[object] = []
    for value in with_what_functions_carry(roots):
        if container_base(type(value)) is None:
            found.append(value)
            continue
        values = _with_contents(value, FIRST_LOOK)
        if any(map(is_wanted, set(map(type, values)))):
            values = _with_contents(value, None)
        found += values
    return found


def with_what_functions_carry(roots: Iterable[object]) -> Iterable[object]:
    """List the roots, with the closures, defaults and bound arguments of any callables."""
    found: dict[int, object] = {}
    pending: list[Any] = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in found:
            continue
        found[id(value)] = value
        if type(value) is FunctionType:
            cells = value.__closure__ or ()
            pending += *cells, *gc.get_referents(*cells)  # A cell may be empty.
            pending += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
            pending.append(vars(value).get("__wrapped__"))
        elif type(value) is MethodType:
            pending += value.__self__, value.__func__
        elif type(value) is BuiltinMethodType:
            pending.append(value.__self__)
        elif issubclass(type(value), functools.partial):
            pending += value.func, *value.args, *value.keywords.values()
        elif issubclass(type(value), _DICT_VIEWS):
            pending += gc.get_referents(value)  # Its dict.
    return found.values()


def _with_contents(root: object, most_at_a_depth: int | None) -> list[object]:
    """List a container and its contents, level by level, with a limit on each level."""
    found, level, opened = [root], [root], set[int]()
    for _ in range(DEEPEST):
        kinds = set(filter(container_base, set(map(type, level))))
        containers = {id(each): each for each in level if type(each) in kinds}
        unopened = [each for key, each in containers.items() if key not in opened]
        if not unopened:
            break
        opened.update(containers)
        most = None
        if most_at_a_depth is not None:
            del unopened[most_at_a_depth // _OF_EACH_CONTAINER :]
            most = most_at_a_depth // len(unopened)
        level = [item for each in unopened for item in items_of(each, most)]
        found += level
    return found
