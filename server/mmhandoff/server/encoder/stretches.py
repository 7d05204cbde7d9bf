"""Who makes which rows of one item: this encoder's tower, the item's home, or several peers."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from mmhandoff.adapters.interface import Piece, Plan
from mmhandoff.core.tensor import Array
from mmhandoff.server.encoder.fleet import Delivery, Errand, Order
from mmhandoff.server.encoder.scheduler import PIECES_PER_JOB, Job, Scheduler
from mmhandoff.transport.threads import outlast

_LEAST_PIECES = 2  # in a stretch
_MOST_STRETCHES = 8  # since each peer is sent the whole file


class _Target(Protocol):
    """The item whose slot is being filled."""

    pruning_rate: float
    runs_alone: bool

    @property
    def plan_key(self) -> bytes: ...

    @property
    def rows(self) -> Array: ...

    def accept(self, rows: Array, first_row: int) -> None:
        """Rows from this encoder's tower, on its thread."""

    def publish(self, num_rows: int) -> None: ...


@dataclass(eq=False)
class _Stretch:
    steps: range
    ready: int  # the step up to which its rows are final


class Stretches:
    """Fills a slot with `steps` of a plan. Whatever a peer fails to give is made here."""

    def __init__(
        self, plan: Plan, steps: range, target: _Target, scheduler: Scheduler, errand: Errand
    ) -> None:
        self.is_shared = False  # whether a peer has been asked for any of it
        self._plan, self._steps, self._target = plan, steps, target
        self._scheduler, self._errand = scheduler, errand
        self._loop = asyncio.get_running_loop()
        self._cells = len(target.rows) // len(steps)
        self._stretches = [_Stretch(steps, steps.start)]
        self._peers: list[str] = []  # one for each stretch but the first

    async def borrow(self, home: str, num_rows: int, early: bool) -> Delivery | None:
        """All of the item, from its home. With `early`, rows are final as they come."""
        return await self._ask(home, self._stretches[0], None, num_rows, early)

    def alone(self) -> Job:
        """This encoder's own job, which is what is left of the first stretch."""
        return self._job(self._stretches[0])

    def divide(self) -> Job:
        """As `alone`, once peers have been given their shares of what is left."""
        plan, first, end = self._plan, self._stretches[0].ready, self._steps.stop
        num_pieces = self._num_pieces(range(first, end))
        if plan.pieces_of and (most := min(num_pieces // _LEAST_PIECES, _MOST_STRETCHES)) > 1:
            self._peers = self._errand.helpers()[: most - 1]
            count = len(self._peers) + 1
            cuts = (-(-num_pieces * number // count) for number in range(count + 1))
            bounds = pairwise(min(first + cut * plan.steps_per_piece, end) for cut in cuts)
            self._stretches = [_Stretch(range(start, stop), start) for start, stop in bounds]
        return self.alone()

    def submit(self, job: Job, first_step: int = 0) -> None:
        """Work that a peer has left takes the request's turns, and no more than those."""
        place = self._errand.place + first_step / self._steps.stop
        self._scheduler.submit({job: place}, self._errand.team.turns)

    async def make(self, own: Job, early: bool) -> None:
        """Someone else submits `own`. However this ends, nothing writes to the slot any more."""
        first, *later = self._stretches
        shares = zip(self._peers, later, strict=True)
        tasks = [asyncio.create_task(self._delegate(*each, early)) for each in shares]
        try:
            await self._scheduler.outcome(own)
            self._advance(first, first.steps.stop)
            while tasks:  # in order, so that the failure is the one that comes first
                await tasks.pop(0)
        finally:
            if tasks:
                await _end(tasks)

    async def _delegate(self, peer: str, stretch: _Stretch, early: bool) -> None:
        num_rows = len(stretch.steps) * self._cells
        if await self._ask(peer, stretch, stretch.steps, num_rows, early) is None:
            self.submit(job := self._job(stretch), stretch.ready)
            await self._scheduler.outcome(job)
        if early:
            self._advance(stretch, stretch.steps.stop)

    async def _ask(
        self, peer: str, stretch: _Stretch, steps: range | None, num_rows: int, early: bool
    ) -> Delivery | None:
        def advance(arrived: int) -> None:
            """By whole pieces: if the peer fails, no row that has been read is written again."""
            done, per_piece = arrived // self._cells, self._plan.steps_per_piece
            if early and self._plan.pieces_of and arrived < num_rows:
                self._advance(stretch, stretch.steps.start + done - done % per_piece)

        self.is_shared = True
        into = self._target.rows[self._row_of(stretch.steps.start) :][:num_rows]
        # A video has no final rows until all of it has been pruned.
        silent = self._plan.num_pieces if self._target.pruning_rate and not steps else 1
        order = Order(self._target.plan_key, steps, into, advance, silent)
        return await self._errand.run(peer, order)

    def _job(self, stretch: _Stretch) -> Job:
        plan, steps = self._plan, range(stretch.ready, stretch.steps.stop)

        def accept(first_step: int, rows: Array) -> None:
            self._target.accept(rows, self._row_of(start := steps.start + first_step))
            # The last rows are withheld until the file is known to agree with its plan.
            if (stop := start + len(rows) // self._cells) < steps.stop:
                self._loop.call_soon_threadsafe(self._advance, stretch, stop)

        rows = self._target.rows[self._row_of(steps.start) : self._row_of(steps.stop)]
        pieces: Generator[Piece | None, None, None] = plan.pieces
        if plan.pieces_of and len(steps) < plan.expansion.grid.t:
            pieces = plan.pieces_of(steps)
        num_pieces = self._num_pieces(steps)
        return Job(
            pieces,
            plan.decoder_bytes + plan.piece_bytes * min(num_pieces, PIECES_PER_JOB),
            num_pieces,
            rows.reshape(len(steps), self._cells, -1),
            accept,
            runs_alone=self._target.runs_alone,
            is_brief=plan.expansion.modality == "image" or plan.num_pieces == 1,
        )

    def _advance(self, stretch: _Stretch, step: int) -> None:
        stretch.ready = max(stretch.ready, step)
        unfinished = (each.ready for each in self._stretches if each.ready < each.steps.stop)
        if (ready := next(unfinished, None)) is not None:  # the end is the item's to announce
            self._target.publish(self._row_of(ready))

    def _num_pieces(self, steps: range) -> int:
        plan = self._plan
        return -(-len(steps) // plan.steps_per_piece) if plan.pieces_of else plan.num_pieces

    def _row_of(self, step: int) -> int:
        return (step - self._steps.start) * self._cells


async def _end(tasks: list[asyncio.Task[None]]) -> None:
    """Empties the list: a task's traceback would keep it, and the file, in a cycle."""
    for task in tasks:
        task.cancel()
    ending = asyncio.gather(*tasks, return_exceptions=True)
    tasks.clear()
    await outlast(ending)
