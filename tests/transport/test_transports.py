"""Each transport, and the choice between them."""

import asyncio
import errno
import os
import socket
import struct
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mmhandoff.core import CorruptDataError, InternalError, LeaseLostError
from mmhandoff.core.tensor import checksum
from mmhandoff.rpc.address import split_address
from mmhandoff.rpc.channels import open_channel
from mmhandoff.transport import bulk_socket
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc, tensor_pb2
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.relay import relay
from tests.support.rig import TRANSPORTS
from tests.support.services import eventually, until_nothing_is_held
from tests.support.synthetic import recipe, request

MIB = recipe(256, steps=4)
EIGHT_MIB = recipe(1024, steps=8, seed=1)


def segment_of(rig):
    [path] = rig.folder.glob("mmhandoff-*")
    return path


def overwrite(rig, offset, data):
    with segment_of(rig).open("r+b") as segment:
        segment.seek(offset)
        segment.write(data)


def place_of(handoff, name):
    locations = map(tensor_pb2.Location.FromString, handoff.leases[0].locations)
    return next(getattr(each, name) for each in locations if each.HasField(name))


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_forced_transport_carries_every_byte_and_is_reported(rig, transport):
    async with rig.here(transport) as client:
        answer = await rig.answers(client, MIB, recipe(1, seed=2), EIGHT_MIB, MIB)
        await until_nothing_is_held(client)
    assert answer.timings["transport"] == transport
    assert answer.usage.fetched_bytes == (10 << 20) + 1024
    assert answer.extensions == {"synthetic": b"\x01"}


@pytest.mark.parametrize(
    ("encoder", "prefill", "expected"),
    [
        ({}, {}, "shared_memory"),
        ({}, {"shm_checksums": True}, "shared_memory"),
        ({"inline_bytes": 1 << 20}, {}, "inline"),
        ({"inline_bytes": (1 << 20) - 1}, {}, "shared_memory"),
        ({"shared_memory": False}, {}, "bulk_socket"),
        ({}, {"shm_dir": "another host"}, "bulk_socket"),
        ({"shm_dir": "missing", "bulk_listen": None}, {}, "grpc"),
    ],
)
async def test_the_best_transport_that_both_have_is_chosen(rig, encoder, prefill, expected):
    encoder, prefill = (
        each | {"shm_dir": rig.folder / each.get("shm_dir", "")} for each in (encoder, prefill)
    )
    async with rig.here(prefill=prefill, **encoder) as client:
        assert (await rig.answers(client, MIB)).timings["transport"] == expected


async def test_a_forced_transport_never_falls_back(rig):
    async with rig.here("shared_memory", shared_memory=False) as client:
        with refused("fetch.no_transport", "shared_memory", "bulk_socket"):
            await rig.answers(client, MIB)


async def test_a_full_shared_memory_falls_back_with_a_warning(rig, monkeypatch, caplog):
    allocate = os.posix_fallocate

    def within_two_mib(file, offset, length):
        if offset + length > 2 << 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(file, offset, length)

    monkeypatch.setattr(os, "posix_fallocate", within_two_mib)
    async with rig.here() as client:
        answer = await rig.answers(client, MIB, EIGHT_MIB)
        assert segment_of(rig).stat().st_blocks * 512 <= 2 << 20  # no page past it was touched
    assert answer.timings["transport"] == "shared_memory,bulk_socket"
    assert "No space left" in caplog.text


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_prefill_begins_while_the_tower_is_still_working(rig, transport):
    last_step = rig.encoder.gate(0, 3)
    async with rig.here(transport) as client:
        answering = asyncio.create_task(rig.answers(client, MIB))
        await eventually(lambda: rig.engine.num_windows == 12)  # 769 tokens hold the ready rows
        last_step.set()
        assert (await answering).handoff.leases[0].pending


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_later_failure_of_the_tower_reaches_the_reader(rig, transport):
    last_step = rig.encoder.gate(0, 3)
    rig.encoder.spoil = lambda rows, step: 1 / 0 if step == 3 else rows
    async with rig.here(transport) as client:
        answering = asyncio.create_task(rig.answers(client, MIB))
        await eventually(lambda: rig.engine.num_windows)
        last_step.set()
        with refused("internal.failure", "ZeroDivisionError", kind=InternalError):
            await answering
        await until_nothing_is_held(client)


def flipping(times):
    """Flips one bit of the rows, some way in, on each of the first `times` occasions."""
    flips = []

    def damage(data, before):
        # Along a row every other byte counts up, as it does in no header or description.
        middle = len(data) // 2
        is_rows = len(data) > 64 and any(
            all((data[at + 2] - data[at]) % 256 == 1 for at in range(start, start + 32, 2))
            for start in (middle - 16, middle - 15)
        )
        if len(flips) < times and before > (3 << 20) and is_rows:
            flips.append(before)
            return data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :]
        return data

    return damage, flips


@pytest.fixture
def relayed(transport, rig, monkeypatch):
    """Generates with the rows passing through a relay that does `damage`."""

    async def generate(damage, forced=True):
        choice = transport if forced else "auto"
        async with rig.here(choice, shared_memory=False, bulk_listen=bulk) as client:
            body = request(EIGHT_MIB)
            async with await client.encode(body) as handoff:
                real = (
                    place_of(handoff, "bulk_socket").address if bulk else handoff.leases[0].address
                )
                async with relay(lambda: real, damage) as address:
                    if bulk:
                        monkeypatch.setattr(
                            bulk_socket, "split_address", lambda _: split_address(address)
                        )
                    else:
                        handoff = edit(handoff, "items.0.rows.source.address", address)
                    return await client.generate(handoff, body).result()

    bulk = "127.0.0.1:0" if transport == "bulk_socket" else None
    return generate


@pytest.mark.parametrize("transport", ["grpc", "bulk_socket"])
async def test_a_flipped_bit_on_the_wire_is_caught_and_the_fetch_resumes(rig, relayed, caplog):
    damage, flips = flipping(times=1)
    answer = await relayed(damage)
    assert len(flips) == 1
    assert answer.token_ids == rig.expected(EIGHT_MIB)
    assert answer.usage.fetched_bytes == 8 << 20
    assert "fetch.checksum_mismatch" in caplog.text
    assert "at row 0 " not in caplog.text


@pytest.mark.parametrize("transport", ["grpc", "bulk_socket"])
async def test_a_wire_that_keeps_flipping_bits_ends_in_an_error(relayed):
    with refused("fetch.checksum_mismatch", kind=CorruptDataError):
        await relayed(flipping(times=10_000)[0])


@pytest.mark.parametrize("transport", ["bulk_socket"])
async def test_a_bulk_socket_that_goes_silent_gives_way_to_the_stream(rig, relayed):
    answer = await relayed(lambda data, before: data * (before < 3 << 20), forced=False)
    assert answer.token_ids == rig.expected(EIGHT_MIB)
    assert answer.timings["transport"] == "bulk_socket,grpc"


async def test_a_bulk_socket_that_cannot_be_reached_gives_way_to_the_stream(rig, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(bulk_socket, "split_address", lambda _: closed.getsockname())
        async with rig.here(shared_memory=False) as client:
            assert (await rig.answers(client, MIB)).timings["transport"] == "grpc"


async def test_a_ticket_opens_the_bulk_socket_once_and_nothing_else_does(rig):
    async def bytes_for(ticket):
        reader, writer = await asyncio.open_connection(*split_address(address))
        writer.write(ticket)
        data = await reader.read()
        writer.close()
        return len(data)

    async with rig.here() as client, await client.encode(request(MIB)) as handoff:
        [lease], address = handoff.leases, place_of(handoff, "bulk_socket").address
        async with open_channel(lease.address) as channel:
            call = encoder_pb2_grpc.EncoderServiceStub(channel).Fetch(
                encoder_pb2.FetchRequest(lease_id=lease.id, row_stop=3, transport="bulk_socket")
            )
            ticket = (await call.read()).held.ticket
            sizes = [await bytes_for(each) for each in (bytes(32), ticket, ticket)]
    assert sizes == [0, 12 + 3 * 1024, 0]


async def test_any_protobuf_client_can_read_a_range_of_the_stream(rig):
    async with rig.here() as client, await client.encode(request(EIGHT_MIB)) as handoff:
        rows, [lease] = (await client.fetch(handoff)).items[0].rows.array(), handoff.leases
        async with open_channel(lease.address) as channel:
            call = encoder_pb2_grpc.EncoderServiceStub(channel).Fetch(
                encoder_pb2.FetchRequest(lease_id=lease.id, row_start=5, row_stop=2500)
            )
            first, *rest = [message async for message in call]
    assert first.held.content_key == handoff.items[0].content_key
    assert [each.block.row_start for each in rest] == [5, 1029, 2053]
    assert b"".join(each.block.data for each in rest) == rows[5:2500].tobytes()


async def test_a_slot_of_another_generation_is_refused_even_in_mid_read(rig):
    async with rig.here() as client, await client.encode(request(MIB)) as handoff:

        async def reuse_the_slot():
            overwrite(rig, place_of(handoff, "shared_memory").offset - 8, bytes(8))

        rig.engine.after_window = reuse_the_slot
        with refused("lease.slot_reused", kind=LeaseLostError):
            await client.generate(handoff).result()
    assert rig.engine.num_windows == 1


async def test_a_handoffs_own_locations_are_never_used(rig):
    async with (
        rig.here() as client,
        await client.encode(request(MIB)) as mine,
        await client.encode(request(recipe(256, 4, seed=9))) as theirs,
    ):
        aimed = edit(mine, "items.0.rows.source.locations", theirs.leases[0].locations)
        answer = await client.generate(aimed, request()).result()
    assert answer.token_ids == rig.expected(MIB)


@pytest.mark.parametrize(
    ("path", "claim"),
    [
        ("items.0.content_key", lambda theirs: theirs.items[0].content_key),
        ("items.0.rows.source", lambda theirs: theirs.leases[0]),
    ],
)
async def test_a_content_key_that_its_lease_does_not_confirm_is_refused(rig, path, claim):
    async with (
        rig.here() as client,
        await client.encode(request(MIB)) as mine,
        await client.encode(request(recipe(256, 4, seed=9))) as theirs,
    ):
        with refused("lease.content_mismatch", "content key"):
            await client.generate(edit(mine, path, claim(theirs))).result()
    assert rig.engine.num_windows == 0


async def test_an_edited_identity_cannot_pass_off_another_models_rows(rig):
    rig.engine.model = replace(rig.engine.model, vision_digest="other")
    async with rig.here() as client, await client.encode(request(MIB)) as handoff:
        with refused("lease.content_mismatch", "vision_digest"):
            await client.generate(replace(handoff, model=rig.engine.model)).result()


async def test_a_window_before_the_first_is_refused_and_not_served_from_an_old_buffer(rig):
    async def backwards(checked, rows, sampling):
        await rows.gather(checked.window(50, 100))
        yield await rows.gather(checked.window(0, 50))

    rig.engine.generate = backwards
    async with rig.here("grpc") as client:
        with refused("window.out_of_range", "from 50"):
            await rig.answers(client, MIB)


@pytest.mark.parametrize(("awaited", "expected"), [(0, {1, 2, 3, 4}), (3, {3, 4}), (5, {4})])
def test_the_bulk_socket_reports_only_awaited_rows_and_the_last_that_it_verified(awaited, expected):
    rows, reported = np.arange(40, dtype=np.uint8).reshape(5, 8), set()
    incoming = SimpleNamespace(into=np.zeros_like(rows), awaited=lambda: awaited)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for index, row in enumerate(rows):
            theirs.sendall(struct.pack("<IQ", 1, checksum(row.data) ^ (index == 4)) + row.tobytes())
        with refused("fetch.checksum_mismatch", "[4, 5)"):
            bulk_socket._receive(ours, incoming, range(5), reported.add)
    assert reported == expected
