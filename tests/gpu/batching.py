"""Different 448x448 JPEGs from 16 callers, with the default batch and with none.

On a GPU the tower is random, but about as deep as a published one, so it launches as many kernels.
"""

import asyncio
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from subprocess import DEVNULL

import numpy as np

from mmhandoff.client import AsyncClient
from tests.benchmarks.batching import by_callers, cold_requests, jpeg
from tests.gpu import table
from tests.gpu.machine import DEVICE
from tests.support import services, tiny_models

_DEEP = {"hidden_size": 512, "intermediate_size": 2048, "num_heads": 8, "depth": 24}
_TOWER, _IMAGES, _ROUNDS = (_DEEP, 128, 3) if DEVICE == "cuda" else ({}, 16, 1)
_FLAGS = {"batched": [], "alone": ["--batch-patches=1"]}


async def rows_of(client, request):
    async with await client.encode(request) as handoff:
        return (await client.fetch(handoff)).items[0].rows.array().astype(np.float32)


async def main():
    files, seconds = list(map(jpeg, range(_IMAGES))), defaultdict(list)
    async with AsyncExitStack() as stack:
        folder = tiny_models.build(
            stack.enter_context(tempfile.TemporaryDirectory()), vision=_TOWER
        )
        shared = "encoder", folder, f"--device={DEVICE}", "--dtype=bfloat16"
        encoders = {
            name: stack.enter_context(services.service(*shared, *flags, log=DEVNULL))
            for name, flags in _FLAGS.items()
        }
        clients = {
            name: await stack.enter_async_context(AsyncClient(encoder=each.address))
            for name, each in encoders.items()
        }
        for _ in range(1 + _ROUNDS):
            requests = cold_requests(files)
            for name, client in clients.items():
                began = time.perf_counter()
                await by_callers(client, requests)
                seconds[name].append(time.perf_counter() - began)
        # The caches still have the rows that were timed. Deep bfloat16 drifts, so this asks only
        # that no image has been given another's. The tests hold a batch to more.
        batched, alone = [
            [await rows_of(own, each) for each in requests] for own in clients.values()
        ]
    for number, rows in enumerate(batched):
        assert np.argmin([np.linalg.norm(rows - each) for each in alone]) == number
    baseline = "with no batching", seconds["alone"][1:]
    table.add_timed(f"{_IMAGES} images from 16 callers, batched", seconds["batched"][1:], baseline)


if __name__ == "__main__":
    asyncio.run(main())
