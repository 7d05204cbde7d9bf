"""256 different 448x448 JPEGs from 16 callers, against transformers in batches of 16.

Both start from the files' bytes and have every core. `hf_batched_tower` is the tower's share.
"""

import asyncio
import io
import os
import secrets
import statistics
import tempfile
import time
from collections import defaultdict
from subprocess import DEVNULL

import numpy as np
import torch
from PIL import Image

from mmhandoff.client import AsyncClient
from tests.support import services, tiny_models
from tests.support.chats import ask, noise
from tests.support.oracle import Oracle

_NUM_IMAGES, _CALLERS, _ROUNDS = 256, 16, 2
_TOWER = {"hidden_size": 128, "intermediate_size": 512, "depth": 6}


def jpeg(seed):
    Image.fromarray(noise(seed, 56, 56)).resize((448, 448)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@torch.inference_mode()
def _in_batches(oracle, files):
    """Each image's rows, and the seconds spent in the tower."""
    rows, in_tower = [], 0.0
    for start in range(0, len(files), _CALLERS):
        images = [Image.open(io.BytesIO(data)) for data in files[start : start + _CALLERS]]
        inputs = oracle.processor.image_processor(images, return_tensors="pt")
        began = time.perf_counter()
        output = oracle.model.model.visual(inputs.pixel_values, grid_thw=inputs.image_grid_thw)
        in_tower += time.perf_counter() - began
        rows += torch.cat([output.pooler_output, *output.deepstack_features], 1).chunk(len(images))
    return rows, in_tower


def cold_requests(files):
    salt = secrets.token_hex(8)  # keeps the cache cold
    return [ask({"type": "image", "image": data}, "What?", cache_salt=salt) for data in files]


async def by_callers(client, requests):
    waiting = iter(requests)

    async def caller():
        for request in waiting:
            async with await client.encode(request):
                pass

    await asyncio.gather(*(caller() for _ in range(_CALLERS)))


async def _verify(client, requests, expected):
    """The cache still has the rows that were timed."""
    for request, rows in zip(requests, expected, strict=True):
        async with await client.encode(request) as handoff:
            found = (await client.fetch(handoff)).items[0].rows.array()
        np.testing.assert_allclose(found, rows, atol=1e-4 * float(rows.abs().max()))


async def measure():
    files, cores = list(map(jpeg, range(_NUM_IMAGES))), len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        oracle = Oracle(tiny_models.build(folder, vision=_TOWER))
        with services.service("encoder", folder, "--device=cpu", threads=cores, log=DEVNULL) as own:
            async with AsyncClient(encoder=own.address) as client:
                _in_batches(oracle, files[:_CALLERS])
                await by_callers(client, cold_requests(files[:_CALLERS]))
                for _ in range(_ROUNDS):
                    began = time.perf_counter()
                    expected, in_tower = _in_batches(oracle, files)
                    seconds["hf_batched"].append(time.perf_counter() - began)
                    seconds["hf_batched_tower"].append(in_tower)
                    await asyncio.sleep(0.5)  # for idle threads to stop spinning
                    requests, began = cold_requests(files), time.perf_counter()
                    await by_callers(client, requests)
                    seconds["encode_images"].append(time.perf_counter() - began)
                await _verify(client, requests, expected)
    return {"median_ms": {name: statistics.median(each) * 1000 for name, each in seconds.items()}}
