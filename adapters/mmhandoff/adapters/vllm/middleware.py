"""ASGI middleware that ties leases to their HTTP request, and gives a failure its status.

vLLM shows a renderer neither the request's body nor its end, but middleware sees both.

It can also run a request again, as long as no output has been sent. That makes it safe for a chat
to go early: to reach the engine before the encoder has decoded its media, which may still fail.
"""

from __future__ import annotations

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from fastapi.datastructures import Headers
from vllm.entrypoints.anthropic.api_router import translate_error_response
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.entrypoints.serve.utils.api_utils import create_json_response
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.logger import init_logger

from mmhandoff.adapters.shared.refusals import TRANSIENT, reply_to
from mmhandoff.adapters.vllm.calls import fetch_failure
from mmhandoff.adapters.vllm.serve import refuse_unfit_flags
from mmhandoff.client import AsyncEncoded
from mmhandoff.core import errors
from mmhandoff.rpc.metadata import request_id_in
from mmhandoff.rpc.offload import off_loop

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_log = init_logger("vllm.mmhandoff")  # under vLLM's name, so that its log settings apply

# The body's fields that the renderer needs and vLLM does not pass to it.
_FIELDS = ("video_pruning_rate", "n", "use_beam_search", "background", "return_prompt_text")
# Events in the streams of the chat, Anthropic and Responses APIs. An opening event has no output.
_OPENING_EVENT = re.compile(
    rb'data: .*?"delta":\{"role":"\w+","content":""\}'
    rb"|event: (message_start|response\.created|response\.in_progress)\n"
)
_ERROR_EVENT = re.compile(rb'data: \{"error"|event: error\n')

# An early chat escapes the limit on calls to an encoder, so it has a limit of its own. Beyond this
# many, the engine has enough other work that going early gains nothing.
_MOST_EARLY = 16

_early: set[Exchange] = set()  # the early chats that have sent no output yet
_holders: set[asyncio.Task[None]] = set()  # asyncio may collect a task that nothing refers to


class Exchange:
    """One HTTP request and its response. Closing it releases the leases that it was given."""

    def __init__(
        self, path: str = "", request_id: str | None = None, can_run_again: bool = False
    ) -> None:
        self.request_id = request_id
        self.only_counts = path.endswith(("/tokenize", "/count_tokens"))
        self.body: list[bytes] = []
        self.tickets: list[str] = []  # of the orders that the connector was given
        self.retry_after: float | None = None
        self._can_run_again = can_run_again
        self._fields: dict[str, Any] | None = None
        self._closed = asyncio.Event()

    async def fields(self) -> dict[str, Any]:
        if self._fields is None:
            size = sum(map(len, self.body))
            whole = await off_loop(size, lambda: json.loads(b"".join(self.body)))
            self._fields = {name: whole.get(name) for name in _FIELDS}
        return self._fields

    def goes_early(self) -> bool:
        """Whether to take a handoff before its rows are made. Call it after `fields`."""
        is_allowed, self._can_run_again = self._can_run_again, False  # only a batch's first chat
        if goes := is_allowed and not self.only_counts and len(_early) < _MOST_EARLY:
            _early.add(self)
        elif self not in _early:
            self.body.clear()
        return goes

    def settle(self) -> None:
        """Forgets the body, since the request will not be run again."""
        _early.discard(self)
        self.body.clear()

    def hold(self, encoded: AsyncEncoded) -> None:
        """Keeps `encoded`'s leases until the exchange is closed, which it may be already."""

        async def until_closed() -> None:
            async with encoded:
                await self._closed.wait()

        _holders.add(task := asyncio.create_task(until_closed()))
        task.add_done_callback(_holders.discard)

    def close(self) -> None:
        _early.discard(self)
        self._closed.set()

    def refusal(self, error: errors.MMHandoffError) -> Any:
        """`error` as one of vLLM's exceptions, which each route puts in its own API's shape."""
        if isinstance(error, errors.OverloadedError):
            self.retry_after = error.retry_after
        status, message = reply_to(error, _log)
        if status == HTTPStatus.BAD_REQUEST:
            return VLLMValidationError(message, parameter=error.field or None)
        return GracefulHTTPError(message, status)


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
        path, request_id = scope["path"], request_id_in(Headers(scope=scope))
        # A keep-alive comment begins the response, after which the request cannot be run again.
        exchange = Exchange(path, request_id, not scope["app"].state.args.sse_keep_alive_interval)
        if not await self._attempt(dict(scope), receive, send, exchange):
            return
        unread = [{"type": "http.request", "body": b"".join(exchange.body), "more_body": False}]
        exchange.body.clear()

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._attempt(scope, receive_again, send, Exchange(path, request_id))

    async def _attempt(
        self, scope: Message, receive: Receive, send: Send, exchange: Exchange
    ) -> bool:
        """Runs the request once. Returns True if nothing was sent, and it must be run again."""
        reply = _Reply(scope, receive, send, exchange)

        async def receive_and_keep() -> Message:
            message = await receive()
            exchange.body.append(message.get("body", b""))
            return message

        token = EXCHANGE.set(exchange)
        try:
            await self._app(scope, receive_and_keep, reply.send)
        except Exception:  # a stream of the Responses API raises where the others send an error
            if not await reply.begin(has_failed=True):
                raise
        finally:
            exchange.close()
            EXCHANGE.reset(token)
        return reply.runs_again


class _Reply:
    """Holds back a response's start until its first output, so an error can still replace it."""

    def __init__(self, scope: Message, receive: Receive, send: Send, exchange: Exchange) -> None:
        self._scope, self._receive, self._send, self._exchange = scope, receive, send, exchange
        self._held: list[Message] = []
        self._is_replaced = self.runs_again = False

    async def send(self, message: Message) -> None:
        body = message.get("body", b"")
        is_start = message["type"] == "http.response.start" and self._exchange.tickets
        if is_start or (self._held and message.get("more_body") and _OPENING_EVENT.match(body)):
            self._held.append(message)
        elif not await self.begin(has_failed=bool(self._held and _ERROR_EVENT.match(body))):
            await self._send_with_hint(message)

    async def begin(self, has_failed: bool) -> bool:
        """Send what is held, or else an error. Returns whether the reply is to be dropped."""
        held, self._held = self._held, []
        if not held:
            return self._is_replaced
        has_failed |= held[0]["status"] >= 500
        error = await self._cause() if has_failed else None
        is_transient = not error or isinstance(error, (*TRANSIENT, errors.OverloadedError))
        if has_failed and self._exchange in _early and is_transient:
            # The second attempt waits for its rows. That gets past a lost encoder, a file whose
            # headers misled, and a worker whose memory is held by chats still being encoded.
            _log.warning("a chat is encoded again after %s", error.rule if error else "a failure")
            self._is_replaced = self.runs_again = True
            return True
        self._exchange.settle()
        if error:
            self._is_replaced = True
            response = self._response_to(error)
            # Keep the headers that vLLM added, such as those for CORS and the request's id.
            response.raw_headers += [h for h in held[0]["headers"] if h[0][:8] != b"content-"]
            await response(self._scope, self._receive, self._send_with_hint)
        else:
            for message in held:
                await self._send_with_hint(message)
        return self._is_replaced

    async def _cause(self) -> errors.MMHandoffError | None:
        """Why a worker's fetch failed, if one did. vLLM says only "error"."""
        for ticket in self._exchange.tickets:
            with suppress(Exception):  # a dead engine, or the operator's own worker extension
                if error := await fetch_failure(self._scope["app"].state.engine_client, ticket):
                    return error
        return None

    def _response_to(self, error: errors.MMHandoffError) -> Any:
        body = create_error_response(self._exchange.refusal(error))
        if self._scope["path"].endswith("/v1/messages"):
            return translate_error_response(body)
        return create_json_response(body)

    async def _send_with_hint(self, message: Message) -> None:
        seconds = self._exchange.retry_after
        if seconds and message.get("status") == HTTPStatus.TOO_MANY_REQUESTS:
            hint = (b"retry-after", b"%d" % math.ceil(seconds))
            message = message | {"headers": [*message["headers"], hint]}
        await self._send(message)
