"""Efficient Video Sampling (EVS): drop the cells that changed least since the group before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.handoff import Handoff, Item, Mrope, Span
from mmhandoff.core.shapes import with_features
from mmhandoff.core.tensor import Array, TensorHandle

Mask = NDArray[np.bool_]


def num_kept(num_rows: int, num_groups: int, rate: float) -> int:
    return max(num_rows // num_groups, int(num_rows * (1 - rate)))


def retention_mask(rows: Array, num_groups: int, rate: float) -> Mask:
    """Which of a video's rows to keep. The first group is kept whole; ties go to the earlier."""
    groups = rows.reshape(num_groups, -1, rows.shape[1])
    cells = groups.shape[1]
    change = np.full((num_groups, cells), np.inf, np.float32)
    previous = _directions(groups[0])
    for index in range(1, num_groups):
        current = _directions(groups[index])
        change[index] = 1 - (current * previous).sum(axis=1)
        previous = current
    mask = np.zeros(len(rows), np.bool_)
    by_change = np.argsort(-change, axis=None, kind="stable")
    mask[by_change[: num_kept(len(rows), num_groups, rate)]] = True
    return mask


def pack(mask: Mask) -> bytes:
    return np.packbits(mask, bitorder="little").tobytes()


def unpack(packed: bytes, num_rows: int, kept: int) -> Mask | None:
    """None unless it keeps that many."""
    mask = np.unpackbits(np.frombuffer(packed, np.uint8), count=num_rows, bitorder="little")
    return mask.astype(np.bool_) if packed and mask.sum() == kept else None


def _directions(rows: Array) -> Array:
    wide = rows.astype(np.float32)
    directions: Array = wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-8)
    return directions


def prune(handoff: Handoff, masks: Sequence[Mask | None]) -> Handoff:
    """Take the dropped pads out of a layout. Under mRoPE, each token left keeps its position."""
    if all(mask is None for mask in masks):
        return handoff
    keep = np.ones(len(handoff.token_ids), np.bool_)
    for item, mask in zip(handoff.items, masks, strict=True):
        if mask is not None:
            keep[np.concatenate([np.arange(run.offset, run.stop) for run in item.runs])] = mask
    new_index = _counts_before(keep)
    if mrope := handoff.mrope:
        positions = TensorHandle.inline(mrope.positions.array()[:, keep])
        mrope = Mrope(positions, (mrope.delta or 0) + len(keep) - new_index[-1])
    pruned = replace(
        handoff,
        token_ids=tuple(np.array(handoff.token_ids)[keep].tolist()),
        items=tuple(
            _prune_item(item, mask, new_index)
            for item, mask in zip(handoff.items, masks, strict=True)
        ),
        mrope=mrope,
    )
    return with_features(pruned)


def _prune_item(item: Item, mask: Mask | None, new_index: list[int]) -> Item:
    new_row = _counts_before(np.ones(item.num_pads, np.bool_) if mask is None else mask)
    runs = (_moved(run, new_index) for run in item.runs)
    groups = (
        replace(
            group,
            rows=_moved(group.rows, new_row),
            timestamp_tokens=group.timestamp_tokens and _moved(group.timestamp_tokens, new_index),
        )
        for group in item.groups
    )
    return replace(
        item,
        runs=tuple(run for run in runs if run.length),
        groups=tuple(groups),
        special_token_offsets=tuple(new_index[offset] for offset in item.special_token_offsets),
        retention_mask=None if mask is None else pack(mask),
        rows=replace(item.rows, shape=(new_row[-1], item.rows.shape[1])),
    )


def _counts_before(kept: Mask) -> list[int]:
    return [0, *np.cumsum(kept).tolist()]


def _moved(span: Span, new_index: list[int]) -> Span:
    return Span(new_index[span.offset], new_index[span.stop] - new_index[span.offset])
