"""Rules on each item's description and on its rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mmhandoff.core import shapes
from mmhandoff.core.errors import Violation
from mmhandoff.core.handoff import Handoff, Item
from mmhandoff.core.limits import Limits
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.rules import tensors
from mmhandoff.core.tensor import TensorHandle


def description(handoff: Handoff) -> Iterator[Violation]:
    for index, item in enumerate(handoff.items):
        yield from _description(item, handoff, f"items[{index}]")


def _description(item: Item, handoff: Handoff, at: str) -> Iterator[Violation]:
    model = handoff.model
    if item.modality not in model.format.pad_ids:
        known = " or ".join(model.format.pad_ids)
        message = f"{at} has modality {item.modality!r}, which is not {known}"
        yield Violation("item.modality_unsupported", message, f"{at}.modality")
        return
    if not item.content_key:
        yield Violation("item.key_missing", f"{at} has no content key", f"{at}.content_key")
    seconds = item.seconds_per_step
    if seconds is not None and not 0 < seconds < math.inf:
        message = f"{at} has {seconds} seconds per step, which is not positive and finite"
        yield Violation("item.step_invalid", message, f"{at}.seconds_per_step")

    if problem := _grid_problem(item, model):
        message = f"{at} has {shapes.size_of(item)}, but {problem}"
        yield Violation("item.grid_invalid", message, f"{at}.grid")
    elif item.retention_mask is not None:
        yield from _retention(item, item.retention_mask, handoff, f"{at}.retention_mask")


def _grid_problem(item: Item, model: ModelIdentity) -> str | None:
    grid, merge = item.grid, model.format.spatial_merge_size
    if item.gridless_rows:
        if item.gridless_rows < 0 or grid != shapes.NO_GRID:
            return f"they are a positive count in place of a grid, and it has {grid}"
        return None if model.position_scheme == "plain" else "mRoPE positions come from a grid"
    if item.modality == "audio":
        return "audio has gridless rows"
    if min(grid.t, grid.h, grid.w) < 1 or grid.h % merge or grid.w % merge:
        return f"sides are positive multiples of {merge}"
    if item.modality == "image" and model.position_scheme == "mrope" and grid.t != 1:
        return "under mRoPE an image has one step"
    return None


def _retention(item: Item, mask: bytes, handoff: Handoff, field: str) -> Iterator[Violation]:
    cells, scheme = shapes.num_cells(item, handoff.model.format), handoff.model.position_scheme
    may_prune = scheme == "mrope" or shapes.PLAIN_PRUNING in handoff.version.required_features
    if item.modality != "video" or not may_prune:
        yield Violation(
            "retention.unsupported",
            f"only a video can be pruned, under mRoPE or with the feature {shapes.PLAIN_PRUNING!r}"
            f", not this {item.modality} under {scheme} positions",
            field,
        )
    elif len(mask) != (cells + 7) // 8 or mask[-1] >> ((cells - 1) % 8 + 1):
        yield Violation(
            "retention.size_mismatch",
            f"{field} has {len(mask)} bytes, or bits set past its end, but an item with "
            f"{shapes.size_of(item)} has {cells} cells",
            field,
        )


def rows(handoff: Handoff, limits: Limits) -> Iterator[Violation]:
    for index, item in enumerate(handoff.items):
        at = f"items[{index}]"
        if item.retention_mask is None:
            cells = shapes.num_cells(item, handoff.model.format)
            basis = f"{shapes.size_of(item)} {'count as' if item.gridless_rows else 'has'}"
        else:
            cells, basis = int.from_bytes(item.retention_mask, "little").bit_count(), "mask keeps"
        if cells != item.num_pads:
            message = f"{at} has {item.num_pads} pads but its {basis} {cells} cells"
            yield Violation("rows.grid_mismatch", message, f"{at}.grid")

        at += ".rows"
        if faults := list(row_shape(item.rows, item.num_pads, handoff.model, at)):
            yield from faults
        elif broken := limits.violation("tensor_bytes", item.rows.num_bytes, f"bytes of {at}", at):
            yield broken
        else:
            yield from tensors.source(item.rows, at)


def row_shape(
    handle: TensorHandle, num_pads: int, model: ModelIdentity, at: str
) -> Iterator[Violation]:
    if handle.dtype != model.dtype:
        message = f"{at} are {handle.dtype!r} but the model's dtype is {model.dtype!r}"
        yield Violation("rows.dtype_mismatch", message, f"{at}.dtype")
    if len(handle.shape) != 2 or handle.shape[1] != model.row_width:
        yield Violation(
            "rows.width_mismatch",
            f"{at} have shape {list(handle.shape)} but a row is {model.row_width} wide: "
            f"{model.hidden_size} for the main level and each of {model.deepstack_levels} more",
            f"{at}.shape",
        )
    elif handle.shape[0] != num_pads:
        message = f"{at} number {handle.shape[0]} but the item has {num_pads} pads"
        yield Violation("rows.count_mismatch", message, f"{at}.shape")
