"""One item in the encoder, from its bytes to its last row. Requests with its key share it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, Future
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import TypeVar

from mmhandoff.adapters.interface import Expansion
from mmhandoff.core.errors import CallCancelledError, InternalError, MMHandoffError
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.rules import items
from mmhandoff.core.tensor import Array, TensorHandle
from mmhandoff.server.encoder import pruning
from mmhandoff.server.encoder.rows import store_rows
from mmhandoff.server.handler import as_typed
from mmhandoff.server.telemetry import Metrics, Stopwatch
from mmhandoff.transport.arena import Arena, Slot

T = TypeVar("T")
Prepare = Callable[[], tuple[Expansion, Iterator[Array]]]
_Outcome = Future[MMHandoffError | None]


@dataclass(frozen=True)
class EncoderContext:
    model: ModelIdentity
    arena: Arena
    media_thread: Executor
    tower_thread: Executor
    metrics: Metrics


class EncodedItem:
    """It is prepared at once, and waits for `start` before it takes memory or runs the tower."""

    def __init__(
        self,
        key: bytes,
        prepare: Prepare,
        pruning_rate: float,
        context: EncoderContext,
    ) -> None:
        self.key = key
        self.pruning_rate = pruning_rate
        self.num_holders = 0  # requests, leases and pins
        self.has_passed_rules = False
        self.is_whole = False
        self.is_being_sent = False  # a second core then does more good sending than copying
        self.expansion: Expansion
        self.handle: TensorHandle  # with no source; unpruned until the item is whole
        self.mask: pruning.Mask | None = None
        self.slot: Slot | None = None
        self.error: MMHandoffError | None = None
        self._context = context
        self._is_prepared = False
        self._is_placed = False
        self._is_abandoned = False
        self._num_ready = 0
        self._predecessor: EncodedItem | None = None
        self._changed = asyncio.Event()
        self._prepare: Prepare | None = prepare  # it holds the media's bytes
        self._task = asyncio.create_task(self._make())

    @property
    def reserved(self) -> Slot:
        if self.slot is None:
            raise InternalError(
                "internal.failure", "an item's rows were used before it was started"
            )
        return self.slot

    @property
    def rows(self) -> Array:
        return self.reserved.array(self.handle)

    def start(self, slot: Slot, after: EncodedItem | None) -> None:
        """Items of one request take the tower in prompt order, since prefill reads them so."""
        self.slot, self._predecessor = slot, after
        self._announce()

    def discard(self) -> None:
        """Stop any work. The slot is freed once no thread can be writing to it."""
        self._is_abandoned, self._prepare = True, None
        self._announce()
        if self._task.done():
            self._free()
        else:
            self._task.add_done_callback(lambda _: self._free())

    async def prepared(self) -> None:
        await self._until(lambda: self._is_prepared)

    async def placed(self) -> None:
        """From then on its slot's location is final."""
        await self._until(lambda: self._is_placed)

    async def whole(self) -> None:
        await self._until(lambda: self.is_whole)

    async def ready(self, rows: range) -> AsyncIterator[range]:
        while rows:
            await self._until(lambda: self._num_ready > rows.start)  # noqa: B023
            stop = min(rows.stop, self._num_ready)
            yield range(rows.start, stop)
            rows = range(stop, rows.stop)

    def _prepare_once(self) -> tuple[Expansion, Iterator[Array]]:
        prepare, self._prepare = self._prepare, None
        if prepare is None:
            raise _abandoned()
        return prepare()

    async def _make(self) -> None:
        queue = self._context.metrics.queue_depth.labels
        try:
            with queue("media").track_inprogress():
                self.expansion, blocks = await self._run(
                    self._context.media_thread, self._prepare_once
                )
            grid, model = self.expansion.grid, self._context.model
            num_rows = grid.t * grid.cells_per_step(model.format.spatial_merge_size)
            self.handle = TensorHandle(model.dtype, (num_rows, model.row_width))
            self._is_prepared = True
            self._announce()
            await self._until(lambda: self.slot is not None)
            await self._context.arena.open(self.reserved)
            self._is_placed = True
            self._announce()
            with queue("tower").track_inprogress():
                if earlier := self._predecessor:
                    await asyncio.wait([earlier._task])
                    self._predecessor = None
                watch = Stopwatch()  # an Encode that returns early does not see this time
                await self._fill(blocks)
            watch.lap("tower")
            self._context.metrics.observe(watch.timings_ms)
            self._num_ready, self.is_whole = self.handle.shape[0], True
        except Exception as error:
            self.error = _detached(error)
        self._announce()

    async def _fill(self, blocks: Iterator[Array]) -> None:
        rows, tower = self.rows, self._context.tower_thread
        finished: _Outcome = Future()
        self._queue_step(blocks, 0, finished)
        if error := await asyncio.wrap_future(finished):
            raise _detached(error)
        if self.pruning_rate:
            self.mask = await self._run(tower, lambda: self._prune(rows))
            self.handle = replace(self.handle, shape=(int(self.mask.sum()), rows.shape[1]))
            self._context.arena.shrink(self.reserved, self.handle.num_bytes)

    def _queue_step(self, blocks: Iterator[Array], cursor: int, finished: _Outcome) -> None:
        # The context gives a failure's log line its request id.
        self._context.tower_thread.submit(copy_context().run, self._step, blocks, cursor, finished)

    def _step(self, blocks: Iterator[Array], cursor: int, finished: _Outcome) -> None:
        """Each step queues the next, so items take turns and the tower never waits for the loop."""
        try:
            if self._is_abandoned:
                raise _abandoned()
            num_rows = self.handle.shape[0]
            if (block := next(blocks, None)) is None:
                is_short = cursor < num_rows
                finished.set_result(_miscount(f"{cursor} rows of {num_rows}") if is_short else None)
                return
            self._store(block, cursor)
            cursor += len(block)
            # The last rows are withheld until the tower is known to have no more.
            if cursor < num_rows and not self.pruning_rate:
                self._task.get_loop().call_soon_threadsafe(self._publish, cursor)
            self._queue_step(blocks, cursor, finished)
        except Exception as error:
            finished.set_result(_detached(error))

    def _store(self, block: Array, cursor: int) -> None:
        rows = self.rows
        given = TensorHandle(block.dtype.name, block.shape)
        for broken in items.row_shape(given, len(block), self._context.model, "the tower's rows"):
            raise InternalError(broken.rule, broken.message)
        cells = len(rows) // self.expansion.grid.t
        if not 0 < len(block) <= len(rows) - cursor or len(block) % cells:
            raise _miscount(f"{len(block)} rows where {len(rows) - cursor} are due, {cells} a step")
        store_rows(block, rows, cursor, on_two_cores=not self.is_being_sent)
        if (twin := self._context.arena.twin) and not self.pruning_rate:
            twin.write(self.reserved, cursor, block)

    def _prune(self, rows: Array) -> pruning.Mask:
        mask = pruning.retention_mask(rows, self.expansion.grid.t, self.pruning_rate)
        for target, source in enumerate(mask.nonzero()[0]):  # in place, to stay within the budget
            rows[target] = rows[source]
        if twin := self._context.arena.twin:
            twin.write(self.reserved, 0, rows[: mask.sum()])
        return mask

    async def _run(self, thread: Executor, work: Callable[[], T]) -> T:
        def unless_abandoned() -> T:
            if self._is_abandoned:
                raise _abandoned()
            return work()

        return await asyncio.get_running_loop().run_in_executor(thread, unless_abandoned)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if error := self.error or (_abandoned() if self._is_abandoned else None):
                raise _detached(error)
            await self._changed.wait()

    def _publish(self, num_ready: int) -> None:
        self._num_ready = num_ready
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _free(self) -> None:
        if self.slot:
            self._context.arena.free(self.slot)
            self.slot = None


def _detached(error: Exception) -> MMHandoffError:
    """A copy with no traceback, which would keep the media and the pixels alive."""
    typed = as_typed(error)
    return type(typed)(typed.rule, typed.message, typed.field)


def _miscount(what: str) -> InternalError:
    return InternalError("rows.count_mismatch", f"the vision tower gave {what}")


def _abandoned() -> CallCancelledError:
    return CallCancelledError("rpc.cancelled", "nobody is waiting for this item")
