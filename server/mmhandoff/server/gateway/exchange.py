"""One HTTP exchange: a body that is read under a budget, and an answer or an error in return."""

from __future__ import annotations

import asyncio
import json
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from mmhandoff.core.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    LimitExceededError,
    MMHandoffError,
    OverloadedError,
)
from mmhandoff.rpc.metadata import REQUEST_ID, request_id_in
from mmhandoff.server.calls import current_call
from mmhandoff.server.gateway.response import error_body, status_of

_IDLE_SECONDS = 60.0  # for a caller that stops sending, or stops reading
_SLOWEST_UPLOAD = 10_000  # bytes a second, so that a trickle cannot keep its place for ever
_STREAMED = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # nginx would otherwise hold the events back
}


class Exchange:
    def __init__(self, request: web.Request) -> None:
        self.request = request
        self._began = time.monotonic()
        self.id = request_id_in(request.headers) or secrets.token_hex(12)
        self.response: web.StreamResponse = web.StreamResponse(
            headers={**_STREAMED, REQUEST_ID: self.id}
        )

    def reply(self, body: object, status: int = 200) -> None:
        self.response = web.json_response(body, status=status, headers={REQUEST_ID: self.id})

    async def send(self, *events: object) -> None:
        """Server-sent events. The first takes the status with it."""
        texts = (each if isinstance(each, str) else json.dumps(each) for each in events)
        data = "".join(f"data: {text}\n\n" for text in texts).encode()
        try:
            await self.response.prepare(self.request)
            await asyncio.wait_for(self.response.write(data), _IDLE_SECONDS)
        except asyncio.TimeoutError:
            if self.request.transport:
                self.request.transport.abort()
            raise asyncio.CancelledError from None
        except ConnectionError:  # the caller has gone, and the cancellation is not yet here
            raise asyncio.CancelledError from None

    async def refuse(self, error: MMHandoffError) -> None:
        if self.response.prepared:
            await self.send(error_body(error))
            return
        self.reply(error_body(error), status_of(error))
        if isinstance(error, OverloadedError) and error.retry_after:
            self.response.headers["Retry-After"] = str(math.ceil(error.retry_after))

    async def read(self, num_received: int) -> bytes:
        """The next bytes of the body, or none at its end."""
        credit = num_received / _SLOWEST_UPLOAD - (time.monotonic() - self._began)
        try:
            seconds = _IDLE_SECONDS + min(0, credit)
            return await asyncio.wait_for(self.request.content.readany(), seconds)
        except asyncio.TimeoutError:
            message = f"the body stalled after {num_received} bytes"
            raise DeadlineExceededError("request.upload_stalled", message) from None
        except ConnectionError:
            raise asyncio.CancelledError from None
        except (web.RequestPayloadError, HttpProcessingError) as error:
            message = f"the body cannot be read: {' '.join(str(error).split())}"
            raise InvalidRequestError("request.invalid", message) from None


class Bodies:
    """Bytes count as they come, so that a caller who only announces a body takes no room."""

    def __init__(self, max_each: int, max_together: int) -> None:
        self.held_bytes = 0
        self._max_each = min(max_each, max_together)
        self._max_together = max_together

    @asynccontextmanager
    async def receive(self, exchange: Exchange) -> AsyncIterator[bytearray]:
        """The body counts until the block ends, since its media is kept in one form or another."""
        announced = exchange.request.content_length or 0
        self._require_room(announced, announced)
        body, size = bytearray(), 0
        try:
            while data := await exchange.read(size):
                self._require_room(size + len(data), len(data))
                body += data
                size += len(data)
                self.held_bytes += len(data)
            yield body
        finally:
            self.held_bytes -= size
            current_call.get().facts["body_bytes"] = size

    def _require_room(self, size: int, more: int) -> None:
        if size > self._max_each:
            message = f"the body has at least {size} bytes, but the limit is {self._max_each}"
            raise LimitExceededError("limit.body_bytes", message)
        if self.held_bytes + more > self._max_together:
            message = f"requests in progress hold {self.held_bytes} of {self._max_together} bytes"
            raise OverloadedError("overload.held_bytes", message)
