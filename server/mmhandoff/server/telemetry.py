"""A service's metrics, timings, log and traces. None holds a prompt, media, token or lease id."""

from __future__ import annotations

import json
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from functools import cache
from importlib import import_module

from opentelemetry import trace
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.rpc.metadata import current_request_id, is_tracing, tracer

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100)

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}
_FLUSH_SECONDS = 3.0


class Metrics:
    """docs/deployment.md lists them."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.calls = self._counter("calls", "Calls that have ended.", "method", "code")
        self.refusals = self._counter("refusals", "Failed calls, by their first rule.", "rule")
        self.row_bytes = self._counter("row_bytes", "Rows sent or received.", "transport")
        self.items = self._counter("items", "Items asked of the encoder.", "cache")
        self.file_bytes = self._counter("file_bytes", "Media, by where it came from.", "source")
        self.assists = self._counter("assists", "Items and stretches asked of peers.", "outcome")
        self.tokens = self._counter("tokens", "Tokens of finished answers.", "kind")
        self.queue_depth = Gauge(
            "mmhandoff_queue_depth", "Work that has not ended.", ["queue"], registry=self.registry
        )
        self._stage = cache(self.histogram("stage_seconds", "Time per stage.", "stage").labels)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"mmhandoff_{name}", meaning, registry=self.registry).set_function(read)

    def histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        return Histogram(
            f"mmhandoff_{name}", meaning, labels, buckets=_SECONDS, registry=self.registry
        )

    def observe(self, timings_ms: Mapping[str, float]) -> None:
        for stage, milliseconds in timings_ms.items():
            self._stage(stage).observe(milliseconds / 1000)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        counter = Counter(f"mmhandoff_{name}", meaning, labels, registry=self.registry)
        # Finding a child by its labels costs more than counting does.
        counter.labels = cache(counter.labels)  # type: ignore[method-assign]
        return counter


class Stopwatch:
    """Time per stage of one request. Each lap is also a span of its trace."""

    def __init__(self) -> None:
        self.timings_ms: dict[str, float] = {}
        self._last_ns = time.perf_counter_ns()
        self._spans: dict[str, tuple[trace.Span, int]] = {}  # each with its start
        self._is_tracing = is_tracing()

    def lap(self, stage: str) -> None:
        """Charge the time since the last lap to `stage`."""
        elapsed_ns = time.perf_counter_ns() - self._last_ns
        self._last_ns += elapsed_ns
        self.timings_ms[stage] = self.timings_ms.get(stage, 0) + elapsed_ns / 1e6
        if self._is_tracing:
            start = time.time_ns() - elapsed_ns
            span = tracer.start_span(stage, start_time=start)
            span.end()
            self._spans[stage] = span, start

    def split(self, stage: str, parts: Mapping[str, float]) -> None:
        """Charge seconds of a lap to stages of their own, whose spans lie end to end in its own."""
        for part, seconds in parts.items():
            self.timings_ms[stage] -= seconds * 1000
            self.timings_ms[part] = seconds * 1000
        if not self._is_tracing:
            return
        span, start = self._spans[stage]
        for part, seconds in parts.items():
            stop = start + int(seconds * 1e9)
            tracer.start_span(part, trace.set_span_in_context(span), start_time=start).end(stop)
            start = stop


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
