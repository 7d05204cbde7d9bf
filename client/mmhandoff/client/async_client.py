"""The asyncio client. The blocking `Client` wraps it."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager

from mmhandoff.client.answer import Answer, AsyncStream, Delta, Emit
from mmhandoff.client.connections import Connections, Deadline
from mmhandoff.client.encoders import AsyncEncoded, Encoders
from mmhandoff.client.fields import Request, snapshot
from mmhandoff.client.prefill import Prefills
from mmhandoff.client.request import ChatUpload, read_chat, weight_of_body
from mmhandoff.client.sampling import read_sampling
from mmhandoff.core.errors import InvalidRequestError, LeaseLostError, MMHandoffError
from mmhandoff.core.handoff import Handoff
from mmhandoff.rpc import fork
from mmhandoff.rpc.channels import KEEPALIVE_SECONDS
from mmhandoff.rpc.credentials import Tls
from mmhandoff.rpc.metadata import REQUEST_ID_FORM, traced
from mmhandoff.rpc.offload import off_loop
from mmhandoff.v1 import encoder_pb2, prefill_pb2

_log = logging.getLogger("mmhandoff.client")


class AsyncClient:
    """Calls encoders, prefill services or both. `Client` is the same without asyncio.

        async with AsyncClient(encoder="127.0.0.1:50051", prefill="127.0.0.1:50052") as client:
            async for delta in client.chat({"messages": [...]}):
                print(delta.text, end="")

    A `request` is an OpenAI chat body. A `timeout` is in seconds, and covers the whole call with
    its retries. A `request_id` appears in the services' logs. Every failure is an `MMHandoffError`.
    """

    def __init__(
        self,
        *,
        encoder: str | Sequence[str] | None = None,
        prefill: str | Sequence[str] | None = None,
        tls: Tls | None = None,
        token: str | None = None,
        local_files: bool = True,
        keepalive_seconds: float = KEEPALIVE_SECONDS,
    ) -> None:
        """No connection is made until the first call.

        Args:
            encoder, prefill: "host:port" or "unix:PATH", or a list of them. A host may be a DNS
                name with many records. Only a service that is called needs an address.
            tls: Connect with TLS. The default is plain text.
            token: A bearer token, which is shown to both services.
            local_files: Whether a request may name a path or a file URL. Set it to False if
                requests come from strangers.
            keepalive_seconds: The time between pings during a call, or 0 for none. A service has
                twice as long to answer a ping.
        """
        self._local_files = local_files
        self._connections = Connections(tls, token, keepalive_seconds)
        self._encoders = Encoders(encoder, self._connections)
        self._prefill = Prefills(prefill, self._connections)
        self._streams: weakref.WeakSet[AsyncStream] = weakref.WeakSet()
        # Early handoffs, by `id`, for as long as the caller keeps what `encode` returned.
        self._early = weakref.WeakValueDictionary[int, AsyncEncoded]()

    def chat(
        self, request: Request, *, timeout: float | None = None, request_id: str | None = None
    ) -> AsyncStream:
        """Encode the request's media and stream its answer. Leases are released whatever happens.

        If the rows are lost before the first token, or a file turns out to differ from its headers,
        the request is encoded again, once.
        """
        deadline, body = Deadline(timeout), snapshot(request)

        async def produce(emit: Emit) -> Answer:
            sampling = read_sampling(body)
            self._prefill.peers.require_address()  # before any work is begun
            uploads: list[ChatUpload] = [await self._read(body)]
            try:
                return await self._attempt(uploads, sampling, deadline, emit, early=True)
            except MMHandoffError as error:
                if not uploads or not has_lost_rows(error):
                    raise
                _log.warning("encoding again after %s", error.rule)
                # Another encoder would be misled by the same headers. Without `early`, it finds
                # that out and corrects the layout before it returns.
                early = error.rule != "lease.mispredicted"
            return await self._attempt(uploads, sampling, deadline, emit, early=early)

        return self._stream("chat", request_id, produce)

    async def encode(
        self,
        request: Request,
        *,
        early: bool = False,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> AsyncEncoded:
        """Have an encoder lay out the prompt and hold its rows. Sampling fields are not used.

        With `early`, it returns as soon as the layout is known, while the vision tower still runs.
        A fault in a file may then be raised by `generate` instead.
        """
        deadline = Deadline(timeout)
        with _traced("encode", request_id):
            upload = await self._read(snapshot(request))
            encoded = await self._encoders.encode(upload, early, deadline)
        if self._prefill.peers and any(lease.pending for lease in encoded.handoff.leases):
            encoded._upload = upload
            self._early[id(encoded.handoff)] = encoded
        return encoded

    def generate(
        self,
        handoff: Handoff,
        request: Request | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> AsyncStream:
        """Stream the answer to a handoff. Only the sampling fields of `request` are used.

        If a file turns out to differ from its headers, the request is encoded again, once. That
        needs a handoff from this client's `encode(early=True)`, whose result the caller still has.
        """
        deadline, body = Deadline(timeout), snapshot(request or {})
        encoded = self._early.get(id(handoff))

        async def produce(emit: Emit) -> Answer:
            sampling = read_sampling(body)

            def emit_and_forget(delta: Delta) -> None:
                emit(delta)
                if encoded:
                    encoded._upload = None

            try:
                return await self._prefill.generate(
                    handoff, sampling, deadline, emit_and_forget, {}
                )
            except LeaseLostError as error:
                if error.rule != "lease.mispredicted" or not (encoded and encoded._upload):
                    raise
                _log.warning("encoding again after %s", error.rule)
                uploads = [encoded._upload]
            return await self._attempt(uploads, sampling, deadline, emit, early=False)

        return self._stream("generate", request_id, produce)

    async def check(self, handoff: Handoff, *, timeout: float | None = None) -> None:
        """Have a prefill service run its rules, and raise if one is broken. No model is run."""
        await self._prefill.check(handoff, Deadline(timeout))

    async def fetch(self, handoff: Handoff, *, timeout: float | None = None) -> Handoff:
        """A copy of the handoff with its rows inline, read from one of this client's encoders."""
        deadline = Deadline(timeout)
        return await self._encoders.holder(
            handoff, lambda peer: peer.fetch(handoff, deadline.left), deadline
        )

    async def renew(self, handoff: Handoff, *, timeout: float | None = None) -> float:
        """Restart the clock of the handoff's leases, and return the seconds until they expire."""
        deadline = Deadline(timeout)
        return await self._encoders.holder(
            handoff, lambda peer: peer.renew(handoff, deadline.left), deadline
        )

    async def release(self, handoff: Handoff, *, timeout: float | None = None) -> None:
        """End the handoff's leases. A fetch that is under way still finishes."""
        await self._encoders.release(handoff, Deadline(timeout))

    async def encoder_info(
        self, *, timeout: float | None = None
    ) -> encoder_pb2.EncoderServiceInfoResponse:
        """The model, limits, features and memory use of the first encoder that answers."""
        deadline = Deadline(timeout)
        return await self._encoders.any(lambda peer: peer.info(deadline.left), deadline)

    async def prefill_info(
        self, *, timeout: float | None = None
    ) -> prefill_pb2.PrefillServiceInfoResponse:
        """The model, limits and features of the first prefill service that answers."""
        deadline = Deadline(timeout)
        return await self._prefill.any(lambda peer: peer.info(deadline.left), deadline)

    async def close(self) -> None:
        """Cancel this client's streams and close its connections."""
        if fork.has_lost_grpc():  # they belong to the parent process
            return
        await asyncio.gather(*(stream.cancel() for stream in list(self._streams)))
        await self._connections.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _read(self, body: Request) -> ChatUpload:
        return await off_loop(weight_of_body(body), read_chat, body, self._local_files)

    async def _attempt(
        self,
        uploads: list[ChatUpload],
        sampling: prefill_pb2.Sampling,
        deadline: Deadline,
        emit: Emit,
        *,
        early: bool,
    ) -> Answer:
        """Encode `uploads[0]`, and generate from it.

        The list is emptied at the first token. That frees the media, and rules out a retry.
        """
        encoded = await self._encoders.encode(uploads[0], early, deadline)
        encoded._deadline = deadline

        def emit_and_release(delta: Delta) -> None:
            emit(delta)
            uploads.clear()
            encoded._start_release()

        async with encoded as handoff:
            try:
                return await self._prefill.generate(
                    handoff, sampling, deadline, emit_and_release, encoded.timings
                )
            except MMHandoffError as error:
                if has_lost_rows(error) and not isinstance(error, LeaseLostError):
                    encoded._peer.mark_down()
                raise

    def _stream(
        self, name: str, request_id: str | None, produce: Callable[[Emit], Awaitable[Answer]]
    ) -> AsyncStream:
        async def in_a_span(emit: Emit) -> Answer:
            with _traced(name, request_id):
                return await produce(emit)

        stream = AsyncStream(in_a_span)
        self._streams.add(stream)
        return stream


def _traced(name: str, request_id: str | None) -> AbstractContextManager[None]:
    if request_id is not None and not REQUEST_ID_FORM.fullmatch(str(request_id)):
        message = f"request_id {request_id!r:.80} is not 1 to 128 letters, digits or any of _.:=-"
        raise InvalidRequestError("argument.invalid", message)
    return traced(f"mmhandoff.{name}", request_id and str(request_id))


def has_lost_rows(error: MMHandoffError) -> bool:
    """Whether the rows could not be had from their encoder, so that encoding again may help."""
    is_transient = error.code in ("UNAVAILABLE", "DATA_LOSS")
    return isinstance(error, LeaseLostError) or (is_transient and error.rule.startswith("fetch."))
