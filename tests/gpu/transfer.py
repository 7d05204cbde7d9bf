"""389 MB, from a tower's output in another process to the built-in engine's input in this one.

The clock runs from when the tower has all its rows until the last window is on the device. Every
value is compared afterwards.
"""

import asyncio
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import torch

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.models.bus import copy_rows
from mmhandoff.adapters.transformers.engine import TransformersEngine
from mmhandoff.client import AsyncClient
from mmhandoff.core import Limits, check
from mmhandoff.transport.intake import IntakeSettings, open_intake
from mmhandoff.transport.reader import RowReader
from tests.gpu import table, tower
from tests.gpu.machine import DEVICE
from tests.support import tiny_models
from tests.support.rig import Rig
from tests.support.synthetic import recipe, request

CELLS, STEPS, WIDTH = 594, 20, 16384  # ten seconds of 720p on Qwen3-VL-8B
ROUTES = {"cuda_ipc": "by CUDA IPC", "shared_memory": "through the host"}
_ROUNDS = 9 if DEVICE == "cuda" else 1  # after one that warms every buffer
_HELD_BYTES = 1 << 30  # by each encoder
_ROOM = f"--max-held-bytes={_HELD_BYTES}"
_FLAGS = "--engine=on_device", f"--device={DEVICE}", "--cache-bytes=0", _ROOM
_synchronize = torch.get_device_module(DEVICE).synchronize


def folder_for_slots(spare):
    """With words for the table. A container's /dev/shm has 64 MB unless it was given more."""
    usage = shutil.disk_usage(usual := IntakeSettings().shm_dir)
    if not usage.total or usage.free >= len(ROUTES) * _HELD_BYTES:  # with no limit, it has zeros
        return usual, ""
    return str(spare), f" ({usual} is too small, so slots are in {spare.parent})"


def wide_engine(folder):
    """Its model never runs. It is there so that rows are taken by the engine's own code."""
    tiny_models.build(folder, text={"hidden_size": WIDTH // tower.LEVELS, "num_hidden_layers": 1})
    backend = Backend(name="", folder=folder, device=DEVICE, dtype="bfloat16", limits=Limits())
    return TransformersEngine(backend)


async def tower_to_engine(client, intake, engine, transport, gate, seed):
    body = request(recipe(CELLS, STEPS, seed, wait_for=str(gate)))
    async with (
        await client.encode(body, early=True) as handoff,
        RowReader(checked := check(handoff), intake) as reader,
    ):
        gate.touch()
        inputs = [await engine._inputs(reader, each) for each in engine._windows(checked, 0)]
        _synchronize()
        ended = time.monotonic()
    assert list(reader.fetched_bytes) == [transport]
    sent = tower.output(CELLS * STEPS, WIDTH, seed, DEVICE)
    wanted = sent.split([each.shape[1] for each in inputs], dim=1)
    assert all(map(torch.equal, inputs, wanted)), "the rows that arrived are not those sent"
    return ended - float(gate.read_text())


def one_copy(copy, source, device):
    seconds, target = [], torch.zeros_like(source, device=device)
    for _ in range(1 + _ROUNDS):
        _synchronize()
        began = time.perf_counter()
        copy(target, source)
        _synchronize()
        seconds.append(time.perf_counter() - began)
    assert torch.equal(target.to(source.device), source)
    return seconds[1:]


def copies_alone():
    """Returns the baseline, as `table.add_timed` takes it."""
    on_device = tower.output(CELLS * STEPS, WIDTH, 0, DEVICE)
    within = one_copy(torch.Tensor.copy_, on_device, DEVICE)
    table.add_timed("389 MB, one device-to-device copy", within)
    for name, source, device in [("host", on_device, "cpu"), ("device", on_device.cpu(), DEVICE)]:
        pageable = "a pageable copy", one_copy(torch.Tensor.copy_, source, device)
        pinned = one_copy(copy_rows, source, device)
        table.add_timed(f"389 MB, one copy to the {name}", pinned, pageable)
    return "one device-to-device copy", within


async def main():
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rig, routes, seconds = Rig(folder, WIDTH), {}, defaultdict(list)
        shm_dir, caveat = folder_for_slots(folder)
        shared = "encoder", *_FLAGS, f"--shm-dir={shm_dir}"
        encoders = {
            name: stack.enter_context(rig.process(*shared, *flags))
            for name, flags in zip(ROUTES, (["--cuda-ipc"], []), strict=True)
        }
        engine = wide_engine(folder / "model")
        for name, encoder in encoders.items():
            gpu = 0 if name == "cuda_ipc" else None
            settings = IntakeSettings(transport=name, gpu=gpu, shm_dir=shm_dir)
            routes[name] = (
                await stack.enter_async_context(AsyncClient(encoder=encoder.address)),
                open_intake(settings, stack.enter_context(ExitStack())),
            )
        baseline = copies_alone()
        for seed in range(1 + _ROUNDS):
            for name, route in routes.items():
                gate = folder / f"{name}-{seed}"
                seconds[name].append(await tower_to_engine(*route, engine, name, gate, seed))
        for name, words in ROUTES.items():
            title = f"389 MB, tower to engine {words}{caveat}"
            table.add_timed(title, seconds[name][1:], baseline, uses_driver=name == "cuda_ipc")


if __name__ == "__main__":
    asyncio.run(main())
