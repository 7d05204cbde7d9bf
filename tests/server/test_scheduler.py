"""Batches, fairness, cancels and the pixel budget, by counts and order."""

import asyncio
import gc
import weakref
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from mmhandoff.adapters.interface import Media
from mmhandoff.core import InternalError, InvalidRequestError, LeaseLostError, MMHandoffError
from tests.support import pieces
from tests.support.pieces import PIECE_BYTES
from tests.support.refusals import refused
from tests.support.rig import Rig
from tests.support.services import (
    eventually,
    free_address,
    until_metric,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

WHOLE_BATCH = 256  # cells


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, 64, encoder=pieces.Encoder)


async def early(client, *recipes, **fields):
    return (await client.encode(request(*recipes, **fields), early=True)).handoff


async def answer(client, handoff):
    """From a copy, as another process would have, so that the client cannot encode it again."""
    return (await client.generate(replace(handoff), request()).result()).token_ids


async def busy_tower(rig, client):
    """The tower is held in a batch of its own until the gate is set."""
    gate = rig.encoder.gate(99, 0)
    await early(client, recipe(1, seed=99))
    await eventually(lambda: rig.encoder.batches)
    return gate


async def queue_up(rig, client, recipes):
    """One-piece items, each waiting for the tower before the next is sent."""
    handoffs = []
    for each in recipes:
        before = len(rig.encoder.closed)
        handoffs.append(await early(client, each))
        await eventually(lambda: len(rig.encoder.closed) > before)  # noqa: B023
    return handoffs


def seeds(batches):
    return [[seed for seed, _ in batch] for batch in batches]


async def test_an_idle_tower_starts_at_once_and_then_batches_what_waits_within_its_budget(rig):
    videos = [recipe(64, seed=seed) for seed in range(6)]
    async with rig.here() as client:
        gate = await busy_tower(rig, client)
        handoffs = await queue_up(rig, client, videos)
        gate.set()
        for video, handoff in zip(videos, handoffs, strict=True):
            assert await answer(client, handoff) == rig.expected(video)
    assert seeds(rig.encoder.batches) == [[99], [0, 1, 2, 3], [4, 5]]


async def test_the_flag_sets_the_budget_and_a_larger_piece_runs_alone(rig):
    async with rig.here(batch_patches=512) as client:
        gate = await busy_tower(rig, client)
        sizes = enumerate([64, 64, 64, 1000])
        handoffs = await queue_up(rig, client, [recipe(cells, seed=n) for n, cells in sizes])
        gate.set()
        await answer(client, handoffs[-1])
    assert seeds(rig.encoder.batches) == [[99], [0, 1], [2], [3]]


@pytest.mark.parametrize(
    ("fault", "rule"), [("crashes", "internal.failure"), ("not_finite", "rows.not_finite")]
)
async def test_a_bad_item_in_a_batch_fails_alone(rig, fault, rule):
    videos = [recipe(8, seed=0), recipe(8, seed=1, **{fault: 0}), recipe(8, seed=2)]
    async with rig.here() as client:
        gate = await busy_tower(rig, client)
        first, bad, last = await queue_up(rig, client, videos)
        gate.set()
        with refused(rule, "messages[0].content[0]", kind=InternalError):
            await answer(client, bad)
        assert await answer(client, first) == rig.expected(videos[0])
        assert await answer(client, last) == rig.expected(videos[2])
    assert seeds(rig.encoder.batches)[1] == [0, 1, 2]


async def test_a_small_request_passes_the_pieces_of_long_videos(rig):
    async with rig.here() as client:
        gate = await busy_tower(rig, client)
        for seed in range(4):
            await early(client, recipe(WHOLE_BATCH, 50, seed))
        await eventually(lambda: len(rig.encoder.decoded) == 5)
        [small] = await queue_up(rig, client, [recipe(8, seed=7)])
        gate.set()
        await answer(client, small)
    assert seeds(rig.encoder.batches)[1] == [7]


async def test_a_stream_of_small_requests_cannot_starve_a_video(rig):
    """Whenever the tower comes free, a small request is waiting."""
    gates = [rig.encoder.gate(seed, 0) for seed in range(20)]
    async with rig.here() as client:
        gate = await busy_tower(rig, client)
        await early(client, recipe(WHOLE_BATCH, 100, 50))
        await eventually(lambda: (50, 0) in rig.encoder.decoded)
        for seed, next_gate in enumerate(gates):
            await queue_up(rig, client, [recipe(64, seed=seed)])
            gate.set()
            await eventually(lambda: [(seed, 0)] in rig.encoder.batches)  # noqa: B023
            gate = next_gate
        # It has had as many patches as the stream, to within a piece.
        assert 4 <= seeds(rig.encoder.batches).count([50]) <= 6
        gate.set()


async def test_a_requests_items_take_the_tower_in_prompt_order(rig):
    async with rig.here() as client:
        await rig.answers(client, *(recipe(WHOLE_BATCH, 3, seed) for seed in range(3)))
    assert rig.encoder.batches == [[(seed, step)] for seed in range(3) for step in range(3)]


async def test_an_item_does_not_wait_behind_the_video_of_another_request_that_has_it(rig):
    gate, logo = rig.encoder.decode_gate(0, 1), recipe(8, seed=1)
    async with rig.here() as client:
        await early(client, recipe(8, 4, 0), logo)
        await rig.answers(client, logo)
        gate.set()


async def test_text_hits_and_layouts_do_not_wait_for_a_pool_that_is_stuck(rig):
    gate, cached = rig.encoder.decode_gate(0, 0), recipe(8, seed=1)
    async with rig.here(decode_threads=1) as client:
        await rig.answers(client, cached)
        await early(client, recipe(8, blocks=True))
        await eventually(lambda: (0, 0) in rig.encoder.decoded)
        await client.chat(request({"type": "text", "text": "Hello"})).result()
        await rig.answers(client, cached)
        gate.set()


async def test_one_thread_is_shared_between_slow_decodes_and_a_new_image(rig):
    gates = [rig.encoder.decode_gate(seed, 0) for seed in range(3)]
    async with rig.here(decode_threads=1) as client:
        for seed in range(3):
            await early(client, recipe(8, 4, seed))
        await eventually(lambda: len(rig.encoder.decoded) == 3)
        await rig.answers(client, recipe(8, seed=7))
        for gate in gates:
            gate.set()


async def test_the_pool_has_the_threads_that_the_flag_asks_for(rig):
    gates = [rig.encoder.decode_gate(seed, 0) for seed in range(3)]
    images = [recipe(8, seed=seed, blocks=True) for seed in range(3)]
    async with rig.here(decode_threads=3) as client:
        answering = asyncio.create_task(rig.answers(client, *images))
        await eventually(lambda: len(rig.encoder.decoded) == 3)
        for gate in gates:
            gate.set()
        await answering


async def test_decoding_keeps_only_a_few_pieces_ahead_and_a_release_stops_it(rig):
    gate = rig.encoder.gate(0, 0)
    async with rig.here() as client:
        handoff = await early(client, recipe(8, 1000))
        await eventually(lambda: len(rig.encoder.decoded) == 3)
        info = await client.encoder_info()
        assert (info.pixel_bytes, info.upload_bytes > 0) == (3 * PIECE_BYTES, True)
        await client.release(handoff)
        await eventually(lambda: rig.encoder.closed)  # while the tower still has its piece
        assert (await client.encoder_info()).held_bytes
        gate.set()
        await until_nothing_is_held(client)
    assert (len(rig.encoder.decoded), len(rig.encoder.batches)) == (3, 1)


async def test_a_cancel_stops_a_decode_between_two_pieces(rig):
    rig.encoder.decode_gate(0, 2)  # which never opens
    async with rig.here() as client:
        encoding = asyncio.create_task(client.encode(request(recipe(8, 1000))))
        await eventually(lambda: len(rig.encoder.decoded) == 3)
        encoding.cancel()
        await until_nothing_is_held(client)
    assert (rig.encoder.closed, len(rig.encoder.decoded)) == ([0], 3)


@pytest.mark.parametrize("fault", ["too_few", "panic"])
async def test_a_tower_that_misbehaves_fails_one_request_and_goes_on(rig, fault):
    run_tower, faults = pieces.Encoder.run_tower, [fault]

    class Panic(BaseException):
        pass

    def misbehave(*given):
        if not faults:
            return run_tower(rig.encoder, *given)
        if faults.pop() == "panic":
            raise Panic
        return []

    rig.encoder.run_tower = misbehave
    async with rig.here() as client:
        with refused("internal.failure"):
            await rig.answers(client, recipe(8))
        await rig.answers(client, recipe(8))


async def test_a_file_is_let_go_with_its_request_and_not_left_to_the_collector(rig, monkeypatch):
    files = weakref.WeakValueDictionary()

    def tracked(*fields):
        files[object()] = media = Media(*fields)
        return media

    monkeypatch.setattr("mmhandoff.server.encoder.request.Media", tracked)
    gc.disable()
    try:
        async with rig.here(max_held_bytes=1 << 20) as client:
            await rig.answers(client, recipe(8, 4), recipe(8, 4, 1, claims=5))
            for bad in (recipe(8, 4, damaged=2), recipe(8, crashes=0), recipe(1 << 14)):
                with pytest.raises(MMHandoffError):
                    await client.encode(request(bad))
            await eventually(lambda: not files)
    finally:
        gc.enable()


async def test_items_that_wait_for_room_have_no_pixels(rig):
    videos, page = [recipe(64, 8, seed) for seed in range(4)], free_address()
    async with rig.here(max_held_bytes=100_000, reserve_seconds=60, metrics_listen=page) as client:
        async with await client.encode(request(videos[0])):
            waiting = asyncio.gather(*(rig.answers(client, video) for video in videos[1:]))
            await until_metric(page, "queue_depth:memory", lambda depth: depth == 3)
            await until_metric(page, "pixel_bytes", lambda held: held == 0)
            assert {seed for seed, _ in rig.encoder.decoded} == {0}
        await waiting


async def test_videos_wait_for_the_pixel_budget_and_leave_images_theirs(rig):
    gates = [rig.encoder.decode_gate(seed, 0) for seed in range(4)]
    videos = [recipe(8, 4, seed) for seed in range(4)]
    async with rig.here(max_pixel_bytes=12 * PIECE_BYTES) as client:
        handoffs = [await early(client, video) for video in videos]
        await rig.answers(client, recipe(8, seed=7))
        assert sorted(rig.encoder.decoded) == [(0, 0), (1, 0), (7, 0)]
        assert (await client.encoder_info()).pixel_bytes == 6 * PIECE_BYTES
        for gate in gates:
            gate.set()
        for video, handoff in zip(videos, handoffs, strict=True):
            assert await answer(client, handoff) == rig.expected(video)


async def test_an_item_larger_than_the_pixel_budget_is_still_served(rig):
    async with rig.here(max_pixel_bytes=1000) as client:
        await asyncio.gather(*(rig.answers(client, recipe(8, n, n)) for n in (1, 2, 3)))


async def test_damage_found_after_an_early_handoff_names_its_part(rig):
    async with rig.here() as client:
        with refused("media.damaged", "content[1] (video)", kind=InvalidRequestError) as caught:
            await rig.answers(client, recipe(8), recipe(8, 4, 1, damaged=2))
        assert caught.value.field == "messages[0].content[1]"
        await until_nothing_is_held(client)


@pytest.mark.parametrize("claims", [3, 5])
async def test_a_file_that_contradicts_its_plan_never_yields_rows_under_that_layout(rig, claims):
    video = recipe(8, 4, claims=claims)
    async with rig.here() as client, AsyncExitStack() as stack:
        wrong = await stack.enter_async_context(await client.encode(request(video), early=True))
        with refused("lease.mispredicted", "encode again", kind=LeaseLostError):
            await answer(client, wrong)
        right = await early(client, video)
        assert await answer(client, right) == rig.expected(video)
    assert right.items[0].content_key != wrong.items[0].content_key


async def test_callers_see_nothing_of_several_files_that_contradict_their_plans(rig):
    good, *others = recipe(8, 4, 0), *(recipe(8, 4, seed, claims=5) for seed in range(1, 7))
    async with rig.here() as client:
        async with await client.encode(request(good, *others[:3])) as handoff:
            assert await answer(client, handoff) == rig.expected(good, *others[:3])
        assert rig.encoder.prepared.count(0) == 1
        await rig.answers(client, *others[3:])
        await until_nothing_is_held(client)
