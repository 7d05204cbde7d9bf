"""One video on one encoder and on four. A simulation: the towers only sleep, as in simulated_tower.

The video is a minute of 720p, at two frame groups a second. Its rows are narrow, so that four
encoders fit on two cores. `lead_costs` has what wide rows cost the lead.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path

import xxhash

from mmhandoff.client import AsyncClient
from mmhandoff.core.tensor import bytes_of
from tests.benchmarks.metered import Metered, assists, expecting
from tests.benchmarks.simulated_tower import SLEEP
from tests.support.rig import Rig
from tests.support.synthetic import recipe, request

_CELLS, _STEPS, _ROUNDS = 594, 120, 3
_FLAGS = "--engine=pieces", f"--engine-args={SLEEP}", "--batch-patches=16384", "--cache-bytes=0"
_WAYS = {"fleet_one": 1, "fleet_four": 4}


async def require_rows(rig, client, handoff, *recipes):
    digest = xxhash.xxh3_64()
    for item in (await client.fetch(handoff)).items:
        digest.update(bytes_of(item.rows.array()))
    if tuple(digest.digest()) != rig.expected(*recipes):
        raise RuntimeError("the rows are not those of the recipes")


async def measure():
    samples, seeds = defaultdict(list), count()
    async with AsyncExitStack() as stack:
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        four = [Metered(stack, rig.process, "encoder", *_FLAGS) for _ in range(4)]
        addresses = [each.address for each in four]
        clients = {
            name: await stack.enter_async_context(AsyncClient(encoder=addresses[:number]))
            for name, number in _WAYS.items()
        }
        for _ in range(1 + _ROUNDS):
            for name, client in clients.items():
                video = recipe(_CELLS, _STEPS, next(seeds))
                with expecting(four, assists(_WAYS[name] - 1)):
                    began = time.perf_counter()
                    encoded = await client.encode(request(video))
                    samples[name].append((time.perf_counter() - began) * 1000)
                async with encoded as handoff:
                    await require_rows(rig, client, handoff, video)
    return {"median_ms": {name: statistics.median(each[1:]) for name, each in samples.items()}}
