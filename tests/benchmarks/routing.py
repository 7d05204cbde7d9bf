"""What a list of encoders costs a request that is too small to be shared."""

import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from unittest.mock import patch

from mmhandoff.client import AsyncClient
from mmhandoff.client.connections import Connections, Deadline
from mmhandoff.client.encoders import EncoderPeer, Encoders
from mmhandoff.client.request import read_chat
from tests.benchmarks.metered import Metered, assists, expecting
from tests.benchmarks.simulated_fleet import require_rows
from tests.support.rig import Rig
from tests.support.synthetic import recipe, request

_WARM_UP, _REQUESTS = 40, 200
_CELLS = 49  # a 224x224 image
_WAYS = {"small_one_encoder": 1, "small_four_encoders": 4}


async def _small_requests():
    """Each has two new items, which a larger request would often have had to borrow."""
    samples, seeds = defaultdict(list), count()
    async with AsyncExitStack() as stack:
        rig = Rig(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        four = [Metered(stack, rig.process, "encoder", "--engine=pieces") for _ in range(4)]
        addresses = [each.address for each in four]
        clients = {
            name: await stack.enter_async_context(AsyncClient(encoder=addresses[:number]))
            for name, number in _WAYS.items()
        }
        with expecting(four, assists(0)):
            for _ in range(_WARM_UP + _REQUESTS):
                for name, client in clients.items():
                    items = [recipe(_CELLS, seed=next(seeds)) for _ in range(2)]
                    began = time.perf_counter()
                    async with await client.encode(request(*items)) as handoff:
                        samples[name].append((time.perf_counter() - began) * 1000)
                        await require_rows(rig, client, handoff, *items)
        if not all(each.counts()["calls:OK:Encode"] for each in four):
            raise RuntimeError("an encoder led none of the requests")
    return {name: statistics.median(each[_WARM_UP:]) for name, each in samples.items()}


async def _choosing(number):
    """The SDK's choice of a lead and its peers. The call is left out, so nothing is dialled."""

    async def encode(lead, upload, early, others, timeout):
        return [lead.address, *others]

    addresses = [f"127.0.0.{host}:50051" for host in range(1, 1 + number)]
    encoders, samples = Encoders(addresses, Connections(None, None, 0)), []
    with patch.object(EncoderPeer, "encode", encode):
        for seed in range(_REQUESTS):
            upload, began = read_chat(request(recipe(_CELLS, seed=seed))), time.perf_counter()
            chosen = await encoders.encode(upload, False, Deadline(None))
            samples.append((time.perf_counter() - began) * 1000)
            if sorted(chosen) != sorted(addresses):
                raise RuntimeError(f"the SDK named {len(chosen)} encoders, not {number}")
    return statistics.median(samples)


async def measure():
    return {"median_ms": await _small_requests() | {"route_100_encoders": await _choosing(100)}}
