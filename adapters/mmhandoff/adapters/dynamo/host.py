"""A worker's life: wait for its sidecar, join Dynamo, follow the sidecar's health, and leave.

The sidecar is the encoder or prefill service that the worker calls.
"""

from __future__ import annotations

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from blake3 import blake3
from dynamo._core import get_reasoning_parser_names, get_tool_parser_names
from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime

from mmhandoff.adapters.dynamo.encode import EncodeWorker
from mmhandoff.adapters.dynamo.generate import Encoders, GenerateWorker
from mmhandoff.adapters.dynamo.prompt import CARD, TEMPLATE
from mmhandoff.client import AsyncClient
from mmhandoff.core.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    MMHandoffError,
    UnavailableError,
)

_log = logging.getLogger("mmhandoff.dynamo")

# Left alone, Dynamo listens on a routable address, or on all of them.
_HOST_VARIABLES = (
    "DYN_TCP_RPC_HOST",
    "DYN_TCP_RESPONSE_STREAM_HOST",
    "DYN_EVENT_PLANE_HOST",
    "DYN_SYSTEM_HOST",
)
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_POLL_SECONDS = 1.0
_POLL_TIMEOUT = 5.0
_NOTICE_SECONDS = 2.0  # for front ends to learn that a worker is leaving

Info = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Placement:
    model_name: str | None  # None: the sidecar's
    namespace: str
    host: str

    def __post_init__(self) -> None:
        with suppress(ValueError):
            if not ip_address(self.host).is_unspecified:
                return
        message = f"--host {self.host!r} is not an IP address to which peers can connect"
        raise InvalidRequestError("setting.invalid", message)


@dataclass(frozen=True)
class Parsers:
    """The names of Dynamo's own parsers, which run in the front end."""

    tool_call: str | None
    reasoning: str | None

    def __post_init__(self) -> None:
        for flag, name, known in (
            ("--dyn-tool-call-parser", self.tool_call, get_tool_parser_names()),
            ("--dyn-reasoning-parser", self.reasoning, get_reasoning_parser_names()),
        ):
            if name is not None and name not in known:
                message = f"{flag} {name!r} is not one of {', '.join(sorted(known))}"
                raise InvalidRequestError("setting.invalid", message)


async def serve_encode(client: AsyncClient, placement: Placement) -> None:
    async with client:
        node = await _join(client.encoder_info, placement)
        endpoint = node.endpoint("encode", "encode")
        worker = EncodeWorker(client, endpoint.connection_id())
        roles = WorkerType.Encode, WorkerType.Aggregated
        await node.register(endpoint, ModelType.Empty, *roles, ModelRuntimeConfig())
        holding = node.endpoint("encode", "hold").serve_endpoint(worker.hold)
        await node.serve(endpoint, worker.encode, holding, drain=worker.drain)


async def serve_generate(client: AsyncClient, placement: Placement, parsers: Parsers) -> None:
    async with client:
        node = await _join(client.prefill_info, placement)
        # The front end holds all of an endpoint's workers to the first one's card. So workers whose
        # cards differ, as in a rolling upgrade, get different endpoints and serve side by side.
        card = f"{TEMPLATE.read_text()} {parsers.tool_call} {parsers.reasoning}"
        endpoint = node.endpoint(f"generate-{_digest(card)}", "generate")
        peers = [await node.endpoint("encode", name).client() for name in ("encode", "hold")]
        config = ModelRuntimeConfig()
        config.tool_call_parser, config.reasoning_parser = parsers.tool_call, parsers.reasoning
        roles = WorkerType.Aggregated, WorkerType.Encode
        await node.register(endpoint, ModelType.Chat, *roles, config, str(TEMPLATE))
        worker = GenerateWorker(client, Encoders(*peers), parsers.reasoning is not None)
        await node.serve(endpoint, worker.generate)


def _digest(text: str) -> str:
    return blake3(text.encode()).hexdigest(6)


async def _join(info: Info, placement: Placement) -> _Node:
    has_told = False
    while True:
        try:
            own_name = (await info(timeout=_POLL_TIMEOUT)).info.model.name
            break
        except (UnavailableError, DeadlineExceededError) as error:
            if not has_told:
                _log.info("waiting for the sidecar: %s", error)
            has_told = True
            await asyncio.sleep(_POLL_SECONDS)

    # The system port serves the card, so that the front end need not share this machine's files.
    defaults = dict.fromkeys(_HOST_VARIABLES, placement.host) | {"DYN_SYSTEM_PORT": "0"}
    for name, value in defaults.items():
        os.environ[name] = os.environ.get(name) or value
    discovery = os.environ.get("DYN_DISCOVERY_BACKEND", "etcd")
    plane = os.environ.get("DYN_REQUEST_PLANE", "tcp")
    with _starting():
        runtime = DistributedRuntime(asyncio.get_running_loop(), discovery, plane)
    return _Node(runtime, info, placement.namespace, placement.model_name or own_name)


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Dynamo raises plain exceptions
        raise UnavailableError("dynamo.failed", f"Dynamo could not start: {error}") from None


@contextmanager
def _in_folder(folder: Path) -> Iterator[None]:
    """Python 3.10 lacks `contextlib.chdir`."""
    earlier = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(earlier)


@dataclass(frozen=True)
class _Node:
    runtime: Any
    info: Info
    namespace: str
    model_name: str

    def endpoint(self, role: str, name: str) -> Any:
        # Models that share a namespace must not share endpoints.
        model = _digest(self.model_name)
        with _starting():
            return self.runtime.endpoint(f"{self.namespace}.mmhandoff-{role}-{model}.{name}")

    async def register(
        self,
        endpoint: Any,
        kind: Any,
        role: Any,
        needs: Any,
        config: Any,
        template: str | None = None,
    ) -> None:
        # Without this, the front end silently skips the encode worker.
        config.set_engine_specific("encoder_result_handoff", "true")
        # The path is relative because the front end rejects workers whose paths differ.
        with _starting(), _in_folder(CARD.parent):
            await register_model(
                *(ModelInput.Tokens, kind, endpoint, f"./{CARD.name}", self.model_name),
                worker_type=role,
                needs=[[needs]],
                runtime_config=config,
                custom_template_path=template,
            )

    async def serve(
        self,
        endpoint: Any,
        handler: Callable[..., Any],
        *others: Awaitable[None],
        drain: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        serving = asyncio.gather(endpoint.serve_endpoint(handler), *others)
        following = asyncio.create_task(self._follow_sidecar(endpoint))
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, following.cancel)
        print(f"serving {self.model_name}", flush=True)
        ended, _ = await asyncio.wait([serving, following], return_when=asyncio.FIRST_COMPLETED)
        if not following.cancelled():
            cause = ended.pop().exception() or "it has shut down"
            raise UnavailableError("dynamo.failed", f"Dynamo has stopped serving: {cause}")
        for number in _SIGNALS:  # a second one ends the process at once
            signal.signal(number, signal.SIG_DFL)
        await endpoint.unregister_endpoint_instance()
        await asyncio.sleep(_NOTICE_SECONDS)
        if drain:
            await drain()
        self.runtime.shutdown()
        await serving  # until the requests in progress have ended

    async def _follow_sidecar(self, endpoint: Any) -> None:
        """A worker is listed only while its sidecar answers."""
        is_listed = True
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.info(timeout=_POLL_TIMEOUT)
            except MMHandoffError as error:
                if is_listed:
                    await endpoint.unregister_endpoint_instance()
                    _log.warning("taking no requests until the sidecar is back: %s", error)
                is_listed = False
            else:
                if not is_listed:
                    await endpoint.register_endpoint_instance()
                    _log.info("the sidecar is back")
                is_listed = True
