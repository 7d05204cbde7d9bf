"""Serves a plain object's methods as a gRPC service, to callers that have a token.

Every call gets a span, a count and a log line, and a failure becomes its status. Health and
reflection are served to anyone.
"""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial
from typing import Any, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from mmhandoff.core.errors import (
    InvalidRequestError,
    LimitExceededError,
    MMHandoffError,
    UnauthenticatedError,
)
from mmhandoff.rpc.credentials import admits
from mmhandoff.rpc.metadata import AUTHORIZATION, request_id_in, traced
from mmhandoff.rpc.offload import off_loop
from mmhandoff.rpc.status import DETAILS_KEY, to_status
from mmhandoff.server.calls import Call, as_typed, current_call
from mmhandoff.server.metrics import Metrics
from mmhandoff.server.patience import Patience

_Context = grpc.aio.ServicerContext[Any, Any]
_Observer = Callable[[_Context], AbstractAsyncContextManager[None]]

_UNREAD_SECONDS = 60.0  # for a caller to take a message, once gRPC's buffers are full
_UNSENT_SECONDS = 600.0  # for a first message, which holds no slot and may be 1 GiB
_CANCEL_SECONDS = 1.0  # a cancelled call reads as one that ended, until gRPC's news of it arrives
_STRANGER_SECONDS = 10.0  # for each message to reflection, while other strangers wait
_STRANGER_BYTES = 4096


class Handler(grpc.GenericRpcHandler):
    """The RPC `Name` calls `servicer.name(request)`. A stream may yield messages as bytes."""

    def __init__(
        self,
        service: ServiceDescriptor,
        servicer: object,
        tokens: Sequence[str],
        observe: Callable[[str, _Context], AbstractAsyncContextManager[None]],
    ) -> None:
        self._tokens = tokens
        self._methods = {}
        for method in service.methods:
            path = f"{service.full_name}/{method.name}"
            observer = partial(observe, path)
            served = _method(method, getattr(servicer, method.name.lower()), observer)
            self._methods[f"/{path}"] = served, _refusal(service.name, observer)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        served, refused = self._methods.get(handler_call_details.method, (None, None))
        return served if _is_admitted(handler_call_details, self._tokens) else refused


class RequestStream:
    """A call whose first message may be followed by uploads."""

    def __init__(self, first: Any, context: _Context) -> None:
        self.first = first  # empty if none came
        self._context = context

    @property
    def token(self) -> str | None:
        shown = dict(self._context.invocation_metadata() or ()).get(AUTHORIZATION)
        return shown.partition(" ")[2] if isinstance(shown, str) else None

    async def accept(self, headers: Sequence[tuple[str, str | bytes]]) -> None:
        await self._context.send_initial_metadata(tuple(headers))

    async def data(self, *, may_end: bool) -> bytes | None:
        """That of the next message, until the caller has closed its side."""
        if not isinstance(message := await self._context.read(), bytes):
            if not may_end:
                await asyncio.sleep(_CANCEL_SECONDS)
            return None
        parsed: Any = _parse(type(self.first), message)
        return cast(bytes, parsed.data)


class OpenHandler(grpc.GenericRpcHandler):
    """Health and reflection, which a stranger may call too: one who shows none of the tokens.

    gRPC has one cap on messages for a whole server, and tells a message's size only once it holds
    all of it. So a stranger's is not read at all where that can be avoided, and else one at a time.
    """

    def __init__(self, service: str, status: Any, tokens: Sequence[str]) -> None:
        self._status, self._tokens = status, tokens
        self._reading = asyncio.Lock()
        names = (service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        self._reflect: Any = reflection.aio.ReflectionServicer(names).ServerReflectionInfo
        about_health = health_pb2.HealthCheckRequest.FromString, _serialised
        about_schema = reflection_pb2.ServerReflectionRequest.FromString, _serialised
        self._methods: dict[str, tuple[Any, Any]] = {
            f"/{health.SERVICE_NAME}/Check": (
                grpc.unary_unary_rpc_method_handler(status.Check, *about_health),
                grpc.stream_unary_rpc_method_handler(self._check_all, None, _serialised),
            ),
            f"/{health.SERVICE_NAME}/Watch": (
                grpc.unary_stream_rpc_method_handler(status.Watch, *about_health),
                grpc.stream_stream_rpc_method_handler(self._watch_all, None, _serialised),
            ),
            f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": (
                grpc.stream_stream_rpc_method_handler(self._reflect, *about_schema),
                grpc.stream_stream_rpc_method_handler(self._reflect_warily),
            ),
        }

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        served, wary = self._methods.get(handler_call_details.method, (None, None))
        return served if _is_admitted(handler_call_details, self._tokens) else wary

    async def _check_all(self, _: object, context: _Context) -> Any:
        return await self._status.Check(health_pb2.HealthCheckRequest(), context)

    async def _watch_all(self, _: object, context: _Context) -> None:
        await self._status.Watch(health_pb2.HealthCheckRequest(), context)

    async def _reflect_warily(self, _: object, context: _Context) -> None:
        async def requests() -> AsyncIterator[Message]:
            while (data := await self._read_in_turn(context)) is not None:
                yield _parse(reflection_pb2.ServerReflectionRequest, data)

        try:
            async for response in self._reflect(requests(), context):
                await _write(context, _serialised(response))
        except MMHandoffError as error:
            await _abort(context, error)

    async def _read_in_turn(self, context: _Context) -> bytes | None:
        async with self._reading:
            data = await _next_message(context, _STRANGER_SECONDS)
        if data and (size := len(data)) > _STRANGER_BYTES:
            del data  # or the traceback would keep it
            message = f"the request has {size} bytes, but {_STRANGER_BYTES} may come with no token"
            raise LimitExceededError("limit.message_bytes", message)
        return data


def _is_admitted(call: grpc.HandlerCallDetails, tokens: Sequence[str]) -> bool:
    return admits(str(dict(call.invocation_metadata or ()).get(AUTHORIZATION)), tokens)


def _refusal(service: str, observer: _Observer) -> Any:
    """Served as a stream, since gRPC would read the whole of a stranger's single message first."""

    async def refuse(_: object, context: _Context) -> None:
        async with observer(context):
            message = f"the {service} was shown no bearer token that is in its --token-file"
            raise UnauthenticatedError("auth.token", message)

    return grpc.stream_stream_rpc_method_handler(refuse)


def _method(method: MethodDescriptor, call: Callable[[Any], Any], observer: _Observer) -> Any:
    """Each is served as if its request were a stream, or gRPC would wait for that for ever."""
    kind = GetMessageClass(method.input_type)
    parse = partial(_parse, kind)

    async def only_request(context: _Context) -> Message:
        if (data := await _first_message(context)) is None:
            raise InvalidRequestError("wire.malformed", f"the call has no {kind.__name__}")
        current_call.get().request_bytes = len(data)
        return await off_loop(len(data), parse, data)

    async def requests(context: _Context) -> RequestStream:
        return RequestStream(parse(await _first_message(context) or b""), context)

    request = requests if method.client_streaming else only_request

    async def unary(_: object, context: _Context) -> bytes:
        async with observer(context):
            return _serialised(await call(await request(context)))

    async def streaming(_: object, context: _Context) -> None:
        # A reader pins all of its items at once, and takes each only when its engine has room.
        seconds = None if method.name == "Fetch" else _UNREAD_SECONDS
        async with observer(context), aclosing(call(await request(context))) as responses:
            with Patience("rpc.reader_stalled", "the caller took no message", seconds) as patience:
                patience.pause()
                async for response in responses:
                    patience.renew()
                    await _write(context, _serialised(response))
                    patience.pause()

    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(streaming)
    return grpc.stream_unary_rpc_method_handler(unary)


def _parse(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError as error:
        message = f"the request is not a {kind.__name__}: {error}"
        raise InvalidRequestError("wire.malformed", message) from None


def _serialised(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


async def _first_message(context: _Context) -> bytes | None:
    if (data := await _next_message(context, _UNSENT_SECONDS)) is None:
        await asyncio.sleep(_CANCEL_SECONDS)
    return data


async def _next_message(context: _Context, seconds: float) -> bytes | None:
    with Patience("request.upload_stalled", "no whole request came", seconds):
        data = await context.read()
    return data if isinstance(data, bytes) else None


async def _write(context: _Context, response: bytes) -> None:
    try:
        await context.write(response)
    except grpc.aio.BaseError:  # the caller has gone, and the cancellation is not yet here
        raise asyncio.CancelledError from None


@asynccontextmanager
async def observed(
    path: str, context: _Context, metrics: Metrics, on_death: Callable[[], None]
) -> AsyncIterator[None]:
    """`path` is "package.Service/Method"."""
    method = path.rpartition("/")[2]
    headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
    current_call.set(call := Call(method, metrics))
    try:
        with traced(path, request_id_in(headers), headers):
            try:
                yield
            except asyncio.CancelledError:
                if method not in ("Fetch", "Assist"):  # which is how a reader ends these
                    is_late = (left := context.time_remaining()) is not None and left < 0.01
                    call.code = "DEADLINE_EXCEEDED" if is_late else "CANCELLED"
                raise
            except Exception as raised:
                call.fail(error := as_typed(raised))
                if error.rule == "engine.dead":
                    on_death()
                # gRPC keeps an abort in a cycle, and with it these frames and the request's files.
                traceback.clear_frames(raised.__traceback__)
                raised.__context__ = None
                raise error from None
            finally:
                call.end()
    except MMHandoffError as failure:
        await _abort(context, failure)


async def _abort(context: _Context, error: MMHandoffError) -> None:
    code, text, details = to_status(error)
    await context.abort(code, text, ((DETAILS_KEY, details),))
