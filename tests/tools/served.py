"""The tools, on a tiny model's services in this process."""

import asyncio
from contextlib import asynccontextmanager

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.transformers.engine import TransformersEngine
from mmhandoff.core import Limits
from tests.support import services
from tests.tools.command import addresses, mmhandoff


def media(files, modality):
    """Flags for one small item."""
    if modality == "video":
        return "--video", files.clip(0, 64, 64, count=16, rate=4)
    return f"--{modality}", files.picture() if modality == "image" else files.sound()


def cases(record, result):
    return {case["case"] for case in record["cases"] if case["result"] == result}


def case(record, name):
    return next(each for each in record["cases"] if each["case"] == name)


class Tools:
    def __init__(self, folder, running):
        self._folder, self._running = folder, running

    async def check(self, *flags):
        words = "check", "--model", self._folder, *addresses(self._running), *flags
        return await asyncio.to_thread(mmhandoff, *words)

    async def encode(self, path, *flags):
        words = "encode", "--encoder", self._running["encoder"], "-o", path, *flags
        done = await asyncio.to_thread(mmhandoff, *words)
        assert done.status == 0, done.words
        return done


@asynccontextmanager
async def tools_for(model, kind=TransformersEngine, encoder=None, spoil=None, **settings):
    settings = {"device": "cpu", "chunk_tokens": 64, "prefix_cache_bytes": 1 << 26} | settings
    engine = kind(Backend(name="tiny", folder=model.folder, limits=Limits(), **settings))
    async with services.here(
        encoder or model.encoder, spoil(engine) if spoil else engine
    ) as client:
        yield Tools(model.folder, client.addresses)
