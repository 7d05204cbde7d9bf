import asyncio
import mmap
import os
import random
import subprocess
import sys
import threading
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmhandoff.core.errors import LeaseLostError, OverloadedError
from mmhandoff.core.tensor import TensorHandle
from mmhandoff.transport.arena import Arena
from mmhandoff.transport.ranges import Ranges
from mmhandoff.transport.segment import Segment, map_segment, reclaim
from mmhandoff.transport.shared_memory import SharedMemoryReceiver, SharedMemorySender
from mmhandoff.transport.threads import outlast
from tests.support.refusals import refused

MIB = 1 << 20
sparse_and_dense = pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])


async def reserve(arena, *sizes, hits=()):
    """`hits` are reserved again if they have been evicted, as the encoder's are."""
    slots = []

    def grant(granted):
        slots.extend(granted)
        for hit in hits:
            arena.uncache(hit)

    def wanted():
        return [*sizes, *(hit.num_bytes - 64 for hit in hits if hasattr(hit, "is_evicted"))]

    await arena.reserve(wanted, grant, lambda: hits)
    return slots


def cache(arena, slots):
    """Gives the list of those that have been evicted."""
    evicted = []

    def evict(slot):
        slot.is_evicted = True
        evicted.append(slot)
        arena.free(slot)

    for slot in slots:
        arena.cache(slot, partial(evict, slot))
    return evicted


async def waiting(arena, *sizes, **hits):
    before, task = arena.num_waiting, asyncio.create_task(reserve(arena, *sizes, **hits))
    await asyncio.sleep(0)
    assert arena.num_waiting == before + 1
    return task


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12), st.booleans())))
def test_ranges_behave_as_a_set_of_bytes(history):
    ranges, model = Ranges(), set()

    def flat(parts):
        return [byte for part in parts for byte in range(*part)]

    for start, length, is_added in history:
        named = set(range(start, start + length))
        lacking = ranges.missing(start, start + length)
        assert flat(lacking) == sorted(named - model)
        if is_added:
            for part in lacking:
                ranges.add(*part)
        else:
            assert flat(ranges.remove(start, start + length)) == sorted(named & model)
        model = model | named if is_added else model - named
        whole = ranges.within(0, 99)
        assert (flat(whole), ranges.num_bytes) == (sorted(model), len(model))
        assert all(below[1] < above[0] for below, above in pairwise(whole))
        fitting = [(high - low, (low, high)) for low, high in whole if high - low >= length]
        assert ranges.best_fit(length) == min(fitting, default=(0, None))[1]


@sparse_and_dense
@pytest.mark.parametrize("seed", range(4))
async def test_slots_never_overlap_lose_their_bytes_or_pass_the_budget(dense, seed):
    size, dice = 256 << 10, random.Random(seed)
    arena, held, cached, generations = Arena(size, dense=dense), [], [], []

    def mark(slot):
        return bytes([slot.generation % 255 + 1]) * (slot.stop - slot.offset)

    for _ in range(400):
        sizes = [dice.randint(1, size >> dice.randint(1, 7)) for _ in range(dice.randint(0, 3))]
        hits = dice.sample(cached, min(len(cached), dice.choice([0, 0, 1, 2])))
        need = arena.size_for(sizes) + sum(hit.num_bytes for hit in hits)
        had_room, before = arena.has_room(sizes), arena.used_bytes
        try:
            slots = await reserve(arena, *sizes, hits=hits)
        except OverloadedError:
            assert hits or (not had_room and arena.used_bytes == before)
            assert sum(slot.num_bytes for slot in held) + need > size or (dense and held)
        else:
            assert hits or had_room
            assert all(s.stop - s.offset >= n for s, n in zip(slots, sizes, strict=False))
            for slot in slots:
                slot.memory[slot.offset : slot.stop] = mark(slot)
            held += slots + [hit for hit in hits if not hasattr(hit, "is_evicted")]
            generations += [slot.generation for slot in slots]
        cached = [s for s in cached if s not in held and not hasattr(s, "is_evicted")]
        for slot in [slot for slot in held if dice.random() < 0.4]:
            if (fate := dice.random()) < 0.2:
                arena.shrink(slot, dice.randint(0, slot.stop - slot.offset))
                continue
            held.remove(slot)
            if fate < 0.4:
                arena.free(slot)
            else:
                cache(arena, [slot])
                cached.append(slot)
        live = sorted(held + cached, key=lambda slot: slot.start)
        assert all(below.stop <= above.start for below, above in pairwise(live))
        assert all(slot.memory[slot.offset : slot.stop] == mark(slot) for slot in live)
        assert all(slot.stop <= Arena.span_for(size, dense) for slot in live)
        assert arena.used_bytes == sum(slot.num_bytes for slot in live) <= size
        assert arena.cached_bytes == sum(slot.num_bytes for slot in cached)
    assert len(set(generations)) == len(generations) > 100


@sparse_and_dense
async def test_a_large_claim_evicts_about_what_it_needs_of_many_shuffled_items(dense):
    arena, each = Arena(1024 * MIB, dense=dense), 128 << 10
    slots = await reserve(arena, *[each] * 8000)
    random.Random(0).shuffle(slots)
    evicted, calls = cache(arena, slots), []
    lacking = 389_000_000 - (arena.size - arena.used_bytes)
    sys.setprofile(lambda *_: calls.append(None))
    try:
        await reserve(arena, 389_000_000)
    finally:
        sys.setprofile(None)
    assert len(evicted) * arena.size_for([each]) <= (389_000_000 if dense else lacking) + 2 * each
    assert len(calls) < 500 * len(evicted)  # and so no pass over the rest for each
    assert dense or evicted == slots[: len(evicted)]


@sparse_and_dense
async def test_a_full_cache_of_like_items_loses_its_oldest(dense):
    arena = Arena(100 * 1024 + 500, dense=dense)
    slots = await reserve(arena, *[960] * 100)
    random.Random(0).shuffle(slots)
    evicted = cache(arena, slots)
    for _ in range(50):
        cache(arena, await reserve(arena, 960))
    arena.evict_oldest()
    assert evicted == slots[:51]


async def with_a_lease_in_the_middle(arena):
    below, lease = await reserve(arena, 50 * MIB, MIB)
    arena.free(below)
    return lease


async def test_a_lease_in_the_middle_is_in_nobodys_way():
    await with_a_lease_in_the_middle(arena := Arena(100 * MIB))
    for size in (60 * MIB, MIB, 37 * MIB):
        await reserve(arena, size)
    assert not arena.has_room([MIB])


async def test_in_a_dense_arena_small_claims_pass_and_leave_the_gap_that_a_large_one_needs():
    arena = Arena(100 * MIB, wait_seconds=60, dense=True)
    lease = await with_a_lease_in_the_middle(arena)
    large = await waiting(arena, 60 * MIB)
    for _ in range(39):
        assert arena.has_room([MIB])
        await reserve(arena, MIB)
    assert not arena.has_room([MIB])
    arena.free(lease)
    await large


@sparse_and_dense
async def test_a_large_claim_is_passed_only_by_what_leaves_it_room(dense):
    arena = Arena(1024, wait_seconds=60, dense=dense)
    [first] = await reserve(arena, 400)
    large = await waiting(arena, 768)
    [passer] = await reserve(arena, 100)
    small = await waiting(arena, 100)
    cache(arena, [passer])
    await small
    late = await waiting(arena, 1)
    arena.free(first)
    [slot] = await large
    late.cancel()
    arena.free(slot)
    with pytest.raises(asyncio.CancelledError):
        await late
    assert (arena.used_bytes, arena.num_waiting) == (192, 0)


@sparse_and_dense
async def test_a_reservation_that_fails_takes_nothing_and_evicts_nothing(dense):
    arena = Arena(1024, dense=dense)
    _, cached = await reserve(arena, 400, 100)
    evicted = cache(arena, [cached])
    with refused("overload.held_bytes"):
        await reserve(arena, 100, 400)
    assert (arena.used_bytes, evicted) == (512 + 192, [])


@sparse_and_dense
async def test_two_claims_that_each_need_the_room_under_the_others_hit_are_both_served(dense):
    arena = Arena(100 * MIB, wait_seconds=60, dense=dense)
    ours, theirs, lease = await reserve(arena, 30 * MIB, 30 * MIB, 39 * MIB)
    evicted = cache(arena, [ours, theirs])
    first = await waiting(arena, 60 * MIB, hits=[ours])
    second = await waiting(arena, 60 * MIB, hits=[theirs])
    arena.free(lease)
    for slot in (*await first, ours):
        arena.free(slot)
    assert (len(await second), evicted) == (2, [theirs])


@sparse_and_dense
async def test_a_claims_own_hit_is_evicted_only_if_it_would_leave_no_gap(dense):
    hit = await with_a_lease_in_the_middle(arena := Arena(100 * MIB, dense=dense))
    evicted = cache(arena, [hit])
    await reserve(arena, 60 * MIB, hits=[hit])
    assert (evicted, arena.used_bytes) == ([hit] * dense, arena.size_for([60 * MIB, MIB]))


@pytest.fixture
def folder():
    """A tmpfs, since a disk's file system may allocate more than is asked for."""
    with TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def segment(folder, monkeypatch):
    leave_free(monkeypatch, 1 << 40)  # a container's /dev/shm may be small
    yield (made := Segment(folder, Arena.span_for(16 * MIB, dense=False)))
    made.close()


async def written(arena, size):
    [slot] = await reserve(arena, size)
    await arena.open(slot)
    slot.memory[slot.offset : slot.offset + size] = b"\xff" * size
    return slot


def resident_bytes(memory):
    """Of the pages that have been written, those which have not been given back."""
    return mmap.PAGESIZE * (len(firsts := memory[64 :: mmap.PAGESIZE]) - firsts.count(0))


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "private"])
async def test_what_is_resident_stays_within_the_budget(segment, folder, is_shared):
    arena, dice, live = Arena(16 * MIB, segment if is_shared else None), random.Random(0), []
    highest = 0
    for _ in range(60):
        size = dice.choice([10_000, MIB, 3 * MIB, 9 * MIB]) + dice.randrange(5000)
        while not arena.has_room([size]):
            arena.free(live.pop(dice.randrange(len(live))))
        live.append(await written(arena, size))
        highest = max(highest, live[-1].stop)
        segment.back(0, 0)  # it waits for the holes
        on_disk = (folder / segment.name).stat().st_blocks * 512
        resident = on_disk if is_shared else resident_bytes(arena.memory)
        shared_pages = 2 * (len(live) + 4) * mmap.PAGESIZE  # at the ends of slots and free ranges
        assert arena.used_bytes - shared_pages <= resident <= arena.size + shared_pages
        assert all(s.memory[s.offset : s.stop - 64].count(0) == 0 for s in live[-2:])
    assert highest > arena.size + 4 * MIB


async def test_warm_pages_are_used_before_fresh_ones(segment, monkeypatch):
    arena = Arena(16 * MIB, segment)
    below, _ = await written(arena, 7 * MIB), await written(arena, 1000)
    arena.free(below)
    arena.free(await written(arena, 12 * MIB))
    monkeypatch.setattr(os, "posix_fallocate", None)
    for size in (12 * MIB, MIB, 7 * MIB, 12 * MIB):
        arena.free(await written(arena, size))


async def push_out(arena):
    """Frees a slot, and makes the arena give its pages back. Gives it, and its successor."""
    stale, _ = await written(arena, 7 * MIB), await written(arena, 1000)
    arena.free(stale)
    return stale, await written(arena, 16 * MIB - 2048)


async def test_a_reader_finds_a_slot_stale_when_its_pages_are_gone(segment, folder):
    stale, _ = await push_out(Arena(16 * MIB, segment))
    assert segment.memory[stale.offset + MIB] == 0
    location, reader = SharedMemorySender().locate(stale), SharedMemoryReceiver(folder, False)
    assert reader.reaches(location)
    with refused("lease.slot_reused", kind=LeaseLostError):
        reader.map(location, TensorHandle("float32", (1, 8)))


def leave_free(monkeypatch, num_bytes):
    folder = os.statvfs_result((1, 1, 1 << 40, num_bytes, num_bytes, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "fstatvfs", lambda _: folder)


async def test_no_hole_is_punched_in_a_folder_that_could_not_fill_it_again(segment, monkeypatch):
    arena = Arena(16 * MIB, segment)
    leave_free(monkeypatch, 64 * MIB)
    stale, large = await push_out(arena)
    assert segment.memory[stale.offset : stale.stop].count(0) == 0
    assert large.segment


async def test_a_segment_with_holes_leaves_room_for_a_stale_reader(segment, monkeypatch, caplog):
    arena = Arena(16 * MIB, segment)
    leave_free(monkeypatch, 260 * MIB)
    _, large = await push_out(arena)
    assert large.segment is None
    assert "No space left" in caplog.text


async def test_slots_are_not_spread_in_a_folder_that_only_just_holds_them(segment, monkeypatch):
    leave_free(monkeypatch, 16 * MIB)
    with refused("overload.held_bytes"):
        await push_out(Arena(16 * MIB, segment))


async def test_a_hole_that_is_still_to_be_punched_does_not_take_new_rows(segment, monkeypatch):
    gate, fstatvfs = threading.Event(), os.fstatvfs
    assert segment.back(0, MIB)
    monkeypatch.setattr(os, "fstatvfs", lambda file: gate.wait() and fstatvfs(file))
    segment.punch([(0, MIB)])
    was_backed = segment.is_backed(0, MIB)
    gate.set()
    assert not was_backed
    assert segment.back(0, MIB)
    assert segment.is_backed(0, MIB)


@pytest.mark.parametrize("kind", ["RLIMIT_DATA", "RLIMIT_AS"])
def test_no_more_than_the_budget_is_mapped_where_mappings_are_limited(kind):
    script = (
        "import resource; from mmhandoff.transport.arena import Arena;"
        f"resource.setrlimit(resource.{kind}, (96 << 30, 96 << 30));"
        "assert len(Arena(64 << 30).memory) == 64 << 30"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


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
