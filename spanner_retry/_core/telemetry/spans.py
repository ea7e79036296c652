"""Spans that never raise, and cost little with no tracer."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ...errors import SpannerRetryError
from ..runtime.interruptions import ignoring
from ..state import failures
from . import SCOPE
from .logs import error_type, text_of

Attributes = Mapping[str, Any]

_RECORD_NOTHING = trace.ProxyTracerProvider, trace.NoOpTracerProvider
_W3C = TraceContextTextMapPropagator()


def tracer_for(provider: trace.TracerProvider | None) -> trace.Tracer | None:
    """Return our tracer on `provider` or on the global one, or `None` if nothing records."""
    with ignoring(Exception):
        provider = provider or trace.get_tracer_provider()
        if not isinstance(provider, _RECORD_NOTHING):
            return _tracer_of(provider)
    return None


@functools.lru_cache(maxsize=8)
def _tracer_of(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer(*SCOPE)


def error_attributes(error: BaseException) -> dict[str, str]:
    """Return the attributes for an error: its type, and its gRPC status if it has one."""
    attributes = {"error.type": error_type(error)}
    code = failures.status_code(error.__cause__ if isinstance(error, SpannerRetryError) else error)
    if code:
        attributes["db.response.status_code"] = code
    return attributes


def links_to(traceparent: str) -> list[trace.Link]:
    other = trace.get_current_span(_W3C.extract({"traceparent": traceparent})).get_span_context()
    return [trace.Link(other)] if other.is_valid else []


class Span:
    """A span that is current while it is entered. It is safe to exit twice, or without entering."""

    def __init__(
        self, tracer: trace.Tracer | None, name: str, attributes: Attributes, **options: Any
    ) -> None:
        self._span: trace.Span | None = None
        self._token: Any = None
        if tracer is not None:
            with ignoring(Exception):
                self._span = tracer.start_span(name, attributes=attributes, **options)

    @property
    def traceparent(self) -> str | None:
        """The W3C `traceparent` of this span, or `None` if nothing records."""
        carrier: dict[str, str] = {}
        if self._span is not None:
            with ignoring(Exception):
                _W3C.inject(carrier, trace.set_span_in_context(self._span))
        return carrier.get("traceparent")

    def __bool__(self) -> bool:
        return self._span is not None

    def __enter__(self) -> Span:
        if self._span is not None:
            self._token = context.attach(trace.set_span_in_context(self._span))
        return self

    def __exit__(self, *_: object) -> None:
        span = self._span
        if span is not None:
            token, self._token = self._token, None
            if token is not None:
                context.detach(token)
            with ignoring(Exception):
                self._span = None
                span.end()

    def set(self, attributes: Attributes) -> None:
        """Set attributes on the span, leaving out any whose value is `None`."""
        if self._span is not None:
            with ignoring(Exception):
                self._span.set_attributes({k: v for k, v in attributes.items() if v is not None})

    def fail(self, error: BaseException, *, with_message: bool = False) -> None:
        """Mark the span as failed. The error's message is included only `with_message`."""
        if self._span is not None:
            self.set(error_attributes(error))
            description = type(error).__name__
            with ignoring(Exception):
                if with_message:
                    text = text_of(error)
                    description += f": {text}"
                    details = {"exception.type": error_type(error), "exception.message": text}
                    self._span.add_event("exception", details)
                self._span.set_status(trace.StatusCode.ERROR, description)
