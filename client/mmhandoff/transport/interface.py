"""A transport is a `Sender` in the encoder and a `Receiver` in the reader, with one name.

Every transfer begins with a Fetch call, which confirms the lease and carries any failure. While it
is open it is a pin: the encoder keeps the rows, even if their lease ends. Transports differ only in
how the bytes then move.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from mmhandoff.core.errors import CorruptDataError, LeaseLostError
from mmhandoff.core.tensor import Array, TensorHandle, bytes_of, checksum
from mmhandoff.transport.arena import GENERATION_BYTES, Slot
from mmhandoff.v1 import encoder_pb2, tensor_pb2

_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Outgoing:
    """One Fetch call, as a sender sees it."""

    rows: Array  # the whole tensor
    ready: AsyncIterator[range]  # the rows asked for, a stretch at a time, as they become final
    checksums: bool  # wanted even where they are optional
    waiting_since: float | None  # when the call arrived, unless the tower had finished by then

    async def stretches(self) -> AsyncIterator[tuple[range, encoder_pb2.FetchResponse]]:
        """Each stretch, with the notice that it is final."""
        async for rows in self.ready:
            seconds = 0 if self.waiting_since is None else time.monotonic() - self.waiting_since
            yield rows, _notice(rows, seconds)

    async def blocks(
        self, block_bytes: int = _BLOCK_BYTES
    ) -> AsyncIterator[tuple[memoryview, encoder_pb2.FetchResponse]]:
        """Each block's bytes, with a notice that has their checksum."""
        async for stretch, notice in self.stretches():
            for rows, data in blocks_of(self.rows, stretch, block_bytes):
                yield data, _notice(rows, notice.block.ready_seconds, checksum(data))


def _notice(rows: range, seconds: float, checksum: int | None = None) -> encoder_pb2.FetchResponse:
    block = encoder_pb2.RowBlock(
        row_start=rows.start, row_count=len(rows), checksum=checksum, ready_seconds=seconds
    )
    return encoder_pb2.FetchResponse(block=block)


class Sender(Protocol):
    name: str

    def locate(self, slot: Slot) -> tensor_pb2.Location | None:
        """Where a reader can find the slot. None if this transport needs or has no location."""

    def send(
        self, held: encoder_pb2.HeldTensor, outgoing: Outgoing
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        """The Fetch stream, `held` first. The slot is not touched once this has been closed."""


@dataclass(frozen=True)
class Block:
    rows: range
    checksum: int | None
    data: bytes | memoryview


@dataclass(frozen=True)
class Incoming:
    """One Fetch call, as a receiver sees it."""

    held: encoder_pb2.HeldTensor
    location: tensor_pb2.Location
    blocks: AsyncIterator[Block]  # the rest of the Fetch stream; ends with the last row asked for
    rows: range
    into: Array  # the whole tensor
    advance: Callable[[int], object]  # call it with the row up to which `into` is verified
    awaited: Callable[[], int]  # the row that the reader is waiting for; safe on any thread


@dataclass(frozen=True)
class Mapped:
    """The encoder's own memory, read in place."""

    rows: Array | int  # an address, if they are on a GPU
    verify: Callable[[], None]  # raises if what has been read so far may not have been these rows
    release: Callable[[], None] = lambda: None


class Receiver(Protocol):
    name: str
    checksums: bool

    def reaches(self, location: tensor_pb2.Location) -> bool: ...

    async def receive(self, incoming: Incoming) -> None:
        """`into` is not touched once this has returned, raised or been cancelled."""


class InPlace(ABC):
    """A `Receiver` that copies nothing, and so needs no buffer."""

    @abstractmethod
    def can_map(self, location: tensor_pb2.Location) -> bool:
        """Asked only of a location that `reaches`, and that the encoder itself has given."""

    @abstractmethod
    def map(self, location: tensor_pb2.Location, handle: TensorHandle) -> Mapped: ...


def guard_slot(
    place: tensor_pb2.SharedMemory | tensor_pb2.CudaIpc,
    handle: TensorHandle,
    memory_bytes: int,
    read_generation: Callable[[], int],
) -> Callable[[], None]:
    """Refuse a slot that is out of bounds or stale now, and give the `verify` for later."""
    if not GENERATION_BYTES <= place.offset <= memory_bytes - handle.num_bytes:
        message = f"the encoder's memory has no slot of {handle.num_bytes} bytes at {place.offset}"
        raise LeaseLostError("lease.slot_reused", message)

    def verify() -> None:
        if (found := read_generation()) != place.generation:
            message = f"the slot is of generation {found}, not {place.generation}"
            raise LeaseLostError("lease.slot_reused", message)

    verify()
    return verify


def blocks_of(
    tensor: Array, rows: range, block_bytes: int = _BLOCK_BYTES
) -> Iterator[tuple[range, memoryview]]:
    step = max(1, block_bytes // tensor[0].nbytes)
    for start in range(rows.start, rows.stop, step):
        stop = min(start + step, rows.stop)
        yield range(start, stop), bytes_of(tensor[start:stop])


def verify_checksum(data: bytes | memoryview, sent: int | None, rows: range) -> None:
    if (found := checksum(data)) != sent:
        raise CorruptDataError(
            "fetch.checksum_mismatch",
            f"rows [{rows.start}, {rows.stop}) have checksum {found:016x} but were sent with "
            + ("none" if sent is None else f"{sent:016x}"),
        )
