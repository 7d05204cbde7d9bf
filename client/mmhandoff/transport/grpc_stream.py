"""Rows in the Fetch stream itself, which always works.

Protobuf copies a bytes field twice in each direction, so blocks are framed here, with the rows
last. Each field is written once: of a `block` that is written twice, protobufjs keeps only the
second. What is framed in any other way is left to protobuf.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import suppress

from mmhandoff.core.errors import CorruptDataError
from mmhandoff.core.tensor import bytes_of
from mmhandoff.transport.arena import Slot
from mmhandoff.transport.interface import Incoming, Outgoing, verify_checksum
from mmhandoff.v1 import encoder_pb2, tensor_pb2

NAME = "grpc"

_BLOCK_TAG = bytes([encoder_pb2.FetchResponse.BLOCK_FIELD_NUMBER << 3 | 2])
_DATA_TAG = bytes([encoder_pb2.RowBlock.DATA_FIELD_NUMBER << 3 | 2])
_VARINT, _FIXED64 = 0, 1  # the wire types of a block's other fields
_HEAD_BYTES = 128  # more than those fields take, with the tags and lengths around them
_KEPT_BYTES = 8 << 20


class GrpcSender:
    name = NAME

    def locate(self, slot: Slot) -> None:
        return None

    async def send(
        self, held: encoder_pb2.HeldTensor, outgoing: Outgoing
    ) -> AsyncGenerator[encoder_pb2.FetchResponse | bytes, None]:
        yield encoder_pb2.FetchResponse(held=held)
        async for data, notice in outgoing.blocks():
            yield serialise(notice, data)


class GrpcReceiver:
    name = NAME
    checksums = True

    def __init__(self) -> None:
        # glibc returns free memory to the system once it has twice the largest block freed so far.
        # gRPC takes and frees three blocks for each message, and would fault in every page anew.
        # Allocating and freeing one large block here raises that threshold.
        bytes(_KEPT_BYTES // 2)

    def reaches(self, location: tensor_pb2.Location) -> bool:
        return True

    async def receive(self, incoming: Incoming) -> None:
        async for block in incoming.blocks:
            target = bytes_of(incoming.into[block.rows.start : block.rows.stop])
            if len(block.data) != len(target):
                message = f"{len(block.rows)} rows take {len(target)} bytes, not {len(block.data)}"
                raise CorruptDataError("fetch.block_misplaced", message)
            verify_checksum(block.data, block.checksum, block.rows)
            target[:] = block.data
            incoming.advance(block.rows.stop)


def serialise(description: encoder_pb2.FetchResponse, data: memoryview) -> bytes:
    head = description.block.SerializeToString() + _DATA_TAG + _varint(len(data))
    return b"".join((_BLOCK_TAG, _varint(len(head) + len(data)), head, data))


def parse(message: bytes) -> tuple[encoder_pb2.FetchResponse, bytes | memoryview]:
    """The response, and its block's data."""
    if len(message) > _HEAD_BYTES:
        with suppress(IndexError):  # the rows do not begin within the head
            if found := _find_rows(message[:_HEAD_BYTES], len(message)):
                fields, start = found
                description = _BLOCK_TAG + _varint(len(fields)) + fields
                response = encoder_pb2.FetchResponse.FromString(description)
                return response, memoryview(message)[start:]
    response = encoder_pb2.FetchResponse.FromString(message)
    return response, response.block.data


def _find_rows(head: bytes, message_bytes: int) -> tuple[bytes, int] | None:
    """If a message ends with its rows: the block's other fields, and where the rows begin."""
    fields, at, stop = b"", 0, 0
    # 0.1.0 wrote two blocks, for protobuf to merge, with the rows alone in the second.
    while at == stop and head[at] == _BLOCK_TAG[0]:
        size, first = _read_varint(head, at + 1)
        at, stop = first, first + size
        while at < stop and head[at] < 0x80 and (kind := head[at] & 7) in (_VARINT, _FIXED64):
            at = at + 9 if kind == _FIXED64 else _read_varint(head, at + 1)[1]
        fields += head[first:at]
    if at >= stop or head[at] != _DATA_TAG[0]:
        return None
    size, start = _read_varint(head, at + 1)
    return (fields, start) if start + size == stop == message_bytes else None


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if data[at] < 0x80:
        return data[at], at + 1
    rest, end = _read_varint(data, at + 1)
    return rest << 7 | data[at] & 0x7F, end


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
