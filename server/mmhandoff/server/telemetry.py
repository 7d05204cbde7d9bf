"""Where a service's log lines and spans go, and in what form."""

from __future__ import annotations

import json
import logging
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from importlib import import_module

from opentelemetry import trace

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.rpc.metadata import current_request_id

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}
_FLUSH_SECONDS = 3.0


def start_logging(service: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter(service, as_json))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("mmhandoff").setLevel(logging.INFO)


class _LogFormatter(logging.Formatter):
    """A record may have `extra={"facts": {...}}`."""

    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        facts = dict(getattr(record, "facts", {}))
        if request_id := current_request_id.get():
            facts["request_id"] = request_id
        if (span := trace.get_current_span().get_span_context()).is_valid:
            facts["trace_id"] = trace.format_trace_id(span.trace_id)
        stack = _stack(record)
        if not self._as_json:
            words = [record.getMessage(), *(f"{name}={value}" for name, value in facts.items())]
            return f"{self._service}: {' '.join(words)}\n{stack}".rstrip()
        when = datetime.fromtimestamp(record.created, timezone.utc)
        line = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
        }
        return json.dumps(line | facts | ({"stack": stack} if stack else {}), default=str)


def _stack(record: logging.LogRecord) -> str:
    """Where it was raised, and its type. An exception's own words can quote the request."""
    kind, _, frames = record.exc_info or (None, None, None)
    return "".join([*traceback.format_tb(frames), kind.__name__]) if kind else ""


@contextmanager
def exporting_spans(service: str) -> Iterator[None]:
    """By OTLP, if OpenTelemetry's own variables name a collector."""
    if not _otlp_variable("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        yield
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if (protocol := _otlp_variable("PROTOCOL") or "http/protobuf") not in _EXPORTERS:
        message = f"the OTLP protocol {protocol!r} is not {' or '.join(_EXPORTERS)}"
        raise InvalidRequestError("setting.invalid", message)
    otlp = import_module(f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter")
    name = os.environ.get("OTEL_SERVICE_NAME") or f"mmhandoff-{service}"
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(otlp.OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    try:
        yield
    finally:
        # A collector that is down must not hold up the exit.
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


def _otlp_variable(name: str) -> str | None:
    own, shared = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return os.environ.get(own) or os.environ.get(shared)
