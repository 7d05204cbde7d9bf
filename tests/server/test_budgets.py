"""Files, pixels and rows wait for room without holding up, or holding out, anybody else."""

import asyncio
import threading

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from mmhandoff.core import LimitExceededError, Limits, OverloadedError
from mmhandoff.rpc.channels import open_channel
from mmhandoff.rpc.status import typed_errors
from mmhandoff.server.encoder import pipeline
from mmhandoff.v1 import encoder_pb2, encoder_pb2_grpc
from tests.support.chats import video
from tests.support.refusals import refused
from tests.support.services import (
    free_address,
    until_metric,
    until_nothing_is_held,
)
from tests.support.synthetic import recipe, request

KIB = 1 << 10  # a cell's rows


async def announce(channel, num_bytes):
    call = encoder_pb2_grpc.EncoderServiceStub(channel).Encode()
    chat = {"messages": [{"role": "user", "parts": [{"video": {"upload_bytes": num_bytes}}]}]}
    await call.write(encoder_pb2.EncodeRequest(chat=chat))
    return call


def site(handler):
    app = web.Application()
    app.router.add_get("/{seed}", handler)
    return TestServer(app, host="127.0.0.1")


def urls(server, count):
    return request(*(video(server.make_url(f"/{seed}")) for seed in range(count)))


async def test_two_chats_that_each_need_the_room_under_the_others_hit_are_both_served(rig):
    hits, page = [recipe(350, seed=seed) for seed in (0, 1)], free_address()
    settings = {"max_held_bytes": 1000 * KIB, "reserve_seconds": 60, "metrics_listen": page}
    async with rig.here(**settings) as client:
        async with await client.encode(request(*hits)):
            chats = (
                rig.answers(client, hit, recipe(500, seed=2 + n)) for n, hit in enumerate(hits)
            )
            both = asyncio.gather(*chats)
            await until_metric(page, "queue_depth:memory", lambda depth: depth == 2)
        await both
        await until_nothing_is_held(client)
    assert len(rig.encoder.prepared) == 5  # one hit gave way, and was made again


async def test_a_hit_that_is_still_cached_after_a_wait_is_not_made_again(rig):
    hit, page = recipe(300, seed=0), free_address()
    async with rig.here(max_held_bytes=1000 * KIB, metrics_listen=page) as client:
        await rig.answers(client, hit)
        async with await client.encode(request(recipe(600, seed=1))):
            waiting = asyncio.create_task(rig.answers(client, hit, recipe(600, seed=2)))
            await until_metric(page, "queue_depth:memory", bool)
        await waiting
    assert rig.encoder.prepared == [0, 1, 2]


async def test_a_small_request_does_not_wait_behind_a_large_one_that_lacks_room(rig):
    page = free_address()
    settings = {"max_held_bytes": 1000 * KIB, "reserve_seconds": 60, "metrics_listen": page}
    async with rig.here(**settings) as client:
        async with await client.encode(request(recipe(500, seed=0))):
            large = asyncio.create_task(rig.answers(client, recipe(600, seed=1)))
            await until_metric(page, "queue_depth:memory", bool)
            await rig.answers(client, recipe(10, seed=2))
            assert not large.done()
        await large


async def test_a_back_end_that_cannot_plan_prepares_no_more_once_pixels_are_spent(rig):
    gate, page = rig.encoder.gate(0, 0), free_address()
    async with rig.here(max_pixel_bytes=1 << 20, metrics_listen=page) as client:
        await client.encode(request(recipe(64, seed=0), recipe(64, seed=1)), early=True)
        later = asyncio.gather(*(rig.answers(client, recipe(64, seed=n)) for n in (2, 3)))
        await until_metric(page, "queue_depth:requests", lambda depth: depth == 2)
        await client.chat(request({"type": "text", "text": "Hello"})).result()
        assert rig.encoder.prepared == [0, 1]
        assert (await client.encoder_info()).pixel_bytes > 1 << 20
        gate.set()
        await later


async def test_a_back_end_that_cannot_plan_keeps_the_threads_that_it_was_promised(rig, monkeypatch):
    threads = {"prepare": set(), "lay_out": set(), "spoil": set()}

    def noting(name, method):
        return lambda *given: threads[name].add(threading.get_ident()) or method(*given)

    for name in threads:
        monkeypatch.setattr(rig.encoder, name, noting(name, getattr(rig.encoder, name)))
    async with rig.here() as client:
        await asyncio.gather(*(rig.answers(client, recipe(8, 3, seed)) for seed in range(8)))
    assert threads["prepare"] == threads["lay_out"] != threads["spoil"]
    assert len(threads["prepare"]) == len(threads["spoil"]) == 1


async def test_a_back_end_that_cannot_plan_may_reuse_the_memory_of_its_blocks(rig, monkeypatch):
    tower, buffer, gate = rig.encoder._tower, [], threading.Event()

    def in_one_buffer(spec):
        assert gate.wait(60)
        rows = np.vstack(list(tower(spec)))
        buffer[:] = buffer or [rows]
        buffer[0][:] = rows
        yield buffer[0]

    monkeypatch.setattr(rig.encoder, "_tower", in_one_buffer)
    videos = [recipe(8, 6, seed) for seed in range(2)]
    async with rig.here() as client:
        encoded = [await client.encode(request(each), early=True) for each in videos]
        gate.set()
        for each, sent in zip(encoded, videos, strict=True):
            answer = await client.generate(each.handoff, request()).result()
            assert answer.token_ids == rig.expected(sent)


async def test_uploads_are_refused_before_they_are_sent_when_their_budget_is_held(rig):
    page = free_address()
    async with (
        rig.here(max_upload_bytes=1000, reserve_seconds=0.1, metrics_listen=page) as client,
        open_channel(client.addresses["encoder"]) as channel,
    ):
        first = await announce(channel, 800)
        await until_metric(page, "upload_bytes", lambda held: held == 800)
        with (
            refused("overload.upload_bytes", "800", "1000", kind=OverloadedError),
            typed_errors("the encoder"),
        ):
            await (await announce(channel, 800))
        await rig.answers(client, recipe(8))
        first.cancel()
        await until_nothing_is_held(client)
        await rig.answers(client, recipe(8, padding="x" * 2000))  # larger than the budget, alone


async def test_an_upload_that_trickles_gives_up_its_place(rig):
    page = free_address()
    async with (
        rig.here(max_requests=1, media_timeout=1, metrics_listen=page) as client,
        open_channel(client.addresses["encoder"]) as channel,
    ):
        call = await announce(channel, 1 << 30)

        async def trickle():
            while True:
                await call.write(encoder_pb2.EncodeRequest(data=b"x"))
                await asyncio.sleep(0.05)

        writing = asyncio.create_task(trickle())
        await until_metric(page, "refusals_total:request.upload_stalled", bool)
        writing.cancel()
        await asyncio.gather(writing, return_exceptions=True)
        await until_nothing_is_held(client)
        await rig.answers(client, recipe(8))


async def test_twenty_urls_are_fetched_together_under_a_cap(rig):
    videos, eight, now, peak = [recipe(4, seed=n) for n in range(20)], asyncio.Event(), set(), []

    async def serve(asked):
        now.add(seed := int(asked.match_info["seed"]))
        peak.append(len(now))
        if len(now) == 8:
            eight.set()
        await asyncio.wait_for(eight.wait(), 30)
        now.remove(seed)
        return web.Response(body=videos[seed]["video"])

    async with site(serve) as server, rig.here(allow_media_host=("127.0.0.1",)) as client:
        assert (await client.chat(urls(server, 20)).result()).token_ids == rig.expected(*videos)
    assert max(peak) == 8


async def test_one_failed_download_ends_the_others_and_names_its_part(rig):
    async def serve(asked):
        if asked.match_info["seed"] == "2":
            raise web.HTTPNotFound
        await asyncio.Event().wait()

    async with site(serve) as server, rig.here(allow_media_host=("127.0.0.1",)) as client:
        with refused("media.download_failed", "content[2]", "404"):
            await client.encode(urls(server, 4))
        await until_nothing_is_held(client)


@pytest.mark.parametrize(
    ("rule", "kind", "setting"),
    [
        ("limit.media_bytes", LimitExceededError, {"limits": Limits(max_media_bytes=2500)}),
        ("overload.upload_bytes", OverloadedError, {"max_upload_bytes": 2500}),
    ],
)
async def test_downloads_count_together(rig, rule, kind, setting):
    async def serve(_):
        return web.Response(body=b"x" * 1000)

    async with (
        site(serve) as server,
        rig.here(allow_media_host=("127.0.0.1",), **setting) as client,
        open_channel(client.addresses["encoder"]) as channel,
    ):
        other = await announce(channel, 100)
        await other.initial_metadata()
        with refused(rule, "2500" if kind is OverloadedError else "max_media_bytes", kind=kind):
            await client.encode(urls(server, 3))
        other.cancel()
        await until_nothing_is_held(client)


async def test_a_long_layout_is_pruned_and_checked_off_the_event_loop(rig, monkeypatch):
    threads = []

    def noting(function):
        return lambda *a, **k: threads.append(threading.current_thread()) or function(*a, **k)

    monkeypatch.setattr(pipeline, "check", noting(pipeline.check))
    monkeypatch.setattr(pipeline.pruning, "prune", noting(pipeline.pruning.prune))
    async with rig.here() as client:
        await rig.answers(client, recipe(1024, 8))
    assert len(threads) == 2
    assert threading.current_thread() not in threads
