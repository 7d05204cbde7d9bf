"""Ties leases to the HTTP request that they serve, and gives a failure its status.

vLLM shows a renderer neither the request's body nor its end. This middleware sees both.
"""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.anthropic.api_router import translate_error_response
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.utils.api_utils import create_json_response
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.logger import init_logger

from mmhandoff.adapters.vllm.calls import fetch_failure
from mmhandoff.adapters.vllm.serve import refuse_unfit_flags
from mmhandoff.client import AsyncEncoded
from mmhandoff.core import errors

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_log = init_logger("vllm.mmhandoff")  # under vLLM's name, so that its log settings apply

# What is not in the renderer's arguments, but is needed from the body.
_FIELDS = ("video_pruning_rate", "n", "use_beam_search", "background", "return_prompt_text")
_ERROR_EVENTS = (b'data: {"error"', b"event: error")
_CALLERS_FAULT = (errors.InvalidRequestError, errors.LimitExceededError, errors.NotAllowedError)
_PASSING = (errors.UnavailableError, errors.LeaseLostError, errors.CorruptDataError)

_holders: set[asyncio.Task[None]] = set()  # a task that nobody holds may be collected


class Exchange:
    """One HTTP request and its response. Closing it releases the leases that it was given."""

    def __init__(self) -> None:
        self.body: list[bytes] = []
        self.tickets: list[str] = []  # of the orders that the connector was given
        self.retry_after: float | None = None
        self._fields: dict[str, Any] | None = None
        self._closed = asyncio.Event()

    async def fields(self) -> dict[str, Any]:
        if self._fields is None:
            whole = await asyncio.to_thread(lambda: json.loads(b"".join(self.body)))
            self._fields = {name: whole.get(name) for name in _FIELDS}
            self.body.clear()
        return self._fields

    def hold(self, encoded: AsyncEncoded) -> None:
        """Renew its leases until this is closed, which it may be already."""

        async def until_closed() -> None:
            async with encoded:
                await self._closed.wait()

        _holders.add(task := asyncio.create_task(until_closed()))
        task.add_done_callback(_holders.discard)

    def close(self) -> None:
        self._closed.set()

    def refusal(self, error: errors.MMHandoffError) -> Any:
        """As an exception of vLLM's own, which each route puts in its API's shape."""
        if isinstance(error, errors.OverloadedError):
            self.retry_after = error.retry_after
            return GracefulHTTPError(str(error), HTTPStatus.TOO_MANY_REQUESTS)
        if isinstance(error, _CALLERS_FAULT) and not error.rule.startswith(("lease.", "setting.")):
            return VLLMValidationError(str(error), parameter=error.field or None)
        _log.error("%s", error)  # it may name addresses, which are not the caller's business
        if isinstance(error, _PASSING):
            message = f"{error.rule}: the media encoder is not available; try again"
            return GracefulHTTPError(message, HTTPStatus.SERVICE_UNAVAILABLE)
        message = f"{error.rule}: the media could not be handed off; see the server's log"
        return GracefulHTTPError(message, HTTPStatus.INTERNAL_SERVER_ERROR)


EXCHANGE: ContextVar[Exchange | None] = ContextVar("mmhandoff_exchange", default=None)


class HandoffMiddleware:
    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            return await self._exchange(scope, receive, send)
        if scope["type"] == "lifespan":
            try:
                refuse_unfit_flags(scope["app"].state.args)
            except errors.MMHandoffError as error:  # uvicorn would start in spite of an exception
                return await send({"type": "lifespan.startup.failed", "message": str(error)})
        return await self._app(scope, receive, send)

    async def _exchange(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange()
        start: Message | None = None
        is_replaced = False

        async def receive_and_keep() -> Message:
            message = await receive()
            exchange.body.append(message.get("body", b""))
            return message

        async def send_with_hint(message: Message) -> None:
            if message.get("status") == HTTPStatus.TOO_MANY_REQUESTS and exchange.retry_after:
                hint = (b"retry-after", b"%d" % math.ceil(exchange.retry_after))
                message = message | {"headers": [*message["headers"], hint]}
            await send(message)

        async def send_or_replace(message: Message) -> None:
            """A stream's status waits for its first event, which may be that a fetch failed."""
            nonlocal start, is_replaced
            if message["type"] == "http.response.start" and exchange.tickets:
                start = message
                return
            if start:
                head, start = start, None
                has_failed = head["status"] >= 500 or message["body"].startswith(_ERROR_EVENTS)
                if has_failed and (response := await _explained(scope, exchange)):
                    is_replaced = True
                    # CORS and the request's id were added further in.
                    kept = [pair for pair in head["headers"] if not pair[0].startswith(b"content-")]
                    response.raw_headers += kept
                    await response(scope, receive, send_with_hint)
                else:
                    await send(head)
            if not is_replaced:
                await send_with_hint(message)

        token = EXCHANGE.set(exchange)
        try:
            await self._app(scope, receive_and_keep, send_or_replace)
        finally:
            exchange.close()
            EXCHANGE.reset(token)


async def _explained(scope: Message, exchange: Exchange) -> Any:
    """A response that says why a worker's fetch failed, if one did. vLLM says only "error"."""
    for ticket in exchange.tickets:
        error = None
        with suppress(Exception):  # a dead engine, or the operator's own worker extension
            error = await fetch_failure(scope["app"].state.engine_client, ticket)
        if error:
            body = create_error_response(exchange.refusal(error))
            is_anthropic = scope["path"].endswith("/v1/messages")
            return translate_error_response(body) if is_anthropic else create_json_response(body)
    return None
