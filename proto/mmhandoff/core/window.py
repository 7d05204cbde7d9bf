"""The model's inputs for one range of a prompt."""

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
    """Where some rows of one item go in a window: `embeddings[tokens] = rows_of_item[rows]`.

    `item` indexes `Handoff.items`, and `tokens` counts from the window's start.
    """

    item: int
    rows: slice
    tokens: slice


@dataclass(frozen=True, eq=False)
class Window:
    """Prompt tokens [start, stop), then any padding: `size` entries in all.

    It comes from `CheckedHandoff.window`. Writing to its arrays changes no other window.

    Attributes:
        token_ids: `[size]`.
        positions: `[3, size]` under mRoPE, and otherwise `[size]`.
        media_mask: `[size]`, true where a row replaces the token's embedding.
        placements: Which rows go where. Use them in place of `gather` for tensors on a device.
    """

    start: int
    stop: int
    token_ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    media_mask: NDArray[np.bool_]
    placements: tuple[Placement, ...]
    _handoff: Handoff = field(repr=False)

    def gather(self, rows: Sequence[Array]) -> Array:
        """The window's rows as `[1 + deepstack_levels, size, hidden_size]`, with zeros at text.

        `rows[i]` is the whole numpy array of item i. Only the rows in this window are read.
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
                # Not `dtype.name`, which hides the byte order.
                given = TensorHandle(str(rows[index].dtype), rows[index].shape)
                for broken in row_shape(given, num_rows, model, f"rows[{index}]"):
                    raise InvalidHandoffError(broken.rule, broken.message, broken.field)
            placed = rows[index][source].view(bits).reshape(-1, levels, hidden_size)
            step.view(bits)[:, target] = placed.swapaxes(0, 1)
        return step
