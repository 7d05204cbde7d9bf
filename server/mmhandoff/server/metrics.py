"""A service's Prometheus metrics. docs/monitoring.md lists them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from mmhandoff.core.model import ModelIdentity
from mmhandoff.server.settings import ServiceSettings

_STAGE_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 25, 50, 100),
)
_FIRST_TOKEN_SECONDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75),
    *(1, 1.5, 2.5, 3.5, 5, 7.5, 10, 15, 25, 50, 100, 250),
)
_INTER_TOKEN_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10),
)
_REQUEST_SECONDS = (
    *(0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 1.5, 2.5, 5, 7.5, 10, 15, 25, 50, 100, 250, 500, 1000),
)
# Those that alerts use. `rate` misses whatever a series has counted before it is first scraped.
_WATCHED_CODES = (
    "OK",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "DEADLINE_EXCEEDED",
    "RESOURCE_EXHAUSTED",
)


class Metrics:
    """What every service has. Each adds its own."""

    def __init__(self, role: str, main_method: str, **build: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        # Not "service", a label that the Prometheus Operator gives every target of its own accord.
        described = {"role": role, "version": version("mmhandoff"), **build}
        Info("mmhandoff_build", "What this process runs.", registry=registry).info(described)
        self.calls = self.counter("calls", "Calls that have ended.", method=(), code=())
        self.refusals = self.counter("refusals", "Failed calls, by their first rule.", rule=())
        self.queue_depth = Gauge(
            "mmhandoff_queue_depth", "Work that has not ended.", ["queue"], registry=registry
        )
        stages = self.histogram("stage_seconds", "Time per stage.", _STAGE_SECONDS, "stage")
        self._stage = cache(stages.labels)
        meaning = "Admitted requests, from their arrival to their end."
        requests = self.histogram("request_seconds", meaning, _REQUEST_SECONDS, "method")
        self.request_seconds = cache(requests.labels)
        self.request_seconds(main_method)
        for code in _WATCHED_CODES:
            self.calls(main_method, code)

    def counter(self, name: str, meaning: str, **labels: Sequence[str]) -> Callable[..., Counter]:
        """Gives a series by its labels' values. Those listed for a lone label start at zero."""
        counter = Counter(f"mmhandoff_{name}", meaning, list(labels), registry=self.registry)
        series = cache(counter.labels)  # finding one costs more than counting does
        for values in labels.values():
            for value in values:
                series(value)
        return series

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"mmhandoff_{name}", meaning, registry=self.registry).set_function(read)

    def total(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """A counter that is read at each scrape."""
        self.registry.register(_Total(f"mmhandoff_{name}", meaning, read))

    def histogram(
        self, name: str, meaning: str, buckets: Sequence[float], *labels: str
    ) -> Histogram:
        return Histogram(
            f"mmhandoff_{name}", meaning, labels, buckets=buckets, registry=self.registry
        )

    def observe(self, timings_ms: Mapping[str, float]) -> None:
        for stage, milliseconds in timings_ms.items():
            self._stage(stage).observe(milliseconds / 1000)


def build_labels(settings: ServiceSettings, model: ModelIdentity) -> dict[str, str]:
    """For a service that has a back end."""
    return {
        "engine": settings.engine,
        "model": model.name,
        "dtype": model.dtype,
        "device": settings.device,
    }


class TokenLatencies:
    """For a service that gives tokens."""

    def __init__(self, metrics: Metrics) -> None:
        self.first = metrics.histogram(
            "time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            _FIRST_TOKEN_SECONDS,
        )
        self.between = metrics.histogram(
            "inter_token_latency_seconds",
            "From one token of an answer to the next.",
            _INTER_TOKEN_SECONDS,
        )


@dataclass(frozen=True)
class _Total(Collector):
    name: str
    meaning: str
    read: Callable[[], float]

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily(self.name, self.meaning, self.read())
