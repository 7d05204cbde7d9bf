"""The tower, a download and the transfer each get their own time.

One stage is held up for `HOLD`. Every bound is a lower one, or follows from the order of events, so
a slow machine cannot fail it.
"""

import asyncio
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from mmhandoff.transport.arena import Arena
from mmhandoff.transport.grpc_stream import GrpcReceiver
from mmhandoff.transport.reader import RowReader
from tests.support.chats import video
from tests.support.rig import TRANSPORTS
from tests.support.services import eventually
from tests.support.synthetic import recipe, request

HOLD = 0.3
VIDEO = recipe(256, steps=2)


def unexplained_ms(answer, began):
    stages = (ms for name, ms in answer.timings.items() if name.endswith("_ms"))
    return (time.monotonic() - began) * 1000 - sum(stages)


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_wait_for_the_tower_is_not_blamed_on_the_transfer(rig, transport, monkeypatch):
    gate, read, asked = rig.encoder.gate(0, 1), RowReader.read, []

    def watched(reader, window):
        asked.append(window.stop)
        return read(reader, window)

    monkeypatch.setattr(RowReader, "read", watched)
    async with rig.here(transport) as client:
        began, answering = time.monotonic(), asyncio.create_task(rig.answers(client, VIDEO))
        await eventually(lambda: asked and asked[-1] > 257)  # past the first step's rows
        await client.encoder_info()
        waiting = time.monotonic()
        await asyncio.sleep(HOLD + waiting - began)  # the call's way to the encoder is not counted
        gate.set()
        answer = await answering
    assert answer.timings["vision_ms"] >= HOLD * 1000
    assert unexplained_ms(answer, began) > 0
    assert min(ms for name, ms in answer.timings.items() if name != "transport") >= 0


async def test_a_slow_transfer_is_not_blamed_on_the_tower(rig, monkeypatch):
    receive = GrpcReceiver.receive

    async def slowly(*given):
        await asyncio.sleep(HOLD)
        await receive(*given)

    monkeypatch.setattr(GrpcReceiver, "receive", slowly)
    async with rig.here("grpc") as client, await client.encode(request(VIDEO)) as handoff:
        timings = (await client.generate(handoff, request()).result()).timings
    assert timings["fetch_ms"] >= HOLD * 1000
    assert "vision_ms" not in timings


async def test_a_wait_for_receive_memory_is_not_blamed_on_the_transfer(rig, monkeypatch):
    reserve = Arena.reserve

    async def slowly(*given):
        await asyncio.sleep(HOLD)
        await reserve(*given)

    async with rig.here("grpc") as client, await client.encode(request(VIDEO)) as handoff:
        monkeypatch.setattr(Arena, "reserve", slowly)
        began = time.monotonic()
        answer = await client.generate(handoff, request()).result()
        assert unexplained_ms(answer, began) > 0
    assert answer.timings["buffer_ms"] >= HOLD * 1000


async def test_the_encoders_own_wait_for_the_tower_is_kept(rig):
    async with rig.here(inline_bytes=1 << 20) as client:
        answer = await rig.answers(client, recipe(4, steps=2, seconds=HOLD))
    assert answer.timings["vision_ms"] + answer.timings["reserve_ms"] >= HOLD * 1000
    assert answer.timings["vision_ms"] > answer.timings["fetch_ms"] == 0


async def test_a_download_is_not_blamed_on_processing(rig):
    async def slowly(_):
        await asyncio.sleep(HOLD)
        return web.Response(body=VIDEO["video"])

    app = web.Application()
    app.router.add_get("/", slowly)
    async with (
        TestServer(app, host="127.0.0.1") as server,
        rig.here(allow_media_host=("127.0.0.1",)) as client,
    ):
        began = time.monotonic()
        answer = await client.chat(request(video(server.make_url("/")))).result()
        assert unexplained_ms(answer, began) > 0
        assert answer.timings["download_ms"] >= HOLD * 1000
        assert "download_ms" not in (await rig.answers(client, VIDEO)).timings
