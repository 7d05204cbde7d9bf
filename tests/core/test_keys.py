"""A block key is shared exactly as far as the state behind it is."""

from dataclasses import replace

import pytest

from mmhandoff.core import Lease, TensorHandle, check
from tests.support.layouts import TIME, Movie, Picture, edit, model, rows_of, write
from tests.support.refusals import refused

INLINE = write(3, Picture(2, 3), 3)  # the pads are tokens 4 to 9, of 14


def leased(handoff):
    return edit(handoff, "items.0.rows.source", Lease("id", "host:1"))


def num_shared(one, other, block_tokens=1):
    ours, theirs = (check(each).block_keys(block_tokens) for each in (one, other))
    shared = [a == b for a, b in zip(ours, theirs, strict=False)]
    assert shared == sorted(shared, reverse=True)
    return sum(shared)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (edit(leased(INLINE), "items.0.rows.source.id", "another lease"), 14),
        (edit(leased(INLINE), "token_ids.12", TIME), 12),
        (edit(leased(INLINE), "items.0.content_key", b"another image of this size"), 4),
        (leased(write(3, Picture(3, 2), 3)), 6),
        (replace(leased(INLINE), cache_salt="tenant"), 0),
        (edit(leased(INLINE), "model.vision_digest", "new"), 0),
        (INLINE, 4),
    ],
)
def test_keys_part_at_the_first_difference(other, expected):
    assert num_shared(leased(INLINE), other) == expected
    assert num_shared(leased(INLINE), other, 4) == expected // 4


def test_inline_rows_are_keyed_by_their_bytes_and_not_by_what_they_claim():
    assert num_shared(INLINE, edit(INLINE, "items.0.content_key", b"a false claim")) == 14
    assert num_shared(INLINE, edit(INLINE, "items.0.rows", TensorHandle.inline(rows_of(1, 6)))) == 4


def test_time_offsets_part_keys_whose_ids_and_content_agree():
    slow, fast = (write(Movie(stride=n), 1, identity=model(framed=False)) for n in (1, 2))
    assert slow.token_ids == fast.token_ids
    assert num_shared(slow, fast) == 5


def test_only_whole_blocks_have_keys():
    assert [len(check(INLINE).block_keys(size)) for size in (1, 7, 8, 15)] == [14, 2, 1, 0]
    with refused("argument.invalid"):
        check(INLINE).block_keys(0)


def test_the_keys_and_facts_of_a_model_that_0_1_0_serves_name_no_newer_field():
    assert check(leased(INLINE)).block_keys(14)[0].hex()[:16] == "86ebaf4d0b81c736"
    assert sorted(path for path in INLINE.model.facts() if path.startswith("format.")) == [
        *("format.group_end_ids", "format.group_start_ids", "format.image_pad_id"),
        *("format.spatial_merge_size", "format.timestamps_in_prompt", "format.video_pad_id"),
        "format.vocab_size",
    ]


@pytest.mark.parametrize(
    ("scheme", "other", "if_cuttable"),
    [("plain", Picture(2, 4), 10), ("plain", Picture(2, 2), 8), ("mrope", Picture(3, 2), 6)],
)
def test_no_key_of_an_uncuttable_run_is_shared_unless_the_whole_run_is(scheme, other, if_cuttable):
    for uncuttable, expected in [((), if_cuttable), (("image",), 4)]:
        identity = model(scheme, uncuttable=uncuttable)
        one, two = (leased(write(3, each, 3, identity=identity)) for each in (Picture(2, 3), other))
        assert num_shared(one, two) == expected
        assert num_shared(one, edit(one, "token_ids.12", TIME)) == 12
