"""Who holds which items: requests, leases and pins, and last of all the cache."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from mmhandoff.core.errors import LeaseLostError
from mmhandoff.server.encoder.failures import Origin
from mmhandoff.server.encoder.item import EncodedItem, State
from mmhandoff.transport.arena import Arena, Slot

_Make = Callable[[], EncodedItem]


@dataclass
class Leased:
    item: EncodedItem
    origin: Origin
    encode_id: str
    expiry: asyncio.TimerHandle


class Store:
    """For one event loop. An item lives while anything holds it; then it is cached or discarded."""

    def __init__(self, arena: Arena, max_cached_bytes: int, lease_seconds: float) -> None:
        self.arena = arena
        self.lease_seconds = lease_seconds
        self._max_cached_bytes = max_cached_bytes
        self._by_key: dict[bytes, EncodedItem] = {}
        self._leases: dict[str, Leased] = {}

    @property
    def held_bytes(self) -> int:
        return self.arena.used_bytes - self.arena.cached_bytes

    @property
    def num_leases(self) -> int:
        return len(self._leases)

    def has(self, key: bytes) -> bool:
        return key in self._by_key and not self._by_key[key].error

    def find(self, key: bytes, make: _Make) -> EncodedItem:
        """The item that is cached or in progress, or else a new one. Hold it at once."""
        if not self.has(key):
            self._by_key[key] = make()
        return self._by_key[key]

    def hold(self, item: EncodedItem) -> None:
        item.num_holders += 1
        if item.slot:
            self.arena.uncache(item.slot)

    def let_go(self, item: EncodedItem) -> None:
        item.num_holders -= 1
        if item.num_holders or (item.num_waiters and not item.slot):
            return
        is_reusable = item.state is State.WHOLE and item.has_passed_rules
        is_reusable &= self._by_key.get(item.key) is item
        if not is_reusable or item.reserved.num_bytes > self._max_cached_bytes:
            self._discard(item)
            return
        self.arena.cache(item.reserved, partial(self._discard, item))
        while self.arena.cached_bytes > self._max_cached_bytes:
            self.arena.evict_oldest()

    @contextmanager
    def holding(self, item: EncodedItem) -> Iterator[EncodedItem]:
        self.hold(item)
        try:
            yield item
        finally:
            self.let_go(item)

    def grant(self, lease_id: str, item: EncodedItem, origin: Origin, encode_id: str) -> None:
        self.hold(item)
        self._leases[lease_id] = Leased(item, origin, encode_id, self._expiry(lease_id))

    def leased(self, lease_id: str) -> Leased:
        if lease_id not in self._leases:
            raise LeaseLostError(
                "lease.not_found",
                "the lease was released, has expired, or is not this encoder's; encode again",
            )
        return self._leases[lease_id]

    def renew(self, lease_ids: Sequence[str]) -> None:
        for lease_id, lease in [(each, self.leased(each)) for each in lease_ids]:
            lease.expiry.cancel()
            lease.expiry = self._expiry(lease_id)

    def release(self, lease_id: str) -> None:
        if lease := self._leases.pop(lease_id, None):
            lease.expiry.cancel()
            self.let_go(lease.item)

    def release_call(self, encode_id: str) -> None:
        for lease_id, lease in list(self._leases.items()):
            if lease.encode_id == encode_id:
                self.release(lease_id)

    def _expiry(self, lease_id: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.lease_seconds, self.release, lease_id)

    def _discard(self, item: EncodedItem) -> None:
        if self._by_key.get(item.key) is item:
            del self._by_key[item.key]
        item.discard()


class Holding:
    """One request's items, by key."""

    def __init__(self, store: Store) -> None:
        self.items: dict[bytes, EncodedItem] = {}
        self._store = store
        self._makers: dict[bytes, _Make] = {}
        self._is_waiting = False

    def find(self, key: bytes, make: _Make) -> EncodedItem:
        self._makers[key] = make
        if key not in self.items or self.items[key].error:
            self._take(self._store.find(key, make))
        return self.items[key]

    def has_room(self) -> bool:
        return self._store.arena.has_room(self._sizes())

    async def reserve(self) -> None:
        """Every byte that these planned items lack, or none.

        Two requests could each need the room under the other's cache hit. So one that has to wait
        holds no rows meanwhile, and whatever it has lost by its turn is made again.
        """
        arena = self._store.arena
        arena.require_room([item.handle.num_bytes for item in self.items.values()])
        if not self.has_room():
            self._is_waiting = True
            for item in self.items.values():
                item.num_waiters += 1
                self._store.let_go(item)
        try:
            await arena.reserve(self._sizes, self._grant, self._cached)
        finally:
            self._hold_again()

    def close(self) -> None:
        self._makers.clear()  # they hold the files
        while self.items:
            self._store.let_go(self.items.popitem()[1])

    def _lacking(self) -> list[EncodedItem]:
        return [item for item in self.items.values() if item.error or not item.slot]

    def _sizes(self) -> list[int]:
        return [item.unpruned.num_bytes for item in self._lacking()]

    def _cached(self) -> list[Slot]:
        idle = (item for item in self.items.values() if not item.num_holders and not item.error)
        return [item.slot for item in idle if item.slot]

    def _grant(self, slots: list[Slot]) -> None:
        lacking = self._lacking()
        self._hold_again()
        for item, slot in zip(lacking, slots, strict=True):
            if item.error:
                key, make = item.key, self._makers[item.key]
                # Another request's new item may have a slot of its own by now.
                self._take(make() if self._store.has(key) else self._store.find(key, make))
            self.items[item.key].start(slot)

    def _take(self, item: EncodedItem) -> None:
        self._store.hold(item)
        if former := self.items.get(item.key):
            self._store.let_go(former)
        self.items[item.key] = item

    def _hold_again(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            for item in self.items.values():
                item.num_waiters -= 1
                self._store.hold(item)


def new_lease_id() -> str:
    return secrets.token_urlsafe(24)
