"""Rows over plain TCP, for trusted networks.

The reader connects and sends the ticket that Fetch gave it. The encoder answers with blocks, each
a little-endian row count (4 bytes) and XXH3-64 checksum (8 bytes), and then those rows.
"""

from __future__ import annotations

import asyncio
import secrets
import socket
import struct
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial

from mmhandoff.core.errors import CorruptDataError, UnavailableError
from mmhandoff.core.tensor import Array, bytes_of, checksum
from mmhandoff.rpc.address import split_address
from mmhandoff.transport.arena import Slot
from mmhandoff.transport.interface import Incoming, Outgoing, blocks_of, verify_checksum
from mmhandoff.transport.threads import run_to_end
from mmhandoff.v1 import encoder_pb2, tensor_pb2

NAME = "bulk_socket"

_HEADER = struct.Struct("<IQ")
_TICKET_BYTES = 32
_CONNECT_SECONDS = 2.0
_STALL_SECONDS = 3  # of silence, once Fetch has said that rows are on their way
_SHUN_SECONDS = 10.0  # after a connection times out, so that each item does not wait again


class BulkSender:
    name = NAME

    def __init__(self, listener: socket.socket, address: str) -> None:
        self._address = address
        self._tickets: dict[bytes, asyncio.Future[socket.socket]] = {}
        self._tasks = {asyncio.create_task(self._accept(listener))}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def locate(self, slot: Slot) -> tensor_pb2.Location:
        return tensor_pb2.Location(bulk_socket=tensor_pb2.BulkSocket(address=self._address))

    async def send(
        self, held: encoder_pb2.HeldTensor, outgoing: Outgoing
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        ticket = held.ticket = secrets.token_bytes(_TICKET_BYTES)
        arrival = self._tickets[ticket] = asyncio.get_running_loop().create_future()
        try:
            yield encoder_pb2.FetchResponse(held=held)
            peer = await arrival
            async for ready, notice in outgoing.stretches():
                yield notice
                await run_to_end(partial(_send, peer, outgoing.rows, ready), partial(_abort, peer))
        except OSError as error:
            raise _broken(error) from None
        finally:
            self._tickets.pop(ticket, None)
            if arrival.done() and not arrival.cancelled():
                arrival.result().close()

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        with listener:
            while True:
                try:
                    peer, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # out of descriptors, or a peer that has already gone
                    await asyncio.sleep(0.1)
                    continue
                self._tasks.add(task := asyncio.create_task(self._admit(peer)))
                task.add_done_callback(self._tasks.discard)

    async def _admit(self, peer: socket.socket) -> None:
        arrival = None
        with suppress(OSError, asyncio.TimeoutError):
            ticket = await asyncio.wait_for(_read_ticket(peer), _CONNECT_SECONDS)
            arrival = self._tickets.pop(ticket, None)
        if arrival is None or arrival.done():
            peer.close()
        else:
            peer.setblocking(True)
            arrival.set_result(peer)


async def _read_ticket(peer: socket.socket) -> bytes:
    loop, ticket = asyncio.get_running_loop(), b""
    while len(ticket) < _TICKET_BYTES:
        if not (more := await loop.sock_recv(peer, _TICKET_BYTES - len(ticket))):
            break
        ticket += more
    return ticket


def _send(peer: socket.socket, tensor: Array, ready: range) -> None:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for rows, data in blocks_of(tensor, ready):
        peer.sendall(_HEADER.pack(len(rows), checksum(data)), getattr(socket, "MSG_MORE", 0))
        peer.sendall(data)


class BulkReceiver:
    name = NAME
    checksums = True

    def __init__(self) -> None:
        self._shunned_until: dict[str, float] = {}

    def reaches(self, location: tensor_pb2.Location) -> bool:
        return True  # only connecting can tell

    async def receive(self, incoming: Incoming) -> None:
        advance = partial(_on_loop, asyncio.get_running_loop(), incoming.advance)
        try:
            with await asyncio.to_thread(self._connect, incoming) as peer:
                async for block in incoming.blocks:
                    work = partial(_receive, peer, incoming, block.rows, advance)
                    await run_to_end(work, partial(_abort, peer))
        except BlockingIOError:
            raise _broken(TimeoutError(f"nothing came for {_STALL_SECONDS} s")) from None
        except (OSError, ValueError) as error:
            raise _broken(error) from None

    def _connect(self, incoming: Incoming) -> socket.socket:
        address = incoming.location.bulk_socket.address
        if time.monotonic() < self._shunned_until.get(address, 0):
            raise TimeoutError(f"{address} did not answer a moment ago")
        try:
            peer = socket.create_connection(split_address(address), _CONNECT_SECONDS)
        except TimeoutError:
            self._shunned_until[address] = time.monotonic() + _SHUN_SECONDS
            raise
        # Python's own timeout would make the socket non-blocking, and defeat MSG_WAITALL.
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _STALL_SECONDS, 0))
        peer.sendall(incoming.held.ticket)
        return peer


def _on_loop(loop: asyncio.AbstractEventLoop, advance: Callable[[int], object], stop: int) -> None:
    loop.call_soon_threadsafe(advance, stop)


def _receive(
    peer: socket.socket, incoming: Incoming, rows: range, advance: Callable[[int], None]
) -> None:
    header, cursor = memoryview(bytearray(_HEADER.size)), rows.start
    try:
        while cursor < rows.stop:
            _fill(peer, header)
            count, sent = _HEADER.unpack(header)
            if not 0 < count <= rows.stop - cursor:
                message = f"a block has {count} rows but [{cursor}, {rows.stop}) are due"
                raise CorruptDataError("fetch.block_misplaced", message)
            data = bytes_of(incoming.into[cursor : cursor + count])
            _fill(peer, data)
            verify_checksum(data, sent, range(cursor, cursor + count))
            cursor += count
            if cursor >= incoming.awaited():  # waking the loop takes a core from the transfer
                advance(cursor)
    finally:
        advance(cursor)


def _fill(peer: socket.socket, target: memoryview) -> None:
    while len(target):
        if not (count := peer.recv_into(target, len(target), socket.MSG_WAITALL)):
            raise ConnectionError("it closed before the last row")
        target = target[count:]


def _abort(peer: socket.socket) -> None:
    with suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def _broken(error: Exception) -> UnavailableError:
    return UnavailableError("fetch.socket_failed", f"the bulk socket failed: {error}")
