"""Rows in the Fetch stream itself, which always works.

Protobuf copies a bytes field twice in each direction. But messages that are laid end to end merge,
so the rows can go last, in a piece of their own. Any protobuf library reads the result, and what
another library writes is read here in the ordinary way.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator

from mmhandoff.core.errors import CorruptDataError
from mmhandoff.core.tensor import bytes_of
from mmhandoff.transport.arena import Slot
from mmhandoff.transport.interface import Incoming, Outgoing, verify_checksum
from mmhandoff.v1 import encoder_pb2, tensor_pb2

NAME = "grpc"

_BLOCK_TAG = bytes([encoder_pb2.FetchResponse.BLOCK_FIELD_NUMBER << 3 | 2])
_DATA_TAG = bytes([encoder_pb2.RowBlock.DATA_FIELD_NUMBER << 3 | 2])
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
    return b"".join((description.SerializeToString(), _data_header(len(data)), data))


def parse(message: bytes) -> tuple[encoder_pb2.FetchResponse, bytes | memoryview]:
    """The response, and its block's data."""
    # A description is under 128 bytes, so its length is the one byte after its tag.
    if message[:1] == _BLOCK_TAG and len(message) > 2 and message[1] < 0x80:
        split = 2 + message[1]
        for header_bytes in range(4, 13):
            start = split + header_bytes
            if start < len(message) and message[split:start] == _data_header(len(message) - start):
                description = encoder_pb2.FetchResponse.FromString(message[:split])
                return description, memoryview(message)[start:]
    response = encoder_pb2.FetchResponse.FromString(message)
    return response, response.block.data


def _data_header(num_bytes: int) -> bytes:
    inner = _DATA_TAG + _varint(num_bytes)
    return _BLOCK_TAG + _varint(len(inner) + num_bytes) + inner


def _varint(number: int) -> bytes:
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])
