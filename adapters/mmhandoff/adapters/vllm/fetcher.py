"""Fetches rows in a vLLM worker, on a thread of its own, so that no step waits for an encoder."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mmhandoff.adapters.models.placement import item_hashes
from mmhandoff.adapters.vllm.copies import Copies, Copy
from mmhandoff.adapters.vllm.stretches import STRETCH_ROWS
from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.envelope import from_json
from mmhandoff.core.errors import InternalError, MMHandoffError
from mmhandoff.core.limits import NO_LIMITS
from mmhandoff.core.tensor import Lease
from mmhandoff.rpc.metadata import outgoing
from mmhandoff.rpc.offload import off_loop
from mmhandoff.rpc.status import typed_errors
from mmhandoff.transport.intake import IntakeSettings, open_intake
from mmhandoff.transport.reader import RangeReader
from mmhandoff.transport.threads import outlast
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc

_log = logging.getLogger("mmhandoff.vllm")
_RELEASE_SECONDS = 5.0
_ITEMS_AT_ONCE = 4  # per request: enough to hide round trips, without starving the first item
_WEIGHT_PER_CHARACTER = 4  # of an envelope, for `off_loop`


class Arrival(NamedTuple):
    """Rows that stay here until the holding ends. The rows before them can still be fetched."""

    item: str
    rows: range


@dataclass(eq=False)
class Holding:
    """One handoff's rows. Only the fetcher's thread writes to it."""

    serial: int
    task: Future[None] = field(init=False)  # cancel it to give up the rows
    leases: Sequence[Lease] = ()
    copies: Mapping[str, Copy] = field(default_factory=dict)
    wanted: dict[str, int] = field(default_factory=dict)  # the first row of each item, in order
    wants_more: asyncio.Event = field(default_factory=asyncio.Event)
    waits: Mapping[str, float] = field(default_factory=dict)  # this and the next are the reader's
    fetched_bytes: Counter[str] = field(default_factory=Counter)


class Fetcher:
    def __init__(self, settings: IntakeSettings, leases_last: bool) -> None:
        """`leases_last` says that the front end renews a request's leases until it ends."""
        self._copies = Copies(settings.max_held_bytes, settings.reserve_seconds)
        self._leases_last = leases_last
        self._news: deque[tuple[int, Arrival | MMHandoffError]] = deque()
        self._has_news = threading.Event()
        self._resources = ExitStack()
        self._never = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="mmhandoff", daemon=True).start()

        def start() -> None:
            self._intake = open_intake(settings, self._resources)

        self._call(start)

    def hold(self, serial: int, envelope: Mapping[str, Any]) -> Holding:
        """Confirm the leases. No row is fetched, and no memory is taken, until `want`."""
        holding = Holding(serial)
        holding.task = asyncio.run_coroutine_threadsafe(self._hold(envelope, holding), self._loop)
        return holding

    def want(self, holding: Holding, first_rows: Mapping[str, int]) -> None:
        """Fetch each item from the given row to its end. The first call must name every item."""

        def update() -> None:
            holding.wanted.update(first_rows)
            holding.wants_more.set()

        self._loop.call_soon_threadsafe(update)

    def wait_for_news(self, seconds: float) -> None:
        self._has_news.wait(seconds)

    def take_news(self) -> list[tuple[int, Arrival | MMHandoffError]]:
        """Arrivals and failures, each with its holding's serial. That holding may have ended."""
        self._has_news.clear()
        return [self._news.popleft() for _ in range(len(self._news))]

    def release(self, leases: Sequence[Lease]) -> None:
        """Releases the leases in the background, with one call to each encoder."""
        for address in {lease.address for lease in leases}:
            ids = [lease.id for lease in leases if lease.address == address]
            asyncio.run_coroutine_threadsafe(self._release(address, ids), self._loop)

    def clear_cache(self) -> None:
        self._call(self._copies.clear_cache)

    def close(self) -> None:
        self._call(self._resources.close)

    def _call(self, work: Callable[[], None]) -> None:
        async def call() -> None:
            work()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def _release(self, address: str, lease_ids: Sequence[str]) -> None:
        request = encoder_pb2.ReleaseRequest(lease_ids=lease_ids)
        try:
            if self._intake.admit:
                await self._intake.admit(address)
            stub: Any = encoder_pb2_grpc.EncoderServiceStub(self._intake.channel_for(address))
            with typed_errors(f"the encoder at {address}"):
                metadata = outgoing(self._intake.token)
                await stub.Release(request, timeout=_RELEASE_SECONDS, metadata=metadata)
        except MMHandoffError as error:
            _log.warning("a lease will be held to its request's end: %s", error)

    async def _hold(self, envelope: Mapping[str, Any], holding: Holding) -> None:
        with ExitStack() as held:
            try:
                await self._fetch(envelope, holding, held)
            except MMHandoffError as error:
                self._tell(holding, error)
            except Exception as error:
                _log.exception("a fetch failed")
                self._tell(holding, InternalError("engine.request_failed", f"a fetch: {error!r}"))
            # Even after a failure, a step that is already scheduled may read what has arrived.
            await self._never.wait()

    async def _fetch(self, envelope: Mapping[str, Any], holding: Holding, held: ExitStack) -> None:
        """Fetches what is wanted, and returns only once every row is here.

        Rows under a prefix hit are skipped at first, but are wanted if the request is preempted.
        """
        payload = envelope.get("handoff") if isinstance(envelope, Mapping) else None
        weight = _WEIGHT_PER_CHARACTER * len(payload) if isinstance(payload, str) else 0
        checked, indices = await off_loop(weight, _read_order, envelope)
        handles = {item: checked.handoff.items[index].rows for item, index in indices.items()}
        self._copies.require_room(handles)
        is_secured = False

        def report(item: str) -> None:
            if is_secured:
                self._tell(holding, Arrival(item, copies[item].around(holding.wanted[item])))

        async with RangeReader(checked, self._intake) as reader:
            holding.leases = checked.handoff.leases
            holding.waits, holding.fetched_bytes = reader.waits, reader.fetched_bytes
            await holding.wants_more.wait()
            if holding.wanted.keys() != indices.keys():
                message = "the prompt and the sampling parameters were not rendered together"
                raise InternalError("engine.request_failed", message)
            # This reserves room for the skipped rows too, so a preempted request never lacks it.
            holding.copies = copies = await self._copies.hold(handles, report, held)
            if not self._leases_last:  # pin the skipped rows, so that they outlast their leases
                skipped = {
                    indices[item]: range(gap.start, first)
                    for item, first in holding.wanted.items()
                    if (gap := copies[item].first_gap(0)) and gap.start < first
                }
                await reader.pin(skipped)
            is_secured = True
            while True:
                holding.wants_more.clear()
                for item in copies:
                    report(item)
                wanted = holding.wanted.items()
                await _fill(reader, [(indices[item], copies[item], row) for item, row in wanted])
                if not any(copy.first_gap(0) for copy in copies.values()):
                    return
                await holding.wants_more.wait()

    def _tell(self, holding: Holding, news: Arrival | MMHandoffError) -> None:
        self._news.append((holding.serial, news))
        self._has_news.set()


async def _fill(reader: RangeReader, wanted: Sequence[tuple[int, Copy, int]]) -> None:
    """Fetches several items. Each entry has an item's index, its copy, and the first row wanted."""
    turns = asyncio.Semaphore(_ITEMS_AT_ONCE)

    async def fill(index: int, copy: Copy, first: int) -> None:
        began = time.monotonic()
        # One request fills a copy at a time. If it fails, the next goes on under its own lease.
        async with turns, copy.filling:
            reader.count_wait(began)
            while gap := copy.first_gap(first):
                async with aclosing(reader.lend(index, gap, STRETCH_ROWS, copy.rows)) as stretches:
                    async for source, rows in stretches:
                        await copy.take(source, rows, reader.verify)

    lacking = [(index, copy, first) for index, copy, first in wanted if copy.first_gap(first)]
    tasks = [asyncio.create_task(fill(*each)) for each in lacking]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await outlast(asyncio.gather(*tasks, return_exceptions=True))


def _read_order(envelope: Mapping[str, Any]) -> tuple[CheckedHandoff, dict[str, int]]:
    """The checked handoff, and each leased item's index by its hash.

    The hashes are computed here, so that a request cannot choose its own.
    """
    checked = check(from_json(envelope), limits=NO_LIMITS)
    items = enumerate(zip(checked.handoff.items, item_hashes(checked), strict=True))
    return checked, {
        key.hex(): index for index, (item, key) in items if isinstance(item.rows.source, Lease)
    }
