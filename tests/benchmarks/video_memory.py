"""The encoder's peak memory for a long video, over idle and apart from the file and the rows.

The 1080p clip has 30 frames a second. The 4K one has 2, so that it is quicker to decode: the model
still takes its full 768 frames. Nothing is timed, so the two run at once, each in its own service.
"""

import asyncio
import re
import tempfile
from pathlib import Path

from mmhandoff.client import AsyncClient
from tests.benchmarks import long_video

# `long_clips.make`'s arguments, and the frame groups that the model takes.
_CLIPS = {
    "peak_1080p_2_minutes": ((120, 1920, 1080), 120),
    "peak_4k_10_minutes": ((600, 3840, 2160, 2, 12), 384),
}


def _bytes(process, field):
    return int(re.search(rf"{field}:\s*(\d+) kB", (process / "status").read_text())[1]) * 1024


async def _peak_mib(service, path, num_groups):
    process = Path(f"/proc/{service.process.pid}")
    async with AsyncClient(encoder=service.address) as client:
        async with await client.encode(long_video.request(long_video.clip(2, 96, 64))):
            idle = _bytes(process, "VmRSS")
        (process / "clear_refs").write_text("5")  # forget the peak of loading the model
        async with await client.encode(long_video.request(path)) as handoff:
            [item] = handoff.items
    if item.grid.t != num_groups:
        raise RuntimeError(f"{path.name} gave {item.grid.t} frame groups")
    return (_bytes(process, "VmHWM") - idle - path.stat().st_size - item.rows.num_bytes) / 2**20


async def measure():
    paths = {name: long_video.clip(*recipe) for name, (recipe, _) in _CLIPS.items()}

    async def one(name):
        with long_video.encoder(model) as service:
            return await _peak_mib(service, paths[name], _CLIPS[name][1])

    with tempfile.TemporaryDirectory() as folder:
        model = long_video.model(folder)
        return {"MiB": dict(zip(_CLIPS, await asyncio.gather(*map(one, _CLIPS)), strict=True))}
