"""Runs a service on its ports, and drains it when it is told to stop."""

from __future__ import annotations

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from functools import partial
from typing import Protocol

import grpc
from aiohttp import web
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from mmhandoff.rpc.address import join_address
from mmhandoff.rpc.credentials import read_tokens
from mmhandoff.server.admission import Admission
from mmhandoff.server.handler import Handler, OpenHandler, observed
from mmhandoff.server.listening import listen_on
from mmhandoff.server.metrics import Metrics
from mmhandoff.server.settings import ServiceSettings

_log = logging.getLogger("mmhandoff.server")

_POLL_SECONDS = 0.02
_BACKLOG = 2048  # a load tester opens all of its connections at once
_GRACE_SECONDS = 1.0  # for last messages to leave, once the work is done


class _Service(Protocol):
    """It also has a method for each RPC of its descriptor."""

    descriptor: ServiceDescriptor
    listens_while_draining: bool
    admission: Admission
    metrics: Metrics

    def is_idle(self) -> bool: ...


class Stop:
    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self.has_failed = False
        self._is_urgent = False

    def on_signals(self) -> None:
        """The first signal begins a drain, and a second ends it."""

        def signalled() -> None:
            self._is_urgent = self.asked.is_set()
            self.asked.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signalled)

    def fail(self) -> None:
        self.has_failed = True
        self.asked.set()

    async def drain(self, is_idle: Callable[[], bool], seconds: float) -> None:
        if is_idle() or not seconds:
            return
        _log.info("draining for up to %g s; a second signal stops at once", seconds)
        give_up = time.monotonic() + seconds
        while not is_idle():
            if self._is_urgent or time.monotonic() >= give_up:
                _log.warning("stopping with work unfinished")
                return
            await asyncio.sleep(_POLL_SECONDS)


def run(
    service: Callable[[Stop], AbstractAsyncContextManager[str]], on_ready: Callable[[str], object]
) -> int:
    """Serves until a signal or a failure, and returns the exit status."""

    async def until_stopped() -> int:
        stop = Stop()
        stop.on_signals()
        async with service(stop) as address:
            on_ready(address)
            await stop.asked.wait()
            _log.info("stopping")
        return int(stop.has_failed)

    # `asyncio.run` would wait without limit for a task whose thread is in a hung model.
    with closing(asyncio.new_event_loop()) as loop:
        try:
            return loop.run_until_complete(until_stopped())
        finally:
            if left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(left, timeout=_GRACE_SECONDS))


@asynccontextmanager
async def serving(
    server: grpc.aio.Server, service: _Service, settings: ServiceSettings, stop: Stop
) -> AsyncIterator[None]:
    admission, metrics, descriptor = service.admission, service.metrics, service.descriptor
    metrics.queue_depth.labels("requests").set_function(lambda: admission.in_progress)
    tokens = read_tokens(settings.token_file)
    observe = partial(observed, metrics=metrics, on_death=stop.fail)
    status = health.aio.HealthServicer()
    await status.set(descriptor.full_name, health_pb2.HealthCheckResponse.SERVING)
    server.add_generic_rpc_handlers([Handler(descriptor, service, tokens, observe)])
    server.add_generic_rpc_handlers([OpenHandler(descriptor.full_name, status, tokens)])

    async with AsyncExitStack() as stack:
        await server.start()
        stack.push_async_callback(server.stop, _GRACE_SECONDS)
        if settings.metrics_listen:
            page = _status_page(settings.metrics_listen, metrics, lambda: not admission.is_draining)
            await stack.enter_async_context(page)
        try:
            yield
        finally:
            admission.is_draining = True
            await status.enter_graceful_shutdown()
            if not service.listens_while_draining:
                closing = asyncio.create_task(server.stop(settings.drain_seconds + _GRACE_SECONDS))
                stack.callback(closing.cancel)
            await stop.drain(service.is_idle, settings.drain_seconds)


@asynccontextmanager
async def _status_page(
    address: str, metrics: Metrics, is_ready: Callable[[], bool]
) -> AsyncIterator[None]:
    async def ready(_: web.Request) -> web.Response:
        if is_ready():
            return web.Response(text="ready\n")
        return web.Response(text="draining\n", status=503)

    async with serving_http([metrics_route(metrics), web.get("/ready", ready)], address) as bound:
        _log.info("metrics on %s", bound)
        yield


def metrics_route(metrics: Metrics) -> web.RouteDef:
    async def scrape(_: web.Request) -> web.Response:
        body = generate_latest(metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    return web.get("/metrics", scrape)


@asynccontextmanager
async def serving_http(routes: Iterable[web.RouteDef], address: str) -> AsyncIterator[str]:
    """A route is cancelled when its caller disconnects."""
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=_silent(),
        shutdown_timeout=1,
        handler_cancellation=True,
    )
    await runner.setup()
    try:
        listener = listen_on(address)
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield join_address(*listener.getsockname()[:2])
    finally:
        await runner.cleanup()


def _silent() -> logging.Logger:
    """aiohttp would log the bytes of whatever is sent to this port by mistake."""
    log = logging.getLogger("mmhandoff.server.http")
    log.disabled = True
    return log
