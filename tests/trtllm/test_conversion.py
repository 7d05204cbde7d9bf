"""Both conversions, against values written out token by token. No engine and no model take part."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mmhandoff.adapters.family import FrameFormat
from mmhandoff.adapters.interface import Expansion
from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.models.families import Traits
from mmhandoff.adapters.trtllm import inputs
from mmhandoff.adapters.trtllm.outputs import Encoded, assemble
from mmhandoff.core import FrameGroup, Grid, Lease, Span, TensorHandle, check
from tests.support import layouts
from tests.support.layouts import Movie, Picture, edit, write
from tests.support.refusals import refused


def rows_of(seed, count):
    return to_torch(layouts.rows_of(seed, count))


x, S, E, V, P = layouts.TEXT, layouts.START, layouts.END, layouts.VIDEO, layouts.IMAGE
SPELLING = {10: "<0.5", 11: "<9.5", 12: "s>", x: "x", S: "S", E: "E", V: "V"}
IDS = [x, 10, 12, S, V, V, V, V, E, 11, 12, S, V, V, V, V, E, x]
POSITIONS = [
    [0, 1, 2, 3, 4, 4, 4, 4, 6, 7, 8, 9, 10, 10, 10, 10, 12, 13],
    [0, 1, 2, 3, 4, 4, 5, 5, 6, 7, 8, 9, 10, 10, 11, 11, 12, 13],
    [0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8, 9, 10, 11, 10, 11, 12, 13],
]
VIDEO = Expansion(modality="video", text="", grid=Grid(2, 4, 4), timestamps=(0.5, 9.5))
ENCODED = Encoded(
    token_ids=IDS,
    rows=[rows_of(0, 8)],
    positions=np.array(POSITIONS)[:, None],
    delta=-4,
)
CHECKPOINT = SimpleNamespace(
    identity=layouts.model(),
    has_grids=True,
    family=Traits(
        frames=FrameFormat(start="S", end="E", label=r"<\d\.\ds>"),
        spell_time=lambda seconds: f"<{seconds}s>",
    ),
    tokenizer=SimpleNamespace(
        backend_tokenizer=SimpleNamespace(decode=lambda ids, **_: "".join(map(SPELLING.get, ids)))
    ),
)


def test_a_video_from_the_encoder_gets_its_runs_groups_and_markers():
    handoff = assemble(CHECKPOINT, [VIDEO], [b"key"], ENCODED, "tenant")
    [item] = handoff.items
    assert (item.grid, item.runs) == (Grid(2, 4, 4), (Span(4, 4), Span(12, 4)))
    assert item.groups == (
        FrameGroup(0.5, Span(0, 4), Span(1, 2)),
        FrameGroup(9.5, Span(4, 4), Span(9, 2)),
    )
    assert item.special_token_offsets == (3, 8, 11, 16)
    assert np.array_equal(item.rows.array(), ENCODED.rows[0])
    assert (list(handoff.token_ids), handoff.cache_salt) == (IDS, "tenant")
    assert (handoff.mrope.positions.array().tolist(), handoff.mrope.delta) == (POSITIONS, -4)


def test_images_that_share_a_pad_are_told_apart_by_their_grids():
    encoded = Encoded(
        token_ids=[S, P, P, E, S, P, P, P, E],
        rows=[rows_of(0, 2), rows_of(1, 3)],
        positions=np.array(
            [[0, 1, 1, 3, 4, 5, 5, 5, 8], [0, 1, 1, 3, 4, 5, 6, 7, 8], [0, 1, 2, 3, 4, 5, 5, 5, 8]]
        )[:, None],
        delta=0,
    )
    images = [Expansion(modality="image", text="", grid=Grid(1, *s)) for s in [(2, 4), (6, 2)]]
    first, second = assemble(CHECKPOINT, images, [b"1", b"2"], encoded).items
    assert (first.runs, second.runs) == ((Span(1, 2),), (Span(5, 3),))
    assert np.array_equal(second.rows.array(), encoded.rows[1])
    assert (first.content_key, second.content_key) == (b"1", b"2")


@pytest.mark.parametrize(
    ("rule", "fault"),
    [
        ("rows.count_mismatch", {"rows": [rows_of(0, 7)]}),
        ("rows.count_mismatch", {"rows": []}),
        ("rows.width_mismatch", {"rows": [rows_of(0, 8)[:, :2]]}),
        ("rows.dtype_mismatch", {"rows": [rows_of(0, 8).half()]}),
        ("rows.not_finite", {"rows": [rows_of(0, 8) * np.nan]}),
        ("runs.unowned_pad", {"token_ids": [*IDS, V]}),
        ("runs.unowned_pad", {"token_ids": [P if each == V else each for each in IDS]}),
        ("timestamps.tokens_missing", {"token_ids": [x, S, *[V] * 8, E, x]}),
        ("timestamps.tokens_missing", {"token_ids": [10 if each == 11 else each for each in IDS]}),
        ("mrope.length_mismatch", {"token_ids": IDS[:-1]}),
        ("mrope.position_mismatch", {"positions": np.array(POSITIONS)[[0, 2, 1], None]}),
        ("mrope.delta_mismatch", {"delta": 0}),
    ],
)
def test_an_encoders_output_that_does_not_add_up_is_refused(rule, fault):
    with refused(rule):
        assemble(CHECKPOINT, [VIDEO], [b"key"], replace(ENCODED, **fault))


def test_a_video_fills_every_layout_field():
    assert inputs.layout_fields(check(assemble(CHECKPOINT, [VIDEO], [b"key"], ENCODED))) == {
        "prompt_token_ids": IDS,
        "multimodal_positions": [4],
        "multimodal_lengths": [8],
        "multimodal_embedding_lengths": [8],
        "multimodal_item_run_cu_offsets": [0, 2],
        "multimodal_run_positions": [4, 12],
        "multimodal_run_lengths": [4, 4],
        "item_types": [1],
    }


def test_a_pruned_video_and_an_image_have_the_runs_that_are_left():
    # x t t S V V V V E t t S E t t S V E S P P E x
    kept = [True] * 4 + [False] * 4 + [False, True, False, False]
    layout = inputs.layout_fields(check(write(1, Movie(3, kept=kept), Picture(1, 2), 1)))
    assert len(layout.pop("prompt_token_ids")) == 23
    assert layout == {
        "multimodal_positions": [4, 19],
        "multimodal_lengths": [5, 2],
        "multimodal_embedding_lengths": [5, 2],
        "multimodal_item_run_cu_offsets": [0, 2, 3],
        "multimodal_run_positions": [4, 16, 19],
        "multimodal_run_lengths": [4, 1, 2],
        "item_types": [1, 0],
    }


def hash_of(handoff):
    [words] = inputs.hash_words(check(handoff))
    assert len(words) == 8 and all(type(word) is int and -(2**31) <= word < 2**31 for word in words)
    return tuple(words)


def leased(handoff):
    return edit(handoff, "items.0.rows.source", Lease("id", "encoder:1"))


def test_a_hash_follows_inline_rows_and_not_the_key_that_they_claim():
    handoff = write(1, Movie(), 1)
    other_rows = TensorHandle.inline(layouts.rows_of(1, 8))
    assert hash_of(edit(handoff, "items.0.content_key", b"other")) == hash_of(handoff)
    assert hash_of(edit(handoff, "items.0.rows", other_rows)) != hash_of(handoff)
    assert hash_of(leased(handoff)) != hash_of(handoff)
    assert hash_of(edit(leased(handoff), "items.0.content_key", b"other")) != hash_of(
        leased(handoff)
    )


def test_layouts_with_the_same_ids_and_key_but_other_positions_have_other_hashes():
    first = [True] * 4
    movies = [
        Movie(kept=[*first, True, False, False, False]),
        Movie(kept=[*first, False, False, False, True]),
        Movie(height=1, width=4, kept=[*first, True, False, False, False]),
    ]
    handoffs = [leased(write(1, movie, 1)) for movie in movies]
    assert len({handoff.token_ids for handoff in handoffs}) == 1
    assert len({hash_of(handoff) for handoff in handoffs}) == 3


def test_a_hash_covers_the_salt_and_the_model_but_not_the_text_around_its_item():
    handoff = write(1, Movie(), 1)
    assert hash_of(write(3, Movie(), 2)) == hash_of(handoff)
    assert hash_of(replace(handoff, cache_salt="tenant")) != hash_of(handoff)
    assert hash_of(edit(handoff, "model.vision_digest", "other")) != hash_of(handoff)


def test_a_video_that_moves_positions_before_its_first_pad_is_refused():
    with refused("engine.unsupported", "first frame group"):
        hash_of(write(1, Movie(kept=[False] * 4 + [True] * 4), 1))


def test_importing_the_adapter_imports_neither_torch_nor_the_engine():
    code = "import sys, mmhandoff.adapters.trtllm; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "mmhandoff.adapters.trtllm" in loaded
    assert not {"torch", "transformers", "tensorrt_llm"} & set(loaded)
