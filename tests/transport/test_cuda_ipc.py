"""CUDA IPC between real processes and through NVIDIA's real bindings. The driver is a stand-in,
which these tests reach into. Those that a real one can run too are in tests/gpu.
"""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.v1.tensor_pb2 import Location
from tests.support.cuda import FLAGS, after_the_exporter_ends, build_stand_in
from tests.support.refusals import refused
from tests.support.services import eventually, until_nothing_is_held
from tests.support.synthetic import recipe, request

VIDEO = recipe(256, steps=8)


@pytest.fixture
def driver(tmp_path):
    return build_stand_in(tmp_path)


@asynccontextmanager
async def pair(rig, driver, **in_prefill):
    with (
        rig.process("encoder", *FLAGS, **driver) as encoder,
        rig.process("prefill", *FLAGS, "--device=cuda:1", **driver | in_prefill) as prefill,
    ):
        async with AsyncClient(encoder=encoder.address, prefill=prefill.address) as client:
            yield client, Path(f"/proc/{prefill.process.pid}/maps")


async def test_rows_are_read_from_the_device_and_guarded_by_their_generation(rig, driver):
    async with pair(rig, driver) as (client, maps):
        answer = await rig.answers(client, VIDEO, recipe(3, seed=1))
        assert (answer.timings["transport"], answer.usage.fetched_bytes) == ("cuda_ipc", 2051 << 10)

        async with await client.encode(request(VIDEO)) as handoff:
            assert not Location.FromString(handoff.leases[0].locations[0]).cuda_ipc.memory_handle
            [device] = rig.folder.glob("gpu-*")
            with device.open("r+b", 0) as memory:  # the first slot, whose rows begin at 64
                memory.seek(64), memory.write(b"\x55")
                answer = await client.generate(handoff, request()).result()
                assert device.name in maps.read_text()
                assert answer.token_ids != rig.expected(VIDEO)
                memory.seek(56), memory.write(bytes(8))
                with refused("lease.slot_reused"):
                    await client.generate(handoff).result()
        await until_nothing_is_held(client)
        await eventually(lambda: device.name not in maps.read_text())


@pytest.mark.parametrize("obstacle", [{"STAND_IN_HOST": "other"}, {"STAND_IN_GPU": "/missing"}])
async def test_memory_that_cannot_be_opened_gives_way_to_the_next_transport(rig, driver, obstacle):
    async with pair(rig, driver, **obstacle) as (client, _):
        assert (await rig.answers(client, VIDEO)).timings["transport"] == "shared_memory"


async def test_what_cannot_work_is_refused_at_start(rig, driver):
    for flag, phrase in [
        ("--device=cuda:2", "cannot use GPU 2: cuDeviceGet gave CUDA_ERROR_INVALID_DEVICE"),
        (f"--max-held-bytes={2 << 30}", "on the GPU, but cuMemAlloc gave CUDA_ERROR_OUT_OF_MEMORY"),
    ]:
        with rig.process("encoder", "--cuda-ipc", flag, log=subprocess.PIPE, **driver) as encoder:
            _, log = await asyncio.to_thread(encoder.process.communicate)
        assert phrase in log.splitlines()[-1]
    rig.engine.reads_device_rows = False
    with refused("setting.invalid", "host memory"):
        async with rig.here("cuda_ipc"):
            pass


def test_rows_that_are_on_the_device_are_copied_from_there(driver):
    code = """
import numpy as np
from mmhandoff.transport.arena import Slot
from mmhandoff.transport.cuda_ipc import AlsoOnDevice, CudaIpcSender
from mmhandoff.transport.gpu import Gpu

gpu, ones, found = Gpu(0), np.ones(4, np.uint8), np.empty(6, np.uint8)
sender, rows = CudaIpcSender(gpu, 128), np.zeros((2, 2), np.uint8).view(AlsoOnDevice)
rows.address, _ = gpu.allocate(4)
gpu.copy(rows.address, ones.ctypes.data, 4)
sender.write(Slot(0, 128, 1, None), 1, rows)
gpu.copy(found.ctypes.data, sender._base + 64, 6)
print(found)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], env=driver, text=True)
    assert printed == "[0 0 1 1 1 1]\n"


def test_a_fault_that_needs_a_new_process_is_told_from_one_that_does_not(driver):
    code = """
import ctypes, sys
from mmhandoff.core import UnavailableError
from mmhandoff.transport.gpu import Gpu

gpu, fault = Gpu(0), ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "fault")
for fault.value in map(int, sys.argv[1:]):
    try:
        gpu.allocate(1)
    except UnavailableError as error:
        print(error.rule)
"""
    lasting = ["226", "700", "721", "810", "911"]
    command = [sys.executable, "-c", code, *lasting, "2", "400"]
    rules = subprocess.check_output(command, env=driver, text=True).split()
    assert rules == ["engine.dead"] * len(lasting) + ["fetch.cuda_failed"] * 2


def test_reading_an_exporter_that_has_ended_is_a_lasting_fault_on_the_stand_in(driver):
    """The negative control for tests/gpu. An encoder that does not say who it is, is still read."""
    assert after_the_exporter_ends("unsigned", driver) == ["engine.dead"] * 3
