"""Windows against values written out token by token."""

import dataclasses

import numpy as np
import pytest

from mmhandoff.core import CheckedHandoff, Placement, Span, check
from tests.support.layouts import (
    END,
    IMAGE,
    START,
    TEXT,
    TIME,
    VIDEO,
    Movie,
    Picture,
    inline_rows,
    model,
    write,
)
from tests.support.refusals import refused


def test_the_hand_worked_video():
    checked = check(write(1, Movie(), 1))
    window = checked.window(0, 18)
    group = [TIME, TIME, START, VIDEO, VIDEO, VIDEO, VIDEO, END]
    assert window.token_ids.tolist() == [TEXT, *group, *group, TEXT]
    assert window.positions.tolist() == [
        [0, 1, 2, 3, 4, 4, 4, 4, 6, 7, 8, 9, 10, 10, 10, 10, 12, 13],
        [0, 1, 2, 3, 4, 4, 5, 5, 6, 7, 8, 9, 10, 10, 11, 11, 12, 13],
        [0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8, 9, 10, 11, 10, 11, 12, 13],
    ]
    assert checked.handoff.items[0].runs == (Span(4, 4), Span(12, 4))
    assert checked.handoff.mrope.delta == -4
    assert checked.decode_positions(18, 20).tolist() == [[14, 15]] * 3
    assert checked.window(6, 14).placements == (
        Placement(0, slice(2, 4), slice(0, 2)),
        Placement(0, slice(4, 6), slice(6, 8)),
    )


@pytest.mark.parametrize("after", [(), (Picture(3, 1), 1)])
def test_a_chunk_that_begins_on_the_first_pad_keeps_the_images_positions(after):
    window = check(write(1, Picture(), 1, *after)).window(2, 6)
    assert window.positions.tolist() == [[2, 2, 2, 2], [2, 2, 3, 3], [2, 3, 2, 3]]


def test_nine_tokens_after_a_hit_pad_to_sixteen_rows_on_every_level():
    handoff = write(51, Picture(40, 40), 4)
    checked, [rows] = check(handoff), inline_rows(handoff)
    assert checked.num_tokens == 1657
    checked.window(0, 1648).gather([rows])[:] = np.nan  # an earlier chunk, and its careless engine
    window = checked.window(1648, 1657, pad_to=16)
    step = window.gather([rows])
    assert step.shape == (3, 16, 2)
    assert window.media_mask.tolist() == [True] * 4 + [False] * 12
    for level in range(3):
        assert np.array_equal(step[level, :4], rows[1596:, 2 * level : 2 * level + 2])
    assert not step[:, 4:].any()
    assert not window.positions[:, 9:].any()
    assert not np.isin(window.token_ids[9:], [IMAGE, VIDEO]).any()


def test_items_that_share_a_pad_id_and_a_row_count_each_get_their_own_rows():
    handoff = write(Movie(1), Picture(), Picture(), 1, identity=model(video_pad=IMAGE))
    checked, rows = check(handoff), inline_rows(handoff)
    step = checked.window(0, checked.num_tokens).gather(rows)
    for item, first in enumerate([3, 9, 15]):
        assert np.array_equal(np.hstack(step[:, first : first + 4]), rows[item])


def test_groups_that_keep_16_0_3_and_9_tokens_follow_the_real_mask():
    kept = [True] * 16 + [False] * 16 + [n in (1, 6, 15) for n in range(16)] + [True] * 9
    checked = check(write(Movie(4, 4, 4, kept + [False] * 7), 1))
    assert checked.handoff.items[0].runs == (Span(3, 16), Span(27, 3), Span(34, 9))
    # Each group uses up 8 positions, whatever it keeps, so the third begins at 2 * 8 + 3.
    assert checked.window(27, 31).positions.T.tolist() == [
        [19, 19, 20],
        [19, 20, 21],
        [19, 22, 22],
        [23, 23, 23],
    ]
    assert checked.decode_positions(45, 46).tolist() == [[33]] * 3


def test_plain_positions_are_indices():
    checked = check(write(2, Picture(tiles=2), 1, identity=model("plain")))
    assert checked.window(3, 9).positions.tolist() == [3, 4, 5, 6, 7, 8]
    assert checked.decode_positions(14, 16).tolist() == [14, 15]


@pytest.mark.parametrize(("start", "stop"), [(-1, 3), (0, 19), (5, 4), (19, 19)])
def test_a_range_outside_the_prompt_is_an_error_and_never_a_short_slice(start, stop):
    with refused("window.out_of_range", "18 tokens"):
        check(write(1, Movie(), 1)).window(start, stop)


def test_padding_cannot_shorten_and_decoding_cannot_begin_inside_the_prompt():
    checked = check(write(5))
    with refused("window.out_of_range", "padded"):
        checked.window(0, 5, pad_to=4)
    with refused("window.out_of_range", "past"):
        checked.decode_positions(4, 6)


@pytest.mark.parametrize(
    ("rule", "spoil"),
    [
        ("rows.count_mismatch", lambda rows: [np.vstack([rows, rows])]),
        ("rows.count_mismatch", lambda rows: []),
        ("rows.width_mismatch", lambda rows: [rows[:, :2]]),
        ("rows.dtype_mismatch", lambda rows: [rows.astype(np.float16)]),
        ("rows.dtype_mismatch", lambda rows: [rows.astype(">f4")]),
    ],
)
def test_rows_of_another_shape_are_refused_even_where_they_could_be_sliced(rule, spoil):
    handoff = write(Picture(), 1)
    with refused(rule):
        check(handoff).window(0, 3).gather(spoil(*inline_rows(handoff)))


def test_only_a_checked_handoff_can_slice_and_it_cannot_be_changed():
    ids = [TEXT, TEXT]
    handoff = dataclasses.replace(write(2), token_ids=ids)
    assert not hasattr(handoff, "window")
    with pytest.raises(TypeError, match="check"):
        CheckedHandoff(handoff)
    with pytest.raises(dataclasses.FrozenInstanceError):
        handoff.token_ids = ()
    checked = check(handoff)
    ids[0] = IMAGE
    checked.window(0, 2).token_ids[:] = IMAGE
    checked.window(0, 2).positions[:] = 7
    assert checked.handoff.token_ids == tuple(checked.window(0, 2).token_ids) == (TEXT, TEXT)
    assert checked.window(0, 2).positions.tolist() == [[0, 1]] * 3
