"""Primers: valid handoffs that match a real handoff up to a chosen token, and then differ.

A caller cannot tell a prefix cache where to stop. But once a primer has been answered, the hit for
the real handoff ends at that token. A primer's own answer means nothing.
"""

from __future__ import annotations

from dataclasses import replace

from mmhandoff.adapters.models.placement import extent
from mmhandoff.core import FrameGroup, Grid, Handoff, Item, PromptFormat, Span, TensorHandle, shapes
from mmhandoff.core.positions import with_implied_positions


def before_the_media(handoff: Handoff) -> Handoff:
    """Text alone, which includes the first item's start marker."""
    return _made(handoff, list(handoff.token_ids[: handoff.items[0].runs[0].offset]))


def with_another_token(handoff: Handoff, index: int) -> Handoff:
    """`index` is that of a text or label token. The rules do not read what those spell."""
    ids = list(handoff.token_ids)
    ids[index] = next(token for token in reversed(ids) if token != ids[index])
    return replace(handoff, token_ids=tuple(ids))


def before_the_last_frame(handoff: Handoff, number: int) -> Handoff:
    """Differs at the label between item `number`'s last two frame groups, or adds a token there."""
    item = handoff.items[number]
    label = item.groups[-2 if handoff.model.format.frame_label == "after" else -1].timestamp_tokens
    if label and label.length:
        return with_another_token(handoff, label.stop - 1)
    at = item.runs[-1].offset - len(handoff.model.format.group_start_ids)
    ids = list(handoff.token_ids[: extent(item, handoff.model.format).stop])
    ids.insert(at, handoff.token_ids[-1])
    moved = replace(
        item,
        runs=(*item.runs[:-1], replace(item.runs[-1], offset=item.runs[-1].offset + 1)),
        groups=(*item.groups[:-1], replace(item.groups[-1], timestamp_tokens=Span(at + 1, 0))),
        special_token_offsets=(),
    )
    return _made(handoff, ids, *handoff.items[:number], moved)


def can_part_inside_a_run(handoff: Handoff) -> bool:
    """False if the first item must be one run, and its rows can have only one set of positions."""
    item = handoff.items[0]
    is_framed = item.groups and shapes.label_side(handoff.model.format)
    return bool(is_framed or handoff.mrope or item.modality == "image")


def inside_a_run(handoff: Handoff) -> Handoff:
    """The first item's own rows, laid out so that only the start of its first run agrees."""
    item, prompt_format = handoff.items[0], handoff.model.format
    merge, start = prompt_format.spatial_merge_size, item.runs[0].offset
    ids, pad = list(handoff.token_ids[:start]), handoff.token_ids[start]
    item = replace(item, special_token_offsets=())

    if item.groups and (frame := shapes.frame_of(item.groups[0], prompt_format)):
        return _in_shorter_frames(handoff, item, frame)

    if handoff.mrope:
        # The item must stay one run, so its cells become one row, and their positions part ways.
        cells = item.grid.cells_per_step(merge)
        item = replace(item, grid=Grid(item.grid.t, merge, cells * merge))
        return _made(handoff, ids + [pad] * item.num_pads, item)

    first = max(item.runs[0].length // 2, 1)
    rest = item.num_pads - first
    ids += [*[pad] * first, handoff.token_ids[-1], *[pad] * rest]
    return _made(
        handoff, ids, replace(item, runs=(Span(start, first), Span(len(ids) - rest, rest)))
    )


def _in_shorter_frames(handoff: Handoff, item: Item, frame: shapes.Frame) -> Handoff:
    """Each frame group is cut across, into the fewest equal parts."""
    prompt_format, real = handoff.model.format, handoff.token_ids
    height = item.grid.h // prompt_format.spatial_merge_size or frame.pads.length
    parts = next((n for n in range(2, height + 1) if height % n == 0), 1)
    size = frame.pads.length // parts
    opening, closing = (
        real[frame.whole.offset : frame.pads.offset],
        real[frame.pads.stop : frame.whole.stop],
    )
    ids, groups, runs = list(real[: frame.whole.offset]), [], []
    for number in range(len(item.groups) * parts):
        runs.append(Span(len(ids) + len(opening), size))
        ids += [*opening, *[real[frame.pads.offset]] * size, *closing]
        label = _label(runs[-1], len(opening), len(closing), prompt_format)
        groups.append(FrameGroup(0.0, Span(number * size, size), label))
    if not item.gridless_rows:
        item = replace(item, grid=Grid(len(groups), item.grid.h // parts, item.grid.w))
    return _made(handoff, ids, replace(item, runs=tuple(runs), groups=tuple(groups)))


def _label(run: Span, num_before: int, num_after: int, prompt_format: PromptFormat) -> Span:
    """The label among the tokens before and after a run: those that are not markers."""
    if prompt_format.frame_label == "after":
        markers = len(prompt_format.group_end_ids)
        return Span(run.stop + markers, num_after - markers)
    return Span(run.offset - num_before, num_before - len(prompt_format.group_start_ids))


def ending_with_the_media(handoff: Handoff) -> Handoff:
    """The last token always runs, so a hit on all of this ends at the last pad or marker."""
    stop = extent(handoff.items[-1], handoff.model.format).stop
    *others, last = handoff.items
    offsets = tuple(at for at in last.special_token_offsets if at < stop)
    items = *others, replace(last, special_token_offsets=offsets)
    return with_implied_positions(replace(handoff, token_ids=handoff.token_ids[:stop], items=items))


def with_other_rows(handoff: Handoff) -> Handoff:
    """The rows of the last item, which are inline, in reverse."""
    *others, last = handoff.items
    rows = TensorHandle.inline(last.rows.array()[::-1])
    return replace(handoff, items=(*others, replace(last, rows=rows)))


def _made(like: Handoff, ids: list[int], *items: Item) -> Handoff:
    """`like` with other items and ids. Its last token stays, so that the prompt ends in text."""
    return with_implied_positions(replace(like, token_ids=(*ids, like.token_ids[-1]), items=items))
