"""Which addresses a new slot gets, and which free pages go back to the kernel.

Most of the cost of moving a large tensor is in touching fresh pages, so warm ones are used first.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Sequence

from mmhandoff.transport.ranges import Range, Ranges

_NUM_CANDIDATES = 4


class AddressSpace:
    """An arena's addresses, with no memory behind them.

    `warm` lies within `free`, and `free` within `unheld`.
    """

    def __init__(self, span: int) -> None:
        self.unheld = Ranges(span)  # free or cached
        self.free = Ranges(span)
        self.warm = Ranges()  # used before, so probably resident

    def occupy(self, start: int, stop: int) -> None:
        for ranges in (self.unheld, self.free, self.warm):
            ranges.remove(start, stop)

    def vacate(self, start: int, stop: int) -> None:
        for ranges in (self.unheld, self.free, self.warm):
            ranges.add(start, stop)

    def pack(self, lengths: Sequence[int], avoiding: Iterable[Range]) -> list[int] | None:
        """A start for each length, by best fit, as if nothing were cached. None if one fails."""

        def choose(length: int) -> int | None:
            gap = self.unheld.best_fit(length)
            return gap[0] if gap else None

        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        starts = self._plan([lengths[index] for index in order], avoiding, choose, [self.unheld])
        return starts and [start for _, start in sorted(zip(order, starts, strict=True))]

    def place(
        self, lengths: Sequence[int], avoiding: Iterable[Range], oldest: Sequence[int]
    ) -> list[int] | None:
        """A start for each length, chosen to touch few fresh pages and evict few cached slots.

        `oldest` are the addresses of the first slots to evict. This can fail where `pack` does not,
        since one start may split the gap that another needs.
        """

        def choose(length: int) -> int | None:
            start = self._in_free(length)
            return self._over_cached(length, oldest) if start is None else start

        return self._plan(lengths, avoiding, choose, [self.unheld, self.free, self.warm])

    def cool(self, max_warm_bytes: int) -> list[Range]:
        """Give up the shortest warm ranges, until only `max_warm_bytes` are left.

        Returns their pages, for the kernel to take back, except any page that a slot shares.
        """
        pages = []
        while (excess := self.warm.num_bytes - max_warm_bytes) > 0:
            start, stop = self.warm.best_fit(1) or (0, 0)
            start = max(start, stop - excess)
            self.warm.remove(start, stop)
            low, high = self.free.around(start) or (start, stop)
            first = max(page_below(start), page_above(low))
            last = min(page_above(stop), page_below(high))
            if first < last:
                pages.append((first, last))
        return pages

    def _plan(
        self,
        lengths: Sequence[int],
        avoiding: Iterable[Range],
        choose: Callable[[int], int | None],
        sets: Sequence[Ranges],
    ) -> list[int] | None:
        """Choose the starts in turn, hiding each from the next choice. `sets` end up unchanged."""
        taken = [(ranges, ranges.remove(*each)) for each in avoiding for ranges in sets]
        starts: list[int] = []
        for length in lengths:
            if (start := choose(length)) is None:
                break
            starts.append(start)
            if len(starts) < len(lengths):
                taken += [(ranges, ranges.remove(start, start + length)) for ranges in sets]
        for ranges, parts in taken:
            for part in parts:
                ranges.add(*part)
        return starts if len(starts) == len(lengths) else None

    def _in_free(self, length: int) -> int | None:
        """A start that evicts nothing: in warm pages, or else beside them, or else anywhere."""
        if warm := self.warm.best_fit(length):
            return warm[0]
        for address, _ in self.warm.longest(_NUM_CANDIDATES):
            if (start := _start_near(address, length, self.free)) is not None:
                return start
        cold = self.free.best_fit(length)
        return cold[0] if cold else None

    def _over_cached(self, length: int, oldest: Sequence[int]) -> int | None:
        """A start at one of the oldest slots, unless another evicts under half as many bytes."""
        if (gap := self.unheld.best_fit(length)) is None:
            return None
        anchors = [((self.free.around(each - 1) or (each,))[0], 1) for each in oldest]
        anchors += [(start, 2) for start, _ in (*self.free.longest(_NUM_CANDIDATES), gap)]
        costs: dict[int, int] = {}
        for address, weight in anchors:
            if (start := _start_near(address, length, self.unheld)) is not None:
                cached = self.free.missing(start, start + length)
                costs.setdefault(start, weight * sum(high - low for low, high in cached))
        return min(costs, key=costs.__getitem__)


def _start_near(address: int, length: int, ranges: Ranges) -> int | None:
    """`address`, or as little below it as keeps `length` bytes in the range that it is in."""
    low, high = ranges.around(address) or (0, 0)
    return min(address, high - length) if high - low >= length else None


def page_below(address: int) -> int:
    return address - address % mmap.PAGESIZE


def page_above(address: int) -> int:
    return address + -address % mmap.PAGESIZE
