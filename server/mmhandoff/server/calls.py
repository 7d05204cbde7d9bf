"""What is known of a call so far. However it ends, that goes to the metrics and to its log line.

The facts are numbers and our own words: never a prompt, media, token, salt or lease id.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from contextvars import ContextVar

from opentelemetry import trace

from mmhandoff.core.errors import InternalError, MMHandoffError
from mmhandoff.rpc.metadata import is_tracing, tracer
from mmhandoff.server.metrics import Metrics, TokenLatencies

_log = logging.getLogger("mmhandoff.server")

_ALWAYS_LOGGED = ("Encode", "Assist", "Generate", "chat")  # the others only when they are refused


class Stopwatch:
    """Time per stage of one request. Each stage is also a span of its trace."""

    def __init__(self) -> None:
        self.stage: str | None = None  # the latest to begin
        self.timings_ms: dict[str, float] = {}
        self._began_ns: int | None = None
        self._spans: dict[str, tuple[trace.Span, int]] = {}  # each with its start

    def begin(self, stage: str) -> None:
        """Ends the stage before it. A stage may come more than once."""
        self.stop()
        self.stage, self._began_ns = stage, time.perf_counter_ns()

    def stop(self) -> None:
        if (stage := self.stage) is None or self._began_ns is None:
            return
        elapsed_ns, self._began_ns = time.perf_counter_ns() - self._began_ns, None
        self.timings_ms[stage] = self.timings_ms.get(stage, 0) + elapsed_ns / 1e6
        if is_tracing():
            start = time.time_ns() - elapsed_ns
            span = tracer.start_span(stage, start_time=start)
            span.end()
            self._spans[stage] = span, start

    def split(self, stage: str, parts: Mapping[str, float]) -> None:
        """Charge seconds of an ended stage to others, whose spans lie end to end in its own."""
        for part, seconds in parts.items():
            self.timings_ms[stage] -= seconds * 1000
            self.timings_ms[part] = seconds * 1000
        if stage not in self._spans:
            return
        span, start = self._spans[stage]
        for part, seconds in parts.items():
            stop = start + int(seconds * 1e9)
            tracer.start_span(part, trace.set_span_in_context(span), start_time=start).end(stop)
            start = stop


class Call:
    def __init__(self, method: str, metrics: Metrics) -> None:
        self.began = time.perf_counter()
        self.code = "OK"
        self.watch = Stopwatch()
        self.facts: dict[str, float | str] = {}
        self.request_bytes = 0  # a message cannot give its size without being serialised again
        self._method = method
        self._metrics = metrics
        self._rule: str | None = None

    def add(self, fact: str, amount: int) -> None:
        self.facts[fact] = int(self.facts.get(fact, 0)) + amount

    def fail(self, error: MMHandoffError) -> None:
        """The rule alone is kept, since a message can quote the request."""
        self.code, self._rule = error.code, error.rule
        self._metrics.refusals(error.rule).inc()

    def end(self) -> None:
        seconds, watch = time.perf_counter() - self.began, self.watch
        watch.stop()
        self._metrics.calls(self._method, self.code).inc()
        if watch.stage:  # or refusals, which take no time, would make an overload look fast
            self._metrics.request_seconds(self._method).observe(seconds)
        if not (self._rule or self._method in _ALWAYS_LOGGED):
            return
        line: dict[str, float | str] = {"code": self.code}
        if self._rule:
            line["rule"] = self._rule
        line["ms"] = round(seconds * 1000, 1)
        if watch.stage and self.code != "OK":
            line["stage"] = watch.stage
        line |= {f"{stage}_ms": ms for stage, ms in watch.timings_ms.items()} | self.facts
        facts = {name: round(v, 1) if isinstance(v, float) else v for name, v in line.items()}
        _log.info(self._method, extra={"facts": facts})


current_call: ContextVar[Call] = ContextVar("call")


class TokenClock:
    """Times one call's tokens as they leave. Each of its `n` answers has gaps of its own."""

    def __init__(self, call: Call, latencies: TokenLatencies) -> None:
        self._call = call
        self._latencies = latencies
        self._latest: dict[int, float] = {}  # by answer
        self._num_tokens = 0
        self._longest_gap = 0.0

    def tick(self, index: int, num_tokens: int) -> None:
        if not num_tokens:  # an answer's end can come in a message of its own
            return
        now, facts = time.perf_counter(), self._call.facts
        if index in self._latest:
            self._latencies.between.observe(gap := now - self._latest[index])
            if gap > self._longest_gap:
                self._longest_gap, facts["longest_gap_ms"] = gap, gap * 1000
        elif not self._latest:
            self._latencies.first.observe(seconds := now - self._call.began)
            facts["first_token_ms"] = seconds * 1000
        self._latest[index] = now
        self._num_tokens += num_tokens
        facts["completion_tokens"] = self._num_tokens


def as_typed(error: BaseException) -> MMHandoffError:
    if isinstance(error, MMHandoffError):
        return error
    _log.error("a request failed unexpectedly", exc_info=error)
    return InternalError("internal.failure", f"{type(error).__name__}: {error}")
