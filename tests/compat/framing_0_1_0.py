"""A `FetchResponse` that holds rows, written and read without protobuf copying them.

Protobuf copies a bytes field twice in each direction. But messages that are laid end to end merge,
so the rows can go last, in a piece of their own. Any protobuf library reads the result, and what
another library writes is read here in the ordinary way.
"""

from __future__ import annotations

from mmhandoff.v1 import encoder_pb2

_BLOCK_TAG = bytes([encoder_pb2.FetchResponse.BLOCK_FIELD_NUMBER << 3 | 2])
_DATA_TAG = bytes([encoder_pb2.RowBlock.DATA_FIELD_NUMBER << 3 | 2])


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
