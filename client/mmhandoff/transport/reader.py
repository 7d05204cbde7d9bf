"""The receiving side of one handoff: confirm the leases, choose transports, and fetch in order."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from typing import TypeVar

import numpy as np

from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import (
    CorruptDataError,
    InternalError,
    InvalidHandoffError,
    MMHandoffError,
    UnavailableError,
)
from mmhandoff.core.handoff import Item
from mmhandoff.core.tensor import ROW_DTYPES, Array, Lease
from mmhandoff.core.window import Window
from mmhandoff.rpc.offload import LARGE
from mmhandoff.transport import cuda_ipc, grpc_stream
from mmhandoff.transport.arena import Slot
from mmhandoff.transport.fetch_call import FetchCall
from mmhandoff.transport.intake import Intake
from mmhandoff.transport.interface import Incoming, InPlace, Mapped, Receiver
from mmhandoff.transport.threads import finish_or_drop, outlast, run_to_end
from mmhandoff.v1 import encoder_pb2, tensor_pb2

_log = logging.getLogger("mmhandoff.transport")
# One thread, since each thread's allocator would keep a window's worth of memory for itself.
_GATHERER = ThreadPoolExecutor(1, thread_name_prefix="gather")
_MOST_LENT_BYTES = 64 << 20  # per yield of `lend`, so that a step need not wait for the rest

_Route = tuple[Receiver, tensor_pb2.Location]
_Reader = TypeVar("_Reader", bound="RowReader")


@dataclass(eq=False)
class _Transfer:
    item: Item
    lease: Lease
    routes: list[_Route] = field(default_factory=list)  # best first
    pin: FetchCall | None = None
    mapped: Mapped | None = None
    rows: Array = field(default_factory=lambda: np.empty(0))  # stays empty if they are on a GPU
    ready: int = 0  # the row up to which `rows` can be read
    awaited: int = 0  # the `ready` that the latest window needs

    def unmap(self) -> None:
        self.mapped, self.rows = None, np.empty(0)


def _is_usable(route: _Route) -> bool:
    receiver, location = route
    return not isinstance(receiver, InPlace) or receiver.can_map(location)


class RowReader:
    """Reads the rows of one handoff, as an async context manager.

    Entering it confirms every content key with its lease. Leaving it ends its pins and frees its
    buffers.
    """

    def __init__(self, checked: CheckedHandoff, intake: Intake, timeout: float | None = None):
        self.fetched_bytes: Counter[str] = Counter()  # by transport, in order of first use
        self.waits = {"fetch": 0.0}  # seconds by stage
        self._checked = checked
        self._intake = intake
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._transfers = {
            index: _Transfer(item, item.rows.source)
            for index, item in enumerate(checked.handoff.items)
            if isinstance(item.rows.source, Lease)
        }
        model = checked.handoff.model
        self._row_bytes = model.row_width * ROW_DTYPES[model.dtype].itemsize
        self._first_token = 0
        self._buffered_at = self._counted_until = 0.0
        self._final_at = 0.0  # of the latest rows to arrive
        self._held = ExitStack()
        self._progress = asyncio.Event()
        self._fetching: asyncio.Task[None] | None = None

    async def __aenter__(self: _Reader) -> _Reader:
        if admit := self._intake.admit:
            for address in {each.lease.address for each in self._transfers.values()}:
                await admit(address)
        with self._held:  # closed at once on a failure
            calls = {each: self._first_call(each) for each in self._transfers.values()}
            for transfer, call in calls.items():
                held = await call.confirm(self._checked.handoff.model, transfer.item)
                transfer.routes = list(filter(_is_usable, self._routes(held.locations)))
                if not transfer.routes:
                    raise self._unreachable(held)
                if call.transport == transfer.routes[0][0].name:
                    transfer.pin = call
                else:
                    call.close()
            held_on = self._held.pop_all()
        self._held = held_on
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._held:
            # An error's traceback keeps this reader, which must not keep a dead encoder's memory.
            for transfer in self._transfers.values():
                self._held.callback(transfer.unmap)
            if self._fetching:
                self._fetching.cancel()
                await outlast(self._fetching)

    async def gather(self, window: Window) -> Array:
        """`window.gather`, once the window's rows have arrived."""
        rows = await self.read(window)
        if max(self._checked.num_tokens, len(window.token_ids)) * self._row_bytes < LARGE:
            step = window.gather(rows)
        else:
            step = await finish_or_drop(_GATHERER.submit(window.gather, rows))
        self.verify()
        return step

    @property
    def is_on_device(self) -> bool:
        """Whether any item is read from GPU memory. If so, only `copy_to` gives the rows."""
        return any(each.routes[0][0].name == cuda_ipc.NAME for each in self._transfers.values())

    async def copy_to(self, window: Window, address: int) -> None:
        """Write the window's rows end to end, to device memory, from wherever each item is."""
        gpu, tensors = self._intake.gpu, await self.read(window)
        if gpu is None:
            raise InternalError("internal.failure", "rows were asked for on a GPU that is not open")
        copies = []
        for index, rows, _ in window.placements:
            mapped = self._transfers[index].mapped if index in self._transfers else None
            place = mapped.rows if mapped else tensors[index]
            start = place if isinstance(place, int) else place.ctypes.data
            num_bytes = (rows.stop - rows.start) * self._row_bytes
            copies.append((address, start + rows.start * self._row_bytes, num_bytes))
            address += num_bytes
        await run_to_end(lambda: list(starmap(gpu.copy, copies)))
        await run_to_end(self.verify)

    async def read(self, window: Window) -> list[Array]:
        """Every item's tensor, once the rows of `window` are in it. Call `verify` after copying.

        The first call starts fetching from its window to the prompt's end. Earlier rows are never
        fetched, so no later window may begin before it.
        """
        if self._fetching is None:
            self._first_token = window.start
            self._fetching = asyncio.create_task(self._fetch_from(window.start))
            self._fetching.add_done_callback(lambda _: self._progress.set())
        if window.start < self._first_token:
            message = (
                f"a window begins at {window.start}, but rows are read from {self._first_token}"
            )
            raise InternalError("window.out_of_range", message)
        for index, rows, _ in window.placements:
            if (transfer := self._transfers.get(index)) is None:
                self.credit(0, "inline")
            else:
                await self._wait_until(transfer, rows.stop, self._fetching)
        return [
            self._transfers[index].rows if index in self._transfers else item.rows.array()
            for index, item in enumerate(self._checked.handoff.items)
        ]

    def verify(self) -> None:
        """Raise if a slot that is read in place was reused, as it can be once a pin is lost."""
        for transfer in self._transfers.values():
            if transfer.mapped:
                transfer.mapped.verify()

    def credit(self, num_bytes: int, transport: str) -> None:
        self.fetched_bytes[transport] += num_bytes

    def credit_waits(self, waits: Mapping[str, float]) -> None:
        for stage, seconds in waits.items():
            if seconds > 0:  # a 0.1.0 SDK would overwrite the encoder's `vision` time with 0
                self.waits[stage] = self.waits.get(stage, 0) + seconds

    async def _wait_until(self, transfer: _Transfer, row: int, task: asyncio.Task[None]) -> None:
        while transfer.ready < row:
            if task.done():
                task.result()
            transfer.awaited = row
            await self._wait_for_progress()

    async def _wait_for_progress(self) -> None:
        began = time.monotonic()
        self._progress.clear()
        await self._progress.wait()
        self.count_wait(began)

    def count_wait(self, began: float) -> None:
        """Add the time since `began` to `waits`, by cause. Waits that overlap count once."""
        began, now = max(began, self._counted_until), time.monotonic()
        self._counted_until = now
        ends = {"buffer": self._buffered_at, "vision": self._final_at, "fetch": now}
        for stage, end in ends.items():
            seconds = max(0.0, min(end, now) - began)
            self.credit_waits({stage: seconds})
            began += seconds

    def _first_call(self, transfer: _Transfer) -> FetchCall:
        """Rows that are read in place cost nothing to ask for, so one call can confirm and pin."""
        hints = map(tensor_pb2.Location.FromString, transfer.lease.locations)
        transfer.routes = self._routes(hints)
        in_place = transfer.routes and isinstance(transfer.routes[0][0], InPlace)
        return self._call(transfer, range(transfer.item.num_pads if in_place else 0))

    def _routes(self, locations: Iterable[tensor_pb2.Location]) -> list[_Route]:
        offered = {str(location.WhichOneof("place")): location for location in locations}
        offered[grpc_stream.NAME] = tensor_pb2.Location()
        return [
            (receiver, offered[receiver.name])
            for receiver in self._intake.receivers
            if receiver.name in offered and receiver.reaches(offered[receiver.name])
        ]

    def _unreachable(self, held: encoder_pb2.HeldTensor) -> InvalidHandoffError:
        ours = [receiver.name for receiver in self._intake.receivers]
        theirs = [*(location.WhichOneof("place") for location in held.locations), grpc_stream.NAME]
        message = f"this reader is held to {ours}, which cannot reach rows offered by {theirs}"
        return InvalidHandoffError("fetch.no_transport", message)

    async def _fetch_from(self, start: int) -> None:
        needed: dict[_Transfer, int] = {}
        for index, rows, _ in self._checked.window(start, self._checked.num_tokens).placements:
            if index in self._transfers:
                needed.setdefault(self._transfers[index], rows.start)
        # Every item is pinned at once, and then they are read in prompt order.
        calls = [
            each.pin or self._call(each, range(row, each.item.num_pads))
            for each, row in needed.items()
        ]
        await self._find_memory(list(needed), self._held)
        for transfer, call in zip(needed, calls, strict=True):
            transfer.ready = needed[transfer]
            await self._receive_or_resume(transfer, call)

    async def _find_memory(self, transfers: list[_Transfer], held: ExitStack) -> None:
        for transfer in transfers:
            receiver, location = transfer.routes[0]
            if isinstance(receiver, InPlace):
                transfer.mapped = receiver.map(location, transfer.item.rows)
                held.callback(transfer.mapped.release)
                if not isinstance(transfer.mapped.rows, int):
                    transfer.rows = transfer.mapped.rows
        copied, buffers = [each for each in transfers if not each.mapped], self._intake.buffers
        if not copied:
            return
        sizes = [each.item.rows.num_bytes for each in copied]

        def grant(slots: list[Slot]) -> None:  # private memory, which needs no opening
            for transfer, slot in zip(copied, slots, strict=True):
                held.callback(buffers.free, slot)
                transfer.rows = slot.array(transfer.item.rows)

        buffers.require_room(sizes)
        await buffers.reserve(lambda: sizes, grant)
        self._buffered_at = time.monotonic()

    async def _receive_or_resume(self, transfer: _Transfer, call: FetchCall) -> None:
        try:
            await self._receive(transfer, call)
        except (CorruptDataError, UnavailableError) as error:
            call.close()
            await self._resume(transfer, call.rows.stop, error)

    async def _resume(self, transfer: _Transfer, stop: int, error: MMHandoffError) -> None:
        """Retry once from the last verified row, by the next transport if there is one."""
        if transfer.mapped:
            raise error
        transfer.routes = transfer.routes[1:] or transfer.routes
        name = transfer.routes[0][0].name
        _log.warning("resuming a fetch at row %d by %s after %s", transfer.ready, name, error.rule)
        await self._receive(transfer, self._call(transfer, range(transfer.ready, stop)))

    async def _receive(self, transfer: _Transfer, call: FetchCall) -> None:
        receiver, location = transfer.routes[0]

        def advance(stop: int) -> None:
            if stop <= transfer.ready:  # rows that the prefix cache covers
                return
            self.credit((stop - transfer.ready) * self._row_bytes, receiver.name)
            transfer.ready, self._final_at = stop, call.final_at
            self._progress.set()

        held = await call.confirm(self._checked.handoff.model, transfer.item)
        awaited = partial(getattr, transfer, "awaited")
        await receiver.receive(
            Incoming(held, location, call.blocks(), call.rows, transfer.rows, advance, awaited)
        )
        if not transfer.mapped:
            call.close()

    def _call(self, transfer: _Transfer, rows: range) -> FetchCall:
        lease = transfer.lease
        request = encoder_pb2.FetchRequest(
            lease_id=lease.id, row_start=rows.start, row_stop=rows.stop
        )
        if rows:
            receiver, _ = transfer.routes[0]
            request.transport, request.checksums = receiver.name, receiver.checksums
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        channel = self._intake.channel_for(lease.address)
        call = FetchCall(channel, lease.address, request, timeout, self._intake.token)
        self._held.callback(call.close)
        return call


class RangeReader(RowReader):
    """For a receiver that keeps rows itself, and asks for the ranges that it lacks."""

    def __init__(self, checked: CheckedHandoff, intake: Intake) -> None:
        super().__init__(checked, intake)
        self._pinned: dict[int, _Transfer] = {}

    async def pin(self, rows_by_index: Mapping[int, range]) -> None:
        """Let `lend` give these rows even after their leases have ended.

        Each has a Fetch that is left unread. That moves no rows, except in the gRPC stream, where
        an encoder sends as far ahead as flow control lets it.
        """
        calls = {
            index: self._call(self._transfers[index], rows) for index, rows in rows_by_index.items()
        }
        for index, call in calls.items():
            await call.confirm(self._checked.handoff.model, self._transfers[index].item)
            self._pinned[index] = replace(self._transfers[index], pin=call)

    async def lend(
        self, index: int, rows: range, step: int, into: Array | None = None
    ) -> AsyncGenerator[tuple[Array, range], None]:
        """The item's tensor and the rows that are new in it, as each multiple of `step` is passed.

        Copy them, and then call `verify`. If `rows` begin among pinned ones, all of those come in
        their place, since a pin can be read only once. Several items may be lent at a time.

        `into` is the caller's own tensor for the item. Where it can be, it is received into and
        given back, and then needs no copying. Only its `rows` are written.
        """
        if (pinned := self._pinned.get(index)) and pinned.pin and rows.start in pinned.pin.rows:
            self._transfers[index] = self._pinned.pop(index)
        transfer = self._transfers[index]
        call, transfer.pin = transfer.pin or self._call(transfer, rows), None
        with ExitStack() as held:
            held.callback(call.close)
            held.callback(transfer.unmap)
            is_received = not isinstance(transfer.routes[0][0], InPlace)
            if into is not None and is_received and call.rows == rows:
                transfer.rows = into
            else:
                await self._find_memory([transfer], held)
            transfer.ready = lent = call.rows.start
            task = asyncio.create_task(self._receive_or_resume(transfer, call))
            task.add_done_callback(lambda _: self._progress.set())
            try:
                while lent < call.rows.stop:
                    due = min(lent - lent % step + step, call.rows.stop)
                    await self._wait_until(transfer, due, task)
                    stop = min(transfer.ready, due + _MOST_LENT_BYTES // self._row_bytes)
                    yield transfer.rows, range(lent, stop)
                    lent = stop
            finally:
                task.cancel()
                await outlast(task)

    def _first_call(self, transfer: _Transfer) -> FetchCall:
        return self._call(transfer, range(0))
