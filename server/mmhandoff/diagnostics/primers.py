"""Valid handoffs that begin as another does, and part from it at a chosen token.

A caller cannot tell a prefix cache where to stop. But after a primer has been answered, that is
where the hit for the real handoff ends. A primer's own answer means nothing.
"""

from __future__ import annotations

from dataclasses import replace

from mmhandoff.core import FrameGroup, Grid, Handoff, Item, Span, TensorHandle
from mmhandoff.core.positions import with_implied_positions


def before_the_media(handoff: Handoff) -> Handoff:
    """Text alone, which includes the first item's start marker."""
    return _made(handoff, list(handoff.token_ids[: handoff.items[0].runs[0].offset]))


def with_another_token(handoff: Handoff, index: int) -> Handoff:
    """`index` is that of a text or timestamp token. The rules do not read what those spell."""
    ids = list(handoff.token_ids)
    ids[index] = next(token for token in reversed(ids) if token != ids[index])
    return replace(handoff, token_ids=tuple(ids))


def inside_a_run(handoff: Handoff) -> Handoff:
    """The first item's own rows, laid out so that only the start of its first run agrees."""
    item, prompt_format = handoff.items[0], handoff.model.format
    merge, start = prompt_format.spatial_merge_size, item.runs[0].offset
    height, width = item.grid.h // merge, item.grid.w // merge
    ids, pad = list(handoff.token_ids[:start]), handoff.token_ids[start]
    item = replace(item, special_token_offsets=())

    if item.groups and (stamp := item.groups[0].timestamp_tokens):
        # Each frame group is cut across, into the fewest equal parts.
        parts = next((n for n in range(2, height + 1) if height % n == 0), 1)
        size, opening = height // parts * width, ids[stamp.offset :]
        del ids[stamp.offset :]
        groups, runs = [], []
        for number in range(item.grid.t * parts):
            groups.append(FrameGroup(0.0, Span(number * size, size), Span(len(ids), stamp.length)))
            runs.append(Span(len(ids) + len(opening), size))
            ids += [*opening, *[pad] * size, *prompt_format.group_end_ids]
        grid = Grid(len(groups), item.grid.h // parts, item.grid.w)
        return _made(handoff, ids, replace(item, grid=grid, runs=tuple(runs), groups=tuple(groups)))

    if handoff.mrope or item.groups:
        # The item must stay one run, so its cells become one row, and their positions part ways.
        item = replace(item, grid=Grid(item.grid.t, merge, height * width * merge))
        return _made(handoff, ids + [pad] * item.num_pads, item)

    first = max(item.runs[0].length // 2, 1)
    rest = item.num_pads - first
    ids += [*[pad] * first, handoff.token_ids[-1], *[pad] * rest]
    return _made(
        handoff, ids, replace(item, runs=(Span(start, first), Span(len(ids) - rest, rest)))
    )


def with_other_rows(handoff: Handoff) -> Handoff:
    """The rows of the last item, which are inline, in reverse."""
    *others, last = handoff.items
    rows = TensorHandle.inline(last.rows.array()[::-1])
    return replace(handoff, items=(*others, replace(last, rows=rows)))


def _made(like: Handoff, ids: list[int], *items: Item) -> Handoff:
    return with_implied_positions(replace(like, token_ids=(*ids, like.token_ids[-1]), items=items))
