import io
import random
import struct
from itertools import product

import av
import numpy as np
import pytest
from PIL import Image

from mmhandoff.core.errors import InvalidRequestError, LimitExceededError
from tests.media.clips import (
    encode,
    index_first,
    mispredicted,
    numbers,
    ordinary,
    packet_spans,
    picture,
    plain_decode,
    read,
    remux,
    zeroed,
)

NO_B_FRAMES = {"x264-params": "keyint=12:scenecut=0:bframes=0"}


def ends(info):
    return [0, info.num_frames - 1]


def test_a_container_that_claims_one_frame_more_than_decodes():
    data = mispredicted()
    with av.open(io.BytesIO(data)) as source:
        assert source.streams.video[0].frames == 60
    clip = read(data, ends)
    assert (clip.source.num_frames, clip.source.fps, clip.source.duration) == (59, 30.0, 59 / 30)
    assert numbers(clip.frames) == [0, 58]
    assert read(data, [0]).source.num_frames == 59


@pytest.mark.parametrize("claim", [0, 10, 1000])
def test_the_frame_count_in_an_avi_header_is_not_believed(claim):
    data = bytearray(ordinary("avi", "mpeg4"))
    struct.pack_into("<I", data, data.index(b"avih") + 24, claim)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claim)
    assert numbers(read(data, ends).frames) == [0, 59]


def grainy(number, width, height):
    """Frames that take many transport packets each, so that a cut falls inside one."""
    pixels = picture(number, width, height)
    pixels[height // 2 :] = np.random.default_rng(number).integers(256, size=(width, 3))
    return pixels


@pytest.mark.parametrize(
    ("container", "codec", "max_untimed"),
    [
        *product(["mp4", "matroska", "mpegts"], ["libx264", "libx265", "mpeg4"], [0]),
        ("webm", "libvpx-vp9", 0),
        ("mp4", "libsvtav1", 0),
        ("avi", "libvpx-vp9", 0),
        ("flv", "libx264", 0),
        ("flv", "flv", 0),
        # AVI cannot say when the frames that wait for missing B-frames show.
        ("avi", "libx264", 2),
        ("avi", "mpeg4", 1),
    ],
)
def test_a_cut_off_tail_leaves_the_whole_frames(container, codec, max_untimed, tmp_path):
    whole = encode(container, codec, count=30, size=(384, 128), draw=grainy)
    whole = index_first(whole, tmp_path) if container == "mp4" else whole
    expected = plain_decode(whole)
    assert read(whole, ends).source.num_frames == 30
    for packet in range(21, 26):
        offset, size = packet_spans(whole)[packet]
        clip = read(whole[: offset + size // 2])
        shown = numbers(clip.frames)
        assert packet - max_untimed <= clip.source.num_frames <= packet
        assert np.array_equal(clip.frames, expected[shown])
        assert clip.times == pytest.approx([number / 30 for number in shown], abs=0.0005)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("vob", "mpeg2video"), ("vob", "libx264"), ("asf", "wmv2"), ("ogg", "libvpx")],
)
def test_a_cut_off_container_of_pages_leaves_whole_frames_at_their_times(container, codec):
    whole = encode(container, codec, count=40, size=(384, 128), draw=grainy)
    expected = plain_decode(whole)
    for share in range(60, 100, 5):
        clip = read(whole[: len(whole) * share // 100])
        shown = numbers(clip.frames)
        assert 12 <= len(shown) < 40
        assert np.array_equal(clip.frames, expected[shown])
        assert clip.times == pytest.approx([number / 30 for number in shown], abs=0.0005)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_lost_transport_packet_is_noticed(codec):
    whole = encode("mpegts", codec, count=30, size=(384, 128), draw=grainy)
    lost = packet_spans(whole)[13][0] + 188
    with pytest.raises(InvalidRequestError, match=r"media\.damaged"):
        read(whole[:lost] + whole[lost + 188 :], [18])


def test_an_mp4_cut_off_before_its_index_is_refused():
    with pytest.raises(InvalidRequestError, match=r"media.undecodable.*index is missing"):
        read(ordinary()[: ordinary().index(b"moov") - 4])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4"])
def test_a_recording_that_begins_inside_a_group_starts_at_the_next_key_frame(codec):
    whole = ordinary("mpegts", codec)
    clip = read(whole[packet_spans(whole)[5][0] :])
    assert numbers(clip.frames) == list(range(12, 60))
    assert np.array_equal(clip.frames, plain_decode(whole)[12:])
    assert clip.times == tuple(index / 30 for index in range(48))


def test_frames_ahead_of_an_open_groups_key_frame_are_lost_with_the_group_before():
    def from_second_key_frame(packets):
        start = [number for number, packet in enumerate(packets) if packet.is_keyframe][1]
        assert packets[start + 1].pts < packets[start].pts
        return packets[start:]

    clip = read(remux(ordinary("mp4", "libx265"), "matroska", from_second_key_frame), ends)
    assert (clip.source.num_frames, numbers(clip.frames)) == (48, [12, 59])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4", "libvpx-vp9"])
def test_a_first_key_frame_that_does_not_decode_loses_its_group(codec):
    clip = read(zeroed(ordinary("mp4", codec), 0), ends)
    assert (clip.source.num_frames, numbers(clip.frames)) == (48, [12, 59])


def test_a_frame_that_leans_on_a_damaged_one_is_refused():
    data = zeroed(encode(options=NO_B_FRAMES), 26)
    with pytest.raises(InvalidRequestError, match=r"media.damaged.*1\.00 s"):
        read(data, [29])


def test_damage_inside_a_packet_is_noticed():
    data = bytearray(encode(options=NO_B_FRAMES))
    offset, size = packet_spans(data)[24]
    data[offset + size // 2 : offset + size] = bytes(size - size // 2)
    with pytest.raises(InvalidRequestError, match=r"media\.damaged"):
        read(data, [28])


def test_frames_clear_of_the_damage_keep_their_pixels_and_times():
    whole = encode(options=NO_B_FRAMES)
    clip = read(zeroed(whole, 50), [3, 49])
    assert clip.source.num_frames == 59
    assert np.array_equal(clip.frames, plain_decode(whole)[[3, 49]])
    clip = read(zeroed(whole, 26), [25, 40])
    assert clip.times == tuple(number / 30 for number in numbers(clip.frames))
    assert np.array_equal(clip.frames, plain_decode(whole)[numbers(clip.frames)])


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", bytes(5000)], ids=len)
def test_what_is_not_a_video_is_refused(data):
    with pytest.raises(InvalidRequestError, match=r"media\.undecodable"):
        read(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "AVIF"])
def test_a_still_image_is_not_taken_for_a_video(kind):
    file = io.BytesIO()
    Image.fromarray(picture(1)).save(file, kind)
    with pytest.raises(InvalidRequestError, match=rf"media.undecodable.*an image \({kind}\)"):
        read(file.getvalue())


def test_a_bare_stream_is_refused_since_its_rate_would_be_a_guess():
    with pytest.raises(InvalidRequestError, match=r"media\.undecodable"):
        read(encode("h264", count=5))


def test_a_concat_list_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(ordinary("mpegts"))
    listing = b"ffconcat version 1.0\nfile private.ts\n"
    assert len(plain_decode(listing)) == 60
    with pytest.raises(InvalidRequestError, match=r"media\.undecodable"):
        read(listing)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx265"),
        ("webm", "libvpx-vp9"),
        ("matroska", "libsvtav1"),
        ("avi", "mpeg4"),
        ("mpegts", "libx264"),
        ("vob", "mpeg2video"),
        ("flv", "flv"),
        ("asf", "wmv2"),
        ("ogg", "libvpx"),
    ],
)
def test_mutated_videos_give_a_clip_or_a_typed_error(container, codec):
    chance = random.Random(0)
    whole = encode(container, codec, count=14)
    outcomes = set()
    for _ in range(60):
        data = bytearray(whole)
        for _ in range(chance.choice([1, 4, 30])):
            # Headers and indexes are at the two ends.
            data[chance.choice([chance.randrange(-900, 900), chance.randrange(len(data))])] = (
                chance.randrange(256)
            )
        try:
            clip = read(data, ends, max_image_pixels=1 << 20)
        except (InvalidRequestError, LimitExceededError):
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert clip.frames.shape == (2, clip.source.height, clip.source.width, 3)
            assert 0 == clip.times[0] <= clip.times[1] <= clip.source.duration
    assert outcomes == {"read", "refused"}
