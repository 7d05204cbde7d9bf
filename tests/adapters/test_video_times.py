"""Which frames a model is shown, and when it is told that they show, from files with odd clocks."""

import re
from fractions import Fraction

import numpy as np
import pytest
import transformers as hf
from transformers.video_utils import VideoMetadata

from mmhandoff.adapters.models import video
from mmhandoff.adapters.models.families import family_of
from mmhandoff.core import LimitExceededError, Limits
from tests.media import clips
from tests.support.chats import ask
from tests.support.services import here

SAMPLERS = {
    "qwen2_5_vl": hf.Qwen2VLVideoProcessor,
    "qwen3_vl": hf.Qwen3VLVideoProcessor,
    "smolvlm": lambda: hf.SmolVLMVideoProcessor(fps=1, num_frames=100),
}


def sample(data, family, **options):
    return video.sample(data, options, SAMPLERS[family](), family_of(family), Limits())


def grey_at(seconds):
    """What `clips.slides` shows."""
    slide, within = divmod(round(seconds * 60), 510)
    return clips.SLIDE_GREYS[slide] + (within - 470 if within >= 480 else 0)


@pytest.mark.parametrize("family", SAMPLERS)
@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("mpegts", "libx264")]
)
def test_each_slide_is_seen_for_as_long_as_it_shows(family, container, codec):
    clip = sample(clips.slides(container, codec), family, fps=2)
    greys = clip.frames.mean(axis=(1, 2, 3))
    assert clip.duration == pytest.approx(42, abs=0.002)
    assert clip.times == pytest.approx(np.linspace(0, 42, len(greys)), abs=0.52)
    assert greys == pytest.approx([grey_at(seconds) for seconds in clip.times], abs=4)
    for grey in clips.SLIDE_GREYS:
        assert 15 <= np.sum(np.abs(greys - grey) < 4) <= 17


@pytest.mark.parametrize("family", SAMPLERS)
@pytest.mark.parametrize("container", ["mp4", "matroska", "flv", "asf"])
@pytest.mark.parametrize("rate", [Fraction(30000, 1001), Fraction(24000, 1001), 25], ids=str)
def test_at_a_constant_rate_the_picks_are_the_samplers_own(family, container, rate):
    clip = sample(clips.encode(container, count=70, rate=rate, size=(32, 32)), family, fps=7)
    facts = VideoMetadata(70, float(rate), duration=float(70 / Fraction(rate)))
    indices = SAMPLERS[family]().sample_frames(facts, fps=7).tolist()
    assert list(clip.indices) == clips.numbers(clip.frames) == indices
    assert clip.times == tuple(index / float(rate) for index in indices)


def test_frames_that_only_jitter_keep_their_own_times():
    slots = np.arange(90) * 100 + np.random.default_rng(0).integers(-8, 9, 90)
    clip = sample(clips.encode(slots=(slots - slots[0]).tolist(), rate=3000), "qwen3_vl", fps=2)
    assert clip.times == tuple((slots[list(clip.indices)] - slots[0]) / 3000)
    facts = VideoMetadata(90, clip.fps, duration=clip.duration)
    assert list(clip.indices) == SAMPLERS["qwen3_vl"]().sample_frames(facts, fps=2).tolist()


def test_short_slides_among_long_ones_are_seen():
    clip = sample(clips.encode(slots=[0, 20, 21, 22, 42, 62, 82], rate=1), "qwen3_vl", fps=2)
    assert set(clips.numbers(clip.frames)) == set(range(7))


def test_a_few_frames_over_a_long_time_cannot_make_a_huge_list():
    data = clips.encode("matroska", slots=[0, 1, 2, 10**9])
    with pytest.raises(LimitExceededError, match=r"limit\.frames.* 104857\d"):
        sample(data, "qwen2_5_vl", fps=30, max_frames=10**12)


async def encoded(model, data, **options):
    """The handoff, once prefill has checked it and answered."""
    request = ask({"type": "video", "video": data}, mm_processor_kwargs=options)
    async with here(model.encoder, model.engine) as client:
        return (await client.chat(request).result()).handoff


def joined(clocks):
    return clips.recording(clock=clocks[0]) + clips.recording(first=20, clock=clocks[1])


def written_times(model, handoff):
    prompt = model.oracle.processor.decode(handoff.token_ids)
    return [float(seconds) for seconds in re.findall(r"<([\d.]+) seconds>", prompt)]


def time_positions(handoff):
    """Of each frame group, from the first. The tiny model has two a second."""
    [item], axis = handoff.items, handoff.mrope.positions.array()[0]
    start = item.runs[0].offset
    return [int(axis[start + group.rows.offset] - axis[start]) for group in item.groups]


@pytest.mark.parametrize("clocks", [(600, 0), (0, 600)], ids=str)
async def test_joined_recordings_give_the_prompt_of_one_that_is_as_long(tiny, clocks):
    qwen3, qwen2_5, unbroken = tiny("qwen3_vl"), tiny("qwen2_5_vl"), clips.recording(count=40)
    handoff = await encoded(qwen3, joined(clocks), num_frames=4)
    assert [group.timestamp for group in handoff.items[0].groups] == [0.65, 3.25]
    assert handoff.token_ids == (await encoded(qwen3, unbroken, num_frames=4)).token_ids
    handoff = await encoded(qwen2_5, joined(clocks), fps=2)
    assert time_positions(handoff) == [0, 2, 4, 6]
    assert handoff.items[0].seconds_per_step == 1


async def test_qwen3_reads_the_time_go_by_while_a_slide_stays(qwen):
    handoff = await encoded(qwen, clips.slides(), fps=2)
    picks = np.linspace(0, 42 * 60 - 1, 84).round() / 60
    expected = picks.reshape(-1, 2).mean(axis=1)
    assert [group.timestamp for group in handoff.items[0].groups] == pytest.approx(expected)
    assert written_times(qwen, handoff) == pytest.approx(expected, abs=0.0501)


async def test_qwen2_5s_time_axis_goes_on_while_a_slide_stays(tiny):
    handoff = await encoded(tiny("qwen2_5_vl"), clips.slides(), fps=2)
    assert time_positions(handoff) == list(range(0, 84, 2))
    assert [group.timestamp for group in handoff.items[0].groups] == [n + 0.25 for n in range(42)]
