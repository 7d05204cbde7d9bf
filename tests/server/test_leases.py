"""Every byte that the encoder holds has an owner, a budget and an expiry."""

import asyncio
import gc
import threading
import weakref
from itertools import islice

import numpy as np
import pytest

from mmhandoff.adapters.interface import Media
from mmhandoff.client import AsyncClient
from mmhandoff.client.request import read_chat
from mmhandoff.core import (
    DeadlineExceededError,
    InternalError,
    LeaseLostError,
    LimitExceededError,
    Limits,
    OverloadedError,
)
from mmhandoff.rpc.channels import open_channel
from mmhandoff.rpc.status import typed_errors
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc
from tests.support.layouts import edit
from tests.support.refusals import refused
from tests.support.relay import relay
from tests.support.rig import TRANSPORTS
from tests.support.services import (
    eventually,
    free_address,
    held_bytes,
    prefill_here,
    until_metric,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

A, B, C = (recipe(256, steps=4, seed=seed) for seed in range(3))
SLOT = (1 << 20) + 64


async def test_a_block_renews_its_lease_and_then_releases_it(rig):
    async with rig.here(lease_seconds=4) as client:
        async with await client.encode(request(A)) as handoff:
            await asyncio.sleep(7)  # past the lease, and past a first renewal of it
            assert await held_bytes(client) == SLOT
        assert await held_bytes(client) == 0
        with refused("lease.not_found", "encode again", kind=LeaseLostError):
            await client.generate(handoff).result()


async def test_a_caller_that_gives_up_while_the_reply_is_on_its_way_leaves_no_lease(rig):
    metrics, last_step = free_address(), rig.encoder.gate(0, 3)

    def lose_the_reply(data, _):
        return b"" if last_step.is_set() else data

    async with (
        rig.here(lease_seconds=3600, metrics_listen=metrics) as direct,
        relay(lambda: direct.addresses["encoder"], lose_the_reply) as address,
        AsyncClient(encoder=address) as client,
        await direct.encode(request(B)),
    ):
        encoding = asyncio.create_task(client.encode(request(A)))
        await eventually(lambda: rig.encoder.towered.count(0) == 4)
        last_step.set()
        await until_metric(metrics, "leases", lambda count: count == 2)
        assert encoding.cancel()
        await until_metric(metrics, "leases", lambda count: count == 1)  # the other caller's


async def test_a_release_that_overtakes_its_encode_call_ends_it(rig):
    gate = rig.encoder.gate(0, 3)
    async with rig.here() as client, open_channel(client.addresses["encoder"]) as channel:
        stub, upload = encoder_pb2_grpc.EncoderServiceStub(channel), read_chat(request(A))
        first = encoder_pb2.EncodeRequest(chat=upload.chat, encode_id="secret")
        call = stub.Encode(iter([first, encoder_pb2.EncodeRequest(data=upload.uploads[0])]))
        await eventually(lambda: rig.encoder.towered.count(0) == 4)
        await stub.Release(encoder_pb2.ReleaseRequest(encode_id="secret"))
        gate.set()
        with refused("rpc.cancelled"), typed_errors("the encoder"):
            await call
        await until_nothing_is_held(client)


async def test_a_lease_that_nobody_tends_expires(rig):
    async with rig.here(lease_seconds=0.2) as client:
        handoff = (await client.encode(request(A))).handoff
        await until_nothing_is_held(client)
        with refused("lease.not_found"):
            await client.renew(handoff)
        await client.release(handoff)  # is no error


async def test_several_workers_read_one_item_and_each_may_read_again(rig):
    async with (
        rig.here() as client,
        prefill_here(rig.engine, transport="grpc") as address,
        AsyncClient(prefill=address) as other,
        await client.encode(request(A)) as handoff,
    ):
        readers = (each.generate(handoff, request()).result() for each in [client, other] * 2)
        assert {answer.token_ids for answer in await asyncio.gather(*readers)} == {rig.expected(A)}


async def test_a_slot_is_not_reused_under_a_live_reader(rig):
    go_on = asyncio.Event()
    rig.engine.after_window = go_on.wait
    async with rig.here(max_held_bytes=SLOT, cache_bytes=0, reserve_seconds=0.1) as client:
        async with await client.encode(request(A)) as handoff:
            reading = asyncio.create_task(client.generate(handoff, request()).result())
            await eventually(lambda: rig.engine.num_windows)
        with refused("overload.held_bytes"):
            await client.encode(request(B))
        go_on.set()
        assert (await reading).token_ids == rig.expected(A)
        await until_nothing_is_held(client)
        await rig.answers(client, B)


async def test_with_room_for_one_item_three_are_never_called_done(rig):
    async with rig.here(max_held_bytes=SLOT, reserve_seconds=0.2) as client:
        with refused("overload.held_bytes", "3 items", kind=OverloadedError):
            await client.encode(request(A, B, C))
        assert rig.encoder.towered == []

        sent = (client.encode(request(each)) for each in (A, B, C))
        results = await asyncio.gather(*sent, return_exceptions=True)
        assert sum(isinstance(each, OverloadedError) for each in results) == 2
        for each, result in zip((A, B, C), results, strict=True):
            if not isinstance(result, Exception):
                answer = await client.generate(result.handoff, request()).result()
                assert answer.token_ids == rig.expected(each)


async def test_requests_wait_for_room_and_then_all_succeed(rig):
    async with rig.here("grpc", {"max_held_bytes": SLOT}, max_held_bytes=2 * SLOT) as client:
        await asyncio.gather(*(rig.answers(client, recipe(256, 4, seed)) for seed in range(8)))


@pytest.mark.parametrize(
    ("rule", "setting"),
    [
        ("limit.held_bytes", {"max_held_bytes": 1000}),
        ("limit.tensor_bytes", {"limits": Limits(max_tensor_bytes=1000)}),
    ],
)
async def test_an_item_over_the_cap_is_refused_for_good_with_both_sizes(rig, rule, setting):
    async with rig.here(**setting) as client:
        with refused(rule, "1048576", "1000", kind=LimitExceededError):
            await client.encode(request(A))
    assert rig.encoder.towered == []


async def test_a_cache_hit_skips_all_work_and_the_cache_keeps_to_its_budget(rig):
    async with rig.here(cache_bytes=2 * SLOT) as client:
        for each in (A, B, A, C, A, B):  # C evicts B, which was used longest ago
            await rig.answers(client, each)
            await until_nothing_is_held(client)
        assert (await client.encoder_info()).cached_bytes == 2 * SLOT
    assert rig.encoder.prepared == [0, 1, 2, 1]
    assert len(rig.encoder.towered) == 4 * 4


async def test_identical_items_in_flight_are_encoded_once_and_outlive_a_cancel(rig):
    gate = rig.encoder.gate(0, 1)
    async with rig.here(cache_bytes=0) as client:
        first = await client.encode(request(A, A), early=True)
        others = [await client.encode(request(A), early=True) for _ in range(3)]
        assert await held_bytes(client) == SLOT
        await client.release(first.handoff)
        gate.set()
        for each in others:
            answer = await client.generate(each.handoff, request()).result()
            assert answer.token_ids == rig.expected(A)
    assert (rig.encoder.prepared, rig.encoder.towered) == ([0], [0] * 4)


def with_nan(rows):
    rows = rows.copy()
    rows[7, 3] = np.nan
    return rows


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("rule", "spoil"),
    [
        ("rows.count_mismatch", lambda rows: rows[:-1]),
        ("rows.count_mismatch", lambda rows: np.vstack([rows, rows])),
        ("rows.width_mismatch", lambda rows: rows[:, :-1]),
        ("rows.dtype_mismatch", lambda rows: rows.astype(np.float32)),
        ("rows.not_finite", with_nan),
    ],
)
async def test_bad_output_fails_its_request_and_is_not_cached(rig, rule, spoil, early):
    async with rig.here() as client:
        rig.encoder.spoil = lambda rows, step: spoil(rows) if step == 2 else rows
        with refused(rule, kind=InternalError):
            await (rig.answers(client, A) if early else client.encode(request(A)))
        await until_nothing_is_held(client)
        assert (await client.encoder_info()).cached_bytes == 0
        rig.encoder.spoil = lambda rows, step: rows
        await rig.answers(client, A)


async def test_a_tower_that_stops_early_fails_its_request(rig, monkeypatch):
    tower = rig.encoder._tower
    monkeypatch.setattr(rig.encoder, "_tower", lambda spec: islice(tower(spec), 3))
    async with rig.here() as client:
        with refused("rows.count_mismatch", "768 rows of 1024", kind=InternalError):
            await rig.answers(client, A)


async def test_the_sender_runs_the_rules_before_it_returns_or_caches(rig, monkeypatch):
    lay_out = rig.encoder.lay_out
    monkeypatch.setattr(
        rig.encoder, "lay_out", lambda turns: edit(lay_out(turns), "items.0.runs.0.offset", 2)
    )
    async with rig.here() as client:
        with refused("runs.not_pad", "back end", kind=InternalError):
            await client.encode(request(A))
        await until_nothing_is_held(client)
        assert (await client.encoder_info()).cached_bytes == 0


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_hundred_requests_cancelled_while_queued_encoding_and_sending(rig, transport):
    gate, never = rig.encoder.gate(20, 1), asyncio.Event()
    rig.engine.after_window = never.wait

    async def cancel(tasks):
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    settings = {"max_requests": 100, "lease_seconds": 600, "cache_bytes": 0}
    async with rig.here(transport, metrics_listen=(page := free_address()), **settings) as client:
        chats = (rig.answers(client, recipe(1024, 8, seed)) for seed in range(20))
        sending = list(map(asyncio.create_task, chats))
        await eventually(lambda: rig.engine.num_windows == 20)
        await cancel(sending)
        await until_nothing_is_held(client)

        encoding = asyncio.create_task(client.encode(request(recipe(8, 4, 20))))
        await eventually(lambda: rig.encoder.towered.count(20) == 2)
        calls = (client.encode(request(recipe(8, 4, seed))) for seed in range(21, 100))
        queued = list(map(asyncio.create_task, calls))

        async def all_have_room():
            return await held_bytes(client) == 80 * (32 * 1024 + 64)

        await eventually(all_have_room)
        await cancel([encoding, *queued])
        await until_metric(page, "queue_depth:requests", lambda count: count == 0)
        gate.set()
        await until_nothing_is_held(client)
    assert max(rig.encoder.towered) == 20
    assert rig.encoder.towered.count(20) == 2


async def test_work_whose_deadline_has_passed_never_starts(rig):
    gate, page = rig.encoder.gate(0, 0), free_address()
    async with rig.here(metrics_listen=page) as client, await client.encode(request(A), early=True):
        with refused("rpc.deadline_exceeded", kind=DeadlineExceededError):
            await client.encode(request(B), timeout=0.3)
        await until_metric(page, "queue_depth:requests", lambda count: count == 0)
        gate.set()
        await rig.answers(client, C)
    assert 1 not in rig.encoder.towered


async def test_past_max_requests_the_answer_is_overload_and_control_calls_still_work(rig):
    gate = rig.encoder.gate(0, 0)
    async with rig.here(max_requests=1) as client:
        slow = asyncio.create_task(client.encode(request(A)))
        await eventually(lambda: rig.encoder.towered)
        with refused("overload.requests", kind=OverloadedError):
            await client.encode(request(B))
        assert await held_bytes(client) == SLOT
        gate.set()
        await slow


async def test_identical_requests_at_once_need_room_for_one(rig):
    async with rig.here(max_held_bytes=SLOT, cache_bytes=0, reserve_seconds=60) as client:
        blocker = await client.encode(request(B))
        waiting = asyncio.gather(*(client.encode(request(A)) for _ in range(4)))
        await eventually(lambda: 0 in rig.encoder.prepared)
        await asyncio.sleep(0.2)
        await client.release(blocker.handoff)
        assert len(await waiting) == 4
    assert rig.encoder.prepared == [1, 0]


async def test_a_requests_own_cache_hit_cannot_keep_its_other_items_out(rig):
    first, hit, large = recipe(400, seed=0), recipe(100, seed=1), recipe(600, seed=2)
    async with rig.here(max_held_bytes=1000 << 10) as client:
        await rig.answers(client, first, hit)  # which leaves the hit in the middle
        await until_nothing_is_held(client)
        await rig.answers(client, hit, large)


async def test_an_upload_that_stalls_gives_up_its_place(rig):
    chat = {"messages": [{"role": "user", "parts": [{"video": {"upload_bytes": 5}}]}]}
    async with (
        rig.here(max_requests=1, media_timeout=2) as client,
        open_channel(client.addresses["encoder"]) as channel,
    ):
        call = encoder_pb2_grpc.EncoderServiceStub(channel).Encode()
        await call.write(encoder_pb2.EncodeRequest(chat=chat))
        with refused("request.upload_stalled"), typed_errors("the encoder"):
            await call
        await rig.answers(client, A)


async def test_requests_cancelled_behind_a_slow_decode_do_not_keep_their_media(rig, monkeypatch):
    prepare, gate, uploads = rig.encoder.prepare, threading.Event(), []

    def tracked(*fields):
        uploads.append(weakref.ref(media := Media(*fields)))
        return media

    monkeypatch.setattr("mmhandoff.server.encoder.request.Media", tracked)
    monkeypatch.setattr(rig.encoder, "prepare", lambda *given: gate.wait(60) and prepare(*given))
    async with rig.here() as client:
        calls = [asyncio.create_task(client.encode(request(recipe(4, seed=n)))) for n in range(5)]
        await eventually(lambda: len(uploads) == 5)
        await asyncio.sleep(0.2)
        for call in calls:
            call.cancel()
        await eventually(lambda: gc.collect() >= 0 and sum(bool(each()) for each in uploads) <= 1)
        gate.set()
