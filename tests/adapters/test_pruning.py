import numpy as np
import pytest

from mmhandoff.client import Frames
from mmhandoff.core import TensorHandle, check
from mmhandoff.server.encoder.pruning import prune, retention_mask
from tests.support.chats import ask, noise, video
from tests.support.layouts import Movie, Picture, edit, model, rows_of, write
from tests.support.refusals import refused
from tests.support.services import here

RIGHT, UP, LEFT = [1, 0], [0, 1], [-1, 0]


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (0.99, [1, 1, 0, 0, 0, 0]),  # the first group is always whole
        (0.5, [1, 1, 0, 0, 0, 1]),  # a reversal is the largest change
        (0.3, [1, 1, 1, 0, 0, 1]),
        (0.1, [1, 1, 1, 1, 0, 1]),  # of two cells that did not change, the earlier
    ],
)
def test_evs_on_vectors_worked_out_by_hand(rate, expected):
    rows = np.array([RIGHT, RIGHT, UP, [5, 0], UP, LEFT], np.float32)
    assert retention_mask(rows, 3, rate).tolist() == expected


@pytest.mark.parametrize("framed", [True, False])
def test_pruning_a_layout_equals_writing_it_pruned(framed):
    kept = [True] * 16 + [False] * 16 + [n in (1, 6, 15) for n in range(16)] + [True] * 9
    kept += [False] * 7
    whole, expected = (
        write(2, Movie(4, 4, 4, flags), Picture(), Movie(), 1, identity=model(framed=framed))
        for flags in (None, kept)
    )
    pruned = prune(whole, [np.array(kept), None, None])
    assert pruned.items[0].rows.shape == (28, 6)
    assert (
        check(edit(pruned, "items.0.rows", TensorHandle.inline(rows_of(0, 28)))).handoff == expected
    )


async def test_a_group_that_keeps_nothing_keeps_its_timestamp_and_markers(qwen):
    pixels = noise(0, 3, 64, 64)[[0, 0, 0, 0, 1, 2]]  # the second group repeats the first
    part = {"type": "video", "video": Frames(pixels, times=range(6))}
    async with here(qwen.encoder, qwen.engine) as client:
        answer = await client.chat(ask(part, video_pruning_rate=1 / 3)).result()
    assert [group.rows.length for group in answer.handoff.items[0].groups] == [4, 0, 4]
    prompt = qwen.oracle.processor.decode(answer.handoff.token_ids)
    assert "<2.5 seconds><|vision_start|><|vision_end|><4.5 seconds>" in prompt


@pytest.mark.parametrize("rate", [1, -0.1, 2])
async def test_a_rate_out_of_range_is_refused(qwen, files, rate):
    async with here(qwen.encoder) as client:
        with refused("request.invalid", "video_pruning_rate"):
            await client.encode(ask(video(files.clip()), video_pruning_rate=rate))
