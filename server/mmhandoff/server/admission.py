"""What a service admits: how many requests, how long a prompt, which features. `Info` says so."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version

from mmhandoff.core import wire
from mmhandoff.core.errors import (
    InvalidHandoffError,
    InvalidRequestError,
    LimitExceededError,
    OverloadedError,
    UnavailableError,
)
from mmhandoff.core.handoff import MAJOR, MINOR
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import ModelIdentity
from mmhandoff.server.settings import ServiceSettings
from mmhandoff.v1 import info_pb2, model_pb2

_SHORTEST_HINT, _LONGEST_HINT = 0.1, 30.0
_WEIGHT_OF_LATEST = 0.2


class Admission:
    def __init__(self, max_requests: int) -> None:
        self.in_progress = 0
        self.is_draining = False
        self._max_requests = max_requests
        self._usual_seconds = 1.0  # of a request that succeeds

    @contextmanager
    def admit(self, is_typical: bool = True, num_answers: int = 1) -> Iterator[None]:
        """Each answer of a request has its own keys and values, so it counts as a request."""
        try:
            self.refuse_if_full(num_answers)
            began = time.monotonic()
            self.in_progress += num_answers
            try:
                yield
            finally:
                self.in_progress -= num_answers
        except OverloadedError as error:
            # Those who are turned away come back together, so a whole request's time is asked for.
            hint = max(self._usual_seconds, error.retry_after or 0, _SHORTEST_HINT)
            error.retry_after = min(hint, _LONGEST_HINT)
            raise
        if is_typical:
            seconds = time.monotonic() - began
            self._usual_seconds += _WEIGHT_OF_LATEST * (seconds - self._usual_seconds)

    def refuse_if_full(self, num_answers: int = 1) -> None:
        if self.is_draining:
            raise UnavailableError("service.draining", "the service is stopping; use another")
        if num_answers > max(self._max_requests, 1):  # waiting would not help
            message = f"n is {num_answers} but must be at most max_requests, {self._max_requests}"
            raise InvalidRequestError("sampling.invalid", message, "n")
        if self.in_progress >= self._max_requests:
            message = f"{self.in_progress} requests are in progress, which is max_requests"
            raise OverloadedError("overload.requests", message)
        if self.in_progress + num_answers > self._max_requests:
            message = (
                f"n is {num_answers} and {self.in_progress} requests are in progress, "
                f"but max_requests is {self._max_requests}"
            )
            raise OverloadedError("overload.requests", message)


def max_prompt_tokens(limits: Limits, context_tokens: int) -> int:
    return min(limits.max_prompt_tokens, context_tokens - 1)  # an answer takes at least one


def require_fit(num_tokens: int, max_tokens: int, qualifier: str = "") -> None:
    if num_tokens > max_tokens:
        raise LimitExceededError(
            "limit.prompt_tokens",
            f"the prompt has {qualifier}{num_tokens} tokens, but the model's context and "
            f"max_prompt_tokens allow {max_tokens}",
            "messages",
        )


def require_features(names: Iterable[str], info: info_pb2.ServiceInfo) -> None:
    if lacking := [name for name in dict.fromkeys(names) if name not in info.features]:
        message = (
            f"the request requires {', '.join(map(repr, lacking))}, which {info.software} "
            f"lacks with the engine {info.engine!r} and this model"
        )
        raise InvalidHandoffError("version.feature_unsupported", message, "required_features")


def service_info(
    settings: ServiceSettings,
    model: ModelIdentity,
    transports: list[str],
    features: Iterable[str],
    **own_limits: int,
) -> info_pb2.ServiceInfo:
    limits = asdict(settings.limits) | {
        "max_requests": settings.max_requests,
        "max_held_bytes": settings.max_held_bytes,
    }
    return info_pb2.ServiceInfo(
        major=MAJOR,
        minor=MINOR,
        features=features,
        software=f"mmhandoff {version('mmhandoff')}",
        engine=settings.engine,
        model=wire.write(model, model_pb2.ModelIdentity),
        limits=limits | own_limits,
        transports=["inline", *transports],
    )
