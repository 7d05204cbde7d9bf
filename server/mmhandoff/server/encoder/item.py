"""One item in the encoder, from its bytes to its last row. Requests with its key share it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import cast

from mmhandoff.adapters.interface import (
    Encoder,
    Expansion,
    FrameList,
    Media,
    Options,
    Plan,
    PlansItems,
)
from mmhandoff.client.fields import invalid
from mmhandoff.core.errors import CallCancelledError, InternalError, MMHandoffError
from mmhandoff.core.keys import digest
from mmhandoff.core.tensor import Array, TensorHandle
from mmhandoff.server.calls import Stopwatch
from mmhandoff.server.encoder import pruning
from mmhandoff.server.encoder.failures import detached, is_misprediction, mispredicted
from mmhandoff.server.encoder.fleet import Errand
from mmhandoff.server.encoder.rows import check_rows, store_rows
from mmhandoff.server.encoder.scheduler import Job, Scheduler, Turns
from mmhandoff.server.encoder.stretches import Stretches
from mmhandoff.server.encoder.whole_items import WholeItems
from mmhandoff.server.metrics import Metrics
from mmhandoff.transport.arena import Arena, Slot
from mmhandoff.transport.threads import run_to_end


@dataclass(frozen=True)
class EncoderContext:
    backend: Encoder
    whole_items: WholeItems | None  # for a back end that cannot plan
    scheduler: Scheduler
    arena: Arena
    metrics: Metrics
    # The keys of files that have contradicted their headers.
    mispredicted: deque[bytes] = field(default_factory=lambda: deque(maxlen=1024))

    @property
    def pixel_bytes(self) -> int:
        whole = self.whole_items
        return whole.pixels.used_bytes if whole else self.scheduler.pixel_bytes


@dataclass(frozen=True)
class Source:
    """What an item is made from."""

    key: bytes
    media: Media | FrameList
    options: Options
    pruning_rate: float
    errand: Errand
    stretch_of: tuple[bytes, range] | None = None  # for a peer: the item's key, and these steps


class State(IntEnum):
    """An item passes through these in order, until it has an `error`."""

    PLANNING = auto()
    PLANNED = auto()  # its expansion and size are known, and it waits for a slot
    ENCODING = auto()  # its slot's location is final, and it has a job unless it is borrowed
    WHOLE = auto()


class EncodedItem:
    """It is planned at once. It has no pixels until it has a slot and its job is submitted."""

    def __init__(self, source: Source, context: EncoderContext) -> None:
        self.key = source.key
        self._is_exact = source.key in context.mispredicted
        key = source.stretch_of[0] if source.stretch_of else source.key
        self._steps = source.stretch_of[1] if source.stretch_of else None
        # An engine may have cached the first rows of the plan that proved wrong.
        self.content_key = digest(["exact"], key) if self._is_exact else key
        self.pruning_rate = 0.0 if source.stretch_of else source.pruning_rate
        # A batch changes the last bits of a row, and those decide ties in pruning.
        self.runs_alone = bool(source.pruning_rate)
        self.state = State.PLANNING
        self.error: MMHandoffError | None = None
        self.expansion: Expansion
        self.unpruned: TensorHandle  # with no source
        self.handle: TensorHandle  # the same until the item is whole
        self.mask: pruning.Mask | None = None
        self.slot: Slot | None = None
        self.job: Job | None = None
        self.num_holders = 0  # requests, leases and pins
        self.num_waiters = 0  # requests that have let go of it while they wait for room
        self.has_passed_rules = False
        self.is_borrowed = False  # its home is being asked for it
        self.is_being_sent = False  # if so, copy on one thread, so that the sender keeps a core
        self._context = context
        self._num_ready = 0
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._make([source]))  # once done, the file is let go

    @property
    def reserved(self) -> Slot:
        if self.slot is None:
            raise InternalError("internal.failure", "an item's rows were used before it had room")
        return self.slot

    @property
    def rows(self) -> Array:
        return self.reserved.array(self.handle)

    @property
    def num_kept(self) -> int:
        return pruning.num_kept(self.unpruned.shape[0], self.expansion.grid.t, self.pruning_rate)

    @property
    def plan_key(self) -> bytes:
        """Encoders that agree on this make the same rows for the same layout."""
        grid = self.expansion.grid
        return digest(vars(self.expansion) | {"grid": [grid.t, grid.h, grid.w]}, self.content_key)

    def start(self, slot: Slot) -> None:
        self.slot = slot
        self._announce()

    def discard(self) -> None:
        """Stop any work. The slot is freed once no thread can be writing to it."""
        self.error = self.error or CallCancelledError("rpc.cancelled", "nobody wants this item")
        self._announce()
        if self.task.cancel():
            self.task.add_done_callback(lambda _: self._free())
        else:
            self._free()

    async def reaches(self, state: State) -> None:
        await self._until(lambda: self.state >= state)

    async def ready(self, rows: range) -> AsyncIterator[range]:
        while rows:
            await self._until(lambda: self._num_ready > rows.start)  # noqa: B023
            stop = min(rows.stop, self._num_ready)
            yield range(rows.start, stop)
            rows = range(stop, rows.stop)

    def accept(self, rows: Array, first_row: int) -> None:
        if not self._context.whole_items:  # whose blocks have been through `_store_block`
            check_rows(rows, first_row)
            self._mirror(rows, first_row)

    def publish(self, num_rows: int) -> None:
        if not self.pruning_rate:
            self._num_ready = num_rows
            self._announce()

    async def _make(self, sources: list[Source]) -> None:
        queue = self._context.metrics.queue_depth.labels
        errand = sources[0].errand
        try:
            with ExitStack() as held:
                with queue("media").track_inprogress():
                    plan = await self._plan(sources.pop(), held)
                await self._place(plan)
                with queue("tower").track_inprogress():
                    await self._encode(plan, errand)
        except asyncio.CancelledError:
            pass  # by `discard`. A cancelled task would keep its traceback, and so the file.
        except Exception as error:
            self.error = detached(error)
            if is_misprediction(self.error) and self.key not in self._context.mispredicted:
                self._context.mispredicted.append(self.key)
        self.job = None
        self._announce()

    async def _plan(self, source: Source, held: ExitStack) -> Plan:
        context = self._context
        if whole := context.whole_items:
            return await whole.plan(source.media, source.options, self._store_block, held)
        steps = cast(PlansItems, context.backend).plan(source.media, source.options, self._is_exact)
        job = Job(steps, is_brief=source.media.modality == "image")
        context.scheduler.submit({job: 0}, Turns())
        return cast(Plan, await context.scheduler.outcome(job))

    async def _place(self, plan: Plan) -> None:
        grid, model = plan.expansion.grid, self._context.backend.model
        if (steps := self._steps) is not None and not _is_stretch(steps, plan):
            raise invalid("steps", f"are {steps}, which are not whole pieces of {grid.t} steps")
        num_rows = len(steps or range(grid.t)) * grid.cells_per_step(
            model.format.spatial_merge_size
        )
        self.expansion = plan.expansion
        self.handle = self.unpruned = TensorHandle(model.dtype, (num_rows, model.row_width))
        self._enter(State.PLANNED)
        await self._until(lambda: self.slot is not None)
        # One that replaces an evicted item was given a slot of that one's size.
        if self.reserved.num_bytes != Arena.size_for([self.handle.num_bytes]):
            raise mispredicted()
        await self._context.arena.open(self.reserved)

    async def _encode(self, plan: Plan, errand: Errand) -> None:
        watch = Stopwatch()  # an Encode that returns early does not see this time
        watch.begin("tower")
        rows, context = self.rows, self._context
        steps = self._steps or range(plan.expansion.grid.t)
        stretches = Stretches(plan, steps, self, context.scheduler, errand)
        # A peer's rows reach a twin only at the end, and a pruned item has none to read till then.
        early = not context.arena.twin and not self.pruning_rate
        shares = not self._is_exact  # peers would each have to decode all of such a file
        home = errand.home() if shares else None
        if not (home and await self._borrow(stretches, home, early)):
            self.job = stretches.divide() if shares else stretches.alone()
            if home:  # its requests have already submitted their jobs
                stretches.submit(self.job)
            self._enter(State.ENCODING)
            await stretches.make(self.job, early)
            if self.pruning_rate:
                self.mask = await run_to_end(lambda: self._prune(rows))
        if self.mask is not None:
            self.handle = replace(self.handle, shape=(self.num_kept, rows.shape[1]))
        if (twin := context.arena.twin) and (self.pruning_rate or stretches.is_shared):
            await run_to_end(lambda: twin.write(self.reserved, 0, self.rows))
        context.arena.shrink(self.reserved, self.handle.num_bytes)
        watch.stop()
        context.metrics.observe(watch.timings_ms)
        self._num_ready, self.state = self.handle.shape[0], State.WHOLE

    async def _borrow(self, stretches: Stretches, home: str, early: bool) -> bool:
        self.is_borrowed = True
        self._enter(State.ENCODING)
        delivery = await stretches.borrow(home, self.num_kept, early)
        self.is_borrowed = False
        if delivery is None or not self.pruning_rate:
            return delivery is not None
        self.mask = pruning.unpack(delivery.retention_mask, self.unpruned.shape[0], self.num_kept)
        return self.mask is not None

    def _store_block(self, block: Array, first_row: int) -> None:
        place = self.rows[first_row : first_row + len(block)]
        if block.ctypes.data == place.ctypes.data:  # the back end wrote it in place
            check_rows(block, first_row)
        else:
            store_rows(block, place, first_row, on_two_cores=not self.is_being_sent)
        self._mirror(block, first_row)

    def _mirror(self, rows: Array, first_row: int) -> None:
        if (twin := self._context.arena.twin) and not self.pruning_rate:
            twin.write(self.reserved, first_row, rows)

    def _prune(self, rows: Array) -> pruning.Mask:
        mask = pruning.retention_mask(rows, self.expansion.grid.t, self.pruning_rate)
        for target, source in enumerate(mask.nonzero()[0]):  # in place, to stay within the budget
            rows[target] = rows[source]
        return mask

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self.error:
                raise detached(self.error)
            await self._changed.wait()

    def _enter(self, state: State) -> None:
        self.state = state
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _free(self) -> None:
        if self.slot:
            self._context.arena.free(self.slot)
            self.slot = None


def _is_stretch(steps: range, plan: Plan) -> bool:
    end, size = plan.expansion.grid.t, plan.steps_per_piece
    is_on_pieces = not steps.start % size and (steps.stop == end or not steps.stop % size)
    return plan.pieces_of is not None and steps.start < steps.stop <= end and is_on_pieces
