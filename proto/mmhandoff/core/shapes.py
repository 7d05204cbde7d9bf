"""What a model's format makes of an item: its cells, its frame groups, and the features it uses."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mmhandoff.core.handoff import FrameGroup, Grid, Handoff, Item, Span
from mmhandoff.core.model import PromptFormat

NO_GRID = Grid(0, 0, 0)

# What a handoff can hold that a receiver of release 0.1.0 would misread.
AUDIO, GRIDLESS, FRAME_LABELS = "audio", "gridless", "frame_labels"
PLAIN_PRUNING, UNCUTTABLE_RUNS = "plain_pruning", "uncuttable_runs"
FEATURES = (AUDIO, GRIDLESS, FRAME_LABELS, PLAIN_PRUNING, UNCUTTABLE_RUNS)


class Frame(NamedTuple):
    """Where a frame group lies in the prompt."""

    whole: Span  # its label, markers and pads
    pads: Span


def num_cells(item: Item, prompt_format: PromptFormat) -> int:
    """Its rows before pruning."""
    merge = prompt_format.spatial_merge_size
    return item.gridless_rows or item.grid.t * item.grid.cells_per_step(merge)


def size_of(item: Item) -> str:
    return f"{item.gridless_rows} gridless rows" if item.gridless_rows else f"grid {item.grid}"


def label_side(prompt_format: PromptFormat) -> str:
    """One of `model.FRAME_LABELS` where each frame group has a run of its own, or else empty."""
    return "before" if prompt_format.timestamps_in_prompt else prompt_format.frame_label


def frame_of(group: FrameGroup, prompt_format: PromptFormat) -> Frame | None:
    """None where a video is a single run. It goes by the label, since pruning can leave no pad."""
    if (label := group.timestamp_tokens) is None:
        return None
    num_opening = len(prompt_format.group_start_ids)
    marked = num_opening + group.rows.length + len(prompt_format.group_end_ids)
    opening = label.offset - marked if prompt_format.frame_label == "after" else label.stop
    return Frame(
        Span(min(opening, label.offset), marked + label.length),
        Span(opening + num_opening, group.rows.length),
    )


def features_used(handoff: Handoff) -> tuple[str, ...]:
    model, items = handoff.model, handoff.items
    held = {item.modality for item in items} & model.format.pad_ids.keys()
    is_pruned = any(item.retention_mask is not None for item in items)
    used = {
        AUDIO: "audio" in held,
        GRIDLESS: any(item.gridless_rows for item in items),
        FRAME_LABELS: "video" in held and model.format.frame_label,
        PLAIN_PRUNING: is_pruned and model.position_scheme == "plain",
        UNCUTTABLE_RUNS: held.intersection(model.format.uncuttable),
    }
    return tuple(name for name in FEATURES if used[name])


def with_features(handoff: Handoff) -> Handoff:
    """For the author of a layout: it then requires all that it uses."""
    named = handoff.version.required_features
    if not (missing := tuple(name for name in features_used(handoff) if name not in named)):
        return handoff
    return replace(handoff, version=replace(handoff.version, required_features=named + missing))
