"""A byte budget for rows, handed out in slots of one stretch of memory, and reused.

Slots never move. So that they do not stand in each other's way, the stretch is several times as
long as the budget, and free pages are given back to keep what is resident within the budget.
"""

from __future__ import annotations

import logging
import mmap
import resource
import secrets
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np

from mmhandoff.core.errors import (
    InternalError,
    LimitExceededError,
    OverloadedError,
    UnavailableError,
)
from mmhandoff.core.tensor import DTYPES, Array, TensorHandle
from mmhandoff.transport.address_space import AddressSpace
from mmhandoff.transport.budget import WaitingLine
from mmhandoff.transport.ranges import Range
from mmhandoff.transport.segment import Segment
from mmhandoff.transport.threads import run_to_end

_log = logging.getLogger("mmhandoff.transport")

GENERATION_BYTES = 8
_HEADER_BYTES = 64  # ends with the generation, and keeps rows on a cache line's boundary
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_SPAN_FACTOR = 4


@dataclass(eq=False)
class Slot:
    """One item's memory: a header that ends with `generation`, then the rows at `offset`."""

    start: int
    stop: int
    generation: int
    memory: mmap.mmap
    segment: str | None = None  # the name of `memory`, if other processes can map it
    is_open: bool = False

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
    """A second memory, such as a GPU's, with a copy of each slot at the same offset."""

    def stamp(self, slot: Slot, generation: int) -> None: ...

    def write(self, slot: Slot, first_row: int, rows: Array) -> None: ...


class Arena:
    """Slots within a budget of `size` bytes, for one event loop.

    With a `segment` of `span_for` bytes, slots lie in that shared memory while it has room.

    A `dense` arena keeps every slot within the first `size` bytes and gives no page back, as a twin
    and NIXL need. There a claim needs a gap between the held slots, and not only free bytes.
    """

    def __init__(
        self,
        size: int,
        segment: Segment | None = None,
        wait_seconds: float = 0,
        *,
        dense: bool = False,
    ) -> None:
        self.size = size
        self.used_bytes = 0  # includes `cached_bytes`
        self.cached_bytes = 0
        self.twin: Twin | None = None
        self._segment = segment
        self._span = segment.span_for(size) if segment and not dense else self.span_for(size, dense)
        self._private = mmap.mmap(-1, max(self._span, 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        # No further than `size`, since the kernel fills the holes in huge pages again.
        with suppress(AttributeError, OSError):  # where there are none, this is only slower
            self._private.madvise(mmap.MADV_HUGEPAGE, 0, size)
        self._wait_seconds = wait_seconds
        self._line = WaitingLine(size)
        self._addresses = AddressSpace(self._span)
        self._slots: dict[int, Slot] = {}  # by start
        self._cached: OrderedDict[Slot, Callable[[], object]] = OrderedDict()  # oldest first
        self._cached_starts: list[int] = []  # sorted
        self._generation = secrets.randbits(62)  # so that no row's bytes can pass for one

    @staticmethod
    def span_for(size: int, dense: bool) -> int:
        """The bytes of address space to map for a budget of `size`."""
        return size if dense or _are_addresses_limited() else size * _SPAN_FACTOR

    @property
    def memory(self) -> mmap.mmap:
        """Where every slot lies, provided that any segment has been backed to its end."""
        return self._segment.memory if self._segment else self._private

    @property
    def num_waiting(self) -> int:
        return len(self._line)

    @staticmethod
    def size_for(sizes: Iterable[int]) -> int:
        """The bytes that slots for tensors of these sizes take, with headers and alignment."""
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

    def has_room(self, sizes: Sequence[int]) -> bool:
        """Whether `reserve` would be granted at once."""
        return self._line.lets_pass(self.size_for(sizes)) and (
            self._pack(self._lengths(sizes), [], self._line.largest_need) is not None
        )

    async def reserve(
        self,
        sizes: Callable[[], Sequence[int]],
        grant: Callable[[list[Slot]], object],
        keeping: Callable[[], Iterable[Slot]] = lambda: (),
    ) -> None:
        """Wait in turn until all of `sizes()` fit, which may change meanwhile, or give up.

        `grant` owns the slots from the moment that they are taken, so a cancel cannot lose one.
        In an arena with a segment, each must be opened before it is used.

        `keeping()` are cached slots that `grant` will uncache. Other claims may evict them.
        This one does so only if they would leave it no gap in an otherwise empty arena.
        """

        def kept() -> list[Slot]:
            return [slot for slot in dict.fromkeys(keeping()) if slot in self._cached]

        def need() -> int:
            return self.size_for(sizes()) + sum(slot.num_bytes for slot in kept())

        def take(ahead: int) -> list[Slot] | None:
            while (slots := self._take(self._lengths(sizes()), hits := kept(), ahead)) is None:
                if not self._are_in_the_way(hits, self._lengths(sizes())):
                    return None
                self._evict(min(hits, key=lambda slot: slot.num_bytes))
            grant(slots)
            return slots + hits

        if not await self._line.wait(need, take, self._wait_seconds):
            error = OverloadedError(
                "overload.held_bytes",
                f"no room for {sum(sizes())} bytes of rows came free in {self._wait_seconds} s; "
                f"{self.used_bytes - self.cached_bytes} of {self.size} are held",
            )
            error.retry_after = self._wait_seconds
            raise error

    async def open(self, slot: Slot) -> None:
        """Settle which memory the slot is in, and stamp its generation there."""
        segment, place = self._segment, (slot.start, slot.stop)
        if segment and (
            segment.is_backed(*place) or await run_to_end(lambda: segment.back(*place))
        ):
            slot.memory, slot.segment = segment.memory, segment.name
        if self._slots.get(slot.start) is slot:  # or it was freed meanwhile
            slot.is_open = True
            self._stamp(slot, slot.generation)

    def shrink(self, slot: Slot, num_bytes: int) -> None:
        """Give back the end of a slot, which must not be cached."""
        if (stop := slot.start + self.size_for([num_bytes])) < slot.stop:
            self._addresses.vacate(stop, slot.stop)
            self.used_bytes -= slot.stop - stop
            slot.stop = stop
            self._line.recount(slot, slot.num_bytes)

    def free(self, slot: Slot) -> None:
        if self._slots.get(slot.start) is not slot:
            raise KeyError("the slot has been freed already")
        if slot.is_open:
            with suppress(UnavailableError):  # a twin that has failed takes no new rows either
                self._stamp(slot, 0)
        self.uncache(slot)
        del self._slots[slot.start]
        self._addresses.vacate(slot.start, slot.stop)
        self.used_bytes -= slot.num_bytes
        self._line.recount(slot, 0)

    def cache(self, slot: Slot, evict: Callable[[], object]) -> None:
        """Keep a slot that nobody needs, as the newest in the LRU. `evict` frees it at once."""
        self.uncache(slot)
        self._cached[slot] = evict
        insort(self._cached_starts, slot.start)
        self._addresses.unheld.add(slot.start, slot.stop)
        self.cached_bytes += slot.num_bytes
        self._line.recount(slot, 0)

    def uncache(self, slot: Slot) -> None:
        if slot in self._cached:
            del self._cached[slot]
            del self._cached_starts[bisect_left(self._cached_starts, slot.start)]
            self._addresses.unheld.remove(slot.start, slot.stop)
            self.cached_bytes -= slot.num_bytes

    def evict_oldest(self) -> None:
        self._evict(next(iter(self._cached)))

    def _evict(self, slot: Slot) -> None:
        self._cached[slot]()
        if self._slots.get(slot.start) is slot:
            raise InternalError("internal.failure", "the owner of an evicted slot did not free it")

    def _lengths(self, sizes: Sequence[int]) -> list[int]:
        return [self.size_for([size]) for size in sizes]

    def _avoiding(self, kept: Sequence[Slot], ahead: int) -> list[Range]:
        """The ranges that a claim must stay out of: the `kept` slots, and room for a waiting claim.

        With no addresses to spare, a claim that is passed needs a gap of `ahead`, not just bytes.
        """
        places = [(slot.start, slot.stop) for slot in kept]
        return [*places, (0, ahead)] if self._span == self.size else places

    def _pack(self, lengths: Sequence[int], kept: Sequence[Slot], ahead: int) -> list[int] | None:
        held_bytes = self.used_bytes - self.cached_bytes + sum(slot.num_bytes for slot in kept)
        if held_bytes + sum(lengths) > self.size:
            return None
        return self._addresses.pack(lengths, self._avoiding(kept, ahead))

    def _are_in_the_way(self, kept: Sequence[Slot], lengths: Sequence[int]) -> bool:
        """Whether the `kept` slots would leave no gap even in an otherwise empty arena."""
        return (
            bool(kept) and AddressSpace(self._span).pack(lengths, self._avoiding(kept, 0)) is None
        )

    def _take(self, lengths: Sequence[int], kept: Sequence[Slot], ahead: int) -> list[Slot] | None:
        if not lengths:
            return []
        if (packed := self._pack(lengths, kept, ahead)) is None:
            return None
        for slot in kept:  # they are about to be used, and the oldest go first
            self._cached.move_to_end(slot)
        # Not in a dense arena, where it would evict scattered slots and still leave no gap.
        while self._span > self.size and self.used_bytes + sum(lengths) > self.size:
            self.evict_oldest()
        oldest = [slot.start for slot in islice(self._cached, len(lengths) + 3)]
        starts = self._addresses.place(lengths, self._avoiding(kept, ahead), oldest) or packed
        slots = [self._occupy(at, at + length) for at, length in zip(starts, lengths, strict=True)]
        if pages := self._addresses.cool(self.size - self.used_bytes):
            self._give_back(pages)
        return slots

    def _occupy(self, start: int, stop: int) -> Slot:
        while index := bisect_left(self._cached_starts, stop):
            if (below := self._slots[self._cached_starts[index - 1]]).stop <= start:
                break
            self._evict(below)
        self._addresses.occupy(start, stop)
        self.used_bytes += stop - start
        self._generation += 1
        self._slots[start] = Slot(start, stop, self._generation, self._private)
        return self._slots[start]

    def _give_back(self, pages: Sequence[Range]) -> None:
        """Return pages to the kernel. A stamp there then reads as 0, just as `free` left it."""
        if self._segment:
            self._segment.punch(pages)
        for start, stop in pages:
            self._private.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def _stamp(self, slot: Slot, generation: int) -> None:
        stamp = generation.to_bytes(GENERATION_BYTES, "little")
        slot.memory[slot.offset - GENERATION_BYTES : slot.offset] = stamp
        if self.twin:
            self.twin.stamp(slot, generation)


@cache
def _are_addresses_limited() -> bool:
    """Whether memory that is mapped but never touched counts against a limit."""
    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)
    is_limited = any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)
    with suppress(OSError):
        is_limited |= Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    if is_limited:
        _log.info("mappings are limited here, so rows may wait for a gap although bytes are free")
    return is_limited
