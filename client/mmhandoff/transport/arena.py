"""A byte budget, as one stretch of memory that is handed out in slots and reused.

Most of the cost of moving a large tensor is in touching fresh pages. Slots are taken from the
lowest free address, so pages are touched once and then serve tensors of every size.
"""

from __future__ import annotations

import asyncio
import mmap
import secrets
from bisect import insort
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mmhandoff.core.errors import LimitExceededError, OverloadedError, UnavailableError
from mmhandoff.core.tensor import DTYPES, Array, TensorHandle
from mmhandoff.transport.segment import Segment
from mmhandoff.transport.threads import run_to_end

GENERATION_BYTES = 8
_HEADER_BYTES = 64  # ends with the generation, and keeps rows on a cache line's boundary
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


@dataclass(eq=False)
class Slot:
    start: int
    stop: int
    generation: int
    memory: mmap.mmap
    segment: str | None = None  # the name of `memory`, if other processes can map it

    @property
    def num_bytes(self) -> int:
        return self.stop - self.start

    @property
    def offset(self) -> int:
        return self.start + _HEADER_BYTES

    def array(self, handle: TensorHandle) -> Array:
        return view(self.memory, self.offset, handle)


def view(memory: mmap.mmap | bytes, offset: int, handle: TensorHandle) -> Array:
    data = np.frombuffer(memory, np.uint8, handle.num_bytes, offset)
    return data.view(DTYPES[handle.dtype]).reshape(handle.shape)


class Twin(Protocol):
    """Memory elsewhere, with a copy of each slot at the same offset."""

    def stamp(self, slot: Slot, generation: int) -> None: ...

    def write(self, slot: Slot, first_row: int, rows: Array) -> None: ...


@dataclass(eq=False)
class _Claim:
    sizes: Callable[[], Sequence[int]]
    grant: Callable[[list[Slot]], object]
    granted: asyncio.Future[None]


class Arena:
    """For one event loop. With a `segment` of the same size, slots lie there while it has room."""

    def __init__(self, size: int, segment: Segment | None = None, wait_seconds: float = 0) -> None:
        self.size = size
        self.used_bytes = 0
        self.twin: Twin | None = None
        # Slots that nobody needs, oldest first, each with the call that frees it.
        self.evictable: dict[Slot, Callable[[], object]] = {}
        self._segment = segment
        self._private = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        with suppress(AttributeError, OSError):  # where there are none, this is only slower
            self._private.madvise(mmap.MADV_HUGEPAGE)
        self._wait_seconds = wait_seconds
        self._slots: set[Slot] = set()
        self._generation = secrets.randbits(62)  # so that no row's bytes can pass for one
        self._claims: list[_Claim] = []

    @property
    def memory(self) -> mmap.mmap:
        """Where every slot lies, provided that any segment has been backed to its end."""
        return self._segment.memory if self._segment else self._private

    @property
    def num_waiting(self) -> int:
        return len(self._claims)

    @staticmethod
    def size_for(sizes: Iterable[int]) -> int:
        return sum(_HEADER_BYTES + size + -size % _HEADER_BYTES for size in sizes)

    def require_room(self, sizes: Sequence[int]) -> None:
        """Refuse what could not be held even if nothing else were."""
        if sizes and self.size_for([max(sizes)]) > self.size:
            message = f"bytes of one item's rows: {max(sizes)}, but max_held_bytes is {self.size}"
            raise LimitExceededError("limit.held_bytes", message)
        if self.size_for(sizes) > self.size:
            raise OverloadedError(
                "overload.held_bytes",
                f"{len(sizes)} items need {self.size_for(sizes)} bytes at once, but "
                f"max_held_bytes is {self.size}",
            )

    def places(self, sizes: Sequence[int], around: Iterable[Slot]) -> list[int] | None:
        """The lowest starts at which all of these fit, if only the slots `around` are in use."""
        taken, starts = sorted((slot.start, slot.stop) for slot in around), []
        for size in (self.size_for([each]) for each in sizes):
            start = 0
            for low, high in taken:
                if low - start >= size:
                    break
                start = high
            if start + size > self.size:
                return None
            insort(taken, (start, start + size))
            starts.append(start)
        return starts

    async def reserve(
        self, sizes: Callable[[], Sequence[int]], grant: Callable[[list[Slot]], object]
    ) -> None:
        """Wait in turn until all of `sizes()` fit, which may change meanwhile, or give up.

        `grant` owns the slots from the moment that they are taken, so a cancel cannot lose one.
        In an arena with a segment, each must be opened before it is used.
        """
        claim = _Claim(sizes, grant, asyncio.get_running_loop().create_future())
        self._claims.append(claim)
        self._serve_claims()
        if claim.granted.done():
            return
        try:
            await asyncio.wait([claim.granted], timeout=self._wait_seconds)
        finally:
            if claim in self._claims:
                self._claims.remove(claim)
                self.wake_waiters()
        if not claim.granted.done():
            error = OverloadedError(
                "overload.held_bytes",
                f"no room for {sum(sizes())} bytes of rows came free in {self._wait_seconds} s; "
                f"{self.used_bytes} of {self.size} are held",
            )
            error.retry_after = self._wait_seconds
            raise error

    async def open(self, slot: Slot) -> None:
        """Settle which memory the slot is in, and stamp its generation there."""
        segment = self._segment
        if segment and (
            slot.stop <= segment.backed_bytes or await run_to_end(lambda: segment.back(slot.stop))
        ):
            slot.memory, slot.segment = segment.memory, segment.name
        self._stamp(slot, slot.generation)

    def shrink(self, slot: Slot, num_bytes: int) -> None:
        stop = slot.start + self.size_for([num_bytes])
        self.used_bytes -= slot.stop - stop
        slot.stop = stop
        self.wake_waiters()

    def free(self, slot: Slot) -> None:
        with suppress(UnavailableError):  # a twin that has failed takes no new rows either
            self._stamp(slot, 0)
        self._slots.remove(slot)
        self.used_bytes -= slot.num_bytes
        self.wake_waiters()

    def wake_waiters(self) -> None:
        """Call it when a slot has become evictable."""
        if self._claims:
            asyncio.get_running_loop().call_soon(self._serve_claims)

    def _serve_claims(self) -> None:
        is_blocked = False  # first come, first served, so that a large claim is not starved
        for claim in list(self._claims):
            sizes = claim.sizes()
            if (slots := None if is_blocked and sizes else self._take(sizes)) is None:
                is_blocked = True
                continue
            self._claims.remove(claim)
            claim.grant(slots)
            claim.granted.set_result(None)

    def _take(self, sizes: Sequence[int]) -> list[Slot] | None:
        while (starts := self.places(sizes, self._slots)) is None:
            if self.places(sizes, self._slots - self.evictable.keys()) is None:
                return None
            next(iter(self.evictable.values()))()
        slots = []
        for start, size in zip(starts, sizes, strict=True):
            self._generation += 1
            slots.append(
                Slot(start, start + self.size_for([size]), self._generation, self._private)
            )
        self._slots.update(slots)
        self.used_bytes += self.size_for(sizes)
        return slots

    def _stamp(self, slot: Slot, generation: int) -> None:
        stamp = generation.to_bytes(GENERATION_BYTES, "little")
        slot.memory[slot.offset - GENERATION_BYTES : slot.offset] = stamp
        if self.twin:
            self.twin.stamp(slot, generation)
