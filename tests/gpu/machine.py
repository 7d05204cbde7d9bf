"""Which device the run is on. A GPU that torch cannot use is a failure, and not a CPU run."""

import os
import platform
import shutil
import sys
from pathlib import Path

VARIABLE = "TESTED_DEVICE"
DEVICE = os.environ.get(VARIABLE, "cpu")

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def signs_of_a_gpu(root=Path("/")):
    """Without asking torch or the driver. A sandbox may hide the bus, and WSL has no nodes."""
    cards = [
        each
        for each in root.glob("sys/bus/pci/devices/*")
        if (each / "vendor").read_text().strip() == _NVIDIA
        and (each / "class").read_text().startswith(_DISPLAY_CLASS)
    ]
    return [*root.glob("dev/nvidia[0-9]*"), *root.glob("usr/lib/wsl/lib/nvidia-smi"), *cards]


def choose(asked):
    """The device, and words for the table's heading."""
    import torch

    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    if asked == "cuda" or (not asked and (signs_of_a_gpu() or torch.cuda.is_available())):
        try:
            torch.ones(1, device="cuda").add(1).item()  # a build may lack this GPU's kernels
        except (RuntimeError, AssertionError) as error:
            reason = f"{signs[0]} shows a GPU" if (signs := signs_of_a_gpu()) else "a GPU is due"
            sys.exit(
                f"{reason}, but torch {torch.__version__} cannot use it: {error}\n"
                "To run without one, use: make test-gpu DEVICE=cpu"
            )
        return "cuda", f"{torch.cuda.get_device_name()}, {versions}"
    if not shutil.which("cc"):
        sys.exit("without a GPU, test-gpu needs a C compiler, cc, for the driver's stand-in")
    return "cpu", f"NO GPU WAS USED. {versions}"


def ran_on(uses_driver=False):
    return "GPU" if DEVICE == "cuda" else "stand-in driver" if uses_driver else "CPU"
