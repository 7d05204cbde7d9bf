"""Seeded properties of any valid layout."""

from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mmhandoff.core import TensorHandle, check, from_bytes, to_bytes, violations
from tests.support.layouts import (
    IMAGE,
    VIDEO,
    Movie,
    Picture,
    edit,
    inline_rows,
    model,
    with_positions,
    write,
)

NUDGE = st.sampled_from([-3, -2, -1, 1, 2, 3])


@st.composite
def handoffs(draw, min_items=0):
    scheme = draw(st.sampled_from(["mrope", "mrope", "plain"]))
    identity = model(scheme, draw(st.booleans()), draw(st.sampled_from([VIDEO, IMAGE])))
    side, parts = st.integers(1, 3), [draw(st.integers(0, 3))]
    for _ in range(draw(st.integers(min_items, 3))):
        if draw(st.booleans()):
            parts.append(Picture(draw(side), draw(side), draw(side) if scheme == "plain" else 1))
        else:
            movie = Movie(draw(st.integers(1, 4)), draw(side), draw(side))
            movie.stride = draw(st.integers(0, 5))
            if scheme == "mrope" and draw(st.booleans()):
                cells = movie.height * movie.width
                later = cells * (movie.steps - 1)
                flags = st.lists(st.booleans(), min_size=later, max_size=later)
                movie.kept = [True] * cells + draw(flags)
            parts.append(movie)
        parts.append(draw(st.integers(0, 2)))
    return write(*parts, 1, identity=identity)


@settings(max_examples=300)
@given(handoffs(), st.data())
def test_the_windows_of_any_partition_join_to_the_whole(handoff, data):
    checked, rows, length = check(handoff), inline_rows(handoff), len(handoff.token_ids)
    cuts = sorted(data.draw(st.lists(st.integers(0, length), max_size=8)))
    ids, positions, masks, steps = [], [], [], []
    for start, stop in pairwise([0, *cuts, length]):
        size = stop - start
        window = checked.window(start, stop, pad_to=size + data.draw(st.integers(0, 3)))
        step = window.gather(rows)
        assert not step[:, ~window.media_mask].any()
        ids += window.token_ids[:size].tolist()
        positions.append(window.positions[..., :size])
        masks += window.media_mask[:size].tolist()
        steps.append(np.hstack(step[:, window.media_mask]))

    assert ids == list(handoff.token_ids)
    assert masks == [token in handoff.model.format.pad_ids.values() for token in ids]
    whole = handoff.mrope.positions.array() if handoff.mrope else np.arange(length)
    assert np.array_equal(np.concatenate(positions, axis=-1), whole)
    assert np.array_equal(np.vstack(steps), np.vstack([np.empty((0, 6)), *rows]))


def corrupt(handoff, draw):
    def index_of(sequence):
        return draw(st.integers(0, len(sequence) - 1))

    nudge, index = draw(NUDGE), index_of(handoff.items)
    item, at = handoff.items[index], f"items.{index}"
    run, rows = index_of(item.runs), item.rows.array()

    def moved(value):
        return value + nudge

    def bit_flipped(data):
        spoilt = bytearray(data)
        spoilt[index_of(data)] ^= 1 << draw(st.integers(0, 7))
        return bytes(spoilt)

    def move_a_position(positions):
        positions[draw(st.integers(0, 2)), index_of(positions[0])] += nudge

    def resized(array, axis):
        size = max(0, array.shape[axis] + nudge)
        return np.take(array, np.arange(size), axis=axis, mode="wrap")

    choices = [
        lambda: edit(handoff, f"{at}.runs.{run}.offset", moved),
        lambda: edit(handoff, f"{at}.runs.{run}.length", moved),
        lambda: edit(handoff, f"{at}.runs", item.runs[:run] + item.runs[run + 1 :]),
        lambda: edit(handoff, f"{at}.runs", item.runs[: run + 1] + item.runs[run:]),
        lambda: edit(handoff, "items", handoff.items[:index] + handoff.items[index + 1 :]),
        lambda: edit(handoff, f"{at}.rows", TensorHandle.inline(resized(rows, 0))),
        lambda: edit(handoff, f"{at}.rows", TensorHandle.inline(resized(rows, 1))),
        lambda: edit(handoff, f"{at}.rows.source.data", bit_flipped),
        lambda: edit(handoff, f"{at}.grid.t", moved),
    ]
    if item.groups:
        side = draw(st.sampled_from(["offset", "length"]))
        choices.append(
            lambda: edit(handoff, f"{at}.groups.{index_of(item.groups)}.rows.{side}", moved)
        )
    if item.retention_mask:
        choices.append(lambda: edit(handoff, f"{at}.retention_mask", bit_flipped))
    if handoff.mrope:
        choices += [
            lambda: with_positions(handoff, move_a_position),
            lambda: with_positions(handoff, lambda positions: resized(positions, 1)),
            lambda: edit(handoff, "mrope.delta", moved),
            lambda: edit(handoff, "mrope.delta", None),
        ]
    return choices[index_of(choices)]()


@settings(max_examples=1000)
@given(handoffs(min_items=1), st.data())
def test_any_single_corruption_of_runs_rows_positions_or_delta_is_refused(handoff, data):
    assert violations(handoff) == ()
    assert violations(corrupt(handoff, data.draw)) != ()


@given(handoffs())
def test_the_wire_keeps_every_value(handoff):
    assert from_bytes(to_bytes(handoff)) == handoff
