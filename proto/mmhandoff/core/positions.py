"""The mRoPE scheme: the positions that a layout implies.

Text counts up by one on all three axes. A block of media that begins at position `base` gives the
cell at (step, row, column) the position base + (time offset of the step, row, column), and what
follows begins one past the block's highest position. Pruning removes cells and moves nothing.

A block is an image, a whole video, or one frame group where each has a run of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core import shapes
from mmhandoff.core.handoff import Handoff, Item, Mrope
from mmhandoff.core.model import PromptFormat
from mmhandoff.core.tensor import TensorHandle


class _Block(NamedTuple):
    offset: int  # the prompt index of its first pad, or of where that would be
    cells: NDArray[np.int64]  # [3, pads], relative to the base
    extent: int  # the positions that it uses up


def implied_positions(
    prompt_format: PromptFormat, items: Sequence[Item], num_tokens: int
) -> tuple[NDArray[np.int64], int]:
    """Positions `[3, num_tokens]` and the delta, for items that keep every other rule."""
    positions = np.empty((3, num_tokens), np.int64)
    cursor = base = 0
    for item in items:
        for offset, cells, extent in _blocks(prompt_format, item):
            positions[:, cursor:offset] = np.arange(base, base + offset - cursor)
            base += offset - cursor
            cursor = offset + cells.shape[1]
            positions[:, offset:cursor] = base + cells
            base += extent
    positions[:, cursor:] = np.arange(base, base + num_tokens - cursor)
    return positions, base - cursor


def with_implied_positions(handoff: Handoff) -> Handoff:
    """The handoff with its positions filled in. Only for a sender: a receiver never repairs one."""
    if handoff.model.position_scheme == "plain":
        return handoff
    implied = implied_positions(handoff.model.format, handoff.items, len(handoff.token_ids))
    return replace(handoff, mrope=packed(*implied))


def packed(positions: NDArray[np.int64], delta: int) -> Mrope:
    """Positions as they travel: inline, and as int32 where they fit."""
    dtype = np.int32 if positions.max() < 2**31 else np.int64
    return Mrope(TensorHandle.inline(positions.astype(dtype)), delta)


def _blocks(prompt_format: PromptFormat, item: Item) -> Iterator[_Block]:
    height = item.grid.h // prompt_format.spatial_merge_size
    width = item.grid.w // prompt_format.spatial_merge_size
    time_offsets = np.array([group.time_offset for group in item.groups] or [0])
    step, cell = np.divmod(item.kept_cells(), height * width)
    cells = np.stack([time_offsets[step], *np.divmod(cell, width)])
    extent = max(int(time_offsets.max()) + 1, height, width)
    if not (item.groups and shapes.label_side(prompt_format)):
        yield _Block(item.runs[0].offset, cells, extent)
    for group in item.groups:
        if frame := shapes.frame_of(group, prompt_format):
            yield _Block(frame.pads_start, cells[:, group.rows.offset : group.rows.stop], extent)
