import io
from fractions import Fraction

import av
import numpy as np
import pytest

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media import VideoInfo
from mmhandoff.media.timing import find_timing
from tests.media.clips import encode, numbers, ordinary, picture, plain_decode, plan, read, remux

NTSC = Fraction(30000, 1001)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "avi", "flv", "asf"])
@pytest.mark.parametrize(
    "rate", [Fraction(1, 2), Fraction(24000, 1001), NTSC, 2 * NTSC, 240], ids=str
)
def test_times_at_a_constant_rate_are_exactly_index_over_fps(container, rate):
    clip = read(encode(container, count=40, rate=rate), [0, 1, 17, 39])
    assert clip.source == VideoInfo(40, float(rate), float(40 / Fraction(rate)), 96, 64)
    assert clip.times == tuple(index / float(rate) for index in (0, 1, 17, 39))
    assert numbers(clip.frames) == [0, 1, 17, 39]


def test_milliseconds_left_over_from_matroska_are_still_a_constant_rate():
    clip = read(remux(encode("matroska", rate=NTSC), "mp4"))
    assert clip.times == tuple(index / clip.source.fps for index in range(60))
    assert clip.times[59] == pytest.approx(float(59 / NTSC), abs=0.001)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", None),
        ("matroska", "libx264", None),
        ("webm", "libvpx-vp9", None),
        ("mpegts", "libx264", None),
        ("avi", "mpeg4", {"bf": "0"}),
        ("flv", "libx264", None),
        ("flv", "flv", None),
        ("asf", "wmv2", None),
    ],
)
def test_times_follow_a_five_second_gap(container, codec, options):
    slots = [*range(20), *range(70, 90)]
    clip = read(encode(container, codec, slots=slots, rate=10, options=options), [0, 19, 20, 39])
    assert clip.times == (0.0, 1.9, 7.0, 8.9)
    assert numbers(clip.frames) == [0, 19, 20, 39]
    assert clip.source == VideoInfo(40, 40 / 9, 9.0, 96, 64)


def test_a_phones_jitter_keeps_its_times_and_is_sampled_by_index():
    jitter = np.random.default_rng(0).integers(-3, 4, 60)
    slots = np.arange(60) * 100 // 3 + jitter - jitter[0]
    clip = read(encode("matroska", slots=slots.tolist(), rate=1000))
    assert clip.times == tuple(slots / 1000)
    assert clip.source.slots is None
    slots[30:] += 100  # three frames were dropped
    assert plan(encode("matroska", slots=slots.tolist(), rate=1000)).source.slots is not None


def test_one_dropped_frame_is_not_taken_for_rounding():
    slots = [*range(20), *range(21, 40)]
    clip = read(encode(slots=slots, muxer={"video_track_timescale": "30"}))
    assert clip.times == tuple(slot / 30 for slot in slots)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_stream_that_starts_late_counts_from_its_first_frame(container):
    data = encode(container, slots=range(300, 330))
    with av.open(io.BytesIO(data)) as source:
        assert next(source.decode(video=0)).time >= 10
    clip = read(data, [0, 15])
    assert (clip.times, clip.source.duration, numbers(clip.frames)) == ((0.0, 0.5), 1.0, [0, 15])


def test_a_transport_streams_clock_may_wrap_around():
    last_slot = 2**33 // 3000
    clip = read(encode("mpegts", slots=range(last_slot - 30, last_slot + 30)))
    assert clip.times == tuple(index / 30 for index in range(60))
    assert numbers(clip.frames) == list(range(60))


@pytest.mark.parametrize("cut", [5, 12, 17])
def test_frames_that_an_edit_list_cuts_out_are_not_counted(cut):
    data = encode(slots=range(-cut, 60 - cut))
    clip = read(data, [0, 20, 59 - cut])
    assert clip.source == VideoInfo(60 - cut, 30.0, (60 - cut) / 30, 96, 64)
    assert numbers(clip.frames) == [cut, cut + 20, 59]
    assert clip.times[:2] == (0.0, 20 / 30)
    assert np.array_equal(clip.frames, plain_decode(data)[list(clip.indices)])


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("exact", [False, True])
def test_an_edit_list_may_hide_a_first_key_frame_that_is_not_listed_as_one(codec, exact):
    data = bytearray(encode(codec=codec, slots=range(-3, 68)))
    at = data.rindex(b"stss") + 12
    data[at : at + 4] = data[at + 4 : at + 8]  # The list of key frames now begins at the second.
    planned = plan(data, exact=exact)
    frames = np.stack([frame for frame in planned.frames() if frame is not None])
    assert numbers(frames) == list(range(3, 71))
    assert planned.times == tuple(index / 30 for index in range(68))
    assert np.array_equal(frames, plain_decode(data))


# FFmpeg starts an edit late if it opens on a frame that is decoded ahead of cut-out B-frames.
@pytest.mark.parametrize(("resume", "slot"), [(36, 15), (41, 15), (40, 18)])
def test_an_edit_list_may_cut_out_the_middle(resume, slot):
    data = bytearray(ordinary())
    at = data.rindex(b"elst")
    delay = int.from_bytes(data[at + 16 : at + 20], "big")
    # Half a second from frame 0, then half a second from `resume`. A frame is 512 ticks.
    edits = np.array([2, 500, delay, 1 << 16, 500, delay + resume * 512, 1 << 16], ">u4")
    data[at + 8 : at + 24] = edits.tobytes()
    for box in (b"elst", b"edts", b"trak", b"moov"):
        at = data.rindex(box)
        data[at - 4 : at] = (int.from_bytes(data[at - 4 : at], "big") + 12).to_bytes(4, "big")
    assert numbers(read(data).frames) == [*range(15), *range(resume, resume + 15)]
    clip = read(data, [14, 15, 29])
    assert numbers(clip.frames) == [14, resume, resume + 14]
    assert clip.times == (14 / 30, slot / 30, (slot + 14) / 30)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi", "mpegts"])
def test_one_frame_is_a_video(container):
    clip = read(encode(container, count=1, rate=12, draw=lambda _, *s: picture(5, *s)), [0, 0])
    assert clip.source == VideoInfo(1, 12.0, 1 / 12, 96, 64)
    assert (numbers(clip.frames), clip.times) == ([5, 5], (0.0, 0.0))


def test_a_false_rate_in_the_header_is_not_believed():
    def slow_down(packets):
        for packet in packets:
            packet.pts, packet.dts, packet.duration = (
                packet.pts * 3,
                packet.dts * 3,
                packet.duration * 3,
            )
        return packets

    clip = read(remux(ordinary(), "matroska", slow_down), [30])
    assert (clip.source.fps, clip.source.duration, clip.times) == (10.0, 6.0, (3.0,))


def test_frames_that_all_have_one_time_have_no_rate():
    def stop_the_clock(packets):
        for packet in packets:
            packet.pts = packet.dts = 0
        return packets

    with pytest.raises(InvalidRequestError, match=r"media\.no_frame_rate"):
        read(remux(ordinary("webm", "libvpx-vp9"), "webm", stop_the_clock))


def test_no_rate_is_assumed_for_one_frame_that_states_none():
    with pytest.raises(InvalidRequestError, match=r"media\.no_frame_rate"):
        find_timing(np.array([7]), Fraction(1, 1000), last_ticks=0, claimed=())
