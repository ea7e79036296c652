"""Describing the body of a Django request, and leaving it as the view would have found it."""

import io
import shutil
import tempfile
import weakref
from typing import IO, Any

from django.conf import settings
from django.core.exceptions import SuspiciousOperation
from django.core.files.uploadhandler import MemoryFileUploadHandler, TemporaryFileUploadHandler
from django.http.multipartparser import MultiPartParser, MultiPartParserError

from .._core.runtime.interruptions import ignoring
from .._stored.encoding import Unfit
from ..idempotency import _http_requests as http_requests


def content_of(request: Any, outer: Any) -> http_requests.Description:
    """Describe a request's body. `outer` is DRF's wrapper of `request`, or else `request`."""
    if request._read_started and "_body" not in vars(request):
        return http_requests.unchanged(_of_what_was_parsed(request, outer))
    body = io.BytesIO(request.body) if request._read_started else _spooled(request)
    content_type = request.META.get("CONTENT_TYPE", "")
    if http_requests.media_type(content_type) == http_requests.MULTIPART:
        with ignoring(MultiPartParserError, SuspiciousOperation):  # The view may never parse it.
            form = _of_multipart(request, body, request.encoding)
            is_garbled = "\N{REPLACEMENT CHARACTER}" in str(form)  # The encoding was wrong.
            exact = _of_multipart(request, body, "latin-1") if is_garbled else form
            return http_requests.Description(exact, lambda: form)
    return http_requests.of_body(content_type, body)


def _spooled(request: Any) -> IO[bytes]:
    """Copy the server's stream to a file, and give the request that file as an unread stream."""
    spool = tempfile.SpooledTemporaryFile(settings.FILE_UPLOAD_MAX_MEMORY_SIZE)  # noqa: SIM115
    weakref.finalize(request, spool.close)
    shutil.copyfileobj(request, spool)
    spool.seek(0)
    request._stream, request._read_started = spool, False
    return spool


def _of_multipart(request: Any, body: IO[bytes], encoding: str | None) -> object:
    """Describe a multipart body by its fields and files, and rewind the body."""
    handlers = [MemoryFileUploadHandler(), TemporaryFileUploadHandler()]
    try:
        fields, files = MultiPartParser(request.META, body, handlers, encoding).parse()
    finally:
        body.seek(0)
    form = _of_form(fields, files)
    for _, file in _pairs(files):
        file.close()
    return form


def _of_what_was_parsed(request: Any, outer: Any) -> object:
    """Describe a body that a middleware or a permission has parsed, or refuse one that is lost."""
    parsed = vars(outer)  # DRF holds a class in place of what it has not parsed.
    data, files = parsed.get("_data", parsed.get("_post")), parsed.get("_files")
    if isinstance(data, type):
        data, files = vars(request).get("_post"), vars(request).get("_files")
    form = _of_form(data, files) if files or hasattr(data, "lists") else None
    with ignoring(Unfit):
        form = form or (data and http_requests.of_parsed(data))
    if not form:
        raise http_requests.already_read()
    return form


def _of_form(fields: Any, files: Any) -> object:
    texts = [(name, value) for name, value in _pairs(fields) if isinstance(value, str)]
    uploads = [(name, http_requests.of_file(file.name, file)) for name, file in _pairs(files)]
    return http_requests.of_form(texts + uploads)


def _pairs(form: Any) -> list[tuple[str, Any]]:
    """List the names and values of a dict, or of a `MultiValueDict` with all of its values."""
    if not hasattr(form, "lists"):
        return list((form or {}).items())
    return [(name, value) for name, values in form.lists() for value in values]
