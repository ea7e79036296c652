"""How to copy the objects of Flask and Werkzeug, so that a rerun finds them as they were."""

from typing import Any

from .._rerun.frameworks import PLAIN, STORED, Memory, Note, note_attributes, note_upload
from .body import note_body


def _request(memory: Memory, request: Any) -> None:
    """Note a request and its body. Uploads that an attempt parses are closed before a rerun."""
    attributes = vars(request)
    if "stream" in attributes:
        note_body(memory, attributes, "stream")
    else:
        note_body(memory, request.environ, "wsgi.input")
    if "files" not in attributes:
        memory.before_restoring.append(request.close)
    memory.copy(request.environ)
    note_attributes(memory, request)


NOTES = {
    "flask.RequestContext": PLAIN,
    "flask.SessionMixin": STORED,
    "werkzeug.Request": Note(_request),
    "werkzeug.FileStorage": Note(note_upload, stream_names=("stream",)),
}
