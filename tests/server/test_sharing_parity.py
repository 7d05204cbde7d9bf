"""Real towers and real files, shared among three encoders, against one encoder and transformers."""

from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import pytest

from mmhandoff.client import AsyncClient, Frames
from tests.media import clips
from tests.support.chats import ask, image, noise, video
from tests.support.oracle import differences
from tests.support.services import (
    encoder_here,
    free_address,
    here,
    metric,
    prefill_here,
    until_nothing_is_held,
)

WIDTH, HEIGHT, COUNT = 320, 256, 45  # an odd count, so that the last group is short
SIZE = {"shortest_edge": 1024, "longest_edge": COUNT * WIDTH * HEIGHT * 2}
EVERY_FRAME = {"size": SIZE, "num_frames": COUNT}


@asynccontextmanager
async def three(tiny):
    """`await client.assists()` gives how many were done, and how many failed."""
    # A batch changes the last bits of a row.
    pages, settings = [free_address() for _ in range(3)], {"batch_patches": 1}

    async def assists():
        return [
            sum([await metric(page, f"assists_total:{outcome}") or 0 for page in pages])
            for outcome in ("done", "failed")
        ]

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        encoders = [
            await enter(encoder_here(tiny.encoder, metrics_listen=page, **settings))
            for page in pages
        ]
        prefill = await enter(prefill_here(tiny.engine))
        client = await enter(AsyncClient(encoder=encoders, prefill=prefill))
        client.assists, client.alone = assists, await enter(here(tiny.encoder, encoder=settings))
        yield client
        for address in encoders:
            await until_nothing_is_held(await enter(AsyncClient(encoder=address)))


async def assert_as_one_encoder(client, body):
    found = []
    for each in (client, client.alone):
        async with await each.encode(body, early=True) as handoff:
            found.append(await each.fetch(handoff))
    assert found[0] == found[1]  # with every bit of every row


@pytest.mark.parametrize(
    ("family", "rate"), [("qwen3_vl", 0), ("qwen3_vl", 0.6), ("qwen2_5_vl", 0.3)]
)
async def test_a_split_video_is_the_video_of_one_encoder(tiny, files, family, rate):
    clip = video(files.clip(7, WIDTH, HEIGHT, COUNT))
    body = ask(clip, "What is", mm_processor_kwargs=EVERY_FRAME, video_pruning_rate=rate)
    async with three(tiny(family)) as client:
        answer = await client.chat(body).result()
        assert await client.assists() == [2, 0]
        await assert_as_one_encoder(client, body)
    assert differences(answer, tiny(family).oracle.answer(body)) == []


async def test_frames_and_lists_of_frames_are_split_too(qwen, files):
    listed = [str(files.picture(seed, WIDTH, HEIGHT)) for seed in range(COUNT)]
    pixels = Frames(noise(0, COUNT, HEIGHT, WIDTH), times=np.arange(COUNT) / 3)
    async with three(qwen) as client:
        for part in ({"video": listed, "fps": 2}, {"video": pixels}):
            body = ask({"type": "video"} | part, mm_processor_kwargs={"size": SIZE})
            await assert_as_one_encoder(client, body)
        assert await client.assists() == [4, 0]


async def test_borrowed_items_keep_their_options_and_their_pruning(qwen, files):
    """Beside an image, `max_pixels` is not for a video, though its home sees no image."""
    parts = [image(files.picture(seed, 128, 96)) | {"min_pixels": 2048} for seed in range(20)]
    parts += [video(files.clip(seed)) for seed in range(20)]
    body = ask(*parts, mm_processor_kwargs={"max_pixels": 4096}, video_pruning_rate=0.4)
    async with three(qwen) as client:
        await assert_as_one_encoder(client, body)
        done, failed = await client.assists()
    assert done > 5
    assert not failed


async def test_a_video_that_misleads_a_peer_gets_the_answer_of_one_encoder(qwen):
    data = clips.mispredicted(COUNT, size=(WIDTH, HEIGHT))
    body = ask({"type": "video", "video": data}, mm_processor_kwargs={"size": SIZE, "fps": 30})
    async with three(qwen) as client:
        await client.chat(body).result()
        assert (await client.assists())[1] == 1
        async with await client.alone.encode(body):
            await assert_as_one_encoder(client, body)
