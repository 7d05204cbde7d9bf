"""Blocks of rows are framed by hand. `framing_0_1_0.py` is that release's own file, unchanged."""

from contextlib import suppress

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from hypothesis import given, settings
from hypothesis import strategies as st

from mmhandoff.transport import grpc_stream
from mmhandoff.v1.encoder_pb2 import FetchResponse
from tests.compat import framing_0_1_0
from tests.support.synthetic import recipe

# The checksum is the tag of `data`, eight times.
BLOCK = {"row_start": 300, "row_count": 2, "checksum": 0x2222222222222222, "ready_seconds": 0.5}
SIZES = [1, 100, 101, 102, 103, 104, 127, 128, 16_357, 16_358, 16_384, (1 << 21) - 2, 1 << 21]


def by_protobuf(description, data):
    whole = FetchResponse()
    whole.CopyFrom(description)
    whole.block.data = bytes(data)
    return whole.SerializeToString()


def meaning(parse, message):
    response, data = parse(message)
    return by_protobuf(response, data) if data else response.SerializeToString()


def fields_of(message):
    return [(each.field_number, each.data) for each in UnknownFieldSet(Empty.FromString(message))]


def test_each_field_is_written_once_with_the_rows_last():
    written = grpc_stream.serialise(FetchResponse(block=BLOCK), memoryview(b"rows"))
    [(number, block)] = fields_of(written)
    assert number == FetchResponse.BLOCK_FIELD_NUMBER
    assert [number for number, _ in fields_of(block)] == [1, 2, 3, 5, 4]


@pytest.mark.parametrize("size", SIZES)
def test_every_reader_reads_every_writer(size):
    description, data = FetchResponse(block=BLOCK), memoryview(bytes(range(256)) * 8192)[:size]
    expected = by_protobuf(description, data)
    for write in (grpc_stream.serialise, framing_0_1_0.serialise, by_protobuf):
        message = write(description, data)
        assert FetchResponse.FromString(message).SerializeToString() == expected
        assert meaning(grpc_stream.parse, message) == expected
        assert meaning(framing_0_1_0.parse, message) == expected


@pytest.mark.parametrize("write", [grpc_stream.serialise, framing_0_1_0.serialise])
def test_rows_from_either_release_are_read_without_a_copy(write):
    message = write(FetchResponse(block=BLOCK), memoryview(bytes(1 << 20)))
    assert grpc_stream.parse(message)[1].obj is message


@settings(max_examples=1000)
@given(
    st.sampled_from([grpc_stream.serialise, framing_0_1_0.serialise]),
    st.dictionaries(st.integers(0, 32), st.integers(0, 40) | st.integers(0, 255), max_size=2),
    st.sampled_from([b"", b"\x0a\x00", b"\x12\x02\x10\x07", b"\x78\x01", b"\xff"]),
)
def test_a_damaged_or_extended_block_is_read_as_protobuf_reads_it(write, changes, more):
    message = bytearray(write(FetchResponse(block=BLOCK), memoryview(bytes(200))) + more)
    for at, byte in changes.items():
        message[at] = byte
    found = expected = None
    with suppress(DecodeError):
        expected = FetchResponse.FromString(bytes(message)).SerializeToString()
    with suppress(DecodeError):
        found = meaning(grpc_stream.parse, bytes(message))
    assert found == expected


@pytest.mark.parametrize("end", ["serialise", "parse"])
async def test_rows_arrive_when_one_end_frames_them_as_0_1_0_did(rig, monkeypatch, end):
    monkeypatch.setattr(grpc_stream, end, getattr(framing_0_1_0, end))
    async with rig.here("grpc") as client:
        await rig.answers(client, recipe(600, steps=4))
