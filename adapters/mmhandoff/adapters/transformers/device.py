"""Where torch runs: choosing a device, noticing that it is lost, and sharing the CPU's cores."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mmhandoff.adapters.models.checkpoint import first_line
from mmhandoff.core.errors import InvalidRequestError, UnavailableError

# `torch.set_num_threads` would also set the count of every thread that has yet to call torch.
_set_own_count = ctypes.PyDLL(torch._C.__file__).omp_set_num_threads


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        message = f"device {name!r} cannot be used: {first_line(error)}"
        raise InvalidRequestError("setting.invalid", message) from None
    return device


@contextmanager
def watching(device: torch.device) -> Iterator[None]:
    """Tell a request that has failed from a device that is lost, which raises "engine.dead".

    After a lasting CUDA fault every call fails, so the service must exit and be restarted. The
    fault may surface from any library and in any words, so the device itself is asked.
    """
    try:
        yield
    except RuntimeError as error:
        try:
            torch.get_device_module(device).synchronize(device)
        except RuntimeError as lasting:
            message = f"{device} can no longer be used: {first_line(lasting)}"
            raise UnavailableError("engine.dead", message) from error
        raise


@contextmanager
def one_core() -> Iterator[None]:
    """Keep a thread that decodes or lays out off the tower's cores.

    Each thread that calls torch otherwise gets an OpenMP team, which spins between calls. The
    setting belongs to the calling thread, so a generator must not pause inside this block.
    """
    before = torch.get_num_threads()
    _set_own_count(1)
    try:
        yield
    finally:
        _set_own_count(before)
