"""One step's share of a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidHandoffError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.rules.items import row_shape
from mmhandoff.core.tensor import ROW_DTYPES, Array, TensorHandle


class Placement(NamedTuple):
    """`step[tokens] = rows_of_item[rows]`, where `item` indexes `Handoff.items`."""

    item: int
    rows: slice
    tokens: slice


@dataclass(frozen=True, eq=False)
class Window:
    """Prompt tokens [start, stop), then any padding: `size` entries in all.

    The arrays are the caller's own; writing to them changes no other window.
    """

    start: int
    stop: int
    token_ids: NDArray[np.int64]  # [size]
    positions: NDArray[np.int64]  # [3, size] under mRoPE, and otherwise [size]
    media_mask: NDArray[np.bool_]  # [size]; true where a row replaces the token's embedding
    placements: tuple[Placement, ...]
    _handoff: Handoff = field(repr=False)

    def gather(self, rows: Sequence[Array]) -> Array:
        """Lay out rows as `[1 + deepstack_levels, size, hidden_size]`, zero off the media mask.

        `rows[i]` is the whole tensor of item i. Only the rows in this window are read.
        """
        model, items = self._handoff.model, self._handoff.items
        if len(rows) != len(items):
            message = f"rows were given for {len(rows)} items but the handoff has {len(items)}"
            raise InvalidHandoffError("rows.count_mismatch", message, "items")
        levels, hidden_size = 1 + model.deepstack_levels, model.hidden_size
        step = np.zeros((levels, len(self.token_ids), hidden_size), ROW_DTYPES[model.dtype])
        bits = f"u{step.itemsize}"  # numpy copies bfloat16 one element at a time
        for index, source, target in self.placements:
            num_rows = items[index].rows.shape[0]
            if (rows[index].dtype, rows[index].shape) != (step.dtype, (num_rows, model.row_width)):
                given = TensorHandle(rows[index].dtype.name, rows[index].shape)
                for broken in row_shape(given, num_rows, model, f"rows[{index}]"):
                    raise InvalidHandoffError(broken.rule, broken.message, broken.field)
            placed = rows[index][source].view(bits).reshape(-1, levels, hidden_size)
            step.view(bits)[:, target] = placed.swapaxes(0, 1)
        return step
