"""From a tokenised prompt to a handoff's items and positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mmhandoff.adapters.interface import Expansion
from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.adapters.models.prompt import Prompt
from mmhandoff.adapters.models.prompt_format import label_length
from mmhandoff.core import shapes
from mmhandoff.core.errors import InternalError
from mmhandoff.core.handoff import FrameGroup, Handoff, Item, Mrope, Span
from mmhandoff.core.positions import packed, with_implied_positions
from mmhandoff.core.tensor import TensorHandle

Indices = NDArray[np.int64]

_TOKEN_TYPES = {"image": 1, "video": 2}
_MAX_LABEL_TOKENS = 64


def describe(
    checkpoint: Checkpoint, model: Any, prompt: Prompt, expansions: Sequence[Expansion]
) -> Handoff:
    """The unpruned handoff, without keys or rows. `model` is asked only for its positions."""
    identity, ids = checkpoint.identity, prompt.token_ids
    mrope = None
    if identity.position_scheme == "mrope":
        mrope = _mrope(model, ids, expansions, _pads(checkpoint, prompt, expansions))
    items = items_of(checkpoint, prompt, expansions)
    handoff = Handoff(model=identity, token_ids=tuple(ids.tolist()), items=items, mrope=mrope)
    handoff = shapes.with_features(handoff)
    # The model's own code can place only evenly spaced frames.
    return with_implied_positions(handoff) if any(e.time_offsets for e in expansions) else handoff


def items_of(
    checkpoint: Checkpoint, prompt: Prompt, expansions: Sequence[Expansion]
) -> tuple[Item, ...]:
    identity, pads = checkpoint.identity, _pads(checkpoint, prompt, expansions)
    return tuple(
        Item(
            modality=expansion.modality,
            content_key=b"",
            grid=expansion.grid if checkpoint.has_grids else shapes.NO_GRID,
            gridless_rows=0 if checkpoint.has_grids else len(own_pads),
            runs=_runs(own_pads),
            rows=TensorHandle(identity.dtype, (len(own_pads), identity.row_width)),
            special_token_offsets=tuple(np.setdiff1d(controls, own_pads).tolist()),
            groups=_groups(checkpoint, expansion, prompt.token_ids, own_pads),
            seconds_per_step=expansion.seconds_per_step,
        )
        for expansion, controls, own_pads in zip(expansions, prompt.controls, pads, strict=True)
    )


def _pads(checkpoint: Checkpoint, prompt: Prompt, expansions: Sequence[Expansion]) -> list[Indices]:
    pad_ids = checkpoint.identity.format.pad_ids
    return [
        controls[prompt.token_ids[controls] == pad_ids[expansion.modality]]
        for expansion, controls in zip(expansions, prompt.controls, strict=True)
    ]


@torch.inference_mode()  # its many small steps are quicker untracked
def _mrope(
    model: Any, ids: Indices, expansions: Sequence[Expansion], pads: Sequence[Indices]
) -> Mrope:
    """The model's own positions. The rules derive them again, so each checks the other."""
    token_types = np.zeros_like(ids)
    for expansion, own_pads in zip(expansions, pads, strict=True):
        token_types[own_pads] = _TOKEN_TYPES[expansion.modality]
    inputs = {}
    for modality in _TOKEN_TYPES:
        if grids := [each.grid for each in expansions if each.modality == modality]:
            inputs[f"{modality}_grid_thw"] = torch.tensor([[g.t, g.h, g.w] for g in grids])
    steps = [each.seconds_per_step for each in expansions if each.modality == "video"]
    if any(steps):
        inputs["second_per_grid_ts"] = torch.tensor([step or 1.0 for step in steps])
    positions, delta = model.model.get_rope_index(
        torch.from_numpy(ids)[None], mm_token_type_ids=torch.from_numpy(token_types)[None], **inputs
    )
    return packed(positions[:, 0].numpy(), int(delta))


def _runs(pads: Indices) -> tuple[Span, ...]:
    stretches = np.split(pads, np.flatnonzero(np.diff(pads) != 1) + 1)
    return tuple(Span(int(stretch[0]), len(stretch)) for stretch in stretches)


def _groups(
    checkpoint: Checkpoint, expansion: Expansion, ids: Indices, pads: Indices
) -> tuple[FrameGroup, ...]:
    prompt_format = checkpoint.identity.format
    cells = expansion.grid.cells_per_step(prompt_format.spatial_merge_size)
    groups, time_offsets = [], _time_offsets(checkpoint, expansion)
    for step, seconds in enumerate(expansion.timestamps):
        label = _label(checkpoint, ids, Span(int(pads[step * cells]), cells), seconds)
        groups.append(FrameGroup(seconds, Span(step * cells, cells), label, time_offsets[step]))
    return tuple(groups)


def _time_offsets(checkpoint: Checkpoint, expansion: Expansion) -> Sequence[int]:
    """Each group's time position, from its time. The model's positions are checked by these."""
    steps = range(len(expansion.timestamps))
    if checkpoint.family.frames or checkpoint.identity.position_scheme == "plain":
        return [0] * len(steps)
    if expansion.seconds_per_step is None:
        return expansion.time_offsets or steps
    # In float32, as the model works, since rounding decides which whole number each is cut down to.
    rate = np.float32(checkpoint.config.vision_config.tokens_per_second)
    interval = rate * np.float32(expansion.seconds_per_step)
    return [int(np.float32(step) * interval) for step in steps]


def _label(checkpoint: Checkpoint, ids: Indices, pads: Span, seconds: float) -> Span | None:
    """The tokens of a frame group's label, which must be where its family says."""
    family, prompt_format = checkpoint.family, checkpoint.identity.format
    if (frames := family.frames) is None:
        return None
    start = pads.offset - len(prompt_format.group_start_ids)
    stop = pads.stop + len(prompt_format.group_end_ids)
    if not frames.label:
        return Span(start, 0)

    def span(length: int) -> Span:
        return Span(stop, length) if frames.label_follows else Span(start - length, length)

    def spelt(length: int) -> str:
        own = ids[max(0, span(length).offset) : span(length).stop].tolist()
        return str(checkpoint.tokenizer.backend_tokenizer.decode(own, skip_special_tokens=False))

    text = family.spell_time(seconds) if family.spell_time else ""
    if length := label_length(frames, spelt, _MAX_LABEL_TOKENS, text):
        return span(length)
    message = f"the processor did not write {text or frames.label!r} beside the pads at {pads}"
    raise InternalError("timestamps.tokens_missing", message)
