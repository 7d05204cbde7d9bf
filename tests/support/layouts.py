"""Handoffs written token by token, with plain loops, as a second opinion on the core."""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from mmhandoff.core import (
    FrameGroup,
    Grid,
    Handoff,
    Item,
    ModelIdentity,
    Mrope,
    PromptFormat,
    Span,
    TensorHandle,
)

TEXT, TIME, START, END, IMAGE, VIDEO = 9, 8, 3, 4, 0, 1
HIDDEN, LEVELS = 2, 2


def model(scheme="mrope", framed=True, video_pad=VIDEO):
    markers = {"group_start_ids": (START,), "group_end_ids": (END,)} if framed else {}
    return ModelIdentity(
        family="test",
        vision_digest="v",
        tokenizer_digest="t",
        processor_digest="p",
        position_scheme=scheme,
        hidden_size=HIDDEN,
        deepstack_levels=LEVELS,
        dtype="float32",
        format=PromptFormat(16, IMAGE, video_pad, 2, framed, **markers),
    )


@dataclass
class Picture:
    height: int = 2  # in cells
    width: int = 2
    tiles: int = 1


@dataclass
class Movie:
    steps: int = 2
    height: int = 2
    width: int = 2
    kept: list | None = None  # one flag per cell
    stride: int = 1  # on the time axis, where the model has one


class Writer:
    def __init__(self, identity):
        self.model, self.next = identity, 0
        self.ids, self.positions, self.owners, self.items = [], [], [], []

    def text(self, *ids):
        for token in ids:
            self.ids.append(token)
            self.positions.append((self.next,) * 3)
            self.owners.append(None)
            self.next += 1

    def block(self, pad, times, height, width, kept):
        cells = [
            (t, row, column) for t in times for row in range(height) for column in range(width)
        ]
        for cell in cells:
            if next(kept):
                self.ids.append(pad)
                self.positions.append(tuple(self.next + axis for axis in cell))
                self.owners.append(len(self.items))
        self.next += max(map(max, cells)) + 1

    def picture(self, picture):
        for _ in range(picture.tiles):
            self.text(START)
            self.block(IMAGE, [0], picture.height, picture.width, iter(lambda: True, None))
        self.text(END)
        self.finish("image", Grid(picture.tiles, 2 * picture.height, 2 * picture.width))

    def movie(self, movie):
        cells, pad = movie.height * movie.width, self.model.format.video_pad_id
        flags = movie.kept or [True] * cells * movie.steps
        kept, framed = iter(flags), self.model.format.timestamps_in_prompt
        stride = 0 if framed or self.model.position_scheme == "plain" else movie.stride
        groups, markers = [], []
        for step in range(movie.steps):
            rows = Span(sum(flags[: step * cells]), sum(flags[step * cells : (step + 1) * cells]))
            tokens = Span(len(self.ids), 2) if framed else None
            groups.append(FrameGroup(0.5 + step, rows, tokens, step * stride))
            if framed:
                self.text(TIME, TIME, START)
                self.block(pad, [0], movie.height, movie.width, kept)
                self.text(END)
                markers += [tokens.stop, len(self.ids) - 1]
        if not framed:
            self.text(START)
            self.block(pad, [g.time_offset for g in groups], movie.height, movie.width, kept)
            self.text(END)
        bits = sum(flag << index for index, flag in enumerate(flags))
        self.finish(
            "video",
            Grid(movie.steps, 2 * movie.height, 2 * movie.width),
            groups=groups,
            special_token_offsets=markers,
            retention_mask=movie.kept and bits.to_bytes((len(flags) + 7) // 8, "little"),
        )

    def finish(self, modality, grid, **fields):
        index, runs, offset = len(self.items), [], 0
        for owner, run in groupby(self.owners):
            length = len(list(run))
            runs += [Span(offset, length)] * (owner == index)
            offset += length
        rows = TensorHandle.inline(rows_of(index, self.owners.count(index)))
        key = b"key %d" % index
        self.items.append(
            Item(modality=modality, content_key=key, grid=grid, runs=runs, rows=rows, **fields)
        )


def rows_of(item, count):
    """No two elements of a handoff are equal, and none is zero."""
    values = np.arange(count * HIDDEN * (1 + LEVELS), dtype=np.float32).reshape(count, -1)
    return values + 1 + 100_000 * item


def write(*parts, identity=None):
    """A part is a number of text tokens, a `Picture` or a `Movie`."""
    writer = Writer(identity or model())
    for part in parts:
        if isinstance(part, int):
            writer.text(*[TEXT] * part)
        else:
            (writer.picture if isinstance(part, Picture) else writer.movie)(part)
    handoff = Handoff(model=writer.model, token_ids=writer.ids, items=writer.items)
    if writer.model.position_scheme == "plain":
        return handoff
    positions = TensorHandle.inline(np.array(writer.positions, np.int32).reshape(-1, 3).T)
    return replace(handoff, mrope=Mrope(positions, writer.next - len(writer.ids)))


def inline_rows(handoff):
    return [item.rows.array() for item in handoff.items]


def edit(value, path, new):
    """A copy with one field changed, as in `edit(handoff, "items.0.grid.t", 3)`."""
    if not path:
        return new(value) if callable(new) else new
    head, _, rest = path.partition(".")
    if head.isdigit():
        index = int(head)
        return (*value[:index], edit(value[index], rest, new), *value[index + 1 :])
    return replace(value, **{head: edit(getattr(value, head), rest, new)})


def with_positions(handoff, change):
    positions = handoff.mrope.positions.array().copy()
    changed = change(positions)
    return edit(
        handoff, "mrope.positions", TensorHandle.inline(positions if changed is None else changed)
    )
