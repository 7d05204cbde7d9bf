"""Sampling failures, in the same words on every engine."""

from __future__ import annotations

import math

from mmhandoff.core.errors import InternalError, InvalidRequestError


def bad_schema(engine: str, cause: object) -> InvalidRequestError:
    message = f"{engine} cannot enforce the JSON schema: {' '.join(str(cause).split()):.300}"
    return InvalidRequestError("sampling.invalid", message, "response_format")


def require_finite(logprob: float) -> None:
    if not math.isfinite(logprob):
        message = "the model's logits are NaN or infinite; is its dtype too narrow?"
        raise InternalError("engine.not_finite", message)
