"""Rows read in place, from the encoder's own slot. Fetch only says when they are final."""

from __future__ import annotations

import gc
import mmap
from collections.abc import AsyncGenerator
from pathlib import Path
from weakref import WeakSet

from mmhandoff.core.tensor import TensorHandle, bytes_of
from mmhandoff.transport import segment
from mmhandoff.transport.arena import GENERATION_BYTES, Slot, view
from mmhandoff.transport.interface import (
    Incoming,
    InPlace,
    Mapped,
    Outgoing,
    guard_slot,
    verify_checksum,
)
from mmhandoff.v1 import encoder_pb2, tensor_pb2

NAME = "shared_memory"


class SharedMemorySender:
    name = NAME

    def locate(self, slot: Slot) -> tensor_pb2.Location | None:
        if slot.segment is None:
            return None
        place = tensor_pb2.SharedMemory(
            segment=slot.segment, offset=slot.offset, generation=slot.generation
        )
        return tensor_pb2.Location(shared_memory=place)

    async def send(
        self, held: encoder_pb2.HeldTensor, outgoing: Outgoing
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        yield encoder_pb2.FetchResponse(held=held)
        async for _, notice in outgoing.blocks() if outgoing.checksums else outgoing.stretches():
            yield notice


class SharedMemoryReceiver(InPlace):
    name = NAME

    def __init__(self, folder: Path, checksums: bool) -> None:
        self.checksums = checksums
        self._folder = folder
        # Kept between requests: mapping the pages again would cost as much as copying them.
        self._segments: dict[str, mmap.mmap] = {}
        self._dropped: WeakSet[mmap.mmap] = WeakSet()  # but still mapped, since a view is left
        self._sweeps_since_drop = 0

    def reaches(self, location: tensor_pb2.Location) -> bool:
        name = location.shared_memory.segment
        if name not in self._segments and (memory := segment.map_segment(self._folder, name)):
            self._segments[name] = memory
        return name in self._segments

    can_map = reaches

    def map(self, location: tensor_pb2.Location, handle: TensorHandle) -> Mapped:
        place = location.shared_memory
        memory, offset = self._segments.get(place.segment, b""), place.offset

        def generation() -> int:
            return int.from_bytes(memory[offset - GENERATION_BYTES : offset], "little")

        verify = guard_slot(place, handle, len(memory), generation)
        return Mapped(view(memory, offset, handle), verify)

    async def receive(self, incoming: Incoming) -> None:
        async for block in incoming.blocks:
            if self.checksums:
                data = bytes_of(incoming.into[block.rows.start : block.rows.stop])
                verify_checksum(data, block.checksum, block.rows)
            incoming.advance(block.rows.stop)

    def drop_dead_segments(self) -> None:
        """Unmap ended encoders' segments, to free their memory. Views in use stay valid."""
        segment.reclaim(self._folder)
        for name in [name for name in self._segments if not (self._folder / name).exists()]:
            self._dropped.add(self._segments.pop(name))
            self._sweeps_since_drop = 0
        # A cancelled request's traceback can keep a view in a cycle, and Python may not collect
        # that for hours. A view may also be in use, so collect on sweeps 1, 2, 4, 8 and so on.
        self._sweeps_since_drop += 1
        if self._dropped and self._sweeps_since_drop.bit_count() == 1:
            gc.collect()
