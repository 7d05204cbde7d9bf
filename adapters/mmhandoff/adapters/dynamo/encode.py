"""The encode worker: chats in, offers out. It owns the leases."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any

from mmhandoff.adapters.dynamo import hop
from mmhandoff.adapters.dynamo.request import Preprocessed, read_request
from mmhandoff.client import AsyncClient, AsyncEncoded
from mmhandoff.core.errors import MMHandoffError

# An offer lapses after this long, since nothing says that the front end has dropped its request.
_CLAIM_SECONDS = 10.0
# Release 0.1.0 ignored every template argument but these. So any other is dropped, and not refused,
# if the model's template does not read it.
_NEVER_IGNORED = {"enable_thinking", "thinking", "reasoning_effort", "add_vision_id", "documents"}
_SHORTEST = [{"role": "user", "content": "?"}]

_log = logging.getLogger("mmhandoff.dynamo")


class EncodeWorker:
    def __init__(self, client: AsyncClient, worker_id: int) -> None:
        self._client = client
        self._id = worker_id
        # By ticket. Each future is given the context of the call that claims the offer.
        self._offers: dict[str, asyncio.Future[Any]] = {}
        self._keepers: set[asyncio.Task[None]] = set()

    async def encode(self, request: Preprocessed, context: Any) -> AsyncIterator[dict[str, Any]]:
        try:
            # A generate worker of 0.1.0 does not say why it asks again, and gives up after a few
            # tries. So a request that already has a result waits for its rows too.
            early = not (request.get(hop.NOT_EARLY) or request.get("encoder_result"))
            work = self._encode(read_request(request), early, hop.request_id(context))
            encoded = await hop.unless_stopped(context, work)
        except MMHandoffError as error:
            # If this raised, the front end would log the error and go on without a result.
            result = hop.refusal(self._id, error)
        else:
            result = hop.offer(self._id, encoded.handoff)
            ticket = hop.ticket(context, result)
            self._offers[ticket] = asyncio.get_running_loop().create_future()
            keeper = asyncio.create_task(self._keep(encoded, ticket, self._offers[ticket]))
            self._keepers.add(keeper)
            keeper.add_done_callback(self._keepers.discard)
        yield {"token_ids": [], "finish_reason": "stop", "encoder_result": result}

    async def hold(
        self, request: Mapping[str, str], context: Any
    ) -> AsyncIterator[dict[str, bool]]:
        if claim := self._offers.pop(request["ticket"], None):
            claim.set_result(context)
        yield {"held": claim is not None}
        if claim:
            await context.async_killed_or_stopped()

    async def drain(self) -> None:
        """Wait until every lease has been released."""
        while self._keepers:
            await asyncio.wait(self._keepers)

    async def _encode(
        self, body: dict[str, Any], early: bool, request_id: str | None
    ) -> AsyncEncoded:
        arguments = body.get("chat_template_kwargs", {})
        for name in arguments.keys() - _NEVER_IGNORED:
            trial = {"messages": _SHORTEST, "chat_template_kwargs": {name: arguments[name]}}
            try:
                await self._client.encode(trial, request_id=request_id)
            except MMHandoffError as error:  # any other error will recur on the real request
                if error.rule in ("request.unsupported", "version.feature_unsupported"):
                    _log.warning("request %s has a template argument that is not read", request_id)
                    del arguments[name]
        return await self._client.encode(body, early=early, request_id=request_id)

    async def _keep(self, encoded: AsyncEncoded, ticket: str, claim: asyncio.Future[Any]) -> None:
        async with encoded:
            await asyncio.wait([claim], timeout=_CLAIM_SECONDS)
            if claim.done():
                await claim.result().async_killed_or_stopped()
            else:
                del self._offers[ticket]
