"""Rules on a video's frame groups: their rows, their times, and how the prompt frames them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core import shapes
from mmhandoff.core.errors import Violation
from mmhandoff.core.handoff import Handoff, Item, Span
from mmhandoff.core.model import ModelIdentity, PromptFormat


def table(handoff: Handoff) -> Iterator[Violation]:
    """Each video has the right number of frame groups, with the right rows and times."""
    for index, item in enumerate(handoff.items):
        at = f"items[{index}].groups"
        count, is_video = len(item.groups), item.modality == "video"
        if is_video and item.gridless_rows:
            is_right, expected = count and not item.gridless_rows % count, "one or more equal"
        else:
            is_right, expected = count == item.grid.t * is_video, str(item.grid.t * is_video)
        if not is_right:
            message = (
                f"{at} has {count} entries but this {item.modality} with {shapes.size_of(item)} "
                f"has {expected} frame groups"
            )
            yield Violation("groups.count_mismatch", message, at)
        elif item.groups:
            yield from _rows(item, handoff.model.format, at)
            yield from _timestamps(item, at)
            yield from _time_offsets(item, handoff.model, at)


def _rows(item: Item, prompt_format: PromptFormat, at: str) -> Iterator[Violation]:
    cells = shapes.num_cells(item, prompt_format) // len(item.groups)
    kept = [cells] * len(item.groups)
    if item.retention_mask is not None:
        bits = np.unpackbits(np.frombuffer(item.retention_mask, np.uint8), bitorder="little")
        kept = bits[: cells * len(kept)].reshape(-1, cells).sum(axis=1).tolist()
    cursor = 0
    for number, (group, length) in enumerate(zip(item.groups, kept, strict=True)):
        if (group.rows.offset, group.rows.length) != (cursor, length):
            message = (
                f"{at}[{number}] has rows {group.rows} but its cells are {Span(cursor, length)}"
            )
            yield Violation("groups.rows_mismatch", message, f"{at}[{number}].rows")
            return
        cursor += length


def _timestamps(item: Item, at: str) -> Iterator[Violation]:
    previous = 0.0
    for number, group in enumerate(item.groups):
        field, seconds = f"{at}[{number}].timestamp", group.timestamp
        if seconds is None:
            yield Violation("timestamps.missing", f"{at}[{number}] has no timestamp", field)
        elif not math.isfinite(seconds):
            yield Violation("timestamps.not_finite", f"{field} is {seconds}", field)
        elif seconds < previous:
            message = f"{field} is {seconds}, which is before {previous}"
            yield Violation("timestamps.decreasing", message, field)
        else:
            previous = seconds
            continue
        return


def _time_offsets(item: Item, model: ModelIdentity, at: str) -> Iterator[Violation]:
    has_time_axis = model.position_scheme == "mrope" and not shapes.label_side(model.format)
    previous = 0
    for number, group in enumerate(item.groups):
        may_rise = has_time_axis and number > 0
        if group.time_offset < previous or (group.time_offset and not may_rise):
            field = f"{at}[{number}].time_offset"
            expected = f"at least {previous}" if may_rise else "0"
            message = f"{field} is {group.time_offset} but must be {expected}"
            yield Violation("groups.time_offset_invalid", message, field)
            return
        previous = group.time_offset


def in_prompt(handoff: Handoff, ids: NDArray[np.int64]) -> Iterator[Violation]:
    """Each item is written in the prompt as the model's format says."""
    prompt_format, cursor = handoff.model.format, 0
    for index, item in enumerate(handoff.items):
        at = f"items[{index}]"
        framed = bool(item.groups) and shapes.label_side(prompt_format)
        tiled = item.modality == "image" and handoff.model.position_scheme == "plain"
        if item.runs[0].offset < cursor:
            message = f"{at} begins at {item.runs[0].offset}, inside a video that ends at {cursor}"
            yield Violation("runs.unordered", message, f"{at}.runs[0]")
        elif framed:
            yield from _framed_video(item, prompt_format, ids, cursor, at)
        elif any(group.timestamp_tokens for group in item.groups):
            message = f"{at} has timestamp tokens, but this model writes none"
            yield Violation("timestamps.tokens_unexpected", message, f"{at}.groups")
        elif len(item.runs) != 1 and not tiled:
            message = f"{at} has {len(item.runs)} runs but this model writes it as one"
            yield Violation("runs.shape_mismatch", message, f"{at}.runs")
        cursor = item.runs[-1].stop
        if framed and (last := shapes.frame_of(item.groups[-1], prompt_format)):
            cursor = last.stop


def _framed_video(
    item: Item, prompt_format: PromptFormat, ids: NDArray[np.int64], cursor: int, at: str
) -> Iterator[Violation]:
    start_ids, end_ids = prompt_format.group_start_ids, prompt_format.group_end_ids
    not_text = {*start_ids, *end_ids, *prompt_format.pad_ids.values()}
    runs, has_label = iter(item.runs), prompt_format.frame_label != "none"
    needed = "text" if has_label else "an empty span"
    purpose = "label" if prompt_format.frame_label else "timestamp"
    for number, group in enumerate(item.groups):
        field, text = f"{at}.groups[{number}]", group.timestamp_tokens
        frame = shapes.frame_of(group, prompt_format)
        if (
            text is None
            or frame is None
            or not cursor <= frame.start <= text.offset <= text.stop <= len(ids)
            or bool(text.length) != has_label
            or not not_text.isdisjoint(ids[text.offset : text.stop].tolist())
        ):
            yield Violation(
                "timestamps.tokens_missing",
                f"{field} needs {needed} at or after index {cursor} for its {purpose}, but names "
                f"{text or 'none'}; was the prompt rebuilt after encoding?",
                f"{field}.timestamp_tokens",
            )
            return
        _, first, stop, cursor = frame
        for offset, markers in ((first - len(start_ids), start_ids), (stop, end_ids)):
            if (found := ids[offset : offset + len(markers)].tolist()) != list(markers):
                message = f"{field} needs markers {list(markers)} at index {offset}, not {found}"
                yield Violation("markers.missing", message, f"token_ids[{offset}]")
                return
        if first == stop:
            continue
        if (run := next(runs, None)) is None or (run.offset, run.stop) != (first, stop):
            message = f"{field} has its pads at {frame.pads} but the item's next run is {run}"
            yield Violation("runs.shape_mismatch", message, f"{at}.runs")
            return
