"""Frame labels, gridless rows, audio and plain pruning, against values that are written out."""

import tracemalloc
from dataclasses import replace

import pytest

from mmhandoff.core import Span, check, shapes, violations
from mmhandoff.core.rules import every_violation
from tests.support.layouts import (
    EVERY_MODALITY,
    TEXT,
    Movie,
    Picture,
    Sound,
    edit,
    model,
    write,
)
from tests.support.refusals import refused

HEARS = model("plain", "after", modalities=EVERY_MODALITY, uncuttable=("image",))
# Three groups of 1x2 cells, which keep both, none and the second: ids, then rows, then columns.
LABELLED = {
    "before": """
        8 8 3 1 1 4   8 8 3  4   8  8  3  1  4
        0 1 2 3 3 5   6 7 8 11  12 13 14 15 17
        0 1 2 3 4 5   6 7 8 11  12 13 14 16 17""",
    "after": """
        3 1 1 4 8 8   3 4  8  8   3  1  4  8  8
        0 1 1 3 4 5   6 9 10 11  12 13 15 16 17
        0 1 2 3 4 5   6 9 10 11  12 14 15 16 17""",
    "none": """
        3 1 1 4   3 4   3  1  4
        0 1 1 3   4 7   8  9 11
        0 1 2 3   4 7   8 10 11""",
}


@pytest.mark.parametrize("side", LABELLED)
def test_a_pruned_video_keeps_its_positions_under_mrope_and_closes_up_under_plain(side):
    ids, rows, columns = (list(map(int, line.split())) for line in LABELLED[side].split("\n")[1:])
    movie = Movie(3, 1, 2, [True, True, False, False, False, True])
    for scheme, expected in [("mrope", [rows, rows, columns]), ("plain", [*range(len(ids))])]:
        window = check(write(movie, identity=model(scheme, side))).window(0, len(ids))
        assert (window.token_ids.tolist(), window.positions.tolist()) == (ids, expected)


@pytest.mark.parametrize(
    ("part", "features"),
    [
        (1, ""),
        (Picture(), "uncuttable_runs"),
        (Picture(gridless=True), "gridless uncuttable_runs"),
        (Sound(), "audio gridless"),
        (Movie(), "frame_labels"),
        (Movie(1, kept=[True, False] * 2), "frame_labels plain_pruning"),
    ],
)
def test_a_handoff_requires_only_the_features_that_its_own_items_use(part, features):
    bare = edit(write(part, identity=HEARS), "version.required_features", ())
    assert shapes.with_features(bare).version.required_features == tuple(features.split())


@pytest.mark.parametrize("path", ["modalities", "audio_pad_id", "frame_label", "uncuttable"])
def test_a_newer_fact_is_compared_whichever_side_leaves_it_unset(path):
    full = edit(HEARS, "format.uncuttable", ("video",))
    less = edit(full, f"format.{path}", lambda fact: type(fact)())
    for theirs, ours in [(full, less), (less, full)]:
        with refused("model.mismatch", f"format.{path}"):
            check(write(1, identity=theirs), model=ours)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("modalities", ("depth",)),
        ("modalities", ("image", "audio", "image")),
        ("uncuttable", ("Image",)),
        ("uncuttable", ("image", "image")),
        ("uncuttable", "image"),
        ("image_pad_id", -1),
        ("audio_pad_id", 2**70),
    ],
)
def test_a_format_whose_modalities_make_no_sense_is_refused_before_any_pad_is_sought(path, value):
    handoff = edit(write(Picture(), Sound(), identity=HEARS), f"model.format.{path}", value)
    with refused("model.modalities_invalid", f"format.{path}", repr(value)):
        check(handoff)
    assert every_violation(handoff)[1]["runs"] == "model.modalities_invalid"


def test_an_uncuttable_modality_must_be_one_that_the_model_takes():
    with refused("model.modalities_invalid", "uncuttable"):
        check(write(1, identity=model(uncuttable=("audio",))))


def test_a_later_releases_modality_is_passed_over_in_the_model_and_refused_on_an_item():
    later = model(modalities=("image", "depth"), uncuttable=("depth",))
    handoff = write(Picture(), 1, identity=later)
    assert violations(handoff) == ()
    other = edit(handoff, "version.required_features", ("uncuttable_runs",))
    with refused("item.modality_unsupported", "'depth'"):
        check(edit(other, "items.0.modality", "depth"))


def test_the_pad_id_of_a_modality_that_the_model_lacks_is_text():
    handoff = write(2, identity=model("plain", modalities=("audio",)))
    assert not check(replace(handoff, token_ids=(0, 1))).window(0, 2).media_mask.any()


def test_padding_is_text_even_where_three_pads_are_the_lowest_ids():
    assert check(write(1, identity=HEARS)).window(0, 1, pad_to=2).token_ids.tolist() == [TEXT, 3]


@pytest.mark.parametrize("count", [-8, 2**32 - 2, 2**70])
@pytest.mark.parametrize("kept", [None, [True] * 8])
def test_a_wild_count_of_gridless_rows_is_refused_without_spending_memory(count, kept):
    video = write(Movie(kept=kept, gridless=True), identity=HEARS)
    video = edit(video, "items.0.gridless_rows", count)
    tracemalloc.start()
    try:
        first, _ = violations(video), every_violation(video)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    sized = "retention.size_mismatch" if kept else "rows.grid_mismatch"
    assert first[0].rule == ("item.grid_invalid" if count < 0 else sized)
    assert peak < 1 << 20


def test_a_later_label_cannot_put_its_frame_before_the_prompt():
    video = write(Movie(1), identity=HEARS)
    with refused("timestamps.tokens_missing"):
        check(edit(video, "items.0.groups.0.timestamp_tokens", Span(-2, 1)))


def test_a_video_cannot_begin_inside_the_label_that_ends_the_one_before():
    two = write(Movie(1), Movie(1), identity=HEARS)
    with refused("timestamps.tokens_missing", "items[0]"):
        check(edit(two, "items.0.groups.0.timestamp_tokens.length", 3))
