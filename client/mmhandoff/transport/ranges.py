"""A set of bytes, kept as ranges that can be looked up by address or by length."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort

Range = tuple[int, int]  # start and stop


class Ranges:
    """Ranges that touch are merged. A call costs a binary search for each range that it meets."""

    def __init__(self, size: int = 0) -> None:
        self.num_bytes = 0
        self._starts: list[int] = []
        self._stops: dict[int, int] = {}  # by start
        self._by_length: list[tuple[int, int]] = []  # length and start
        self._insert(0, size)

    def around(self, address: int) -> Range | None:
        """The range that holds `address`, if any does."""
        index = bisect_right(self._starts, address) - 1
        if index < 0 or self._stops[start := self._starts[index]] <= address:
            return None
        return start, self._stops[start]

    def within(self, start: int, stop: int) -> list[Range]:
        """The parts of the set that lie between these addresses, in order."""
        first = max(bisect_right(self._starts, start) - 1, 0)
        met = self._starts[first : bisect_left(self._starts, stop)]
        parts = ((max(low, start), min(self._stops[low], stop)) for low in met)
        return [(low, high) for low, high in parts if low < high]

    def missing(self, start: int, stop: int) -> list[Range]:
        """The parts between these addresses that the set lacks, in order."""
        edges = [start, *(edge for part in self.within(start, stop) for edge in part), stop]
        return [
            (low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high
        ]

    def best_fit(self, length: int) -> Range | None:
        """The shortest range of at least `length`, and the lowest of those."""
        index = bisect_left(self._by_length, (length, 0))
        if index == len(self._by_length):
            return None
        found, start = self._by_length[index]
        return start, start + found

    def longest(self, count: int) -> list[Range]:
        return [(start, start + length) for length, start in self._by_length[: -count - 1 : -1]]

    def add(self, start: int, stop: int) -> None:
        """None of these bytes may be in the set already."""
        if below := self.around(start - 1):
            start, _ = self._delete(below[0])
        if stop in self._stops:
            _, stop = self._delete(stop)
        self._insert(start, stop)

    def remove(self, start: int, stop: int) -> list[Range]:
        """Take these bytes out, and return the parts that were in the set."""
        parts = self.within(start, stop)
        for low, high in parts:
            whole = self._delete(self._starts[bisect_right(self._starts, low) - 1])
            self._insert(whole[0], low)
            self._insert(high, whole[1])
        return parts

    def _insert(self, start: int, stop: int) -> None:
        if start < stop:
            insort(self._starts, start)
            insort(self._by_length, (stop - start, start))
            self._stops[start] = stop
            self.num_bytes += stop - start

    def _delete(self, start: int) -> Range:
        stop = self._stops.pop(start)
        del self._starts[bisect_left(self._starts, start)]
        del self._by_length[bisect_left(self._by_length, (stop - start, start))]
        self.num_bytes -= stop - start
        return start, stop
