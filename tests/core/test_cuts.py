"""Runs within which the model attends both ways cannot be cut."""

from dataclasses import replace
from itertools import combinations_with_replacement

import pytest

from mmhandoff.core import InvalidRequestError, check
from tests.support.layouts import (
    EVERY_MODALITY,
    Movie,
    Picture,
    Sound,
    model,
    without_markers,
    write,
)
from tests.support.refusals import refused

GEMMA = model("plain", "before", modalities=EVERY_MODALITY, uncuttable=("image", "video"))
PARTS = Picture(1, 3), Sound(3), Movie(2, 1, 2), Picture(1, 1)
# index  0 1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6 7 8 9 0 1 2 3 4
# ids    S I I I E S A A A E t t S V V E t t S V V E S I E
INSIDE = {2: (1, 4), 3: (1, 4), 14: (13, 15), 20: (19, 21)}


def test_the_nearest_cuts_are_the_edges_of_the_run_that_an_index_is_inside():
    checked = check(write(*PARTS, identity=GEMMA))
    assert checked.num_tokens == 25
    for index in range(26):
        assert checked.nearest_cuts(index) == INSIDE.get(index, (index, index))


def test_every_window_with_an_end_inside_a_run_is_refused_with_the_nearest_cuts():
    checked = check(write(*PARTS, identity=GEMMA))
    cuttable = check(write(*PARTS, identity=model("plain", "before", modalities=EVERY_MODALITY)))
    for start, stop in combinations_with_replacement(range(26), 2):
        expected = cuttable.window(start, stop)
        if cuts := INSIDE.get(start) or INSIDE.get(stop):
            advice = f"cut at {cuts[0]} or {cuts[1]}"
            with refused("window.inside_run", advice, kind=InvalidRequestError):
                checked.window(start, stop)
        else:
            assert checked.window(start, stop).placements == expected.placements


def test_a_run_may_begin_and_end_the_prompt():
    handoff = without_markers(Picture(), identity=GEMMA)
    checked = check(replace(handoff, token_ids=handoff.token_ids[:4]))
    assert [checked.nearest_cuts(index) for index in range(5)] == [(0, 0), *[(0, 4)] * 3, (4, 4)]


def test_pruning_shortens_a_run_and_the_cuts_follow():
    checked = check(write(Movie(2, 1, 3, [False] * 4 + [True] * 2), identity=GEMMA))
    inside = [index for index in range(11) if checked.nearest_cuts(index) != (index, index)]
    assert (inside, checked.nearest_cuts(8)) == ([8], (7, 9))


@pytest.mark.parametrize("parts", [(Picture(), Sound()), (Sound(), Picture()), (Sound(), Sound())])
def test_runs_of_two_items_may_touch_if_one_of_them_can_be_cut(parts):
    assert check(without_markers(*parts, identity=GEMMA)).nearest_cuts(4) == (4, 4)


def test_two_uncuttable_runs_may_not_touch_since_the_model_would_take_them_for_one():
    check(without_markers(Picture(), Picture(), identity=model("plain")))
    with refused("runs.unordered", "items[1]", "ends at 4"):
        check(without_markers(Picture(), Picture(), identity=GEMMA))
