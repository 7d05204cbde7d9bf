"""The encode worker: chats in, offers out. It owns the leases."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from mmhandoff.adapters.dynamo import hop
from mmhandoff.adapters.dynamo.request import Preprocessed, read_request
from mmhandoff.client import AsyncClient, AsyncEncoded
from mmhandoff.core.errors import MMHandoffError

# Nothing tells an encoder that the front end has dropped a request after the hop.
_CLAIM_SECONDS = 10.0


class EncodeWorker:
    def __init__(self, client: AsyncClient, worker_id: int) -> None:
        self._client = client
        self._id = worker_id
        # By ticket. Each gets its claim's context.
        self._offers: dict[str, asyncio.Future[Any]] = {}
        self._keepers: set[asyncio.Task[None]] = set()

    async def encode(self, request: Preprocessed, context: Any) -> AsyncIterator[dict[str, Any]]:
        try:
            body = read_request(request)
            work = self._client.encode(body, early=True, request_id=hop.request_id(context))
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

    async def _keep(self, encoded: AsyncEncoded, ticket: str, claim: asyncio.Future[Any]) -> None:
        async with encoded:
            await asyncio.wait([claim], timeout=_CLAIM_SECONDS)
            if claim.done():
                await claim.result().async_killed_or_stopped()
            else:
                del self._offers[ticket]
