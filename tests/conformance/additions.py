"""The kit's cases for what a handoff must require as a feature.

A valid case is (name, handoff), and an invalid one is as in invalid.py.
"""

from dataclasses import replace

from mmhandoff.core import Grid, Span
from tests.conformance import invalid
from tests.conformance.invalid import KEPT, NEVER
from tests.support import layouts
from tests.support.layouts import (
    AUDIO,
    EVERY_MODALITY,
    IMAGE,
    TEXT,
    Movie,
    Picture,
    Sound,
    edit,
    without_markers,
    write,
)

LABELLED = {
    f"{scheme}-label-{side}": layouts.model(scheme, side)
    for scheme in ("mrope", "plain")
    for side in ("before", "after", "none")
}
MODELS = LABELLED | {
    "plain-label-before-high-pad": layouts.model("plain", "before", video_pad=16),
    "plain-images": layouts.model("plain", False, modalities=("image",)),
    "plain-audio": layouts.model("plain", False, modalities=("audio",)),
    "plain-uncuttable": layouts.model(
        "plain", "before", modalities=EVERY_MODALITY, uncuttable=("image", "video")
    ),
    "mrope-uncuttable-video": layouts.model("mrope", False, uncuttable=("video",)),
}
# The first and the last of four groups keep nothing.
HOLLOW = [False] * 2 + [True] * 2 + [False, True] + [False] * 2


def requiring(handoff, *features):
    return edit(handoff, "version.required_features", features)


def _unnamed(handoff, feature):
    others = (name for name in handoff.version.required_features if name != feature)
    return "version.feature_missing", feature, requiring(handoff, *others)


def gridless(model):
    image = write(1, Picture(1, 5, gridless=True), 1, identity=model)
    video = write(1, Movie(2, 1, 3, gridless=True), 1, identity=model)
    yield "valid/gridless-image", image
    yield "valid/gridless-tiles", write(Picture(1, 3, 2, gridless=True), 1, identity=model)
    yield "valid/gridless-video", video
    yield _unnamed(image, "gridless")
    yield "item.grid_invalid", "grid-and-gridless", edit(image, "items.0.grid", Grid(1, 2, 10))
    yield "item.grid_invalid", "neither", edit(image, "items.0.gridless_rows", 0)
    yield "rows.grid_mismatch", "gridless", edit(image, "items.0.gridless_rows", 4)
    yield "rows.grid_mismatch", "gridless-huge", edit(image, "items.0.gridless_rows", 2**32 - 1)
    yield "groups.count_mismatch", "gridless-none", edit(video, "items.0.groups", ())
    yield "groups.count_mismatch", "gridless-uneven", edit(video, "items.0.groups", lambda g: g * 2)
    yield "groups.rows_mismatch", "gridless", edit(video, "items.0.groups.0.rows.length", 2)


def gridless_under_mrope(model):
    image = write(1, Picture(gridless=True), 1, identity=model)
    yield "item.grid_invalid", "gridless-under-mrope", image


def plain_pruning(model):
    def mask(bits):
        return edit(pruned, "items.0.retention_mask", bits)

    pruned = write(1, Movie(3, kept=KEPT), 1, identity=model)
    loose = write(1, Movie(3, kept=KEPT, gridless=True), 1, identity=model)
    yield "valid/plain-pruning", pruned
    yield "valid/plain-pruning-gridless", loose
    yield "retention.size_mismatch", "plain-too-short", mask(b"\x0f")
    yield "retention.size_mismatch", "gridless", edit(loose, "items.0.gridless_rows", 2**32 - 1)
    yield (
        "rows.grid_mismatch",
        "plain-mask",
        edit(mask(b"\x0f\x0e"), "items.0.groups.2.rows.length", 3),
    )
    yield "groups.rows_mismatch", "plain-other-mask", mask(b"\x1f\x02")
    image = requiring(write(1, Picture(), 1, identity=model), "plain_pruning")
    yield "retention.unsupported", "plain-image", edit(image, "items.0.retention_mask", b"\x0f")


def frame_labels(model):
    def label(span):
        return edit(video, "items.0.groups.1.timestamp_tokens", span)

    side, video = model.format.frame_label, write(1, Movie(), 1, identity=model)
    hollow = write(Movie(4, 1, 2, HOLLOW), Picture(1, 2), 1, identity=model)
    first, second = video.items[0].runs
    own = video.items[0].groups[1].timestamp_tokens
    yield "valid/video", video
    yield "valid/video-then-image-of-one-size", write(Movie(1, 2, 1), Picture(1, 2), identity=model)
    yield "valid/labelled-groups-that-keep-nothing", hollow
    if model.position_scheme == "plain":
        yield "valid/gridless-video", write(1, Movie(2, 1, 3, gridless=True), 1, identity=model)
    yield _unnamed(video, "frame_labels")
    other = "none" if side == "after" else "after"
    yield "model.mismatch", "frame-label", edit(video, "model.format.frame_label", other)
    yield "model.incomplete", "markers", edit(video, "model.format.group_start_ids", ())
    yield "groups.time_offset_invalid", "unused", edit(video, "items.0.groups.1.time_offset", 1)
    yield "timestamps.tokens_missing", "absent", label(None)
    resized = Span(own.offset - 1, 1) if side == "none" else Span(own.offset, 0)
    yield "timestamps.tokens_missing", "label-length", label(resized)
    yield (
        "timestamps.tokens_missing",
        "label-twice",
        label(video.items[0].groups[0].timestamp_tokens),
    )
    yield "markers.missing", "start", edit(video, f"token_ids.{second.offset - 1}", TEXT)
    yield "markers.missing", "end", edit(video, f"token_ids.{first.stop}", TEXT)
    yield "runs.unordered", "inside-a-video", _image_before_the_last_group(model)
    yield from (case for case in invalid.of_video(video) if case[1] != "image")


def _image_before_the_last_group(model):
    """That group keeps nothing, so the runs alone are in order."""
    kept = [True, False]
    handoff = write(Movie(1, 1, 1), Picture(1, 1), Movie(2, 1, 1, kept[::-1]), identity=model)
    video, image, later = handoff.items
    empty = replace(later.groups[0], timestamp=9.0, rows=Span(1, 0))
    video = replace(video, grid=Grid(2, 2, 2), groups=(*video.groups, empty), retention_mask=b"\1")
    end = later.groups[1].timestamp_tokens.offset - 3 * (model.format.frame_label == "after")
    shorter = replace(handoff, items=(video, image), token_ids=handoff.token_ids[:end])
    return layouts.with_positions(shorter, lambda sent: sent[:, :end]) if handoff.mrope else shorter


def unknown_label(model):
    text = write(2, identity=model)
    label = "before" if model.format.timestamps_in_prompt else NEVER
    yield "model.label_unsupported", "", edit(text, "model.format.frame_label", label)


def high_pad(model):
    video = write(1, Movie(), 1, identity=model)
    yield "valid/pad-past-the-vocabulary", video
    yield "prompt.token_out_of_range", "past-a-pad", edit(video, "token_ids.0", 17)
    yield "runs.unowned_pad", "past-the-vocabulary", edit(video, "token_ids.0", 16)


def one_modality(model):
    def taking(*modalities):
        return edit(write(2, identity=model), "model.format.modalities", modalities)

    image = write(1, Picture(), 1, identity=model)
    yield "item.modality_unsupported", "not-taken", edit(image, "items.0.modality", "video")
    yield "model.mismatch", "modalities", taking("image", NEVER)
    yield "model.modalities_invalid", "repeated", taking("image", "image")
    yield "model.modalities_invalid", "none-known", taking(NEVER)


def audio(model):
    text, sound = write(2, identity=model), write(1, Sound(), 1, identity=model)
    two = write(Sound(1), Sound(1), identity=model)
    yield "valid/audio", sound
    yield "valid/two-sounds", write(Sound(3), Sound(1), 1, identity=model)
    yield _unnamed(sound, "audio")
    yield "model.mismatch", "audio-pad", edit(text, "model.format.audio_pad_id", 15)
    gridded = edit(edit(sound, "items.0.gridless_rows", 0), "items.0.grid", Grid(1, 4, 4))
    yield "item.grid_invalid", "audio-with-grid", gridded
    yield "rows.grid_mismatch", "audio", edit(sound, "items.0.gridless_rows", 5)
    group = write(Movie()).items[0].groups[:1]
    yield "groups.count_mismatch", "audio", edit(sound, "items.0.groups", group)
    split = edit(sound, "token_ids", lambda ids: (*ids[:4], TEXT, *ids[4:]))
    yield "runs.shape_mismatch", "audio", edit(split, "items.0.runs", (Span(2, 2), Span(5, 2)))
    yield from (case for case in invalid.of_item(sound) if "grid" not in case[0])
    limits = invalid.of_limits(text, sound, two, sound)
    yield from (case for case in limits if case[2].items)


def uncuttable(model):
    def prompt(*parts):
        return write(*parts, identity=model)

    image = prompt(1, Picture(2, 3), 1)
    yield "fault/uncuttable-run/image", image
    yield "fault/uncuttable-run/video", prompt(1, Movie(), 1)
    yield "valid/uncuttable-tiles", prompt(Picture(1, 2, 2, gridless=True), 1)
    yield "valid/uncuttable-pruned", prompt(Movie(4, 1, 2, HOLLOW), 1)
    yield "valid/sound-beside-uncuttable-runs", prompt(Sound(), Picture(1, 2), Movie(1, 1, 2), 1)
    yield "valid/sound-touches-uncuttable-run", without_markers(Picture(), Sound(), identity=model)
    yield _unnamed(image, "uncuttable_runs")
    yield "model.mismatch", "uncuttable", requiring(edit(image, "model.format.uncuttable", ()))
    for variant, names in [
        ("uncuttable-not-taken", (NEVER,)),
        ("uncuttable-twice", ("image",) * 2),
    ]:
        yield "model.modalities_invalid", variant, edit(image, "model.format.uncuttable", names)
    yield "runs.unordered", "uncuttable-touching", without_markers(*[Picture()] * 2, identity=model)
    yield "runs.not_pad", "image-pad-in-audio", edit(prompt(Sound()), "token_ids.2", IMAGE)
    yield "runs.unowned_pad", "audio", edit(image, "token_ids.0", AUDIO)


def uncuttable_under_mrope(model):
    yield "fault/uncuttable-run/video", write(1, Movie(2, 1, 2), Picture(), 1, identity=model)


# The model, the features that its cases are about, and what writes them.
SUITES = [
    *((name, ["gridless"], gridless) for name in ("plain", "plain-timestamps")),
    *((name, ["gridless"], gridless_under_mrope) for name in ("mrope", "mrope-timestamps")),
    *((name, ["plain_pruning"], plain_pruning) for name in ("plain", "plain-timestamps")),
    ("plain-label-before", ["plain_pruning"], lambda model: list(plain_pruning(model))[:-1]),
    *((name, ["frame_labels"], frame_labels) for name in LABELLED),
    *(
        (name, ["frame_labels"], unknown_label)
        for name in ("plain", "plain-timestamps", "mrope", "mrope-timestamps")
    ),
    ("plain-label-before-high-pad", ["frame_labels"], high_pad),
    ("plain-images", ["audio"], one_modality),
    ("plain-audio", ["audio"], audio),
    ("plain-uncuttable", ["uncuttable_runs"], uncuttable),
    ("mrope-uncuttable-video", ["uncuttable_runs"], uncuttable_under_mrope),
]
