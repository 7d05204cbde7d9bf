"""Which frames are taken, where a family's own sampler fails or ignores what is asked."""

import pytest

from mmhandoff.adapters.interface import Media


def times(model, path, **options):
    return model.encoder.prepare(Media("video", path.read_bytes()), options)[0].timestamps


@pytest.mark.parametrize(
    ("model_type", "rate", "options", "num_groups"),
    [("kimi_k25", 1, {}, 5), ("internvl", 10, {"fps": 12}, 20)],
)
def test_a_rate_above_the_clips_takes_every_frame(
    tiny, files, model_type, rate, options, num_groups
):
    assert len(times(tiny(model_type), files.clip(count=20, rate=rate), **options)) == num_groups


def test_that_holds_where_the_video_is_one_run(tiny, files):
    encoder, data = tiny("llava_onevision").encoder, files.clip(count=20).read_bytes()
    every, asked = (encoder.prepare(Media("video", data), own)[0] for own in ({}, {"fps": 12}))
    assert asked.text == every.text


@pytest.mark.parametrize(
    ("model_type", "options", "expected"),
    [("gemma4", {"fps": 1}, (0, 1, 2, 3)), ("glm4v", {"num_frames": 4}, (0, 2))],
)
def test_an_option_that_the_sampler_ignores_still_counts(
    tiny, files, model_type, options, expected
):
    assert times(tiny(model_type), files.clip(count=40), **options) == expected


@pytest.mark.parametrize("model_type", ["glm46v", "glm4v", "internvl", "kimi_k25", "lfm3_vl"])
def test_a_clip_of_one_frame_is_one_group(tiny, files, model_type):
    assert times(tiny(model_type), files.clip(count=1)) == (0,)
