"""One real video on one encoder and on two, each pinned to a core, until all its rows are held."""

import asyncio
import os
import secrets
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack

import numpy as np

from mmhandoff.client import AsyncClient
from tests.benchmarks import long_video
from tests.benchmarks.metered import Metered, assists, expecting
from tests.benchmarks.ttft import TOWER
from tests.support import services, tiny_models
from tests.support.chats import ask, video

_ROUNDS, _FRAMES, _WARM_UP_FRAMES = 3, 48, 8


async def _encode(encoders, num_frames):
    """Milliseconds, the prompt and the rows. A new salt keeps every cache cold."""
    options = {"mm_processor_kwargs": {"num_frames": num_frames}}
    body = ask(video(long_video.clip(300, 640, 360)), **options, cache_salt=secrets.token_hex(8))
    async with AsyncClient(encoder=[each.address for each in encoders]) as client:
        with expecting(encoders, assists(len(encoders) - 1)):
            began = time.perf_counter()
            encoded = await client.encode(body)
            spent = (time.perf_counter() - began) * 1000
        async with encoded as handoff:
            return spent, handoff.token_ids, (await client.fetch(handoff)).items[0].rows.array()


async def measure():
    samples = defaultdict(list)
    with ExitStack() as stack:
        model = tiny_models.build(stack.enter_context(tempfile.TemporaryDirectory()), vision=TOWER)
        both = [
            Metered(stack, services.service, "encoder", model, "--device=cpu", core=core)
            for core in sorted(os.sched_getaffinity(0))[:2]
        ]
        await _encode(both, _WARM_UP_FRAMES)
        for round in range(_ROUNDS):
            alone, prompt, rows = await _encode([both[round % 2]], _FRAMES)
            await asyncio.sleep(0.5)  # for idle threads to stop spinning
            shared, shared_prompt, shared_rows = await _encode(both, _FRAMES)
            np.testing.assert_array_equal(shared_prompt, prompt)
            np.testing.assert_allclose(shared_rows, rows, atol=1e-4 * np.abs(rows).max())
            samples["video_one_encoder"].append(alone)
            samples["video_two_encoders"].append(shared)
    return {"median_ms": {name: statistics.median(each) for name, each in samples.items()}}
