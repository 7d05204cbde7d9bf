"""Tells a device that is lost from a request that has failed on it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mmhandoff.adapters.models.checkpoint import first_line
from mmhandoff.core.errors import UnavailableError


@contextmanager
def watching(device: torch.device) -> Iterator[None]:
    """After a lasting CUDA fault every call fails, so the service must exit to be restarted.

    The fault may surface from any library and in any words, so the device itself is asked.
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
