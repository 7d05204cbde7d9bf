"""The HTTP routes, and who may call them."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web

from mmhandoff.client import Answer, AsyncClient, Delta
from mmhandoff.core.errors import InvalidRequestError, UnauthenticatedError, UnavailableError
from mmhandoff.rpc.address import is_local
from mmhandoff.rpc.credentials import admits, valid_token
from mmhandoff.rpc.metadata import traced
from mmhandoff.server.admission import Admission
from mmhandoff.server.calls import Call, TokenClock, as_typed, current_call
from mmhandoff.server.gateway.exchange import Bodies, Exchange
from mmhandoff.server.gateway.request import read_body, read_completion
from mmhandoff.server.gateway.response import Writer
from mmhandoff.server.gateway.settings import GatewaySettings
from mmhandoff.server.host import Stop, metrics_route, serving_http
from mmhandoff.server.listening import listen_on
from mmhandoff.server.metrics import Metrics, TokenLatencies
from mmhandoff.v1 import prefill_pb2

_log = logging.getLogger("mmhandoff.server")

_INFO_SECONDS = 5.0

_Route = Callable[[Exchange], Awaitable[None]]


def try_settings(settings: GatewaySettings) -> None:
    """Find a mistake now, not after a model has taken minutes to load."""
    listen_on(settings.listen).close()
    for key in settings.api_key:
        valid_token(key, "--api-key")
    if not is_local(settings.listen) and not settings.api_key:
        _log.warning("anyone who can reach %s may call this endpoint", settings.listen)


@asynccontextmanager
async def serve(
    settings: GatewaySettings,
    connection: Mapping[str, Any],
    timeout: float | None = None,
    stop: Stop | None = None,
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives its address. `connection` is for the SDK."""
    async with AsyncClient(**connection, local_files=False) as client:
        gateway = _Gateway(settings, client, timeout)
        admission, stop = gateway.admission, stop or Stop()
        async with serving_http(gateway.routes(), settings.listen) as address:
            try:
                yield address
            finally:
                admission.is_draining = True
                await stop.drain(lambda: not admission.in_progress, settings.drain_seconds)


class _Gateway:
    def __init__(
        self, settings: GatewaySettings, client: AsyncClient, timeout: float | None
    ) -> None:
        self._settings = settings
        self._client = client
        self._timeout = timeout
        self._turns = asyncio.Semaphore(settings.max_concurrency)
        self._created = int(time.time())
        self._bodies = bodies = Bodies(settings.max_body_bytes, settings.max_total_body_bytes)
        self.admission = admission = Admission(settings.max_requests)
        self._metrics = metrics = Metrics("serve", "chat", model=settings.model_name or "")
        metrics.gauge("held_bytes", "Bodies of requests in progress.", lambda: bodies.held_bytes)
        metrics.queue_depth.labels("requests").set_function(lambda: admission.in_progress)
        self._latencies = TokenLatencies(metrics)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", partial(self._handle, "chat", self._chat)),
            web.get("/v1/models", partial(self._handle, "models", self._models)),
            web.get("/v1/models/{name:.+}", partial(self._handle, "models", self._models)),
            web.get("/health", partial(self._handle, "health", self._health)),
            metrics_route(self._metrics),
            web.route("*", "/{rest:.*}", partial(self._handle, "unknown", _no_such_route)),
        ]

    async def _handle(self, name: str, route: _Route, request: web.Request) -> web.StreamResponse:
        """Every call gets a span, a count and a log line, and a failure becomes OpenAI's error."""
        exchange = Exchange(request)
        current_call.set(call := Call(name, self._metrics))
        with traced(f"mmhandoff.serve.{name}", exchange.id, request.headers):
            try:
                if name != "health":
                    self._require_key(request)
                await route(exchange)
            except asyncio.CancelledError:
                call.code = "CANCELLED"
                raise
            except Exception as raised:
                call.fail(error := as_typed(raised))
                await exchange.refuse(error)
            finally:
                call.end()
        return exchange.response

    def _require_key(self, request: web.Request) -> None:
        if not admits(request.headers.get("Authorization", ""), self._settings.api_key):
            raise UnauthenticatedError("auth.api_key", "the API key is missing or wrong")

    async def _chat(self, exchange: Exchange) -> None:
        call = current_call.get()
        call.facts["other_requests"] = self.admission.in_progress
        with self.admission.admit():
            call.watch.begin("body")
            async with self._bodies.receive(exchange) as data:
                call.watch.begin("parse")
                sent = await asyncio.to_thread(read_body, data)
                data.clear()
                await self._answer(sent, exchange, call)
        call.watch.stop()
        self._metrics.observe(call.watch.timings_ms)

    async def _answer(self, sent: Mapping[str, Any], exchange: Exchange, call: Call) -> None:
        prefill, model = await self._model(sent.get("model"))
        asked = await asyncio.to_thread(read_completion, sent, prefill)
        writer, clock = Writer(asked, model, exchange.id), TokenClock(call, self._latencies)
        call.watch.begin("queue")
        async with self._turns, self._client.chat(asked.body, timeout=self._timeout) as deltas:
            call.watch.begin("services")
            try:  # until the first delta, a failure can still set the status
                delta: Delta | None = await anext(deltas)
            except InvalidRequestError as error:
                if asked.forces_calls and error.field.startswith(
                    ("response_format", "json_schema")
                ):
                    raise InvalidRequestError(error.rule, error.message, "tools") from None
                raise
            call.watch.begin("stream")
            while delta is not None:
                clock.tick(delta.index, len(delta.token_ids))
                if asked.stream:
                    await exchange.send(*writer.chunks(delta))
                delta = await anext(deltas, None)
            call.facts |= _facts_of(answer := await deltas.result())
            if asked.stream:
                await exchange.send(*writer.last_chunks(answer), "[DONE]")
            else:
                exchange.reply(writer.whole(answer))

    async def _models(self, exchange: Exchange) -> None:
        named = exchange.request.match_info.get("name")
        prefill, model = await self._model(named)
        card = {
            "id": model,
            "object": "model",
            "created": self._created,
            "owned_by": "mmhandoff",
            "max_model_len": prefill.info.limits["max_prompt_tokens"] + 1,
        }
        exchange.reply(card if named else {"object": "list", "data": [card]})

    async def _model(self, named: object) -> tuple[prefill_pb2.PrefillServiceInfoResponse, str]:
        """Asked for each time, since the service may have been replaced."""
        prefill = await self._client.prefill_info(timeout=self._timeout)
        served = self._settings.model_name or prefill.info.model.name
        if named and named != served:
            message = f"the model {named!r:.200} is not served here; {served!r} is"
            raise InvalidRequestError("request.unknown_model", message, "model")
        return prefill, served

    async def _health(self, exchange: Exchange) -> None:
        if self.admission.is_draining:
            raise UnavailableError("service.draining", "the endpoint is stopping; use another")
        await self._client.encoder_info(timeout=_INFO_SECONDS)
        await self._client.prefill_info(timeout=_INFO_SECONDS)
        exchange.reply({"status": "ok"})


def _facts_of(answer: Answer) -> dict[str, float | str]:
    """What the services say of a request, so that its line here can be read without theirs."""
    return {
        "items": len(answer.handoff.items),
        "prompt_tokens": answer.usage.prompt_tokens,
        "cached_tokens": answer.usage.cached_tokens,
        "fetched_bytes": answer.usage.fetched_bytes,
        **answer.timings,
    }


async def _no_such_route(exchange: Exchange) -> None:
    asked = f"{exchange.request.method} {exchange.request.path[:200]}"
    message = f"{asked} is not served here; POST /v1/chat/completions is"
    raise InvalidRequestError("request.unknown_route", message)
