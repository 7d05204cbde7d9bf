"""numpy to torch and back, without a copy. Neither library can do it for bfloat16."""

from __future__ import annotations

import numpy as np
import torch

from mmhandoff.core.tensor import ROW_DTYPES, Array
from mmhandoff.transport.cuda_ipc import AlsoOnDevice


def to_torch(rows: Array) -> torch.Tensor:
    dtype: torch.dtype = getattr(torch, rows.dtype.name)
    return torch.from_numpy(rows.view(np.uint8)).view(dtype)


def to_numpy(rows: torch.Tensor) -> Array:
    dtype = ROW_DTYPES[str(rows.dtype).removeprefix("torch.")]
    rows = rows.contiguous()
    array: Array = rows.cpu().view(torch.uint8).numpy().view(dtype)
    return also_on_device(array, rows) if rows.is_cuda else array


def also_on_device(array: Array, rows: torch.Tensor) -> Array:
    """A view of `array` that knows of `rows`, which are the same bytes, contiguous, on a GPU."""
    both = array.view(AlsoOnDevice)
    both.address, both.owner = rows.data_ptr(), rows
    return both
