"""`mmhandoff.v1.EncoderService`."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager

from mmhandoff.adapters.interface import Encoder, PlansItems
from mmhandoff.core import features
from mmhandoff.core.errors import CallCancelledError, InvalidHandoffError, InvalidRequestError
from mmhandoff.server.admission import Admission, require_features, service_info
from mmhandoff.server.calls import current_call
from mmhandoff.server.encoder import pruning
from mmhandoff.server.encoder.assist import assisting
from mmhandoff.server.encoder.failures import naming
from mmhandoff.server.encoder.files import Shelf
from mmhandoff.server.encoder.fleet import CALLS_PER_PEER, Fleet
from mmhandoff.server.encoder.item import EncodedItem, EncoderContext, State
from mmhandoff.server.encoder.pipeline import Pipeline, features_of
from mmhandoff.server.encoder.request import Conversation, read_chat
from mmhandoff.server.encoder.scheduler import Scheduler
from mmhandoff.server.encoder.senders import open_senders
from mmhandoff.server.encoder.store import Leased, Store
from mmhandoff.server.encoder.uploads import Uploads
from mmhandoff.server.encoder.whole_items import WholeItems
from mmhandoff.server.handler import RequestStream
from mmhandoff.server.host import Stop, serving
from mmhandoff.server.listening import bind
from mmhandoff.server.metrics import Metrics, build_labels
from mmhandoff.server.settings import EncoderSettings
from mmhandoff.transport import cuda_ipc, grpc_stream, shared_memory
from mmhandoff.transport.arena import Arena
from mmhandoff.transport.interface import Outgoing, Sender
from mmhandoff.v1 import chat_pb2, encoder_pb2, tensor_pb2

_IN_PLACE = (cuda_ipc.NAME, shared_memory.NAME)
_MAX_ID = 128
_LAYOUT_THREADS = 4  # so that a long prompt does not hold up short ones


@asynccontextmanager
async def serve(
    settings: EncoderSettings, backend: Encoder, stop: Stop | None = None
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives its address."""
    server, address = bind(settings)
    advertised = settings.advertise or address
    with ExitStack() as resources:
        arena, senders = open_senders(settings, advertised, resources)
        service = EncoderService(settings, backend, arena, senders, advertised)
        async with serving(server, service, settings, stop or Stop()):
            yield address


class EncoderService:
    descriptor = encoder_pb2.DESCRIPTOR.services_by_name["EncoderService"]
    listens_while_draining = True  # its leases need new calls

    def __init__(
        self,
        settings: EncoderSettings,
        backend: Encoder,
        arena: Arena,
        senders: Sequence[Sender],
        address: str,
    ) -> None:
        self._senders = {sender.name: sender for sender in senders}
        self._store = store = Store(arena, settings.cache_bytes, settings.lease_seconds)
        self.admission = Admission(settings.max_requests)
        # Apart, so that work for peers never has a caller turned away.
        self._assists = Admission(settings.max_requests * CALLS_PER_PEER)
        self.metrics = metrics = Metrics(
            "encoder", "Encode", **build_labels(settings, backend.model)
        )
        self._row_bytes = metrics.counter("row_bytes", "Rows offered to readers.", transport=())
        for queue in ("media", "tower"):
            metrics.queue_depth.labels(queue)
        metrics.gauge("held_bytes", "Rows reserved, leased or pinned.", lambda: store.held_bytes)
        metrics.gauge("cached_bytes", "Rows that only the cache holds.", lambda: arena.cached_bytes)
        metrics.gauge("leases", "Leases that have not ended.", lambda: store.num_leases)
        metrics.queue_depth.labels("memory").set_function(lambda: arena.num_waiting)
        self._limits = settings.limits
        self._wanted: dict[object, str] = {}  # the id of each Encode call in progress
        context, layout_threads = _start_threads(settings, backend, arena, metrics)
        self._context, self._uploads = context, Uploads(settings, metrics)
        uploads, files = self._uploads.budget, self._uploads.cache
        metrics.gauge("cached_file_bytes", "Files kept for reuse.", lambda: files.used_bytes)
        metrics.gauge("pixel_bytes", "Set aside for pixels.", lambda: context.pixel_bytes)
        metrics.gauge("upload_bytes", "Set aside for files.", lambda: uploads.used_bytes)
        metrics.queue_depth.labels("upload").set_function(lambda: uploads.num_waiting)
        fleet = Fleet(settings, backend.model, metrics)
        items = metrics.counter(
            "items", "Items asked of the encoder.", cache=("hit", "miss", "peer")
        )
        self._pipeline = Pipeline(
            settings,
            context,
            store,
            self._uploads,
            fleet,
            layout_threads,
            address,
            self._hints,
            items,
        )
        self._info = service_info(
            settings,
            backend.model,
            list(self._senders),
            features_of(backend),
            max_prompt_tokens=self._pipeline.max_tokens,
            max_pixel_bytes=settings.max_pixel_bytes,
            max_upload_bytes=settings.max_upload_bytes,
        )

    def is_idle(self) -> bool:
        return not (
            self.admission.in_progress or self._assists.in_progress or self._store.held_bytes
        )

    async def info(self, _: object) -> encoder_pb2.EncoderServiceInfoResponse:
        return encoder_pb2.EncoderServiceInfoResponse(
            info=self._info,
            held_bytes=self._store.held_bytes,
            cached_bytes=self._store.arena.cached_bytes,
            pixel_bytes=self._context.pixel_bytes,
            upload_bytes=self._uploads.budget.used_bytes,
        )

    async def encode(self, stream: RequestStream) -> encoder_pb2.EncodeResponse:
        first = stream.first
        current_call.get().facts["other_requests"] = self.admission.in_progress
        with self.admission.admit(), self._abandonable(first.encode_id):
            if not first.HasField("chat"):
                raise InvalidRequestError("request.invalid", "the stream must begin with a chat")
            response = await self._pipeline.run(self._read(first.chat), stream)
        self.metrics.observe(response.timings_ms)
        return response

    async def assist(
        self, stream: RequestStream
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        self.admission.refuse_if_full()
        assignment = stream.first.assignment
        with self._assists.admit():
            conversation = self._read(assignment.chat)
            async with assisting(self._pipeline, conversation, assignment, stream) as item:
                held, rows = self._held(item), range(item.handle.shape[0])
                held.retention_mask = b"" if item.mask is None else pruning.pack(item.mask)
                item.is_being_sent = True
                outgoing = Outgoing(item.rows, item.ready(rows), True, None)
                sender = self._senders[grpc_stream.NAME]
                async with aclosing(sender.send(held, outgoing)) as responses:
                    async for response in responses:
                        yield response

    async def fetch(
        self, request: encoder_pb2.FetchRequest
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        lease = self._store.leased(request.lease_id)
        with self._store.holding(lease.item) as item:
            if not request.row_start <= request.row_stop <= item.handle.shape[0]:
                raise InvalidRequestError(
                    "fetch.out_of_range",
                    f"rows [{request.row_start}, {request.row_stop}) are not within "
                    f"{item.handle.shape[0]}",
                )
            sender = self._senders.get(request.transport or grpc_stream.NAME)
            if sender is None:
                message = f"transport {request.transport!r} is not one of {list(self._senders)}"
                raise InvalidHandoffError("fetch.no_transport", message)
            held = self._held(item)
            held.locations.extend(self._locate(item))
            rows = range(request.row_start, request.row_stop)
            item.is_being_sent |= bool(rows) and sender.name not in _IN_PLACE
            since = None if item.state is State.WHOLE else time.monotonic()
            ready = self._counted(lease, rows, sender)
            outgoing = Outgoing(item.rows, ready, request.checksums, since)
            async with aclosing(sender.send(held, outgoing)) as responses:
                async for response in responses:
                    yield response
            if sender.name != grpc_stream.NAME:
                await asyncio.Event().wait()  # the pin, until the reader cancels

    async def renew(self, request: encoder_pb2.RenewRequest) -> encoder_pb2.RenewResponse:
        self._store.renew(request.lease_ids)
        return encoder_pb2.RenewResponse(lease_seconds=self._store.lease_seconds)

    async def release(self, request: encoder_pb2.ReleaseRequest) -> encoder_pb2.ReleaseResponse:
        for lease_id in request.lease_ids:
            self._store.release(lease_id)
        if request.encode_id:
            self._store.release_call(request.encode_id)
            self._wanted = {c: own for c, own in self._wanted.items() if own != request.encode_id}
        return encoder_pb2.ReleaseResponse()

    def _read(self, chat: chat_pb2.Chat) -> Conversation:
        require_features([*chat.required_features, *features.of_chat(chat)], self._info)
        shelf = Shelf(self._uploads.cache, chat.cache_salt)
        return read_chat(chat, self._limits, self._pipeline.max_tokens, shelf)

    def _held(self, item: EncodedItem) -> encoder_pb2.HeldTensor:
        dtype, shape = item.handle.dtype, item.handle.shape
        return encoder_pb2.HeldTensor(
            content_key=item.content_key, dtype=dtype, shape=shape, model=self._info.model
        )

    @contextmanager
    def _abandonable(self, encode_id: str) -> Iterator[None]:
        """A Release can overtake gRPC's own news that the caller has cancelled."""
        if len(encode_id) > _MAX_ID:
            message = f"encode_id has {len(encode_id)} characters, but may have {_MAX_ID}"
            raise InvalidRequestError("request.invalid", message, "encode_id")
        self._wanted[call := object()] = encode_id
        try:
            yield
        finally:
            is_released = self._wanted.pop(call, None) is None
        if is_released:
            self._store.release_call(encode_id)
            raise CallCancelledError("rpc.cancelled", "the call was released before it ended")

    async def _counted(self, lease: Leased, rows: range, sender: Sender) -> AsyncIterator[range]:
        sent, row_bytes = self._row_bytes(sender.name), lease.item.rows.strides[0]
        with naming(lease.origin):  # after an early handoff, a damaged file is found only now
            async for ready in lease.item.ready(rows):
                sent.inc(len(ready) * row_bytes)
                yield ready

    def _hints(self, item: EncodedItem) -> list[tensor_pb2.Location]:
        """A handoff is passed around and stored, and this handle opens every item's rows."""
        locations = self._locate(item)
        for location in locations:
            if location.HasField("cuda_ipc"):
                location.cuda_ipc.ClearField("memory_handle")
        return locations

    def _locate(self, item: EncodedItem) -> list[tensor_pb2.Location]:
        found = (sender.locate(item.reserved) for sender in self._senders.values())
        return [location for location in found if location is not None]


def _start_threads(
    settings: EncoderSettings, backend: Encoder, arena: Arena, metrics: Metrics
) -> tuple[EncoderContext, ThreadPoolExecutor]:
    """The threads that items use, and those that lay prompts out."""
    if isinstance(backend, PlansItems):
        whole_items = None
        layout = ThreadPoolExecutor(_LAYOUT_THREADS, thread_name_prefix="layout")
        scheduler = Scheduler(
            backend.run_tower,
            settings.decode_threads or min(max(os.cpu_count() or 0, 2), 8),
            settings.batch_patches or backend.batch_patches,
            settings.max_pixel_bytes,
            metrics,
        )
    else:
        layout = ThreadPoolExecutor(1, thread_name_prefix="media")
        whole_items = WholeItems(backend, layout, settings.max_pixel_bytes, settings.limits)
        scheduler = Scheduler(whole_items.run_tower, 1, 1, settings.max_pixel_bytes, metrics)
    return EncoderContext(backend, whole_items, scheduler, arena, metrics), layout
