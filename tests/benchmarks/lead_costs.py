"""CPU time that the lead spends on work which its peers do, and so what bounds a large fleet.

Each request has an anchor: a file that is larger than the rest, so that its home leads, and that is
already cached there. The other items are chosen so that the peer is their home.
"""

import random
import statistics
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count, islice
from pathlib import Path

import numpy as np

from mmhandoff.client import AsyncClient
from mmhandoff.client.upload import digest_of, ranked
from tests.benchmarks import long_video
from tests.benchmarks.load import small_jpeg
from tests.benchmarks.metered import Metered, assists, expecting
from tests.benchmarks.peers import WIDTH
from tests.benchmarks.simulated_fleet import require_rows
from tests.support import services
from tests.support.chats import ask
from tests.support.rig import Rig
from tests.support.synthetic import recipe, request

_ROUNDS, _IMAGES = 5, 64
_FILE_MB = 32
_CELLS, _STEPS = 594, 3  # 58 MB of rows, in too few pieces to be split


class _Pair:
    def __init__(self, lead, peer):
        self.lead, self.peer = lead, peer
        self.addresses = [lead.address, peer.address]

    def at_home(self, encoder, files):
        return (
            data for data in files if ranked(digest_of(data), self.addresses)[0] == encoder.address
        )

    @asynccontextmanager
    async def charging(self, samples, client, body, of_lead, of_peer):
        """Adds the lead's CPU-ms for one `encode` to `samples`, and gives the handoff."""
        with expecting([self.lead], of_lead), expecting([self.peer], of_peer):
            before = self.lead.cpu_ms()
            encoded = await client.encode(body)
            samples.append(self.lead.cpu_ms() - before)
        async with encoded as handoff:
            yield handoff


def _images(*files, **fields):
    return ask(*({"type": "image", "image": data} for data in files), "What?", **fields)


def _padded(data, megabytes):
    """A JPEG's reader stops at its end, so these cost only what moving them costs."""
    return data + random.Random(data).randbytes(int(megabytes * 1e6))


async def _rows(client, handoff):
    return np.concatenate([item.rows.array() for item in (await client.fetch(handoff)).items])


async def _small_items(pair, both, alone, jpegs):
    anchor = next(pair.at_home(pair.lead, (_padded(data, 0.1) for data in jpegs)))
    async with await both.encode(_images(anchor)):
        pass
    spent, borrowed = [], assists(_IMAGES) | {"items:miss": 0}
    for _ in range(1 + _ROUNDS):
        files = [anchor, *islice(pair.at_home(pair.peer, jpegs), _IMAGES)]
        async with pair.charging(spent, both, _images(*files), borrowed, {}) as handoff:
            found = await _rows(both, handoff)
    async with await alone.encode(_images(*files, cache_salt="alone")) as handoff:
        np.testing.assert_allclose(found, await _rows(alone, handoff), atol=1e-3)
    return statistics.median(spent[1:]) / _IMAGES


async def _files(pair, both, alone, jpegs):
    """What `_FILE_MB` more of a file add to its upload, and to sending it on from the cache."""
    anchor = next(pair.at_home(pair.lead, (_padded(data, _FILE_MB + 1) for data in jpegs)))
    spent, options = defaultdict(list), {"mm_processor_kwargs": {"min_pixels": 448 * 448}}
    async with await both.encode(_images(anchor, **options)):
        pass
    for megabytes in (0, _FILE_MB) * (1 + _ROUNDS):
        data = next(pair.at_home(pair.peer, (_padded(each, megabytes) for each in jpegs)))
        sent, kept = {"file_bytes:upload": len(data)}, {"file_bytes:upload": 0}
        async with pair.charging(spent["uploaded", megabytes], alone, _images(data), sent, kept):
            pass
        body = _images(anchor, data, **options)  # under other options, it is another item
        async with pair.charging(
            spent["forwarded", megabytes], both, body, kept | assists(1), sent
        ):
            pass
    medians = {key: statistics.median(each[1:]) for key, each in spent.items()}
    return {
        f"lead_file_{name}": (medians[name, _FILE_MB] - medians[name, 0]) / _FILE_MB
        for name in ("uploaded", "forwarded")
    }


async def _on_a_real_model(stack, folder):
    model = long_video.model(folder)
    pair = _Pair(
        *(Metered(stack, services.service, "encoder", model, "--device=cpu") for _ in "ab")
    )
    both = await stack.enter_async_context(AsyncClient(encoder=pair.addresses))
    alone = await stack.enter_async_context(AsyncClient(encoder=pair.lead.address))
    jpegs = map(small_jpeg, count())
    return await _small_items(pair, both, alone, jpegs), await _files(pair, both, alone, jpegs)


async def _wide_rows(stack, folder):
    rig, flags = Rig(folder, WIDTH), ("--engine=pieces", "--cache-bytes=1048576")
    pair = _Pair(*(Metered(stack, rig.process, "encoder", *flags) for _ in "ab"))
    both = await stack.enter_async_context(AsyncClient(encoder=pair.addresses))

    def recipes(encoder, *size, **more):
        files = (recipe(*size, seed, **more)["video"] for seed in count())
        return ({"type": "video", "video": data} for data in pair.at_home(encoder, files))

    anchor, spent = next(recipes(pair.lead, 1, 1, padding=" " * 100)), []
    for video in islice(recipes(pair.peer, _CELLS, _STEPS), 1 + _ROUNDS):
        async with pair.charging(spent, both, request(anchor, video), assists(1), {}) as handoff:
            await require_rows(rig, both, handoff, anchor, video)
    return statistics.median(spent[1:]) / (_CELLS * _STEPS * WIDTH * 2 / 1e6)


async def _in_a_folder(part):
    async with AsyncExitStack() as stack:
        return await part(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))


async def measure():
    per_item, of_files = await _in_a_folder(_on_a_real_model)
    return {
        "cpu_ms_per_item": {"lead_item_borrowed": per_item},
        "cpu_ms_per_mb": of_files | {"lead_rows_gathered": await _in_a_folder(_wide_rows)},
    }
