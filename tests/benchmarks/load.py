"""What a long video costs other callers, and how soon its own first rows can be read.

The clips are 640x360 H.264 at 30 fps, with a key frame every 2 s. A small image is a 224x224 JPEG,
timed from the call of `encode` until its rows are back.
"""

import asyncio
import io
import secrets
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import count
from multiprocessing import get_context

import numpy as np
from PIL import Image

from mmhandoff.client import AsyncClient, Client
from mmhandoff.core import check
from mmhandoff.server.settings import PrefillSettings
from mmhandoff.transport.intake import open_intake
from mmhandoff.transport.reader import RowReader
from tests.benchmarks import long_video
from tests.support.chats import ask, noise

_GAP_SECONDS = 0.05  # from one small image's answer to the next call
_NUM_IDLE = 40
_ROUNDS = 3


def small_jpeg(seed):
    Image.fromarray(noise(seed, 28, 28)).resize((224, 224)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


async def _small(client, data):
    """Milliseconds, and the rows."""
    await asyncio.sleep(_GAP_SECONDS)
    body = ask({"type": "image", "image": data}, "What?", cache_salt=secrets.token_hex(8))
    began = time.perf_counter()
    async with await client.encode(body) as handoff:
        return (time.perf_counter() - began) * 1000, handoff.items[0].rows.array()


def _encode_whole(address, path):
    """In a process of its own, as another caller would be. It gives the number of frame groups."""
    with Client(encoder=address) as client, client.encode(long_video.request(path)) as handoff:
        return handoff.items[0].grid.t


async def _beside_video(client, address):
    pictures, path = list(map(small_jpeg, range(_NUM_IDLE))), long_video.clip(1800, 640, 360)
    with ProcessPoolExecutor(1, get_context("spawn")) as caller:
        await asyncio.wrap_future(
            caller.submit(_encode_whole, address, long_video.clip(2, 640, 360))
        )
        await _small(client, pictures[0])
        idle, expected = zip(*[await _small(client, data) for data in pictures], strict=True)
        encoding, beside = caller.submit(_encode_whole, address, path), []
        for number in count():
            spent, rows = await _small(client, pictures[number % _NUM_IDLE])
            np.testing.assert_allclose(rows, expected[number % _NUM_IDLE], atol=1e-3)
            beside.append(spent)
            if encoding.done():
                break
        if encoding.result() != 384:
            raise RuntimeError(f"the clip gave {encoding.result()} frame groups")
    return {
        "small_idle": statistics.median(idle),
        "small_beside_video": max(beside),
        "small_beside_video_median": statistics.median(beside),
    }


async def _first_rows(client, intake):
    """From the call of `encode` until a reader has the first frame group, and then all 300."""
    path, times, expected = long_video.clip(300, 640, 360), [], None
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        async with await client.encode(long_video.request(path), early=True) as handoff:
            planned, checked, run = time.perf_counter(), check(handoff), handoff.items[0].runs[0]
            async with RowReader(checked, intake) as reader:
                [rows] = await reader.read(checked.window(0, run.offset + run.length))
                first_group, first = rows[: run.length].copy(), time.perf_counter()
                [rows] = await reader.read(checked.window(0, checked.num_tokens))
                times.append(np.array([planned, first, time.perf_counter()]) - began)
                expected = rows.copy() if expected is None else expected
                np.testing.assert_array_equal(first_group, rows[: run.length])
                np.testing.assert_allclose(rows, expected, atol=1e-3)
                if len(rows) != 300 * run.length or not rows.any(axis=1).all():
                    raise RuntimeError("some of the clip's rows are missing")
                reader.verify()
    names = "video_handoff", "video_first_rows", "video_all_rows"
    return dict(zip(names, (np.median(times, axis=0) * 1000).tolist(), strict=True))


async def measure():
    with ExitStack() as stack:
        model = long_video.model(stack.enter_context(tempfile.TemporaryDirectory()))
        address = stack.enter_context(long_video.encoder(model)).address
        intake = open_intake(PrefillSettings(model="").intake, stack)
        async with AsyncClient(encoder=address) as client:
            beside = await _beside_video(client, address)
            return {"median_ms": beside | await _first_rows(client, intake)}
