"""A worker's one copy of each item's rows. Requests share it, and it then stays as a cache."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mmhandoff.core.tensor import Array, TensorHandle
from mmhandoff.transport.arena import Arena, Slot
from mmhandoff.transport.ranges import Ranges
from mmhandoff.transport.threads import run_to_end

# A copy under this size stays on the event loop, since each hop to or from a thread must wait for
# the model to let go of the GIL.
_COPIED_HERE_BYTES = 8 << 20


@dataclass(eq=False)
class Copy:
    """One item's rows. A row that is present is never written again, so any thread may read it."""

    slot: Slot
    rows: Array
    present: Ranges = field(default_factory=Ranges)
    holders: list[Callable[[], None]] = field(default_factory=list)  # called when rows come
    filling: asyncio.Lock = field(default_factory=asyncio.Lock)

    def first_gap(self, start: int) -> range | None:
        gaps = self.present.missing(start, len(self.rows))
        return range(*gaps[0]) if gaps else None

    def around(self, row: int) -> range:
        """The unbroken range of present rows that contains `row` or ends at it. It may be empty."""
        found = self.present.around(row) or self.present.around(row - 1)
        return range(*found or (row, row))

    async def take(self, source: Array, rows: range, verify: Callable[[], None]) -> None:
        """Copies in those of `rows` that are not yet present. Call it with `filling` held."""
        gaps = self.present.missing(rows.start, rows.stop)

        def copy() -> None:
            for start, stop in gaps:
                self.rows[start:stop].view(np.uint8)[...] = source[start:stop].view(np.uint8)

        if source is not self.rows:  # otherwise they were received in place
            if len(rows) * self.rows.strides[0] < _COPIED_HERE_BYTES:
                copy()
            else:
                await run_to_end(copy)
        verify()
        for gap in gaps:
            self.present.add(*gap)
        for tell in self.holders:
            tell()


class Copies:
    """The copies by item hash, for one event loop. Confirm an item's lease before asking for it."""

    def __init__(self, max_bytes: int, wait_seconds: float) -> None:
        self._arena = Arena(max_bytes, wait_seconds=wait_seconds)
        self._by_item: dict[str, Copy] = {}

    @property
    def held_bytes(self) -> int:
        return self._arena.used_bytes - self._arena.cached_bytes

    def require_room(self, handles: Mapping[str, TensorHandle]) -> None:
        self._arena.require_room([handle.num_bytes for handle in handles.values()])

    async def hold(
        self, handles: Mapping[str, TensorHandle], tell: Callable[[str], None], held: ExitStack
    ) -> dict[str, Copy]:
        """Reserves room for all of a request's items, until `held` is closed.

        They are reserved together, or two requests could each wait for the room that the other has.
        `tell` is called with an item's hash whenever that item gains rows.
        """

        def lacking() -> list[str]:
            return [item for item in handles if item not in self._by_item]

        def grant(slots: list[Slot]) -> None:
            for item, slot in zip(lacking(), slots, strict=True):
                self._by_item[item] = Copy(slot, slot.array(handles[item]))
            for item in handles:
                self._arena.uncache(self._by_item[item].slot)
                self._by_item[item].holders.append(holder := partial(tell, item))
                held.callback(self._let_go, item, holder)

        await self._arena.reserve(
            lambda: [handles[item].num_bytes for item in lacking()],
            grant,
            lambda: [self._by_item[item].slot for item in handles if item in self._by_item],
        )
        return {item: self._by_item[item] for item in handles}

    def clear_cache(self) -> None:
        while self._arena.cached_bytes:
            self._arena.evict_oldest()

    def _let_go(self, item: str, holder: Callable[[], None]) -> None:
        copy = self._by_item[item]
        copy.holders.remove(holder)
        if copy.holders:
            return
        if copy.present.num_bytes:
            self._arena.cache(copy.slot, partial(self._discard, item))
        else:
            self._discard(item)

    def _discard(self, item: str) -> None:
        self._arena.free(self._by_item.pop(item).slot)
