"""The rows of an item that was prepared whole, before its tower has run."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.tensor import ROW_DTYPES, Array


class PendingRows(Iterator[Array]):
    """The service calls `write_into` with the item's memory. Iterating gives all rows at once."""

    def __init__(
        self, run: Callable[[Array], Array], num_rows: int, model: ModelIdentity, held_bytes: int
    ) -> None:
        self._runs, self.held_bytes = [run], held_bytes  # popping `run` frees the pixels
        self._shape, self._dtype = (num_rows, model.row_width), ROW_DTYPES[model.dtype]

    def write_into(self, rows: Array) -> Array:
        return self._runs.pop()(rows)

    def __next__(self) -> Array:
        if not self._runs:
            raise StopIteration
        return self.write_into(np.empty(self._shape, self._dtype))
