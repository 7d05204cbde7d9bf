import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmhandoff.transport import grpc_stream
from mmhandoff.transport.arena import Arena
from mmhandoff.transport.segment import Segment, map_segment, reclaim
from mmhandoff.transport.threads import outlast
from mmhandoff.v1 import encoder_pb2
from tests.support.refusals import refused


@given(st.lists(st.tuples(st.lists(st.integers(1, 700), max_size=3), st.integers(0, 9))))
def test_slots_never_overlap_or_pass_the_budget_and_generations_never_repeat(history):
    arena, live, generations = Arena(4096), [], []
    for sizes, victim in history:
        if (slots := arena._take(sizes)) is not None:
            assert all(s.stop - s.offset >= n for s, n in zip(slots, sizes, strict=True))
            live += slots
            generations += [slot.generation for slot in slots]
        if victim < len(live):
            arena.free(live.pop(victim))
        taken = [byte for slot in live for byte in range(slot.start, slot.stop)]
        assert len(set(taken)) == len(taken) == arena.used_bytes
        assert max(taken, default=0) < 4096
    assert len(set(generations)) == len(generations)


async def reserve(arena, *sizes):
    slots = []
    await arena.reserve(lambda: sizes, slots.extend)
    return slots


async def test_a_large_request_that_waits_is_not_overtaken_by_small_ones():
    arena = Arena(1024, wait_seconds=60)
    [first] = await reserve(arena, 400)
    large = asyncio.create_task(reserve(arena, 900))
    small = asyncio.create_task(reserve(arena, 100))
    await asyncio.sleep(0.01)
    arena.free(first)
    [slot] = await large
    assert not small.done()
    small.cancel()
    with pytest.raises(asyncio.CancelledError):
        await small
    arena.free(slot)
    await asyncio.sleep(0.01)
    assert arena.used_bytes == 0


async def test_a_reservation_that_fails_takes_nothing_and_evicts_nothing():
    arena, evicted = Arena(1024), []
    _, cached = await reserve(arena, 400, 100)
    arena.evictable[cached] = lambda: evicted.append(cached)
    with refused("overload.held_bytes"):
        await reserve(arena, 100, 400)
    assert (arena.used_bytes, evicted) == (512 + 192, [])


async def test_a_cancel_is_put_off_until_a_thread_has_ended_and_is_never_lost():
    thread = asyncio.get_running_loop().create_future()
    waiting = asyncio.create_task(outlast(thread))
    await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.sleep(0.01)
    assert not waiting.done()
    thread.set_result(None)
    with pytest.raises(asyncio.CancelledError):
        await waiting


def test_only_our_own_segments_are_mapped_and_only_dead_ones_reclaimed(tmp_path):
    live, other = Segment(tmp_path, 4096), tmp_path / "other"
    other.write_bytes(b"not ours")
    (link := tmp_path / f"mmhandoff-{'0' * 32}").symlink_to(other)
    (dead := tmp_path / f"mmhandoff-{'1' * 32}").write_bytes(b"x")
    reclaim(tmp_path)
    assert map_segment(tmp_path, live.name)
    for name in ("other", link.name, dead.name, f"../{tmp_path.name}/{live.name}"):
        assert map_segment(tmp_path, name) is None
    assert other.exists()
    live.close()


@pytest.mark.parametrize("size", [1, 125, 126, 127, 128, 16_381, 16_384, (1 << 21) - 2, 1 << 21])
def test_framing_is_ordinary_protobuf_in_both_directions(size):
    data = bytes(range(256)) * (size // 256) + b"x" * (size % 256)
    whole = encoder_pb2.FetchResponse(block={"row_start": 7, "row_count": 2, "checksum": 3})
    ours = grpc_stream.serialise(whole, memoryview(data))
    whole.block.data = data
    assert encoder_pb2.FetchResponse.FromString(ours) == whole
    for message in (ours, whole.SerializeToString()):
        response, found = grpc_stream.parse(message)
        assert (response.block.row_start, bytes(found)) == (7, data)
    assert grpc_stream.parse(ours)[1].obj is ours
