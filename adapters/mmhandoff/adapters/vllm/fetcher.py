"""Fetches rows in a vLLM worker, on a thread of its own, so that no step waits for an encoder."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from mmhandoff.adapters.models.placement import item_hashes
from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.envelope import from_json
from mmhandoff.core.errors import InternalError, MMHandoffError
from mmhandoff.core.limits import NO_LIMITS
from mmhandoff.core.tensor import Array, Lease
from mmhandoff.rpc.metadata import outgoing
from mmhandoff.rpc.offload import off_loop
from mmhandoff.rpc.status import typed_errors
from mmhandoff.transport.arena import Arena, Slot
from mmhandoff.transport.intake import IntakeSettings, open_intake
from mmhandoff.transport.reader import RowReader
from mmhandoff.transport.threads import run_to_end
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc

_log = logging.getLogger("mmhandoff.vllm")
_RELEASE_SECONDS = 5.0
# Each passage to another thread and back waits for the model to let go of the GIL.
_COPIED_HERE_BYTES = 8 << 20
_WEIGHT_PER_CHARACTER = 4  # of an envelope, for `off_loop`


class Fetched(NamedTuple):
    rows: dict[str, Array]  # by identifier
    waits: Mapping[str, float]  # these two as a reader counts them
    num_bytes: int
    leases: Sequence[Lease]


class Holding(NamedTuple):
    fetched: Future[Fetched]  # or an MMHandoffError
    task: Future[None]  # cancel it to give them up


class Fetcher:
    def __init__(self, settings: IntakeSettings) -> None:
        self._kept = Arena(settings.max_held_bytes, wait_seconds=settings.reserve_seconds)
        self._resources = ExitStack()
        self._never = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="mmhandoff", daemon=True).start()

        async def start() -> None:
            self._intake = open_intake(settings, self._resources)

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()

    def hold(self, envelope: Mapping[str, Any]) -> Holding:
        fetched: Future[Fetched] = Future()
        task = asyncio.run_coroutine_threadsafe(self._hold(envelope, fetched), self._loop)
        return Holding(fetched, task)

    def release(self, leases: Sequence[Lease]) -> None:
        """With one call to each encoder. Nothing waits for it."""
        for address in {lease.address for lease in leases}:
            ids = [lease.id for lease in leases if lease.address == address]
            asyncio.run_coroutine_threadsafe(self._release(address, ids), self._loop)

    def close(self) -> None:
        async def stop() -> None:
            self._resources.close()

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()

    async def _release(self, address: str, lease_ids: Sequence[str]) -> None:
        request = encoder_pb2.ReleaseRequest(lease_ids=lease_ids)
        stub: Any = encoder_pb2_grpc.EncoderServiceStub(self._intake.channel_for(address))
        try:
            with typed_errors(f"the encoder at {address}"):
                metadata = outgoing(self._intake.token)
                await stub.Release(request, timeout=_RELEASE_SECONDS, metadata=metadata)
        except MMHandoffError as error:
            _log.warning("a lease will be held to its request's end: %s", error)

    async def _hold(self, envelope: Mapping[str, Any], fetched: Future[Fetched]) -> None:
        """Rows are kept to the request's end, since a preemption needs them after their lease."""
        with ExitStack() as held:
            try:
                fetched.set_result(await self._fetch(envelope, held))
            except MMHandoffError as error:
                fetched.set_exception(error)
            except Exception as error:
                _log.exception("a fetch failed")
                fetched.set_exception(InternalError("engine.request_failed", f"a fetch: {error!r}"))
            else:
                await self._never.wait()

    async def _fetch(self, envelope: Mapping[str, Any], held: ExitStack) -> Fetched:
        payload = envelope.get("handoff") if isinstance(envelope, Mapping) else None
        weight = _WEIGHT_PER_CHARACTER * len(payload) if isinstance(payload, str) else 0
        checked, names = await off_loop(weight, _read_order, envelope)
        handles = [item.rows for item in checked.handoff.items]
        sizes, copies = [handle.num_bytes for handle in handles], []

        def grant(slots: list[Slot]) -> None:
            for slot, handle in zip(slots, handles, strict=True):
                held.callback(self._kept.free, slot)
                copies.append(slot.array(handle))

        self._kept.require_room(sizes)
        async with RowReader(checked, self._intake) as reader:
            await self._kept.reserve(lambda: sizes, grant)
            lent = await reader.read(checked.window(0, checked.num_tokens))

            def copy() -> None:
                for into, source in zip(copies, lent, strict=True):
                    into.view(np.uint8)[...] = source.view(np.uint8)

            if sum(sizes) < _COPIED_HERE_BYTES:
                copy()
            else:
                await run_to_end(copy)
            reader.verify()
        rows = dict(zip(names, copies, strict=True))
        return Fetched(rows, reader.waits, reader.fetched_bytes.total(), checked.handoff.leases)


def _read_order(envelope: Mapping[str, Any]) -> tuple[CheckedHandoff, list[str]]:
    """Names are worked out here, so that a request cannot file rows under one of its choice."""
    checked = check(from_json(envelope), limits=NO_LIMITS)
    return checked, [key.hex() for key in item_hashes(checked)]
