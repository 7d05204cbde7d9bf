"""Installs into a folder what vLLM's own image holds, less the libraries that need a GPU."""

import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement

FOR_GPUS = (
    "torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming"
)


def pin(name, path):
    return next(line for line in Path(path).read_text().split() if line.startswith(f"{name}=="))


def main(folder):
    install = [sys.executable, "-m", "pip", "install", "--no-compile", f"--target={folder}"]
    vllm = pin("vllm", "tests/vllm/requirements.txt")
    subprocess.run([*install, "--no-deps", vllm, "tests/vllm/platform"], check=True)
    [found] = distributions(name="vllm", path=[folder])
    needed = [
        str(each)
        for each in map(Requirement, found.requires)
        if not re.match(FOR_GPUS, each.name) and (not each.marker or each.marker.evaluate())
    ]
    needed += [pin(name, "constraints.txt") for name in ("torch", "torchvision")]
    subprocess.run([*install, *needed], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
