"""Recordings that are joined end to end, and gaps and wraps that must not be taken for joins."""

import io
from itertools import permutations

import av
import numpy as np
import pytest

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media import VideoInfo, joined
from tests.media.clips import (
    encode,
    numbers,
    packet_spans,
    picture,
    plain_decode,
    plan,
    read,
    recording,
    remux,
)

WRAP = 2**33 / 90_000  # seconds
NO_B_FRAMES = {"x264-params": "keyint=12:scenecut=0:bframes=0"}
KINDS = [
    ("mpegts", "libx264"),
    ("mpegts", "libx265"),
    ("mpegts", "mpeg2video"),
    ("vob", "mpeg2video"),
    ("vob", "libx264"),
    ("flv", "libx264"),
    ("flv", "flv"),
    ("ogg", "libvpx"),
    ("asf", "wmv2"),
]


def assert_plays(data, shown, times=None):
    """By either kind of plan, with every frame or few. By default, at 10 frames a second."""
    times = times or [index / 10 for index in range(len(shown))]
    for exact in False, True:
        for wanted in slice(None), slice(15, None, 19):
            planned = plan(data, range(len(shown))[wanted], exact)
            frames = np.stack([frame for frame in planned.frames() if frame is not None])
            assert planned.source.num_frames == len(shown)
            assert numbers(frames) == list(shown)[wanted]
            assert planned.times == pytest.approx(times[wanted], abs=1e-9)


@pytest.mark.parametrize(("container", "codec"), KINDS)
@pytest.mark.parametrize("clocks", [(600, 0), (0, 600), (0, 0), (1, 0)], ids=str)
def test_two_recordings_play_one_after_the_other(container, codec, clocks):
    parts = [recording(container, codec, first=20 * n, clock=clocks[n]) for n in (0, 1)]
    clip = read(b"".join(parts), [0, 19, 20, 39])
    assert clip.times == (0.0, 1.9, 2.0, 3.9)
    assert clip.source == VideoInfo(40, 10.0, 4.0, 96, 64)
    assert np.array_equal(clip.frames, np.concatenate([plain_decode(p)[[0, -1]] for p in parts]))
    assert_plays(b"".join(parts), range(40))


@pytest.mark.parametrize(("container", "codec"), KINDS)
def test_several_recordings_play_in_the_files_order(container, codec):
    clocks = [600, 0, 50_000, 50_000, 90, 70_000]
    parts = [recording(container, codec, first=20 * n, clock=c) for n, c in enumerate(clocks)]
    assert_plays(b"".join(parts), range(120))


@pytest.mark.parametrize(("container", "codec"), [("matroska", "libx264"), ("webm", "libvpx-vp9")])
def test_matroska_files_may_be_joined_too(container, codec):
    assert_plays(recording(container, codec) + recording(container, codec, first=20), range(40))


@pytest.mark.parametrize(("container", "codec"), [KINDS[0], KINDS[5], KINDS[6], KINDS[7]])
def test_each_recording_keeps_its_own_rate(container, codec):
    data = recording(container, codec, clock=600) + recording(container, codec, first=20, rate=25)
    times = [*(n / 10 for n in range(20)), *(2 + n / 25 for n in range(20))]
    assert_plays(data, range(40), times)


def test_a_join_needs_no_scan_and_groups_are_still_passed_over(decoded):
    data = recording(count=48, clock=600) + recording(first=48, count=48)
    assert numbers(read(data, [62]).frames) == [62]
    assert not set(decoded) & {*range(12, 36), *range(72, 84)}


@pytest.mark.parametrize("m2ts", ["0", "1"])
def test_a_later_clock_is_a_join_whatever_the_count_of_packets_before_it(m2ts):
    muxer = {"mpegts_m2ts_mode": m2ts}
    second = recording(clock=600, count=3, muxer=muxer)
    for count in range(3, 51):
        assert plan(recording(count=count, muxer=muxer) + second).times[-1] == (count + 2) / 10


def test_a_muxer_may_mark_a_new_clock_and_keep_its_counts():
    slots = [*range(12), *range(6000, 6012)]
    data = bytearray(encode("mpegts", slots=slots, rate=10, options=NO_B_FRAMES))
    assert plan(data).times[12] == 600
    data[packet_spans(data)[12][0] + 5] |= 0x80
    assert_plays(data, range(24))


@pytest.mark.parametrize("container", ["mpegts", "flv", "matroska", "mp4", "asf"])
@pytest.mark.parametrize("before", [12, 17], ids=["at a key frame", "within a group"])
def test_a_long_gap_in_one_recording_is_kept(container, before):
    slots = [*range(before), *range(6000, 6020)]
    data = encode(container, slots=slots, rate=10, options=NO_B_FRAMES)
    assert_plays(data, range(len(slots)), [slot / 10 for slot in slots])


@pytest.mark.parametrize(("container", "codec"), KINDS[:4])
def test_a_lost_stretch_of_under_ten_seconds_is_kept_as_a_gap(container, codec):
    data = recording(container, codec, clock=60) + recording(container, codec, first=20, clock=68)
    clip = read(data, [19, 20])
    assert numbers(clip.frames) == [19, 20]
    assert clip.times == (1.9, 8.0)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_segments_with_one_clock_lose_no_frame_where_they_meet(codec):
    parts = [recording(codec=codec, first=20 * n, clock=60 + 2 * n) for n in range(3)]
    assert_plays(b"".join(parts), range(60))


def test_a_gap_within_a_joined_recording_is_kept():
    slots = [*range(10), *range(310, 320)]
    second = encode("mpegts", slots=slots, rate=10, draw=lambda n, *size: picture(n + 20, *size))
    times = [slot / 10 for slot in [*range(20), *(20 + slot for slot in slots)]]
    assert_plays(recording(clock=600) + second, range(40), times)


@pytest.mark.parametrize(("container", "codec"), [KINDS[0], KINDS[3]])
@pytest.mark.parametrize("clocks", [(WRAP - 1, 600), (600, WRAP - 1), (WRAP - 1, WRAP - 1)])
def test_the_clock_may_wrap_around_in_either_recording(container, codec, clocks):
    parts = [recording(container, codec, first=20 * n, clock=clocks[n]) for n in (0, 1)]
    assert_plays(b"".join(parts), range(40))


def test_a_gap_across_the_wrap_is_kept():
    last = int(WRAP * 10)
    data = encode(
        "mpegts", slots=[*range(last - 30, last - 10), *range(last + 20, last + 40)], rate=10
    )
    assert_plays(data, range(40), [slot / 10 for slot in [*range(20), *range(50, 70)]])


@pytest.mark.parametrize("at", [12, 17], ids=["at a key frame", "within a group"])
def test_a_live_streams_clock_may_be_set_back(at):
    data = bytearray(recording("flv", clock=600, count=40))
    for offset, _ in packet_spans(data)[at:]:
        stamp = int.from_bytes(data[offset + 4 : offset + 7], "big")
        data[offset + 4 : offset + 7] = (stamp - 500_000).to_bytes(3, "big")
    assert_plays(data, range(40))


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_a_recording_that_begins_inside_a_group_is_not_painted_over_the_one_before(codec):
    second = recording(codec=codec, first=20, count=36)
    data = recording(codec=codec, clock=600) + second[packet_spans(second)[5][0] :]
    assert_plays(data, [*range(20), *range(32, 56)])
    assert np.array_equal(read(data).frames[20:], plain_decode(second)[12:])


@pytest.mark.parametrize(("container", "codec"), KINDS[1:4])
def test_b_frames_that_need_a_group_from_before_the_join_are_left_out(container, codec):
    def from_second_key_frame(packets):
        start = [number for number, packet in enumerate(packets) if packet.is_keyframe][1]
        assert packets[start + 1].pts < packets[start].pts
        return packets[start:]

    second = remux(recording(codec=codec, first=20, count=36), container, from_second_key_frame)
    assert_plays(second, range(32, 56))
    assert_plays(recording(container, codec, clock=600) + second, [*range(20), *range(32, 56)])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_a_recording_that_was_cut_off_before_a_join_loses_only_its_last_frame(codec):
    def grainy(number, width, height):
        noise = np.random.default_rng(number).integers(64, size=(height, width, 3), dtype=np.uint8)
        return picture(number, width, height) ^ noise

    settings = {"size": (384, 128), "options": {"bf": "0"}}
    if codec != "mpeg2video":
        settings["options"] = {f"{codec[3:]}-params": "keyint=12:bframes=0:log-level=none"}
    first = recording(codec=codec, clock=600, draw=grainy, **settings)
    offset, size = packet_spans(first)[-1]
    data = first[: offset + size // 2 // 188 * 188] + recording(codec=codec, first=20, **settings)
    assert_plays(data, [*range(19), *range(20, 40)])


def test_joined_files_may_have_different_codecs():
    assert_plays(recording("flv") + recording("flv", "flv", first=20), range(40))


@pytest.mark.parametrize("clock", [2, 600])
@pytest.mark.parametrize(
    "codecs", [*permutations(["libx264", "libx265", "mpeg2video"], 2)], ids=str
)
def test_a_transport_stream_that_changes_codec_is_refused_not_cut_short(codecs, clock):
    with pytest.raises(InvalidRequestError, match=r"media\.unsupported.*different codecs"):
        read(recording(codec=codecs[0]) + recording(codec=codecs[1], clock=clock))


def test_a_program_stream_that_changes_codec_is_refused_not_cut_short():
    with pytest.raises(InvalidRequestError, match=r"media\.unsupported.*another track"):
        read(recording("vob", "libx264") + recording("vob", "mpeg2video"))


def test_a_joined_recording_that_does_not_decode_is_refused():
    with pytest.raises(InvalidRequestError, match=r"media\.unsupported.*recording 2"):
        read(recording("matroska", "libvpx-vp9") + recording("matroska", "libx264"))


@pytest.mark.parametrize("count", [20, 200], ids=["within the probe", "past it"])
@pytest.mark.parametrize("muxer", [{}, {"mpegts_m2ts_mode": "1"}], ids=["ts", "m2ts"])
def test_a_recording_on_another_pid_is_refused_not_left_out(count, muxer):
    def on_another_pid(stream):
        stream.id = 0x300

    first, other = recording(count=count, muxer=muxer), recording(prepare=on_another_pid)
    for data in (first + other, first + other + first):
        with pytest.raises(InvalidRequestError, match=r"media\.unsupported.*another track"):
            read(data)


def test_a_second_camera_that_runs_on_longer_is_no_join():
    file = io.BytesIO()
    with av.open(file, "w", format="mpegts") as output:
        cameras = [output.add_stream("mpeg2video", 10, width=96, height=64) for _ in range(2)]
        for number in range(40):
            frame = av.VideoFrame.from_ndarray(picture(number, 96, 64), format="rgb24")
            for camera in cameras[number >= 20 :]:
                output.mux(camera.encode(frame))
        for camera in cameras:
            output.mux(camera.encode())
    assert plan(file.getvalue()).source.num_frames == 20


def test_a_joined_file_that_cannot_be_read_is_named():
    first = recording("asf", "wmv2")
    with pytest.raises(InvalidRequestError, match=rf"media\.undecodable.*at byte {len(first)}"):
        read(first + first[:40])


def test_a_header_is_found_across_the_edge_of_a_step(monkeypatch):
    first = recording("flv", "flv")
    for edge in range(len(first) - 18, len(first) + 14):
        monkeypatch.setattr(joined, "_BYTES_PER_PAUSE", edge)
        assert plan(first * 2).source.num_frames == 40


def test_too_many_joined_files_are_refused():
    with pytest.raises(InvalidRequestError, match=r"media\.unsupported.*more than 1024 files"):
        read(recording("flv", "flv", count=1) * 1025)
