"""CUDA IPC between real processes and through NVIDIA's real bindings. The driver is a stand-in,
except in the last test, which needs a GPU.
"""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.v1.tensor_pb2 import Location
from tests.support import services
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.services import eventually, until_nothing_is_held
from tests.support.synthetic import recipe, request

FLAGS = "--cuda-ipc", f"--max-held-bytes={64 << 20}"
VIDEO = recipe(256, steps=8)


@pytest.fixture
def driver(tmp_path):
    source, library = Path(__file__).with_name("cuda_stand_in.c"), tmp_path / "libcuda.so.1"
    name = f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", "-shared", "-fPIC", name, source, "-o", library, "-ldl"], check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path), "STAND_IN_GPU": str(tmp_path)}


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


EXPORTER = """
import sys
import numpy as np
from mmhandoff.transport.arena import Slot
from mmhandoff.transport.cuda_ipc import CudaIpcSender
from mmhandoff.transport.gpu import Gpu

gpu, slot = Gpu(0), Slot(0, 128, 1, None)
sender = CudaIpcSender(gpu, 128)
sender.stamp(slot, 1), sender.write(slot, 0, np.ones((1, 4), np.float32))
if sys.argv[1] == "unsigned":  # as 0.1.0 leaves it
    zeros = np.zeros(56, np.uint8)
    gpu.copy(sender._base, zeros.ctypes.data, zeros.nbytes)
print(sender.locate(slot).SerializeToString().hex(), flush=True)
input()
"""
IMPORTER = """
import os, subprocess, sys
import numpy as np
from mmhandoff.core import TensorHandle, UnavailableError
from mmhandoff.transport.cuda_ipc import CudaIpcReceiver
from mmhandoff.transport.gpu import Gpu
from mmhandoff.v1.tensor_pb2 import Location

code, case = sys.argv[1:]
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
exporter = subprocess.Popen([sys.executable, "-c", code, case], **pipes)
gpu, found = Gpu(1), np.zeros(4, np.float32)
location = Location.FromString(bytes.fromhex(exporter.stdout.readline()))
mapped = CudaIpcReceiver(gpu).map(location, TensorHandle("float32", (1, 4)))

def read():
    gpu.copy(found.ctypes.data, mapped.rows, found.nbytes)

def end_exporter():
    exporter.kill()
    os.waitid(os.P_PID, exporter.pid, os.WEXITED | (0 if case == "reaped" else os.WNOWAIT))

def copy_and_end(*arguments, copy=gpu._driver.cuMemcpyAsync):
    gpu._driver.cuMemcpyAsync = copy
    return copy(*arguments), end_exporter()

read(), print(found.sum())
if case == "during a copy":
    gpu._driver.cuMemcpyAsync = lambda *arguments: copy_and_end(*arguments)[0]
else:
    end_exporter()
for attempt in (read, mapped.verify, lambda: gpu.allocate(1)):
    try:
        attempt(), print("ok")
    except UnavailableError as error:
        print(error.rule)
"""


@pytest.mark.parametrize("case", ["reaped", "a zombie", "during a copy", "unsigned"])
def test_the_memory_of_an_encoder_that_has_ended_is_not_read(driver, case):
    """The last is the negative control: an encoder that does not say who it is still works."""
    command = [sys.executable, "-c", IMPORTER, EXPORTER, case]
    total, *outcomes = subprocess.check_output(command, env=driver, text=True).split()
    survived = ["fetch.encoder_lost", "fetch.encoder_lost", "ok"]
    assert (total, outcomes) == ("4.0", ["engine.dead"] * 3 if case == "unsigned" else survived)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_a_model_answers_as_in_one_process_pruned_and_after_a_hit(
    qwen, files, driver, device
):
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    flags = *FLAGS, f"--device={device}", "--dtype=float32"
    environment = driver if device == "cpu" else {"NVIDIA_TF32_OVERRIDE": "0"}
    chunks = ["--chunk-tokens=7"]
    with services.both(qwen.folder, *flags, prefill_flags=chunks, **environment) as addresses:
        async with AsyncClient(**addresses) as client:
            for body in (files.mixed(), files.mixed(video_pruning_rate=0.5)):
                answer = await client.chat(body).result()
                assert differences(answer, qwen.oracle.answer(body)) == []
                assert answer.timings["transport"] == "cuda_ipc"
    assert answer.usage.cached_tokens
