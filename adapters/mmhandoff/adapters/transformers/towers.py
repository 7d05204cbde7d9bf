"""Runs each design of vision tower on a batch of pieces, and puts their rows in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mmhandoff.adapters.interface import Piece
from mmhandoff.adapters.models.arrays import also_on_device, to_torch
from mmhandoff.adapters.models.bus import copy_rows
from mmhandoff.core.errors import InternalError
from mmhandoff.core.tensor import Array

Levels = Sequence[torch.Tensor]  # each `[rows, hidden]`: the main output, and then any deepstack


def _run_patches(model: Any, pieces: Sequence[Piece]) -> Levels:
    """Qwen's tower attends within a frame group only, so pieces of any sizes go end to end."""
    visual = model.model.visual
    grids = [[piece.grid.t, piece.grid.h, piece.grid.w] for piece in pieces]
    output = visual(_joined(pieces, visual), grid_thw=torch.tensor(grids, device=visual.device))
    return [output.pooler_output, *output.get("deepstack_features", ())]


def _run_tiles(model: Any, pieces: Sequence[Piece]) -> Levels:
    levels: Levels = model.model.get_image_features(_joined(pieces, model)[None]).pooler_output
    return levels


TOWERS: dict[str, Callable[[Any, Sequence[Piece]], Levels]] = {
    "patches": _run_patches,
    "tiles": _run_tiles,
}


def _joined(pieces: Sequence[Piece], module: Any) -> torch.Tensor:
    pixels: list[torch.Tensor] = [piece.pixels.to(module.device, module.dtype) for piece in pieces]
    return torch.cat(pixels) if len(pixels) > 1 else pixels[0]


def write_rows(levels: Levels, counts: Sequence[int], into: Sequence[Array]) -> Sequence[Array]:
    """`counts` are the rows that each piece's grid calls for."""
    targets = [to_torch(array) for array in into]
    _check_fit(levels, counts, targets)
    if levels[0].is_cuda:
        # CUDA IPC copies whole rows from the device, and one copy to the host beats several.
        joined = torch.cat(list(levels), dim=1) if len(levels) > 1 else levels[0]
        blocks = joined.split_with_sizes(counts)
        for target, block in zip(targets, blocks, strict=True):
            copy_rows(target, block)
        return list(map(also_on_device, into, blocks))
    column = 0
    for level in levels:
        for target, block in zip(targets, level.split_with_sizes(counts), strict=True):
            target[:, column : column + level.shape[1]] = block
        column += level.shape[1]
    return into


def _check_fit(levels: Levels, counts: Sequence[int], targets: Sequence[torch.Tensor]) -> None:
    """Refuse any mismatch, which the copy would hide by broadcasting or casting."""
    width, places = sum(level.shape[-1] for level in levels), [len(each) for each in targets]
    for level in levels:
        if len(level) != sum(counts) or places != list(counts):
            message = (
                f"the vision tower gave {len(level)} rows for {counts}, with room for {places}"
            )
            raise InternalError("rows.count_mismatch", message)
        for target in targets:
            if level.dtype != target.dtype:
                message = f"the vision tower gave {level.dtype} where {target.dtype} is due"
                raise InternalError("rows.dtype_mismatch", message)
            if level.ndim != 2 or target.shape[1:] != (width,):
                shapes = [list(each.shape) for each in levels]
                message = f"the vision tower gave {shapes} where {list(target.shape)} is due"
                raise InternalError("rows.width_mismatch", message)
