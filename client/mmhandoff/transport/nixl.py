"""Rows read with NIXL over UCX, which uses RDMA where there is any. Fetch carries the checksums.

The encoder registers its whole arena once. Where UCX listens is set by its own UCX_* variables.
"""

from __future__ import annotations

import asyncio
import logging
import mmap
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from mmhandoff.core.errors import InvalidRequestError, UnavailableError
from mmhandoff.core.tensor import Array, bytes_of
from mmhandoff.transport.arena import Slot
from mmhandoff.transport.interface import (
    Block,
    Incoming,
    Outgoing,
    verify_checksum,
)
from mmhandoff.transport.threads import run_to_end
from mmhandoff.v1 import encoder_pb2, tensor_pb2

NAME = "nixl"

_READ_BYTES = 8 << 20
_POLL_SECONDS = 0.0001
_STALL_SECONDS = 3.0


@contextmanager
def starting_nixl() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InvalidRequestError("extra.missing", f"{error}; install mmhandoff[nixl]") from None
    except Exception as error:  # NIXL's exceptions have no common base
        raise InvalidRequestError("setting.invalid", f"NIXL cannot start: {error}") from None


class _Agent:
    def __init__(self) -> None:
        import nixl

        log = logging.getLogger("nixl")  # on import it is pointed at standard output
        log.handlers, log.propagate = [], True
        log.setLevel(logging.WARNING)
        # NIXL's own progress thread would spin a core for ever, so it is polled only when in use.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        self._agent = nixl.nixl_agent(f"mmhandoff-{secrets.token_hex(8)}", config)
        self._lock = threading.Lock()

    def register(self, memory: Array) -> None:
        with self._lock:
            self._agent.register_memory([(_address(memory), memory.nbytes, 0, "")], "DRAM")

    @contextmanager
    def use(self) -> Iterator[Any]:
        with self._lock:
            yield self._agent


def _address(array: Array) -> int:
    return int(array.ctypes.data)


class NixlSender:
    name = NAME

    def __init__(self, memory: mmap.mmap) -> None:
        self._agent, self._memory = _Agent(), np.frombuffer(memory, np.uint8)
        self._agent.register(self._memory)
        with self._agent.use() as agent:
            self._metadata: bytes = agent.get_agent_metadata()
        self._num_readers = 0
        self._has_readers = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._answer_reads, name="nixl", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """A thread that is still inside NIXL when Python exits aborts the process."""
        self._is_closed = True
        self._has_readers.set()
        self._thread.join()

    def locate(self, slot: Slot) -> tensor_pb2.Location:
        address = _address(self._memory) + slot.offset
        return tensor_pb2.Location(
            nixl=tensor_pb2.Nixl(agent_metadata=self._metadata, address=address)
        )

    async def send(
        self, held: encoder_pb2.HeldTensor, outgoing: Outgoing
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        self._num_readers += 1
        self._has_readers.set()
        try:
            yield encoder_pb2.FetchResponse(held=held)
            async for _, notice in outgoing.blocks(_READ_BYTES):
                yield notice
            await asyncio.Event().wait()  # reads go on until the reader hangs up
        finally:
            self._num_readers -= 1

    def _answer_reads(self) -> None:
        """Without RDMA, a read is a message that this side must answer."""
        while not self._is_closed and self._has_readers.wait():
            self._has_readers.clear()
            # A reader that is cancelled still finishes the read that it has begun.
            last_seen = time.monotonic()
            while not self._is_closed and time.monotonic() - last_seen < _STALL_SECONDS:
                if self._num_readers:
                    last_seen = time.monotonic()
                with self._agent.use() as agent:
                    agent.get_new_notifs()
                time.sleep(_POLL_SECONDS)


class NixlReceiver:
    """A read cannot be called off, and may land long after it was given up. So reads go to staging
    buffers, each of which is reused only once its read has ended.
    """

    name = NAME
    checksums = True

    def __init__(self) -> None:
        self._agent = _Agent()
        self._peers: dict[bytes, str] = {}  # agents' names, by their metadata
        self._idle: list[Array] = []
        self._given_up: list[tuple[Any, Array]] = []  # handles, with their buffers

    def reaches(self, location: tensor_pb2.Location) -> bool:
        return not location.nixl.HasField("device")

    async def receive(self, incoming: Incoming) -> None:
        async for block in incoming.blocks:
            await run_to_end(partial(self._receive, incoming.location.nixl, incoming.into, block))
            incoming.advance(block.rows.stop)

    def _receive(self, place: tensor_pb2.Nixl, into: Array, block: Block) -> None:
        target = np.frombuffer(bytes_of(into[block.rows.start : block.rows.stop]), np.uint8)
        source = place.address + block.rows.start * into.strides[0]
        for start in range(0, len(target), _READ_BYTES):
            try:
                self._read(
                    place.agent_metadata, source + start, target[start : start + _READ_BYTES]
                )
            except Exception as error:  # NIXL's exceptions have no common base
                message = f"a NIXL read failed: {error}"
                raise UnavailableError("fetch.nixl_failed", message) from None
        verify_checksum(target.data, block.checksum, block.rows)

    def _read(self, metadata: bytes, source: int, target: Array) -> None:
        staging, handle = self._staging(), None
        try:
            with self._agent.use() as agent:
                if metadata not in self._peers:
                    self._peers[metadata] = agent.add_remote_agent(metadata)
                handle = agent.initialize_xfer(
                    "READ",
                    agent.get_xfer_descs([(_address(staging), len(target), 0)], "DRAM"),
                    agent.get_xfer_descs([(source, len(target), 0)], "DRAM"),
                    self._peers[metadata],
                )
                agent.transfer(handle)
            self._wait(handle)
            target[:] = staging[: len(target)]
        except TimeoutError:
            with self._agent.use():
                self._given_up.append((handle, staging))
            raise
        except Exception:
            with self._agent.use() as agent, suppress(Exception):
                self._idle.append(staging)
                agent.remove_remote_agent(self._peers.pop(metadata))  # to connect afresh
            raise
        with self._agent.use():
            handle.release()
            self._idle.append(staging)

    def _wait(self, handle: Any) -> None:
        give_up = time.monotonic() + _STALL_SECONDS
        while time.monotonic() < give_up:
            with self._agent.use() as agent:
                state = agent.check_xfer_state(handle)
            if state == "DONE":
                return
            if state != "PROC":
                raise ConnectionError("the connection broke")
            time.sleep(_POLL_SECONDS)
        raise TimeoutError(f"it did not end in {_STALL_SECONDS} s")

    def _staging(self) -> Array:
        with self._agent.use() as agent:
            waiting, self._given_up = self._given_up, []
            for handle, buffer in waiting:
                with suppress(Exception):  # it has ended, in failure
                    if agent.check_xfer_state(handle) == "PROC":
                        self._given_up.append((handle, buffer))
                        continue
                self._idle.append(buffer)
            if self._idle:
                return self._idle.pop()
        self._agent.register(buffer := np.empty(_READ_BYTES, np.uint8))
        return buffer
