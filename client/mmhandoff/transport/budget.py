"""A number of bytes that many tasks share, and the line in which they wait for them."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol


class Holder(Protocol):
    """Whatever holds granted bytes: an arena's slot, or a `Share`."""

    @property
    def num_bytes(self) -> int: ...


@dataclass(eq=False)
class _Claim:
    need: Callable[[], int]
    take: Callable[[int], Iterable[Holder] | None]
    granted: asyncio.Future[None]
    passed_bytes: int = 0  # what later claims were given before it, and still hold


class WaitingLine:
    """Claims on `size` bytes, served in order of arrival. For one event loop.

    A later claim may pass a blocked one, provided that all the claims that have passed it still
    leave it room. So small claims do not wait, and a large one waits only for what was held or
    claimed before it came.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._claims: dict[_Claim, None] = {}
        self._passers: dict[Holder, tuple[int, list[_Claim]]] = {}  # its bytes, and whom it passed
        self._is_waking = False

    def __len__(self) -> int:
        return len(self._claims)

    @property
    def largest_need(self) -> int:
        return max((claim.need() for claim in self._claims), default=0)

    def lets_pass(self, num_bytes: int) -> bool:
        """Whether a new claim would have its turn at once."""
        if self._is_waking:
            self._serve()
        return not num_bytes or all(num_bytes <= self._spare(claim) for claim in self._claims)

    async def wait(
        self,
        need: Callable[[], int],
        take: Callable[[int], Iterable[Holder] | None],
        timeout: float | None,
    ) -> bool:
        """Wait in turn until `take` succeeds. False if the time ran out first.

        `take` returns the new holders of the bytes, or None if they do not fit yet. It is told the
        largest need among the claims that it would pass.
        """
        claim = _Claim(need, take, asyncio.get_running_loop().create_future())
        self._claims[claim] = None
        try:
            self._serve()
            if not claim.granted.done():
                await asyncio.wait([claim.granted], timeout=timeout)
        finally:
            if claim in self._claims:
                del self._claims[claim]
                self._wake()
        return claim.granted.done()

    def recount(self, holder: Holder, num_bytes: int) -> None:
        """Note how much `holder` holds now, and look at the claims again."""
        if holder in self._passers:
            before, passed = self._passers.pop(holder)
            for claim in passed:
                claim.passed_bytes += num_bytes - before
            if num_bytes:
                self._passers[holder] = (num_bytes, passed)
        self._wake()

    def _wake(self) -> None:
        # Not at once: the caller may be halfway through a change that a grant must not see.
        if self._claims and not self._is_waking:
            self._is_waking = True
            asyncio.get_running_loop().call_soon(self._serve)

    def _spare(self, claim: _Claim) -> int:
        return self._size - claim.need() - claim.passed_bytes

    def _serve(self) -> None:
        self._is_waking = False
        blocked: list[_Claim] = []
        spare, ahead = math.inf, 0
        for claim in list(self._claims):
            need = claim.need()
            if (holders := claim.take(ahead) if need <= max(spare, 0) else None) is None:
                blocked.append(claim)
                spare, ahead = min(spare, self._spare(claim)), max(ahead, need)
                continue
            del self._claims[claim]
            claim.granted.set_result(None)
            if blocked:
                passed = blocked.copy()
                for holder in holders:
                    self._passers[holder] = (holder.num_bytes, passed)
                    spare -= holder.num_bytes
                    for each in passed:
                        each.passed_bytes += holder.num_bytes


class Budget:
    """For one event loop. A claim larger than `size` is granted when nothing else is held."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used_bytes = 0
        self._line = WaitingLine(size)

    @property
    def num_waiting(self) -> int:
        return len(self._line)

    async def take(self, num_bytes: int, timeout: float | None = None) -> Share | None:
        """Wait in turn for `num_bytes`. None if `timeout` seconds pass first."""
        share = Share(self)

        def take(_: int) -> list[Share] | None:
            if num_bytes and self.used_bytes and self.used_bytes + num_bytes > self.size:
                return None
            share.num_bytes = num_bytes
            self.used_bytes += num_bytes
            return [share]

        try:
            return share if await self._line.wait(lambda: num_bytes, take, timeout) else None
        except asyncio.CancelledError:
            share.release()  # it may have been granted in the same turn of the loop
            raise


class Share:
    """The bytes of a `Budget` that one task holds."""

    def __init__(self, budget: Budget) -> None:
        self.num_bytes = 0
        self._budget = budget
        self._is_released = False

    def resize(self, num_bytes: int) -> None:
        """Never waits, so it may overdraw the budget. A share that was released stays empty."""
        if not self._is_released:
            self._budget.used_bytes += num_bytes - self.num_bytes
            self.num_bytes = num_bytes
            self._budget._line.recount(self, num_bytes)

    def release(self) -> None:
        self.resize(0)
        self._is_released = True
