"""What travels beside every call: a token, the request's id and its place in a trace."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import context, propagate, trace

from mmhandoff.core.errors import MMHandoffError

Metadata = tuple[tuple[str, str], ...]

AUTHORIZATION, REQUEST_ID = "authorization", "x-request-id"
REQUEST_ID_FORM = re.compile(r"[\w.:=-]{1,128}", re.ASCII)  # it is written to logs

_NOT_OF_A_TRACE = frozenset((AUTHORIZATION, REQUEST_ID, "user-agent"))

tracer = trace.get_tracer("mmhandoff")
current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def request_id_in(headers: Mapping[str, str]) -> str | None:
    """The caller's id for its request, if it gave one that is fit for a log."""
    given = headers.get(REQUEST_ID, "")
    return given if REQUEST_ID_FORM.fullmatch(given) else None


def is_tracing() -> bool:
    """Whether this process has a tracer. Spans that nobody records still cost time."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def outgoing(token: str | None) -> Metadata:
    """The metadata for a call that is made now."""
    headers: dict[str, str] = {}
    if context.get_current():
        propagate.inject(headers)
    if request_id := current_request_id.get():
        headers[REQUEST_ID] = request_id
    if token:
        headers[AUTHORIZATION] = f"Bearer {token}"
    return tuple((name.lower(), value) for name, value in headers.items())


@contextmanager
def traced(
    name: str, request_id: str | None, incoming: Mapping[str, str] | None = None
) -> Iterator[None]:
    """A span, under which calls and log lines carry one request id."""
    request_id = request_id or current_request_id.get() or secrets.token_hex(8)
    earlier = current_request_id.set(request_id)
    try:
        if is_tracing() or not _NOT_OF_A_TRACE.issuperset(incoming or ()):
            with _span(name, request_id, incoming):  # which passes on a caller's trace
                yield
        else:
            yield
    finally:
        current_request_id.reset(earlier)


@contextmanager
def _span(name: str, request_id: str, incoming: Mapping[str, str] | None) -> Iterator[None]:
    with tracer.start_as_current_span(
        name,
        context=None if incoming is None else propagate.extract(incoming),
        kind=trace.SpanKind.CLIENT if incoming is None else trace.SpanKind.SERVER,
        attributes={"mmhandoff.request_id": request_id},
        # An error's message can quote the request.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except MMHandoffError as error:
            span.set_status(trace.StatusCode.ERROR, error.rule)
            raise
