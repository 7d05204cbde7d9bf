"""Encoders that share a request: who does the work, and what a peer's failure costs."""

import asyncio
import gc
import json
import signal
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import chain, islice

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.core import Limits
from mmhandoff.server.encoder.fleet import Errand
from tests.support import pieces, synthetic
from tests.support.refusals import refused
from tests.support.rig import Rig
from tests.support.services import (
    eventually,
    held_bytes,
    metric,
    until_metric,
)
from tests.support.sharing import CELLS, at_home, fleet, home_of
from tests.support.synthetic import recipe, request


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, 64, encoder=pieces.Encoder)


def led_by(lead, addresses):
    """A small item whose file is the largest."""
    return next(at_home(lead, addresses, cells=1, first_seed=5000, filler="." * 500))


def seed_of(part):
    return json.loads(part["video"])["seed"]


def towered(backend):
    return [step for batch in backend.batches for step in batch]


@pytest.mark.parametrize("kind", [pieces.Encoder, synthetic.Encoder])
async def test_each_item_is_encoded_once_at_its_home_whichever_request_brings_it(rig, kind):
    pages = [recipe(CELLS, seed=seed) for seed in range(100, 130)]
    async with fleet(rig, {}, {}, {}, kind=kind) as client:
        await rig.answers(client, *pages)
        for start in range(0, 30, 3):
            await rig.answers(client, *pages[start : start + 3][::-1])
        for page in pages:
            await rig.answers(client, page)
        for address, backend in client.backends.items():
            own = [seed_of(page) for page in pages if home_of(page, client.backends) == address]
            made = backend.towered or [seed for seed, _ in towered(backend)]
            assert sorted(made) == own
            assert await metric(client.pages[address], "items_total:miss") == len(own)


@pytest.mark.parametrize(
    ("steps", "lengths"), [(3, [3]), (4, [2, 2]), (11, [3, 4, 4]), (60, [20, 20, 20])]
)
async def test_a_long_video_is_split_evenly_and_then_cached_whole(rig, steps, lengths):
    async with fleet(rig, {}, {}, {}) as client:
        for _ in range(2):
            await rig.answers(client, recipe(CELLS, steps))
        made = [towered(backend) for backend in client.backends.values() if backend.batches]
        assert sorted(map(len, made)) == lengths
        assert sorted(chain(*made)) == [(0, step) for step in range(steps)]
        kept = [await metric(page, "cached_file_bytes") for page in client.pages.values()]
        assert sum(map(bool, kept)) == 1


async def test_a_borrowed_video_is_split_by_its_home(rig):
    async with fleet(rig, {}, {}, {}) as client:
        lead, home, _ = addresses = list(client.backends)
        clip = next(at_home(home, addresses, steps=12))
        await rig.answers(client, led_by(lead, addresses), clip)
        await rig.answers(client, clip)
        for backend in client.backends.values():
            assert Counter(seed for seed, _ in towered(backend))[seed_of(clip)] == 4


async def test_a_small_request_calls_no_peer(rig):
    async with fleet(rig, {}, {}) as client:
        lead, other = addresses = list(client.backends)
        await rig.answers(
            client, led_by(lead, addresses), next(at_home(other, addresses, cells=127))
        )
        assert not client.backends[other].prepared


async def test_rows_can_be_read_as_far_as_every_stretch_has_come(rig):
    async with fleet(rig, {}, {}) as client:
        lead, peer = addresses = list(client.backends)
        clip = next(at_home(lead, addresses, steps=8))
        gate = client.backends[peer].gate(seed_of(clip), 6)
        answering = asyncio.create_task(rig.answers(client, clip))
        await eventually(lambda: rig.engine.num_windows == 6 * CELLS // rig.engine.chunk_tokens)
        assert not answering.done()
        gate.set()
        await answering


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("whole", [False, True], ids=["stretch", "item"])
async def test_a_peer_lost_midway_costs_only_the_steps_that_it_had_not_sent(rig, how, whole):
    first = 0 if whole else 8  # of the steps that the peer is asked for
    flags = "--engine=pieces", f"--engine-args={json.dumps({'hangs_at': first + 1})}"
    with rig.process("encoder", *flags) as peer:
        async with fleet(rig, {}) as alone:
            [(lead, backend)] = alone.backends.items()
            addresses = [lead, peer.address]
            # Three steps are too few for its home to share.
            clip = next(at_home(peer.address if whole else lead, addresses, 3 if whole else 16))
            parts = [clip, led_by(lead, addresses)]
            async with AsyncClient(encoder=addresses, prefill=alone.prefill) as client:
                answering = asyncio.create_task(rig.answers(client, *parts))
                per_step = CELLS // rig.engine.chunk_tokens
                await eventually(lambda: rig.engine.num_windows >= (first + 1) * per_step)
                peer.process.send_signal(how)
                answer = await answering
            peer.process.kill()
            assert {lease.address for lease in answer.handoff.leases} == {lead}
            made = [step for seed, step in towered(backend) if seed == seed_of(clip)]
            assert sorted(made) == [step for step in range(3 if whole else 16) if step != first]
            assert await metric(alone.pages[lead], "assists_total:failed") == 1


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"model": {"vision_digest": "other weights"}}, "assist.other_model"),
        ({"max_requests": 0}, "overload.requests"),
        ({"max_held_bytes": 4096, "reserve_seconds": 600}, "overload.held_bytes"),
        ({"limits": Limits(max_media_bytes=1)}, "limit.media_bytes"),
    ],
)
async def test_a_peer_that_cannot_help_costs_nothing_of_the_answer(rig, caplog, settings, rule):
    async with fleet(rig, {}, settings) as client:
        lead, peer = addresses = list(client.backends)
        parts = *islice(at_home(peer, addresses), 3), next(at_home(lead, addresses, 8))
        await rig.answers(client, led_by(lead, addresses), *parts)
        assert not client.backends[peer].batches
    assert f"working without {peer!r} after {rule}" in caplog.text


async def test_a_peer_that_plans_other_times_is_not_believed(rig, caplog):
    async with fleet(rig, {}, {}) as client:
        lead, peer = addresses = list(client.backends)
        plan = client.backends[peer].plan

        def later(*given):
            found = yield from plan(*given)
            return replace(found, expansion=replace(found.expansion, timestamps=(1.0,) * 8))

        client.backends[peer].plan = later
        await rig.answers(client, next(at_home(lead, addresses, 8)))
        assert not client.backends[peer].batches
    assert "assist.other_plan" in caplog.text


async def test_a_peer_whose_tower_hangs_is_given_up_and_then_avoided(rig, monkeypatch):
    monkeypatch.setattr("mmhandoff.server.encoder.fleet._LOST_SECONDS", 600)
    async with fleet(rig, {"media_timeout": 3}, {}) as client:
        lead, peer = addresses = list(client.backends)
        first, second = islice(at_home(lead, addresses, 8), 2)
        gate = client.backends[peer].gate(seed_of(first), 4)
        await rig.answers(client, first)
        gate.set()
        await rig.answers(client, second)
        assert client.backends[peer].prepared == [seed_of(first)]


async def test_a_peer_whose_pixels_are_spent_does_not_keep_the_lead_waiting(rig):
    async with fleet(rig, {}, {"max_pixel_bytes": 1}, kind=synthetic.Encoder) as client:
        lead, peer = addresses = list(client.backends)
        blocking, page = islice(at_home(peer, addresses), 2)
        gate = client.backends[peer].gate(seed_of(blocking), 0)
        async with await client.encode(request(blocking), early=True):
            await rig.answers(client, led_by(lead, addresses), page)
            gate.set()
        assert await metric(client.pages[peer], "refusals_total:media.out_of_memory") == 1


async def test_work_for_peers_does_not_turn_a_caller_away(rig):
    async with fleet(rig, {}, {"max_requests": 1}) as client:
        lead, peer = addresses = list(client.backends)
        clip = next(at_home(lead, addresses, 8))
        gate = client.backends[peer].decode_gate(seed_of(clip), 4)
        answering = asyncio.create_task(rig.answers(client, clip))
        await eventually(lambda: client.backends[peer].decoded)
        async with AsyncClient(encoder=peer, prefill=client.prefill) as other:
            await rig.answers(other, recipe(1))
        gate.set()
        await answering


@pytest.mark.parametrize("is_full", [True, False], ids=["left by a peer", "on a peer"])
async def test_a_requests_many_items_have_only_one_share_of_a_tower(rig, is_full):
    async with fleet(rig, {}, {"max_requests": 0} if is_full else {}) as client:
        lead, peer = addresses = list(client.backends)
        worker = lead if is_full else peer
        backend, pages = client.backends[worker], list(islice(at_home(peer, addresses, 3), 8))
        gate = backend.gate(99, 0)
        async with AsyncClient(encoder=worker) as other, AsyncExitStack() as held:

            async def start(who, *parts):
                await held.enter_async_context(await who.encode(request(*parts), early=True))

            await start(other, recipe(1, seed=99))
            await eventually(lambda: backend.batches)
            await start(client, led_by(lead, addresses), *pages)
            if is_full:
                await until_metric(client.pages[lead], "assists_total:failed", lambda n: n == 8)
            else:
                await until_metric(client.pages[peer], "queue_depth:tower", lambda n: n == 9)
            await eventually(lambda: any(100 <= seed < 5000 for seed, _ in backend.decoded))
            await asyncio.sleep(0.2)  # what could wrongly be decoded has time to be
            assert len([seed for seed, _ in backend.decoded if 100 <= seed < 5000]) == 1
            gate.set()
            await eventually(lambda: len(towered(backend)) >= 1 + 8 * 3)


async def test_a_shared_video_that_fails_lets_go_of_its_file_at_once(rig):
    async with fleet(rig, {}, {}) as client:
        lead, *_ = addresses = list(client.backends)
        gc.collect(), gc.disable()
        try:
            with refused("media.damaged"):
                await client.encode(request(next(at_home(lead, addresses, 8, damaged=7))))
            await eventually(lambda: not any(type(each) is Errand for each in gc.get_objects()))
        finally:
            gc.enable()


async def test_a_cancel_stops_the_peers_too(rig):
    async with fleet(rig, {}, {}) as client:
        lead, peer = addresses = list(client.backends)
        clip = next(at_home(lead, addresses, 40))
        client.backends[peer].decode_gate(seed_of(clip), 21)
        async with client.chat(request(clip)) as stream:
            answering = asyncio.create_task(stream.result())
            await eventually(lambda: (seed_of(clip), 21) in client.backends[peer].decoded)
            answering.cancel()
        await eventually(lambda: client.backends[peer].closed)
        assert len(client.backends[peer].decoded) == 2


async def test_a_lead_that_is_killed_leaves_nothing_on_its_peer(rig):
    with rig.process("encoder", "--engine=pieces") as lead:
        async with fleet(rig, {}) as alone:
            [(peer, backend)] = alone.backends.items()
            clip = next(at_home(lead.address, [lead.address, peer], 8))
            backend.decode_gate(seed_of(clip), 5)
            async with AsyncClient(encoder=[lead.address, peer]) as client:
                await client.encode(request(clip), early=True)
                await eventually(lambda: held_bytes(alone))
                lead.process.kill()


@pytest.mark.parametrize("steps", [1, 8])
async def test_a_file_that_fails_on_a_peer_fails_as_on_one_encoder(rig, steps):
    async with fleet(rig, {}, {}) as client:
        lead, peer = addresses = list(client.backends)
        bad = next(at_home(peer if steps == 1 else lead, addresses, steps, damaged=steps - 1))
        with refused("media.damaged", "messages[0].content[1] (video)"):
            await rig.answers(client, led_by(lead, addresses), bad)
        assert client.backends[peer].decoded
        good = next(at_home(lead, addresses, 8))
        await rig.answers(client, good)
        assert (seed_of(good), 7) in towered(client.backends[peer])


async def test_a_file_that_misleads_a_peer_is_planned_again(rig):
    async with fleet(rig, {}, {}) as client:
        clip = recipe(CELLS, 8, claims=9)
        await rig.answers(client, clip)
        assert all(backend.batches for backend in client.backends.values())


async def test_encoders_that_each_take_the_other_for_the_home_do_not_wait_for_ever(rig):
    async with fleet(rig, {}, {}) as client:
        one, two = addresses = list(client.backends)
        renamed = [each.replace("127.0.0.1", "localhost") for each in addresses]
        lists = {one: addresses, renamed[1]: renamed}
        page = next(
            each for each in at_home(two, addresses) if home_of(each, renamed) == renamed[0]
        )

        async def ask(lead):
            async with AsyncClient(encoder=lists[lead], prefill=client.prefill) as own:
                await rig.answers(own, led_by(lead, lists[lead]), page)

        await asyncio.wait_for(asyncio.gather(*map(ask, lists)), 30)


async def test_a_uuid_is_found_on_whichever_encoder_led_its_request(rig):
    async with fleet(rig, {}, {}, {}) as client:
        parts = [recipe(1, seed=seed) | {"uuid": str(seed)} for seed in range(12)]
        await rig.answers(client, *parts)
        for part in parts:
            alone = {"type": "video", "uuid": part["uuid"]}
            assert (await client.chat(request(alone)).result()).token_ids == rig.expected(part)
        with refused("media.uuid_unknown"):
            await client.encode(request({"type": "video", "uuid": "never sent"}))
