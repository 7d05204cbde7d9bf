"""What the two workers say to each other. The hop is the front end's call to an encode worker.

    front end ──encode──▶ encode worker      gives an `encoder_result`: an offer, or an error
    front end ─generate─▶ generate worker    with that result, or with none if the hop failed
    generate worker ─hold─▶ encode worker    claims the offer; the leases last as long as this call

Only an offer that the encode worker made for that very request can be claimed, and only once.
"""

from __future__ import annotations

import asyncio
import json
import secrets
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

from blake3 import blake3

from mmhandoff.core import errors
from mmhandoff.core.envelope import to_json
from mmhandoff.core.errors import CallCancelledError, MMHandoffError
from mmhandoff.core.handoff import Handoff
from mmhandoff.rpc.metadata import REQUEST_ID_FORM

T = TypeVar("T")
Result = Mapping[str, Any]

# In a request to an encode worker: offer a handoff only once its rows are made.
NOT_EARLY = "mmhandoff_not_early"


def offer(worker_id: int, handoff: Handoff) -> Result:
    # As text, since a JSON number need not keep 64 bits.
    return {"worker": str(worker_id), "nonce": secrets.token_hex(16), "envelope": to_json(handoff)}


def refusal(worker_id: int, error: MMHandoffError) -> Result:
    described = {"code": error.code, "rule": error.rule, "message": error.message}
    return {"worker": str(worker_id), "error": described}


def raise_refusal(result: Result) -> None:
    if error := result.get("error"):
        raise errors.kind_of(error["code"])(error["rule"], error["message"])


def ticket(context: Any, result: Result) -> str:
    """Names an offer. Both workers compute it, so an offer that was edited cannot be claimed."""
    return blake3(json.dumps([context.id(), result], sort_keys=True).encode()).hexdigest()


def request_id(context: Any) -> str | None:
    """Dynamo's id of a request, if the services' logs can carry it."""
    return context.id() if REQUEST_ID_FORM.fullmatch(context.id()) else None


async def unless_stopped(context: Any, work: Coroutine[Any, Any, T]) -> T:
    """Do `work`, but cancel it if Dynamo says that the caller has gone."""
    task, stopped = asyncio.create_task(work), context.async_killed_or_stopped()
    try:
        if not context.is_stopped():
            await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopped.cancel()
        task.cancel()
        await asyncio.wait([task])
    if task.cancelled():
        raise CallCancelledError("rpc.cancelled", "the caller has gone")
    return task.result()
