"""The kit's invalid cases: each rule, broken alone, for every kind of model that can break it."""

import math
from dataclasses import replace

import numpy as np

from mmhandoff.core import Grid, Lease, Mrope, Span, TensorHandle
from tests.support.layouts import IMAGE, TEXT, Movie, Picture, edit, rows_of, with_positions, write

# Cases are for good, so they cannot use a name that a later release might define.
NEVER = "never-defined"
NOWHERE = Lease("id", "encoder.invalid:1")
KEPT = [True] * 4 + [False] * 4 + [False, True, True, False]


def cases(model):
    """(rule, variant, handoff), and the receiver's limits where they matter."""
    text = write(2, identity=model)
    image = write(1, Picture(), 1, identity=model)  # x S I I I I E x
    video = write(1, Movie(stride=3), 1, identity=model)
    yield from _header(text)
    yield from of_item(image)
    yield from of_video(video)
    yield from of_limits(text, image, write(Picture(1, 1), Picture(1, 1), identity=model), video)
    if model.format.timestamps_in_prompt:
        yield from _framed(video)  # x t t S V V V V E t t S V V V V E x
    else:
        yield from _one_run(video)  # x S V V V V V V V V E x
    if model.position_scheme == "mrope":
        yield from _mrope(text, image, write(1, Movie(3, kept=KEPT), 1, identity=model))
    else:
        positions = TensorHandle.inline(np.array([[0, 1]] * 3, np.int32))
        yield "mrope.unexpected", "", replace(text, mrope=Mrope(positions, 0))
        yield "retention.unsupported", "video", edit(video, "items.0.retention_mask", b"\xff")


def _header(text):
    yield "version.major_unsupported", "", edit(text, "version.major", 999)
    yield "version.feature_unsupported", "", edit(text, "version.required_features", (NEVER,))
    yield "model.scheme_unsupported", "", edit(text, "model.position_scheme", NEVER)
    yield "model.dtype_unsupported", "", edit(text, "model.dtype", NEVER)
    yield "model.incomplete", "merge-size", edit(text, "model.format.spatial_merge_size", 0)
    for part in ("vision", "tokenizer", "processor"):
        yield "model.mismatch", part, edit(text, f"model.{part}_digest", "another")
    yield "prompt.empty", "", write(identity=text.model)
    yield "prompt.token_out_of_range", "", edit(text, "token_ids.0", 16)
    for variant, value in [("cut-short", b"\xdd\xff\xff\xff\xff"), ("two", b"\1\2"), ("none", b"")]:
        yield "extension.malformed", variant, replace(text, extensions={"x": value})


def of_item(image):
    """For an image, or a sound that is laid out as one."""

    def item(path, new):
        return edit(image, f"items.0.{path}", new)

    def rows(array):
        return item("rows", TensorHandle.inline(array))

    good, pad, modality = rows_of(0, 4), image.token_ids[2], image.items[0].modality
    yield "item.modality_unsupported", "", item("modality", NEVER)
    yield "item.key_missing", "", item("content_key", b"")
    yield "item.grid_invalid", "odd-side", item("grid.h", 5)
    yield "item.grid_invalid", "no-side", item("grid.w", 0)
    yield "item.special_token_invalid", "pad", item("special_token_offsets", (2,))
    yield "item.special_token_invalid", "past-the-end", item("special_token_offsets", (8,))
    yield "retention.unsupported", modality, item("retention_mask", b"\x0f")
    yield "runs.empty", "no-run", item("runs", ())
    yield "runs.empty", "no-length", item("runs", (Span(2, 4), Span(7, 0)))
    yield "runs.out_of_bounds", "", item("runs.0.offset", 5)
    yield "runs.unordered", "touching", item("runs", (Span(2, 2), Span(4, 2)))
    yield "runs.not_pad", "text", edit(image, "token_ids.3", TEXT)
    yield "runs.unowned_pad", "", edit(image, "token_ids.0", pad)
    yield "rows.grid_mismatch", "", item("grid.h", 6)
    yield "rows.count_mismatch", "too-few", rows(rows_of(0, 3))
    yield "rows.count_mismatch", "too-many", rows(rows_of(0, 5))
    yield "rows.width_mismatch", "", rows(np.hstack([good, good[:, :1]]))
    yield "rows.dtype_mismatch", "", rows(good.astype(np.float16))
    yield "rows.not_finite", "", rows(np.where(good == 14, np.inf, good))
    yield "tensor.no_source", "nothing", item("rows.source", None)
    yield "tensor.no_source", "no-address", item("rows.source", Lease("id", ""))
    yield "tensor.size_mismatch", "", item("rows.source.data", lambda data: data[:-1])
    yield "tensor.checksum_mismatch", "", item("rows.source.data", lambda data: data[::-1])


def of_video(video):
    def groups(path, new):
        return edit(video, f"items.0.groups{path}", new)

    yield "item.step_invalid", "", edit(video, "items.0.seconds_per_step", 0.0)
    yield "runs.not_pad", "other-pad", edit(video, "token_ids.5", IMAGE)
    yield "groups.count_mismatch", "video", groups("", lambda both: both[:1])
    yield "groups.rows_mismatch", "offset", groups(".1.rows.offset", 3)
    yield "groups.time_offset_invalid", "first", groups(".0.time_offset", 1)
    yield "timestamps.missing", "", groups(".0.timestamp", None)
    yield "timestamps.not_finite", "", groups(".1.timestamp", math.nan)
    yield "timestamps.decreasing", "", groups(".1.timestamp", 0.25)
    picture = write(Picture(), identity=video.model)
    with_group = edit(picture, "items.0.groups", video.items[0].groups[:1])
    yield "groups.count_mismatch", "image", with_group


def _framed(video):
    def stamp(span):
        return edit(video, "items.0.groups.1.timestamp_tokens", span)

    yield "model.incomplete", "markers", edit(video, "model.format.group_end_ids", ())
    yield "runs.unordered", "reversed", edit(video, "items.0.runs", lambda runs: runs[::-1])
    yield "groups.time_offset_invalid", "unused", edit(video, "items.0.groups.1.time_offset", 1)
    yield "timestamps.tokens_missing", "absent", stamp(None)
    yield "timestamps.tokens_missing", "marker", stamp(Span(8, 3))
    yield "markers.missing", "start", edit(video, "token_ids.11", TEXT)
    yield "markers.missing", "end", edit(video, "token_ids.8", TEXT)


def _one_run(video):
    stamped = edit(video, "items.0.groups.0.timestamp_tokens", Span(0, 1))
    yield "timestamps.tokens_unexpected", "", stamped
    split = edit(video, "token_ids", lambda ids: (*ids[:4], TEXT, *ids[4:]))
    split = edit(split, "items.0.runs", (Span(2, 2), Span(5, 6)))
    if video.mrope:
        split = with_positions(split, lambda positions: np.insert(positions, 4, 0, axis=1))
    yield "runs.shape_mismatch", "", split


def _mrope(text, image, pruned):
    def mask(bits):
        return edit(pruned, "items.0.retention_mask", bits)

    def positions(change):
        return with_positions(image, change)

    yield "mrope.missing", "", replace(text, mrope=None)
    yield "mrope.rank_mismatch", "", positions(lambda sent: sent[:, None])
    yield "mrope.length_mismatch", "too-short", positions(lambda sent: sent[:, :-1])
    yield "mrope.length_mismatch", "too-long", edit(image, "token_ids", lambda ids: ids[:-1])
    yield "mrope.dtype_unsupported", "", positions(lambda sent: sent.astype("f4"))
    yield "mrope.not_inline", "", edit(text, "mrope.positions.source", NOWHERE)
    yield "mrope.delta_missing", "", edit(image, "mrope.delta", None)
    yield "mrope.delta_mismatch", "", edit(image, "mrope.delta", 0)
    yield "mrope.position_mismatch", "axes-swapped", positions(lambda sent: sent[[0, 2, 1]])
    yield "mrope.position_mismatch", "other-mask", mask(b"\x0f\x03")
    yield "item.grid_invalid", "image-with-steps", edit(image, "items.0.grid", Grid(2, 2, 4))
    yield "retention.size_mismatch", "too-short", mask(b"\x0f")
    yield "retention.size_mismatch", "bit-past-the-end", mask(b"\x0f\x12")
    yield "groups.rows_mismatch", "other-mask", mask(b"\x1f\x02")


def of_limits(text, image, two, video):
    nested = replace(text, extensions={"x": b"\x91\x91\x91\xc0"})
    many_runs = video if len(video.items[0].runs) > 1 else two
    for name, handoff, size in [
        ("prompt_tokens", text, 2),
        ("items", two, 2),
        ("runs", many_runs, 2),
        ("tensor_bytes", image, 4 * 6 * 4),
        ("extension_bytes", nested, 5),
        ("extension_depth", nested, 3),
    ]:
        yield f"limit.{name}", "", handoff, {f"max_{name}": size - 1}
