"""A limit on calls that follows the number of encoders, as those of a DNS name come and go."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Turns:
    def __init__(self, per_encoder: int) -> None:
        self._per_encoder = per_encoder
        self._free = asyncio.Semaphore(0)
        self._size = self._wanted = 0

    @asynccontextmanager
    async def take(self, num_encoders: int) -> AsyncIterator[None]:
        """Calls wait in order of arrival. The latest one's count of encoders holds for all."""
        self._wanted = self._per_encoder * num_encoders
        while self._size < self._wanted:
            self._size += 1
            self._free.release()
        await self._free.acquire()
        while self._size > self._wanted:
            self._size -= 1
            await self._free.acquire()
        try:
            yield
        finally:
            self._free.release()
