"""Rows from numpy to torch and back, without a copy. Neither library does that for bfloat16."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch

from mmhandoff.core.tensor import ROW_DTYPES, Array
from mmhandoff.transport.cuda_ipc import AlsoOnDevice


def to_torch(rows: Array) -> torch.Tensor:
    dtype: torch.dtype = getattr(torch, rows.dtype.name)
    return torch.from_numpy(rows.view(np.uint8)).view(dtype)


def borrow(rows: Array) -> torch.Tensor:
    """A view, only to be read. Torch has no read-only tensors, and warns of a read-only array."""
    data = rows.view(np.uint8)
    described = data.__array_interface__ | {"data": (data.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=described, owner=rows))
    return to_torch(writable.view(rows.dtype))


def dtype_name(rows: torch.Tensor) -> str:
    return str(rows.dtype).removeprefix("torch.")


def to_numpy(rows: torch.Tensor) -> Array:
    """Rows on a GPU are copied."""
    array: Array = rows.contiguous().cpu().view(torch.uint8).numpy()
    return array.view(ROW_DTYPES[dtype_name(rows)])


def also_on_device(array: Array, rows: torch.Tensor) -> Array:
    """`array` is the host's copy of `rows`. If they are on a GPU, add their address to it."""
    if not rows.is_cuda:
        return array
    both, rows = array.view(AlsoOnDevice), rows.contiguous()
    both.address, both.owner = rows.data_ptr(), rows
    return both
