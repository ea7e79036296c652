"""Finding a query in a read-only call's result that would be read only after the call."""

import itertools
from types import GeneratorType, SimpleNamespace
from typing import Any

from .._core.context import AttemptContext
from .._runtime.callables import cached_by_class, class_names
from .._runtime.code.paths import everything_in, is_record, namespace_of

_OF_DJANGO = {"django.QuerySet", "django.RawQuerySet"}
_OF_SQLALCHEMY = {"sqlalchemy.Query", "sqlalchemy.Result", "sqlalchemy.FilterResult"}
_TEMPLATE_RESPONSE = "django.SimpleTemplateResponse"


def refuse_unread_queries(result: object, context: AttemptContext) -> None:
    """Look in containers, in records, and in objects of the user's own classes."""

    def is_opened(kind: type) -> bool:
        names = class_names(kind)
        if "django.Page" in names or kind is SimpleNamespace or is_record(kind):
            return True
        # A form or a serializer keeps queries that are only patterns for others.
        is_plain = all(name.startswith((f"{context.package}.", "builtins.")) for name in names)
        return is_plain and kind.__module__ != "builtins"

    if _TEMPLATE_RESPONSE in class_names(type(result)):
        attributes = namespace_of(result)
        result = None if attributes.get("_is_rendered") else attributes.get("context_data")
    found = list(everything_in([result], is_opened))
    lazy_kinds = set(filter(_may_be_lazy, set(map(type, found))))
    for each in itertools.compress(found, map(lazy_kinds.__contains__, map(type, found))):
        if _is_unread(each):
            raise context.attempt.misuse(
                f"An unread {type(each).__name__} was returned, and would be read after the call",
                "Read it inside the function, with list(rows)",
            )


@cached_by_class
def _may_be_lazy(kind: type) -> bool:
    return kind is GeneratorType or not (_OF_DJANGO | _OF_SQLALCHEMY).isdisjoint(class_names(kind))


def _is_unread(value: Any) -> bool:
    if type(value) is GeneratorType:  # As `QuerySet.iterator()` returns.
        return value.gi_frame is not None and value.gi_code.co_qualname.startswith("QuerySet.")
    return namespace_of(value).get("_result_cache") is None
