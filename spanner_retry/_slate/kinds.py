"""The kinds of object that belong to one request, and how each is noted. All else is left alone."""

import functools
import io
import os
import shutil
import sys
from typing import Any

from .._runtime.callables import cached_by_class, class_names
from .._runtime.code.paths import Attribute, Path, container_base, is_record
from .body import Body
from .files import FilePosition
from .memory import Memory, Note
from .search import search

# Where an upload keeps its stream: in Django and Starlette, in a FieldFile, and in Werkzeug.
_STREAM_NAMES = "file", "_file", "stream"


@cached_by_class
def note_for(kind: type) -> Note | None:
    if hasattr(kind, "_sa_class_manager"):
        return _mapped_object
    return next((_KINDS[name] for name in class_names(kind) if name in _KINDS), None)


@cached_by_class
def is_stream(kind: type) -> bool:
    return issubclass(kind, io.IOBase) or "tempfile._TemporaryFileWrapper" in class_names(kind)


def services_on(path: Path) -> list[object]:
    """The objects that a bound path leads through, and that are of no kind known to be data."""
    services = []
    for length, step in enumerate(path.steps):
        if type(step) is Attribute:
            owners = path.root.sample(path.steps[:length])
            for kind, owner in dict(zip(map(type, owners), owners, strict=True)).items():
                if not (is_record(kind) or container_base(kind) or note_for(kind)):
                    services.append(owner)
    return services


def is_an_instance(value: object) -> bool:
    """Of a model of either ORM."""
    return note_for(type(value)) in (_stored, _mapped_object)


def stream_of(value: object) -> object:
    """The stream of a file or of an upload, and otherwise `None`."""
    while note_for(type(value)) is _upload:
        value = next((vars(value)[name] for name in _STREAM_NAMES if name in vars(value)), None)
    return value if is_stream(type(value)) else None


def current_requests() -> list[object]:
    """Flask's, which no one passes as an argument."""
    flask: Any = sys.modules.get("flask")
    if not hasattr(flask, "has_request_context") or not flask.has_request_context():
        return []
    return [flask.globals.request_ctx._get_current_object()]


def _plain(memory: Memory, value: object) -> None:
    memory.own(*memory.copy(vars(value)))


def _stored(memory: Memory, value: object) -> None:
    """A model instance or a session, all of whose contents are written to a store."""
    memory.own(*memory.copy(vars(value)), is_stored=True)
    if container_base(type(value)):
        memory.own(*memory.copy(value), is_stored=True)


def _validator(memory: Memory, value: object) -> None:
    """A form or a serializer. Its clean data goes back even if the function holds that too."""
    _plain(memory, value)
    memory.own(*map(vars(value).get, ["cleaned_data", "_validated_data"]), is_stored=True)


def _mapped_object(memory: Memory, value: object) -> None:
    from .mapped import MappedState, state_if_free

    if (state := state_if_free(value)) is not None:
        snapshot = MappedState(state)
        _stored(memory, value)
        memory.own(*snapshot.related)
        memory.after_restoring.append(functools.partial(snapshot.restore, state))


def _view(memory: Memory, view: object) -> None:
    """`as_view()` gives all requests the same containers, under names that the class has."""
    memory.copy(vars(view))
    for name, value in vars(view).items():
        if not (container_base(type(value)) and hasattr(type(view), name)):
            memory.own(value)


def _lazy_object(memory: Memory, lazy: object) -> None:
    """Such as `request.user`. One that stands for a service is not made to build that again."""
    attributes = vars(lazy)
    unloaded = sys.modules["django.utils.functional"].empty
    if attributes["_wrapped"] is not unloaded:
        memory.own(attributes["_wrapped"])
        return
    sources = [
        each for each in search([attributes["_setupfunc"]], note_for) if note_for(type(each))
    ]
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


def _body(memory: Memory, holder: dict[str, Any], name: str) -> None:
    if (stream := holder.get(name)) is not None and not getattr(stream, "closed", False):
        holder[name] = body = stream if type(stream) is Body else Body(stream)
        memory.before_restoring.append(body.mark())


def _upload(memory: Memory, upload: Any) -> None:
    _plain(memory, upload)
    if (stream := stream_of(upload)) is not None:
        memory.files[id(stream)] = FilePosition(stream, is_upload=True)
        if hasattr(type(upload), "temporary_file_path"):
            memory.after_restoring.append(functools.partial(_bring_back_if_moved, stream))


def _bring_back_if_moved(stream: Any) -> None:
    """Django's storage takes a large upload by moving its file, which we still have open."""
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
    "starlette.UploadFile": _upload,
}
