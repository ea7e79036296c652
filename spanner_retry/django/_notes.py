"""How to copy the objects of Django and of DRF, so that a rerun finds them as they were."""

import functools
import os
import shutil
from typing import Any

from django.utils.functional import empty

from .._core.runtime.objects import container_base
from .._rerun import frameworks
from .._rerun.frameworks import PLAIN, STORED, Memory, Note, note_attributes, note_for
from .._web.body import note_body


def _validator(memory: Memory, value: object) -> None:
    """Note a form or a serializer, and its clean data even if the user holds the same dict."""
    note_attributes(memory, value)
    memory.own(*map(vars(value).get, ["cleaned_data", "_validated_data"]), is_stored=True)


def _view(memory: Memory, view: object) -> None:
    """Note a class-based view, without the containers that it shares with other requests.

    `as_view()` gives all requests the same containers, under names that the class has.
    """
    memory.copy(vars(view))
    for name, value in vars(view).items():
        if not (container_base(type(value)) and hasattr(type(view), name)):
            memory.own(value)


def _lazy_object(memory: Memory, lazy: object) -> None:
    """Note a lazy object such as `request.user`. A lazy service is not made again."""
    attributes = vars(lazy)
    if attributes["_wrapped"] is not empty:
        memory.own(attributes["_wrapped"])
        return
    carried = frameworks.search([attributes["_setupfunc"]], note_for)
    sources = [each for each in carried if note_for(type(each))]
    memory.own(*sources)  # The request caches its user too.

    def unload() -> None:
        if sources or note_for(type(attributes["_wrapped"])):
            attributes["_wrapped"] = empty

    memory.after_restoring.append(unload)


def _request(memory: Memory, request: Any) -> None:
    """Note a request and its body. Uploads that an attempt parses are closed before a rerun."""
    attributes = vars(request)
    note_body(memory, attributes, "_stream")
    if "_files" not in attributes:  # A rerun will parse uploads of its own.
        memory.before_restoring.append(request.close)
    for name in attributes.keys() & {"META", "scope"}:  # Their values belong to the server.
        memory.copy(attributes[name])
    note_attributes(memory, request)


def _upload(memory: Memory, upload: Any) -> None:
    """Note a file. If it is a temporary file that an attempt moves, a rerun gets it back."""
    frameworks.note_upload(memory, upload)
    stream = frameworks.stream_of(upload)
    if stream is not None and hasattr(type(upload), "temporary_file_path"):
        memory.after_restoring.append(functools.partial(_bring_back_if_moved, stream))


def _bring_back_if_moved(stream: Any) -> None:
    """Write an upload's temporary file again, if the file has been moved.

    Django's storage takes a large upload by moving its file, which we still have open.
    """
    if not stream.closed and not os.path.exists(stream.name):
        with open(stream.name, "xb", opener=functools.partial(os.open, mode=0o600)) as copy:
            stream.seek(0)
            shutil.copyfileobj(stream, copy)


NOTES = {
    "django.HttpRequest": Note(_request),
    "django.SessionBase": STORED,
    # This holds a request's messages, which go to a store.
    "django.BaseStorage": Note(lambda memory, v: memory.own(*memory.copy(vars(v)), is_stored=True)),
    "django.SimpleLazyObject": Note(_lazy_object),
    "django.File": Note(_upload, stream_names=("file", "_file")),  # A FieldFile has `_file`.
    "django.View": Note(_view),
    "django.BaseForm": Note(_validator),
    "django.BaseFormSet": PLAIN,
    "django.ErrorList": PLAIN,
    "django.Model": STORED,
    "django.ModelState": PLAIN,
    "django.QuerySet": PLAIN,
    "django.RawQuerySet": PLAIN,
    "django.Page": PLAIN,
    "django.BaseManager": Note(lambda memory, manager: memory.own(vars(manager).get("instance"))),
    "rest_framework.Request": PLAIN,
    "rest_framework.BaseSerializer": Note(_validator),
    "rest_framework.BindingDict": PLAIN,  # This holds a serializer's fields.
}
