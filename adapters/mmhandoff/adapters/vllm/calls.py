"""One request to an engine."""

from __future__ import annotations

import uuid
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any

from mmhandoff.adapters.models.placement import positions_through_next
from mmhandoff.adapters.vllm.target import Target
from mmhandoff.core import errors
from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.envelope import to_json
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import Limits

PARAMS_KEY = "mmhandoff"  # in vLLM's `ec_transfer_params`


def render(
    handoff: Handoff,
    target: Target,
    sampling_params: Any,
    *,
    compatible_digests: Collection[str] = (),
    limits: Limits | None = None,
) -> tuple[Any, Any]:
    """Check a handoff, and return the prompt and the sampling parameters to give the engine."""
    checked = check(
        handoff, model=target.model, compatible_digests=compatible_digests, limits=limits
    )
    return render_checked(checked, target, sampling_params)


def render_checked(checked: CheckedHandoff, target: Target, params: Any) -> tuple[Any, Any]:
    from mmhandoff.adapters.vllm.inputs import engine_input

    handoff, params = checked.handoff, within_positions(checked, target, params)
    if not handoff.leases:
        rows = [item.rows.array() for item in handoff.items]
        return engine_input(checked, target, rows, params.max_tokens), params
    if not target.has_connector:
        raise errors.InvalidRequestError(
            "engine.connector_needed",
            "the rows are under a lease and this engine has no connector to fetch them; start it "
            "with engine_args(), or call the client's fetch() first",
        )
    params = params.clone()
    order = {"ticket": uuid.uuid4().hex, "handoff": to_json(handoff)}
    params.extra_args = {**(params.extra_args or {}), "ec_transfer_params": {PARAMS_KEY: order}}
    return engine_input(checked, target, None, params.max_tokens), params


def within_positions(checked: CheckedHandoff, target: Target, params: Any) -> Any:
    """Caps `max_tokens`, so that the answer ends before the mRoPE positions run out."""
    if not checked.handoff.mrope:
        return params
    most = target.rotary_table.longest_answer(positions_through_next(checked))
    if most and (params.max_tokens or most + 1) > most:
        params = params.clone()
        params.max_tokens, params.min_tokens = most, min(params.min_tokens, most)
    return params


async def generate(
    llm: Any, target: Target, prompt: Any, sampling_params: Any, request_id: str, **options: Any
) -> AsyncGenerator[Any, None]:
    """`llm.generate`, but a failure is an `MMHandoffError` that says why. Closing it aborts."""
    from vllm.exceptions import GenerationError, GracefulHTTPError, VLLMClientError
    from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

    try:
        async with aclosing(llm.generate(prompt, sampling_params, request_id, **options)) as stream:
            try:
                async for output in stream:
                    if any(each.finish_reason == "error" for each in output.outputs):
                        break
                    yield output
                else:
                    return
            except GenerationError:
                pass
        raise await _cause(llm, target, sampling_params)
    except EngineDeadError:
        raise errors.UnavailableError("engine.dead", "vLLM has stopped; see its log") from None
    except EngineGenerateError as error:
        raise errors.InternalError("engine.request_failed", f"vLLM: {error.__cause__!r}") from error
    except GracefulHTTPError as error:
        raise errors.OverloadedError("overload.requests", f"vLLM: {error}") from None
    except VLLMClientError as error:
        raise errors.InvalidRequestError("engine.refused", f"vLLM: {error}") from None


async def fetch_costs(llm: Any, target: Target, params: Any) -> list[Any]:
    """The cost of the request's fetch, from each worker that can be asked."""
    ticket = _ticket(target, params)
    return await _answers(llm, "mmhandoff_cost", ticket) if ticket else []


async def fetch_failure(llm: Any, ticket: str) -> errors.MMHandoffError | None:
    if not (found := await _answers(llm, "mmhandoff_failure", ticket)):
        return None
    kind, *details = found[0]
    error: errors.MMHandoffError = getattr(errors, kind)(*details)
    return error


def _ticket(target: Target, params: Any) -> str | None:
    """None if there is no fetch, or no way to ask about it."""
    order = ((params.extra_args or {}).get("ec_transfer_params") or {}).get(PARAMS_KEY)
    return order["ticket"] if order and target.has_worker_extension else None


async def _answers(llm: Any, method: str, ticket: str) -> list[Any]:
    return list(filter(None, await llm.collective_rpc(method, args=(ticket,))))


async def _cause(llm: Any, target: Target, params: Any) -> errors.MMHandoffError:
    """Asks the workers why a request failed, since vLLM says only that it did."""
    if (ticket := _ticket(target, params)) and (error := await fetch_failure(llm, ticket)):
        return error
    return errors.InternalError("engine.request_failed", "vLLM failed the request; see its log")
