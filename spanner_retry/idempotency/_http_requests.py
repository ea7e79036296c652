"""What makes two HTTP requests the same. Its digest is stored, so this is a format."""

import functools
import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import IO, NamedTuple
from urllib.parse import parse_qsl

from .._core.runtime.interruptions import ignoring
from .._stored.encoding import Unfit
from .._stored.old_formats import parse_old_json_body
from ..errors import TransactionUsageError
from . import _fingerprints as fingerprints

URL_ENCODED, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
_LARGEST_PARSED = 32 << 20  # A larger body is compared byte for byte.
_NOT_JSON = ValueError, ArithmeticError, RecursionError, Unfit
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)


class Description(NamedTuple):
    """The parts of a request, or of its body, that must be equal in a repeat."""

    now: object
    before: Callable[[], object]  # Builds the description that keys before format 4 hashed.


def unchanged(content: object) -> Description:
    """Describe content that every format of keys hashes alike."""
    return Description(content, lambda: content)


def describe(method: str, path: str, query: str, content: Description) -> Description:
    """Describe a whole request, given the description of its body."""
    start = method, path, _of_query(query)
    return Description((*start, content.now), lambda: (*start, content.before()))


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def of_body(content_type: str, file: IO[bytes]) -> Description:
    """Describe a JSON or form body by its parsed values, and any other body by its bytes."""
    kind = media_type(content_type)
    is_json = not kind or kind.endswith(("/json", "+json"))
    if kind != URL_ENCODED and not is_json:
        return unchanged(_digest_of(file))

    def parsed(of_json: Callable[[bytes], object]) -> object:
        file.seek(0)
        body = file.read()
        file.seek(0)
        if kind == URL_ENCODED:
            return _of_query(body.decode(errors="surrogateescape"))
        with ignoring(*_NOT_JSON):
            return of_json(body)
        return _digest_of(file)

    is_large = file.seek(0, io.SEEK_END) > _LARGEST_PARSED
    now = _digest_of(file) if is_large else parsed(_of_json)
    file.seek(0)
    return Description(now, lambda: parsed(lambda body: of_parsed(parse_old_json_body(body))))


def of_parsed(data: object) -> object:
    """Describe a body of which only the parsed values are left."""
    return fingerprints.digest_of(fingerprints.of_value(data), lambda: None)


def of_form(fields: Iterable[tuple[str, object]]) -> object:
    """Describe a form, where order counts only within a name. Pass files through `of_file`."""
    by_name = defaultdict(list)
    for name, value in fields:
        by_name[name].append(value)
    return by_name


def of_file(name: str | None, file: IO[bytes]) -> object:
    return name, _digest_of(file)


def already_read() -> TransactionUsageError:
    """Build the error for a body that was consumed before we could describe it."""
    return TransactionUsageError(
        "The body of the request was read as a stream before @idempotent could compare it with a "
        "repeat's. Nothing was committed. Read it in the endpoint itself, or else read it whole, "
        "with request.body."
    )


def _digest_of(file: IO[bytes]) -> bytes:
    digest, position = hashlib.sha256(), file.tell()
    file.seek(0)
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    file.seek(position)
    return digest.digest()


def _of_query(text: str) -> object:
    return of_form(parse_qsl(text, keep_blank_values=True, errors="surrogateescape"))


def _of_json(body: bytes) -> str:
    """Hash JSON with its keys sorted, and with equal numbers written alike."""
    parsed = json.loads(body, parse_float=functools.cache(_number))
    text = json.dumps(parsed, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _number(text: str) -> object:
    """Return a whole number as an `int`, and any other as its exact digits after a NUL."""
    number = _EXACT.normalize(Decimal(text))
    is_whole = number.adjusted() < 20 and number == number.to_integral_value()
    return int(number) if is_whole else f"\0{number}"
