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
    Version,
)

TEXT, TIME, START, END, IMAGE, VIDEO, AUDIO = 9, 8, 3, 4, 0, 1, 2
EVERY_MODALITY = ("image", "video", "audio")
HIDDEN, LEVELS = 2, 2


def model(scheme="mrope", framed=True, video_pad=VIDEO, **more):
    """`framed` is True for timestamps, False for one run, or a frame label."""
    if framed:
        more |= {"group_start_ids": (START,), "group_end_ids": (END,)}
    if framed and framed is not True:
        more["frame_label"] = framed
    if "audio" in more.get("modalities", ()):
        more["audio_pad_id"] = AUDIO
    return ModelIdentity(
        family="test",
        vision_digest="v",
        tokenizer_digest="t",
        processor_digest="p",
        position_scheme=scheme,
        hidden_size=HIDDEN,
        deepstack_levels=LEVELS,
        dtype="float32",
        format=PromptFormat(16, IMAGE, video_pad, 2, framed is True, **more),
    )


@dataclass
class Picture:
    height: int = 2  # in cells
    width: int = 2
    tiles: int = 1
    gridless: bool = False


@dataclass
class Movie:
    steps: int = 2
    height: int = 2
    width: int = 2
    kept: list | None = None  # one flag per cell
    stride: int = 1  # on the time axis, where the model has one
    gridless: bool = False


@dataclass
class Sound:
    rows: int = 4


class Writer:
    def __init__(self, identity):
        self.model, self.next = identity, 0
        self.ids, self.positions, self.owners, self.items = [], [], [], []
        self.features = set()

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
        grid = Grid(picture.tiles, 2 * picture.height, 2 * picture.width)
        self.finish("image", grid, picture.gridless)

    def sound(self, sound):
        self.text(START)
        self.block(AUDIO, [0], 1, sound.rows, iter(lambda: True, None))
        self.text(END)
        self.features.add("audio")
        self.finish("audio", Grid(1, 2, 2 * sound.rows), gridless=True)

    def movie(self, movie):
        cells, pad = movie.height * movie.width, self.model.format.video_pad_id
        flags = movie.kept or [True] * cells * movie.steps
        kept, label = iter(flags), self.model.format.frame_label
        framed = self.model.format.timestamps_in_prompt or label
        if label:
            self.features.add("frame_labels")
        if movie.kept and self.model.position_scheme == "plain":
            self.features.add("plain_pruning")
        stride = 0 if framed or self.model.position_scheme == "plain" else movie.stride
        groups, markers = [], []
        for step in range(movie.steps):
            rows = Span(sum(flags[: step * cells]), sum(flags[step * cells : (step + 1) * cells]))
            tokens = None
            if framed:
                if label != "after":
                    tokens = self.label(0 if label == "none" else 2)
                markers.append(len(self.ids))
                self.text(START)
                self.block(pad, [0], movie.height, movie.width, kept)
                markers.append(len(self.ids))
                self.text(END)
                if label == "after":
                    tokens = self.label(2)
            groups.append(FrameGroup(0.5 + step, rows, tokens, step * stride))
        if not framed:
            self.text(START)
            self.block(pad, [g.time_offset for g in groups], movie.height, movie.width, kept)
            self.text(END)
        bits = sum(flag << index for index, flag in enumerate(flags))
        self.finish(
            "video",
            Grid(movie.steps, 2 * movie.height, 2 * movie.width),
            movie.gridless,
            groups=groups,
            special_token_offsets=markers,
            retention_mask=movie.kept and bits.to_bytes((len(flags) + 7) // 8, "little"),
        )

    def label(self, length):
        self.text(*[TIME] * length)
        return Span(len(self.ids) - length, length)

    def finish(self, modality, grid, gridless=False, **fields):
        if gridless:
            fields["gridless_rows"], grid = grid.t * grid.h * grid.w // 4, Grid(0, 0, 0)
            self.features.add("gridless")
        if modality in self.model.format.uncuttable:
            self.features.add("uncuttable_runs")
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
    """A part is a number of text tokens, a `Picture`, a `Movie` or a `Sound`."""
    writer = Writer(identity or model())
    for part in parts:
        if isinstance(part, int):
            writer.text(*[TEXT] * part)
        else:
            {Picture: writer.picture, Movie: writer.movie, Sound: writer.sound}[type(part)](part)
    version = Version(required_features=sorted(writer.features))
    handoff = Handoff(model=writer.model, token_ids=writer.ids, items=writer.items, version=version)
    if writer.model.position_scheme == "plain":
        return handoff
    positions = TensorHandle.inline(np.array(writer.positions, np.int32).reshape(-1, 3).T)
    return replace(handoff, mrope=Mrope(positions, writer.next - len(writer.ids)))


def legal_cuts(handoff):
    """The indices that do not lie between two pads that see each other."""
    sees = [False] * (len(handoff.token_ids) + 1)  # the last also stands before the first
    for item in handoff.items:
        for run in item.runs:
            for index in range(run.offset, run.offset + run.length):
                sees[index] = item.modality in handoff.model.format.uncuttable
    return [index for index in range(len(sees)) if not (sees[index - 1] and sees[index])]


def without_markers(*parts, identity):
    """Pictures and sounds whose pads touch, under plain positions."""
    handoff, items, offset = write(*parts, identity=identity), [], 0
    for item in handoff.items:
        items.append(replace(item, runs=(Span(offset, item.num_pads),)))
        offset += item.num_pads
    pads = [token for token in handoff.token_ids if token not in (START, END)]
    return replace(handoff, token_ids=[*pads, TEXT], items=items)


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
