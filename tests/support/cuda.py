"""The stand-in for the CUDA driver, and processes that export and read memory on either driver."""

import os
import subprocess
import sys
from pathlib import Path

FLAGS = "--cuda-ipc", f"--max-held-bytes={64 << 20}"

_EXPORTER = """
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
_IMPORTER = """
import os, subprocess, sys
import numpy as np
from mmhandoff.core import TensorHandle, UnavailableError
from mmhandoff.transport.cuda_ipc import CudaIpcReceiver
from mmhandoff.transport.gpu import Gpu
from mmhandoff.v1.tensor_pb2 import Location

code, case = sys.argv[1:]
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
exporter = subprocess.Popen([sys.executable, "-c", code, case], **pipes)
gpu, found = Gpu(0), np.zeros(4, np.float32)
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


def build_stand_in(folder):
    """The variables that give it to another process."""
    source, library = Path(__file__).with_name("cuda_stand_in.c"), folder / "libcuda.so.1"
    name = f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", "-shared", "-fPIC", name, source, "-o", library, "-ldl"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "STAND_IN_GPU": str(folder)}


def after_the_exporter_ends(case, driver):
    """How a read, a check of the slot and an allocation then go, in a process that had read."""
    command = [sys.executable, "-c", _IMPORTER, _EXPORTER, case]
    total, *outcomes = subprocess.check_output(command, env=os.environ | driver, text=True).split()
    assert total == "4.0"
    return outcomes
