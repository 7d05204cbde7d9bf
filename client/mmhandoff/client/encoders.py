"""The SDK's calls on one encoder, the upkeep of its leases, and the choice among several."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from mmhandoff.client.answer import named_timings
from mmhandoff.client.connections import Connections, Deadline, Link
from mmhandoff.client.fetch import with_rows_inline
from mmhandoff.client.peers import Peer, Peers, first_to_answer
from mmhandoff.client.request import ChatUpload
from mmhandoff.client.upload import asked_for, files_of, name_of, ranked
from mmhandoff.core import features, wire
from mmhandoff.core.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    LeaseLostError,
    MMHandoffError,
    UnavailableError,
)
from mmhandoff.core.handoff import Handoff
from mmhandoff.rpc import fork
from mmhandoff.rpc.offload import off_loop, weight_of
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import chat_pb2, encoder_pb2, encoder_pb2_grpc

_log = logging.getLogger("mmhandoff.client")

_RELEASE_SECONDS = 5.0
_RELEASE_WAIT_SECONDS = 0.25

_releases: set[asyncio.Task[None]] = set()  # a task that nobody holds may be collected

T = TypeVar("T")


class EncoderPeer(Peer):
    kind = "encoder"

    async def info(self, timeout: float | None) -> encoder_pb2.EncoderServiceInfoResponse:
        request = encoder_pb2.EncoderServiceInfoRequest()
        with self._link() as link:
            stub = link.stub(_new_stub)
            return await stub.Info(request, timeout=timeout, metadata=self._connections.metadata())

    async def encode(
        self, upload: ChatUpload, early: bool, others: Sequence[str], timeout: float | None
    ) -> AsyncEncoded:
        """This encoder leads the request, and may share its work with those at `others`."""
        encode_id = secrets.token_urlsafe(24)
        first = encoder_pb2.EncodeRequest(chat=upload.chat, return_early=early, encode_id=encode_id)
        if others:
            first.encoders.extend([self.address, *others])
        call: Any

        async def messages() -> AsyncIterator[encoder_pb2.EncodeRequest]:
            yield first
            for data in asked_for(upload.uploads, await call.initial_metadata()):
                yield encoder_pb2.EncodeRequest(data=data)

        try:
            with self._link(lambda: call.time_remaining()) as link:
                metadata = self._connections.metadata()
                if upload.uploads:
                    call = link.stub(_new_stub).Encode(
                        messages(), timeout=timeout, metadata=metadata
                    )
                    await _until_ended(call, self.address)
                else:
                    call = link.stub(_unary_encode)(first, timeout=timeout, metadata=metadata)
                response = await call
            weight = weight_of(response.handoff) + response.ByteSize()
            return await off_loop(weight, AsyncEncoded, self, response)
        except (asyncio.CancelledError, DeadlineExceededError):
            # The reply, with its leases, may already have been on its way.
            releasing = self.release_soon(encoder_pb2.ReleaseRequest(encode_id=encode_id))
            await asyncio.wait([releasing], timeout=_RELEASE_WAIT_SECONDS)
            raise

    async def renew(self, handoff: Handoff, timeout: float | None) -> float:
        request = encoder_pb2.RenewRequest(lease_ids=[lease.id for lease in handoff.leases])
        with self._link() as link:
            stub = link.stub(_new_stub)
            call = stub.Renew(request, timeout=timeout, metadata=self._connections.metadata())
            return (await call).lease_seconds

    async def release(self, request: encoder_pb2.ReleaseRequest, timeout: float | None) -> None:
        with self._link() as link:
            stub = link.stub(_new_stub)
            await stub.Release(request, timeout=timeout, metadata=self._connections.metadata())

    def release_soon(self, request: encoder_pb2.ReleaseRequest) -> asyncio.Task[None]:
        """Release in the background. A failure is only logged, or it could hide the call's own."""

        async def release() -> None:
            try:
                await self.release(request, _RELEASE_SECONDS)
            except MMHandoffError as error:
                if isinstance(error, UnavailableError):
                    self.mark_down()
                _log.warning("could not release a lease, which will expire instead: %s", error)

        _releases.add(task := asyncio.create_task(release()))
        task.add_done_callback(_releases.discard)
        return task

    async def fetch(self, handoff: Handoff, timeout: float | None) -> Handoff:
        with self._connections.link(self.address) as link:
            return await with_rows_inline(handoff, link.channel, self._connections.token, timeout)

    @contextmanager
    def _link(self, time_remaining: Callable[[], float | None] = lambda: None) -> Iterator[Link]:
        name = f"the encoder at {self.address}"
        with self._connections.link(self.address) as link, typed_errors(name, time_remaining):
            yield link


class AsyncEncoded:
    """What `AsyncClient.encode` returns: a `handoff`, whose rows are held for `lease_seconds`.

    `async with` gives the handoff, renews its leases while the block runs, and then releases them.
    `timings` has the encoder's milliseconds for each stage.
    """

    def __init__(self, _peer: EncoderPeer, _response: encoder_pb2.EncodeResponse) -> None:
        self.handoff = wire.from_proto(_response.handoff)
        self.lease_seconds = _response.lease_seconds
        self.timings: Mapping[str, float] = named_timings(_response.timings_ms)
        self._peer = _peer
        self._upload: ChatUpload | None = None  # kept in case an early layout proves wrong
        self._deadline = Deadline(None)  # past it, a release finishes in the background
        # A timer until the first renewal is due, since most leases are released before that.
        self._renewal: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._releasing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Handoff:
        if self.handoff.leases and self._renewal is None:
            loop = asyncio.get_running_loop()
            self._renewal = loop.call_later(self.lease_seconds / 3, self._start_renewing)
        return self.handoff

    async def __aexit__(self, *_: object) -> None:
        if fork.has_lost_grpc():  # the leases belong to the parent process
            return
        self._start_release()
        if self._releasing and not self._peer.is_down:
            left = self._deadline.left
            await asyncio.wait([self._releasing], timeout=left and max(left, _RELEASE_WAIT_SECONDS))

    def _start_release(self) -> None:
        self._upload = None
        if self._renewal:
            self._renewal.cancel()
            self._renewal = None
            self._releasing = self._peer.release_soon(_release_of(self.handoff))

    def _start_renewing(self) -> None:
        self._renewal = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        third = self.lease_seconds / 3
        while True:
            pause = third / 4  # after a call that times out, only a third of the lease is left
            try:
                await self._peer.renew(self.handoff, third)
                pause = third
            except (LeaseLostError, InvalidRequestError):
                return  # whoever needs the rows will report it, or the client has been closed
            except MMHandoffError as error:
                _log.warning("could not renew a lease, and will try again: %s", error)
            await asyncio.sleep(pause)


class Encoders:
    def __init__(self, addresses: str | Sequence[str] | None, connections: Connections) -> None:
        self._peers = Peers(EncoderPeer, addresses, "encoder", connections)

    async def encode(self, upload: ChatUpload, early: bool, deadline: Deadline) -> AsyncEncoded:
        """Send it to the encoder that its media hashes to. If that fails, try the rest in turn."""
        peers = {peer.address: peer for peer in await self._peers.current(deadline)}
        item = _routing_item(upload.chat) if len(peers) > 1 else None
        name = secrets.token_bytes(8) if item is None else name_of(item)
        order = [peers[address] for address in ranked(name, peers)]

        def lead(peer: EncoderPeer) -> Awaitable[AsyncEncoded]:
            others = [each.address for each in order if each is not peer and not each.is_down]
            return peer.encode(upload, early, [] if item is None else others, deadline.left)

        return await first_to_answer(order, lead)

    async def count(self) -> int:
        return len(await self._peers.current())

    async def any(self, call: Callable[[EncoderPeer], Awaitable[T]], deadline: Deadline) -> T:
        return await first_to_answer(await self._peers.current(deadline), call)

    async def holder(
        self, handoff: Handoff, call: Callable[[EncoderPeer], Awaitable[T]], deadline: Deadline
    ) -> T:
        """Make `call` on the encoder that holds the handoff's leases."""
        return await first_to_answer(await self._may_hold(handoff, deadline), call)

    async def release(self, handoff: Handoff, deadline: Deadline) -> None:
        """An encoder does not say whether a lease was its own, so every candidate is told."""
        peers = await self._may_hold(handoff, deadline)
        calls = (peer.release(_release_of(handoff), deadline.left) for peer in peers)
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if outcome:
                raise outcome

    async def _may_hold(self, handoff: Handoff, deadline: Deadline) -> list[EncoderPeer]:
        # Only this client's own encoders are called, whatever address a handoff names.
        return await self._peers.holders({lease.address for lease in handoff.leases}, deadline)


def _new_stub(channel: grpc.aio.Channel) -> encoder_pb2_grpc.EncoderServiceAsyncStub:
    return encoder_pb2_grpc.EncoderServiceStub(channel)


def _unary_encode(channel: grpc.aio.Channel) -> Any:
    """On the wire, a stream of one message is a unary call, which takes gRPC one step, not six."""
    return channel.unary_unary(
        "/mmhandoff.v1.EncoderService/Encode",
        encoder_pb2.EncodeRequest.SerializeToString,
        encoder_pb2.EncodeResponse.FromString,
    )


async def _until_ended(call: grpc.aio.Call, address: str) -> None:
    """Wait for a call that uploads, without awaiting the call itself.

    If the deadline passes during a write, gRPC may cancel the call, and with it any task that
    awaits the call. That is reported here as the timeout that it is.
    """
    ended = asyncio.Event()
    call.add_done_callback(lambda _: ended.set())
    try:
        await ended.wait()
    finally:
        call.cancel()
    if call.cancelled() and (left := call.time_remaining()) is not None and left < 0.01:
        message = f"the encoder at {address} did not finish in time (an upload was cut off)"
        raise DeadlineExceededError("rpc.deadline_exceeded", message)


def _release_of(handoff: Handoff) -> encoder_pb2.ReleaseRequest:
    return encoder_pb2.ReleaseRequest(lease_ids=[lease.id for lease in handoff.leases])


def _routing_item(chat: chat_pb2.Chat) -> chat_pb2.Part | None:
    """The item that chooses the encoder, which is the one that is hardest to move to another.

    That is the first uuid with no source, or else the first URL, or else the largest upload.
    """

    def cost(part: chat_pb2.Part) -> tuple[float, bytes]:
        frames, files = part.frames, files_of(part)
        if features.is_uuid_alone(part) or any(file.url for file in files):
            return math.inf, b"uuid" if features.is_uuid_alone(part) else b""
        pixels = 3 * frames.count * frames.height * frames.width
        return pixels + sum(file.upload_bytes for file in files), name_of(part)

    parts = (part for message in chat.messages for part in message.parts)
    return max((part for part in parts if not part.HasField("text")), key=cost, default=None)
