"""Keeps the threads that decode and lay out off the tower's cores."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# `torch.set_num_threads` would also set the count of every thread that has yet to call torch.
_set_own_count = ctypes.PyDLL(torch._C.__file__).omp_set_num_threads


@contextmanager
def one_core() -> Iterator[None]:
    """Each thread that calls torch otherwise gets an OpenMP team, which spins between calls.

    The count is the calling thread's own, so a generator must not pause inside this block.
    """
    before = torch.get_num_threads()
    _set_own_count(1)
    try:
        yield
    finally:
        _set_own_count(before)
