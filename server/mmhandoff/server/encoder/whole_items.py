"""Serves a back end that cannot plan. It prepares an item whole, and its rows come unbatched."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial

from mmhandoff.adapters.interface import (
    Encoder,
    Expansion,
    FrameList,
    HoldsPixels,
    Media,
    Options,
    Piece,
    Plan,
    SampledVideo,
    WritesInPlace,
)
from mmhandoff.core.errors import InternalError
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.rules import items
from mmhandoff.core.tensor import Array, TensorHandle
from mmhandoff.media import frame_list
from mmhandoff.server.encoder.failures import call_back_end, miscount
from mmhandoff.transport.budget import Budget
from mmhandoff.transport.threads import outlast

# For a back end that does not say what it holds. This is two RGB frames of 16x16, in float32.
_BYTES_PER_PATCH = 2 * 3 * 16 * 16 * 4

_StoreBlock = Callable[[Array, int], None]  # with its first row


class WholeItems:
    def __init__(
        self, backend: Encoder, thread: Executor, max_pixel_bytes: int, limits: Limits
    ) -> None:
        """`thread` also lays prompts out, as the released protocol promises."""
        self.pixels = Budget(max_pixel_bytes)
        self._backend = backend
        self._thread = thread
        self._limits = limits
        self._one_request, self._one_item = asyncio.Lock(), asyncio.Lock()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Sizes are known only afterwards, so one request at a time may overdraw the budget."""
        async with self._one_request:
            if room := await self.pixels.take(1):
                room.release()
            yield

    async def plan(
        self, media: Media | FrameList, options: Options, store: _StoreBlock, held: ExitStack
    ) -> Plan:
        """Its pixels count until `held` is closed."""
        # In the thread's own queue, a cancelled item would keep its file.
        async with self._one_item:
            run = asyncio.get_running_loop().run_in_executor
            prepared = run(self._thread, call_back_end, self._prepare, media, options)
            await outlast(prepared)
        expansion, blocks = prepared.result()
        grid = expansion.grid
        if share := await self.pixels.take(0):
            held.callback(share.release)
            estimate = grid.t * grid.h * grid.w * _BYTES_PER_PATCH
            share.resize(blocks.held_bytes if isinstance(blocks, HoldsPixels) else estimate)
        if isinstance(blocks, WritesInPlace):
            pieces = [Piece(grid, partial(_write_in_place, blocks, store))]
        else:
            tower = _Tower(blocks, grid.t, self._backend.model, store)
            pieces = [Piece(replace(grid, t=1), tower.step)] * grid.t
        return Plan(
            expansion=expansion,
            pieces=(piece for piece in pieces),
            num_pieces=len(pieces),
            piece_bytes=0,
            decoder_bytes=0,
        )

    def _prepare(
        self, media: Media | FrameList, options: Options
    ) -> tuple[Expansion, Iterator[Array]]:
        if isinstance(media, FrameList):
            frames = frame_list.decode_all(media.files, self._limits)
            media = Media(media.modality, SampledVideo(frames=frames, **media.timing))
        return self._backend.prepare(media, options)

    @staticmethod
    def run_tower(pieces: Sequence[Piece], into: Sequence[Array]) -> Sequence[Array]:
        for piece, rows in zip(pieces, into, strict=True):
            piece.pixels(rows)
        return into


def _write_in_place(pending: WritesInPlace, store: _StoreBlock, rows: Array) -> None:
    store(pending.write_into(rows), 0)


class _Tower:
    """Runs one item's iterator, whose blocks may be of any size, a step of the grid at a time."""

    def __init__(
        self, blocks: Iterator[Array], num_steps: int, model: ModelIdentity, store: _StoreBlock
    ) -> None:
        self._blocks = blocks
        self._num_steps = num_steps
        self._model = model
        self._store = store
        self._num_asked = self._num_stored = 0  # rows

    def step(self, place: Array) -> None:
        """A block is stored whole and at once, since the back end may then reuse its memory."""
        cells = len(place)
        self._num_asked += cells
        if self._num_asked <= self._num_stored:
            return
        num_rows = cells * self._num_steps
        if (block := next(self._blocks, None)) is None:
            raise miscount(f"{self._num_stored} rows of {num_rows}")
        given = TensorHandle(block.dtype.name, block.shape)
        for broken in items.row_shape(given, len(block), self._model, "the tower's rows"):
            raise InternalError(broken.rule, broken.message)
        due = num_rows - self._num_stored
        if not 0 < len(block) <= due or len(block) % cells:
            raise miscount(f"{len(block)} rows where {due} are due, {cells} a step")
        self._store(block, self._num_stored)
        self._num_stored += len(block)
        if len(block) == due and next(self._blocks, None) is not None:
            raise miscount(f"more than {num_rows} rows")
