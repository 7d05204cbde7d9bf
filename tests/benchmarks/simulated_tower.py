"""What batching would save on a GPU. A simulation: the tower only sleeps, as a GPU's host would."""

import asyncio
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path

from mmhandoff.client import AsyncClient
from tests.support.rig import Rig
from tests.support.synthetic import recipe, request

SLEEP = json.dumps({"per_call": 0.04, "per_patch": 2e-6})
_IMAGES, _CALLERS, _CELLS, _ROUNDS = 64, 16, 196, 3  # 196 cells are a 448x448 image
_BATCH_PATCHES = {"tower_batched": 16_384, "tower_unbatched": 1}  # the first is the GPU default


async def _milliseconds(client, seeds):
    images = iter([recipe(_CELLS, seed=next(seeds)) for _ in range(_IMAGES)])

    async def caller():
        for image in images:
            async with await client.encode(request(image)) as handoff:
                assert handoff.items[0].num_pads == _CELLS

    began = time.perf_counter()
    await asyncio.gather(*(caller() for _ in range(_CALLERS)))
    return (time.perf_counter() - began) * 1000


async def measure():
    samples, seeds, clients = defaultdict(list), count(), {}
    async with AsyncExitStack() as stack:
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for name, patches in _BATCH_PATCHES.items():
            flags = "--engine=pieces", f"--engine-args={SLEEP}", f"--batch-patches={patches}"
            encoder = stack.enter_context(rig.process("encoder", *flags, log=subprocess.DEVNULL))
            clients[name] = await stack.enter_async_context(AsyncClient(encoder=encoder.address))
        for _ in range(_ROUNDS):
            for name, client in clients.items():
                samples[name].append(await _milliseconds(client, seeds))
    return {"median_ms": {name: statistics.median(each) for name, each in samples.items()}}
