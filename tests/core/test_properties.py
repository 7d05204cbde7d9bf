"""Seeded properties of any valid layout."""

from dataclasses import is_dataclass
from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mmhandoff.core import TensorHandle, check, from_bytes, to_bytes, violations
from mmhandoff.core.rules import every_violation
from tests.support.layouts import (
    EVERY_MODALITY,
    IMAGE,
    VIDEO,
    Movie,
    Picture,
    Sound,
    edit,
    inline_rows,
    legal_cuts,
    model,
    with_positions,
    write,
)

NUDGE = st.sampled_from([-3, -2, -1, 1, 2, 3])


@st.composite
def handoffs(draw, min_items=0):
    scheme = draw(st.sampled_from(["mrope", "plain"]))
    is_plain = scheme == "plain"
    taken = draw(st.lists(st.sampled_from(EVERY_MODALITY[: 2 + is_plain]), unique=True))
    kinds = st.sampled_from(taken or ["image", "video"])
    identity = model(
        scheme,
        draw(st.sampled_from([False, True, "before", "after", "none"])),
        draw(st.sampled_from([VIDEO, IMAGE, 16])),
        modalities=taken,
        uncuttable=draw(st.lists(kinds, unique=True)),
    )
    side, parts = st.integers(1, 3), [draw(st.integers(0, 3))]
    for _ in range(draw(st.integers(min_items, 3))):
        kind, gridless = draw(kinds), is_plain and draw(st.booleans())
        if kind == "audio":
            parts.append(Sound(draw(side)))
        elif kind == "image":
            parts.append(Picture(draw(side), draw(side), draw(side) if is_plain else 1, gridless))
        else:
            movie = Movie(draw(st.integers(1, 4)), draw(side), draw(side), gridless=gridless)
            movie.stride = draw(st.integers(0, 5))
            if draw(st.booleans()):
                cells = movie.height * movie.width * movie.steps
                movie.kept = draw(st.lists(st.booleans(), min_size=cells, max_size=cells))
                movie.kept[draw(st.integers(0, cells - 1))] = True
            parts.append(movie)
        parts.append(draw(st.integers(0, 2)))
    return write(*parts, 1, identity=identity)


@settings(max_examples=500)
@given(handoffs(), st.data())
def test_the_windows_of_any_partition_join_to_the_whole(handoff, data):
    checked, rows, length = check(handoff), inline_rows(handoff), len(handoff.token_ids)
    cuts = sorted(data.draw(st.lists(st.sampled_from(legal_cuts(handoff)), max_size=8)))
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


@settings(max_examples=200)
@given(handoffs(min_items=1))
def test_the_nearest_cuts_of_every_index_are_the_nearest_legal_ones(handoff):
    checked, legal = check(handoff), legal_cuts(handoff)
    for index in range(checked.num_tokens + 1):
        nearest = max(n for n in legal if n <= index), min(n for n in legal if n >= index)
        assert checked.nearest_cuts(index) == nearest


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
    if item.groups and item.groups[0].timestamp_tokens:
        label = f"{at}.groups.{index_of(item.groups)}.timestamp_tokens"
        choices.append(lambda: edit(handoff, label, None))
    if not item.retention_mask:  # with one, cells that are added at the end were merely pruned
        choices.append(lambda: edit(handoff, f"{at}.gridless_rows", moved))
    if named := handoff.version.required_features:
        less = tuple(name for name in named if name != named[nudge % len(named)])
        choices.append(lambda: edit(handoff, "version.required_features", less))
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


def paths_in(value, path=""):
    """Of every number and name, but for those of tensors."""
    if is_dataclass(value) and not isinstance(value, TensorHandle):
        for name, field in vars(value).items():
            yield from paths_in(field, f"{path}{name}.")
    elif isinstance(value, tuple):
        for index, element in enumerate(value[:4]):
            yield from paths_in(element, f"{path}{index}.")
    elif isinstance(value, int | str):
        yield path[:-1], type(value)


ODD = {
    int: [-(2**70), -3, -1, 0, 1, 2, 5, 16, 2**31, 2**32 - 1, 2**63, 2**70],
    str: ["", "other", "plain", "mrope", "before", "after", "none", *EVERY_MODALITY],
    bool: [False, True],
}


@settings(max_examples=500)
@given(handoffs(min_items=1), st.data())
def test_odd_values_are_judged_without_a_crash_and_what_passes_can_be_sliced(handoff, data):
    paths = list(paths_in(handoff))
    for path, kind in data.draw(st.lists(st.sampled_from(paths), min_size=1, max_size=3)):
        handoff = edit(handoff, path, data.draw(st.sampled_from(ODD[kind])))
    first, (every, _) = violations(handoff), every_violation(handoff)
    assert first[:1] == tuple(every[:1])
    if not first:
        checked = check(handoff)
        whole = checked.window(0, checked.num_tokens)
        assert whole.media_mask.sum() == sum(item.rows.shape[0] for item in handoff.items)
        assert len(checked.block_keys(1)) == checked.num_tokens


@given(handoffs())
def test_the_wire_keeps_every_value(handoff):
    assert from_bytes(to_bytes(handoff)) == handoff
