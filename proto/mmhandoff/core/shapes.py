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
    """Where a frame group lies in the prompt. Indices are quicker to make than spans."""

    start: int
    pads_start: int
    pads_stop: int
    stop: int

    @property
    def whole(self) -> Span:
        """Its label, markers and pads."""
        return Span(self.start, self.stop - self.start)

    @property
    def pads(self) -> Span:
        return Span(self.pads_start, self.pads_stop - self.pads_start)


def num_cells(item: Item, prompt_format: PromptFormat) -> int:
    """The number of rows that the item has before pruning."""
    merge = prompt_format.spatial_merge_size
    return item.gridless_rows or item.grid.t * item.grid.cells_per_step(merge)


def size_of(item: Item) -> str:
    """The item's size, as words for a message."""
    return f"{item.gridless_rows} gridless rows" if item.gridless_rows else f"grid {item.grid}"


def label_side(prompt_format: PromptFormat) -> str:
    """Where a frame group's label stands, of `FRAME_LABELS`. Empty where a video is one run."""
    return "before" if prompt_format.timestamps_in_prompt else prompt_format.frame_label


def frame_of(group: FrameGroup, prompt_format: PromptFormat) -> Frame | None:
    """Where the group lies in the prompt, or None where a video is a single run.

    It is worked out from the label, since pruning can leave a group with no pad.
    """
    if (label := group.timestamp_tokens) is None:
        return None
    opening, closing = len(prompt_format.group_start_ids), len(prompt_format.group_end_ids)
    if prompt_format.frame_label == "after":
        first = label.offset - closing - group.rows.length
        return Frame(first - opening, first, label.offset - closing, label.stop)
    first = label.offset + label.length + opening
    stop = first + group.rows.length
    return Frame(label.offset, first, stop, stop + closing)


def features_used(handoff: Handoff) -> tuple[str, ...]:
    """The features that a receiver needs in order to read this handoff rightly."""
    model, items = handoff.model, handoff.items
    used = set()
    for item in items:
        if item.modality == "audio" and "audio" in model.format.modalities:
            used.add(AUDIO)
        if item.gridless_rows:
            used.add(GRIDLESS)
        if item.modality == "video" and model.format.frame_label:
            used.add(FRAME_LABELS)
        if item.retention_mask is not None and model.position_scheme == "plain":
            used.add(PLAIN_PRUNING)
        if item.modality in model.format.uncuttable:
            used.add(UNCUTTABLE_RUNS)
    return tuple(name for name in FEATURES if name in used) if used else ()


def with_features(handoff: Handoff) -> Handoff:
    """The handoff, with every feature that it uses listed as required. Only for a sender."""
    named = handoff.version.required_features
    if not (missing := tuple(name for name in features_used(handoff) if name not in named)):
        return handoff
    return replace(handoff, version=replace(handoff.version, required_features=named + missing))
