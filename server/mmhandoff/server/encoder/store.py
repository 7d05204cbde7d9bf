"""Who holds which items: requests, leases and pins, and last of all the cache."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mmhandoff.core.errors import LeaseLostError
from mmhandoff.server.encoder.item import EncodedItem
from mmhandoff.transport.arena import Arena, Slot


class Store:
    """For one event loop. An item lives while anything holds it; then it is cached or discarded."""

    def __init__(self, arena: Arena, max_cached_bytes: int, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.cached_bytes = 0
        self._arena = arena
        self._max_cached_bytes = max_cached_bytes
        self._by_key: dict[bytes, EncodedItem] = {}
        self._leases: dict[str, tuple[EncodedItem, asyncio.TimerHandle]] = {}
        self._encode_ids: dict[str, str] = {}  # by lease

    @property
    def held_bytes(self) -> int:
        return self._arena.used_bytes - self.cached_bytes

    @property
    def num_leases(self) -> int:
        return len(self._leases)

    def has(self, key: bytes) -> bool:
        return key in self._by_key and not self._by_key[key].error

    def find(self, key: bytes, make: Callable[[], EncodedItem]) -> EncodedItem:
        """The item that is cached or in progress, or else a new one. Hold it at once."""
        if not self.has(key):
            self._by_key[key] = make()
        return self._by_key[key]

    @contextmanager
    def holding(self, item: EncodedItem) -> Iterator[EncodedItem]:
        self._hold(item)
        try:
            yield item
        finally:
            self._let_go(item)

    def forget_if_in_the_way(self, items: Sequence[EncodedItem]) -> bool:
        """Slots do not move, so a request's own hits may leave no gap for its other items."""
        hits = {item.slot for item in items if item.slot}
        self._arena.require_room([item.handle.num_bytes for item in dict.fromkeys(items)])
        if self._arena.places(_sizes(items), hits) is not None:
            return False
        for item in items:
            self._forget(item)
        return True

    async def start(self, items: Sequence[EncodedItem]) -> None:
        """Reserve every byte that these held items lack, or none, and set the tower to work."""

        def grant(slots: list[Slot]) -> None:
            previous = None
            for item, slot in zip(_unstarted(items), slots, strict=True):
                item.start(slot, previous)
                previous = item

        # Another request may start some of them while this one waits.
        await self._arena.reserve(partial(_sizes, items), grant)

    def grant(self, lease_id: str, item: EncodedItem) -> None:
        self._hold(item)
        self._leases[lease_id] = (item, self._expiry(lease_id))

    def label(self, lease_ids: Iterable[str], encode_id: str) -> None:
        self._encode_ids |= dict.fromkeys(lease_ids, encode_id)

    def release_labelled(self, encode_id: str) -> None:
        for lease_id in [each for each, label in self._encode_ids.items() if label == encode_id]:
            self.release(lease_id)

    def leased(self, lease_id: str) -> EncodedItem:
        if lease_id not in self._leases:
            raise LeaseLostError(
                "lease.not_found",
                "the lease was released, has expired, or is not this encoder's; encode again",
            )
        return self._leases[lease_id][0]

    def renew(self, lease_ids: Sequence[str]) -> None:
        for lease_id, item in [(each, self.leased(each)) for each in lease_ids]:
            self._leases[lease_id][1].cancel()
            self._leases[lease_id] = (item, self._expiry(lease_id))

    def release(self, lease_id: str) -> None:
        if lease_id in self._leases:
            item, expiry = self._leases.pop(lease_id)
            self._encode_ids.pop(lease_id, None)
            expiry.cancel()
            self._let_go(item)

    def _expiry(self, lease_id: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.lease_seconds, self.release, lease_id)

    def _hold(self, item: EncodedItem) -> None:
        item.num_holders += 1
        self._uncache(item)

    def _let_go(self, item: EncodedItem) -> None:
        item.num_holders -= 1
        if item.num_holders:
            return
        is_reusable = item.is_whole and item.has_passed_rules and self._by_key.get(item.key) is item
        if not is_reusable or item.reserved.num_bytes > self._max_cached_bytes:
            self._discard(item)
            return
        cache = self._arena.evictable
        cache[item.reserved] = partial(self._discard, item)
        self.cached_bytes += item.reserved.num_bytes
        while self.cached_bytes > self._max_cached_bytes:
            next(iter(cache.values()))()
        self._arena.wake_waiters()

    def _uncache(self, item: EncodedItem) -> None:
        if item.slot and self._arena.evictable.pop(item.slot, None):
            self.cached_bytes -= item.slot.num_bytes

    def _forget(self, item: EncodedItem) -> None:
        if self._by_key.get(item.key) is item:
            del self._by_key[item.key]

    def _discard(self, item: EncodedItem) -> None:
        self._uncache(item)
        self._forget(item)
        item.discard()


def _unstarted(items: Sequence[EncodedItem]) -> list[EncodedItem]:
    return [item for item in dict.fromkeys(items) if item.slot is None]


def _sizes(items: Sequence[EncodedItem]) -> list[int]:
    return [item.handle.num_bytes for item in _unstarted(items)]


def new_lease_id() -> str:
    return secrets.token_urlsafe(24)
