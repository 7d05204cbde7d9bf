"""One request to an engine."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from mmhandoff.adapters.sglang.target import Target
from mmhandoff.core import errors
from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import Limits

_DEFAULT_NEW_TOKENS = 128  # SGLang's


def render(
    handoff: Handoff,
    target: Target,
    sampling_params: Mapping[str, Any],
    *,
    compatible_digests: Collection[str] = (),
    limits: Limits | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check a handoff, and return the prompt and the sampling parameters to give the engine.

    Leased rows are confirmed and fetched each time that the prompt is submitted.
    """
    from mmhandoff.adapters.sglang.inputs import Deferred, fetch_output, prompt_of

    checked = check(
        handoff, model=target.model, compatible_digests=compatible_digests, limits=limits
    )
    params = within_positions(checked, target, sampling_params)
    return prompt_of(checked, Deferred(lambda _: fetch_output(checked, target))), params


def within_positions(
    checked: CheckedHandoff, target: Target, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Caps `max_new_tokens`, so that the answer ends before the mRoPE positions run out."""
    from mmhandoff.adapters.sglang.inputs import longest_answer

    params, most = dict(given), longest_answer(checked, target)
    if most is None:
        return params
    asked = params.get("max_new_tokens", _DEFAULT_NEW_TOKENS)
    params["max_new_tokens"] = most if asked is None else min(asked, most)
    params["min_new_tokens"] = min(params.get("min_new_tokens") or 0, most)
    return params


async def generate(
    llm: Any,
    target: Target,
    prompt: Mapping[str, Any],
    sampling_params: Mapping[str, Any],
    request_id: str,
    **options: Any,
) -> AsyncGenerator[dict[str, Any], None]:
    """The stream of `llm.async_generate`, but a failure is an `MMHandoffError` that says why.

    Closing it aborts the request.
    """
    stream = await llm.async_generate(
        **prompt, sampling_params=dict(sampling_params), rid=request_id, stream=True, **options
    )
    try:
        async with aclosing(stream):
            async for output in stream:
                reason = output["meta_info"]["finish_reason"]
                if reason and reason["type"] == "abort":
                    raise _cause(reason)
                yield output
    except errors.MMHandoffError:
        raise
    except ValueError as error:
        raise errors.InvalidRequestError("engine.refused", f"SGLang: {error}") from None


def _cause(reason: Mapping[str, Any]) -> errors.MMHandoffError:
    message = f"SGLang: {' '.join(reason['message'].split()):.400}"
    if reason["status_code"] == HTTPStatus.BAD_REQUEST:
        return errors.InvalidRequestError("engine.refused", message)
    if reason["status_code"] in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
        return errors.OverloadedError("overload.requests", message)
    return errors.InternalError("engine.request_failed", message)
