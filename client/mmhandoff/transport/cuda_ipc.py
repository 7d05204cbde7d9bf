"""Rows read from the encoder's GPU memory, by an engine on the same host.

The encoder keeps a twin of its arena on the device, with each slot at the same offset. The copy in
host memory is still what it checks, prunes, and sends to other readers.

That memory goes with the encoder's process, and NVIDIA leaves any later read undefined. So the
allocation begins with the process's id and start time, in the unused part of the first slot's
header, and a reader checks that the process lives before and after each copy.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmhandoff.core.errors import InvalidRequestError, UnavailableError
from mmhandoff.core.tensor import Array, TensorHandle
from mmhandoff.transport.arena import GENERATION_BYTES, Slot
from mmhandoff.transport.gpu import Gpu
from mmhandoff.transport.interface import Incoming, InPlace, Mapped, Outgoing, guard_slot
from mmhandoff.v1 import encoder_pb2, tensor_pb2

NAME = "cuda_ipc"

_log = logging.getLogger("mmhandoff.transport")

_IDLE_SECONDS = 10.0  # an open handle may keep the memory of an encoder that has ended allocated


class AlsoOnDevice(np.ndarray[Any, Any]):
    """Rows in host memory, whose same bytes are at `address` for as long as `owner` lives."""

    address: int
    owner: object


class CudaIpcSender:
    name = NAME

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        try:
            self._base, self._handle = gpu.allocate(size)
        except UnavailableError as error:
            message = f"--cuda-ipc needs max_held_bytes, {size}, on the GPU, but {error.message}"
            raise InvalidRequestError("setting.invalid", message) from None
        owner = np.array([os.getpid(), _start_time(os.getpid())], "<u8")
        gpu.copy(self._base, owner.ctypes.data, owner.nbytes, at_once=True)

    def stamp(self, slot: Slot, generation: int) -> None:
        stamp = np.array([generation], "<u8")
        target = self._base + slot.offset - GENERATION_BYTES
        self._gpu.copy(target, stamp.ctypes.data, GENERATION_BYTES, at_once=True)

    def write(self, slot: Slot, first_row: int, rows: Array) -> None:
        address = getattr(rows, "address", None)
        rows = np.ascontiguousarray(rows)
        target = self._base + slot.offset + first_row * rows[0].nbytes
        self._gpu.copy(target, address or rows.ctypes.data, rows.nbytes)

    def locate(self, slot: Slot) -> tensor_pb2.Location:
        place = tensor_pb2.CudaIpc(
            device_uuid=self._gpu.uuid,
            memory_handle=self._handle,
            offset=slot.offset,
            generation=slot.generation,
        )
        return tensor_pb2.Location(cuda_ipc=place)

    async def send(
        self, held: encoder_pb2.HeldTensor, outgoing: Outgoing
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        yield encoder_pb2.FetchResponse(held=held)
        async for _, notice in outgoing.stretches():
            yield notice


@dataclass(eq=False)
class _Opened:
    addresses: range  # empty if the handle cannot be opened
    last_used: float
    num_readers: int = 0


class CudaIpcReceiver(InPlace):
    name = NAME
    checksums = False

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._opened: dict[bytes, _Opened] = {}

    def reaches(self, location: tensor_pb2.Location) -> bool:
        return location.cuda_ipc.device_uuid in self._gpu.visible_uuids

    def can_map(self, location: tensor_pb2.Location) -> bool:
        return bool(self._open(location.cuda_ipc.memory_handle).addresses)

    def map(self, location: tensor_pb2.Location, handle: TensorHandle) -> Mapped:
        place = location.cuda_ipc
        opened = self._open(place.memory_handle)

        def generation() -> int:
            stamp, rows = np.zeros(1, "<u8"), opened.addresses[place.offset]
            self._gpu.copy(stamp.ctypes.data, rows - GENERATION_BYTES, stamp.nbytes, at_once=True)
            return int(stamp[0])

        def release() -> None:
            opened.num_readers -= 1
            opened.last_used = time.monotonic()

        verify = guard_slot(place, handle, len(opened.addresses), generation)
        opened.num_readers += 1
        return Mapped(opened.addresses[place.offset], verify, release)

    async def receive(self, incoming: Incoming) -> None:
        async for block in incoming.blocks:
            incoming.advance(block.rows.stop)

    def close_idle_handles(self) -> None:
        for handle, opened in list(self._opened.items()):
            if opened.num_readers or time.monotonic() - opened.last_used < _IDLE_SECONDS:
                continue
            del self._opened[handle]
            if opened.addresses:
                with suppress(UnavailableError):  # nothing else can be done with it
                    self._gpu.close(opened.addresses)

    def _open(self, handle: bytes) -> _Opened:
        if handle not in self._opened:
            self._opened[handle] = opened = _Opened(range(0), time.monotonic())
            try:
                opened.addresses = self._gpu.open(handle)
                self._watch_owner(opened.addresses)
            except UnavailableError as error:
                _log.warning("an encoder's GPU memory cannot be opened: %s", error.message)
        return self._opened[handle]

    def _watch_owner(self, addresses: range) -> None:
        owner = np.zeros(2, "<u8")
        self._gpu.copy(owner.ctypes.data, addresses.start, owner.nbytes, at_once=True)
        pid, started = owner.tolist()

        def require_alive() -> None:
            if _start_time(pid) != started:
                message = f"the encoder, process {pid}, has ended, and its GPU memory with it"
                raise UnavailableError("fetch.encoder_lost", message)

        if _start_time(pid) == started:
            self._gpu.guard(addresses, require_alive)
        else:
            _log.warning(
                "an encoder is of 0.1.0 or in another process namespace, so its GPU memory is "
                "read with no check that it still runs"
            )


def _start_time(pid: int) -> int | None:
    """None once the process has lost its address space, which is before its GPU memory goes."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    started, num_bytes = map(int, fields[19:21])
    return started if num_bytes else None
