from itertools import pairwise

import numpy as np
import pytest

from mmhandoff.media import MispredictedError
from tests.media.clips import (
    QUICK,
    encode,
    mispredicted,
    numbers,
    ordinary,
    plain_decode,
    plan,
    read,
    remux,
)

OPEN_GROUPS = {"x264-params": QUICK["libx264"]["x264-params"] + ":open-gop=1"}


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mpegts", "libx264"),
        ("matroska", "libx265"),
        ("webm", "libvpx-vp9"),
        ("mp4", "libsvtav1"),
    ],
)
def test_groups_without_a_wanted_frame_are_not_decoded(container, codec, decoded):
    assert numbers(read(ordinary(container, codec), [26]).frames) == [26]
    assert 26 in decoded
    assert not set(decoded) & {*range(12, 20), *range(36, 44)}


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("avi", "mpeg4")])
def test_a_dense_sampling_decodes_the_clip_once(container, codec, decoded):
    assert numbers(read(ordinary(container, codec)).frames) == list(range(60))
    assert len(decoded) <= 60 + 3  # The first frame, which takes three packets, is read twice.


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", OPEN_GROUPS),
        ("mpegts", "libx264", OPEN_GROUPS),
        ("avi", "libx264", OPEN_GROUPS),
        ("mp4", "libx265", None),  # Its groups are open by default.
        ("mp4", "libx264", {"x264-params": "keyint=12:intra-refresh=1:bframes=0:scenecut=0"}),
    ],
)
def test_each_frame_alone_is_right_where_groups_lean_on_each_other(container, codec, options):
    data = encode(container, codec, count=40, options=options)
    expected = plain_decode(data)
    assert numbers(expected) == list(range(40))
    for index in range(40):
        clip = read(data, [index])
        assert clip.source.num_frames == 40
        assert np.array_equal(clip.frames[0], expected[index]), index


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(
    ("codec", "options"),
    [("libx264", {"x264-params": "bframes=0"}), ("libx265", None), ("libvpx-vp9", None)],
)
def test_false_key_frame_flags_do_no_harm(container, codec, options):
    def flag_all(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    data = encode("mp4", codec, options=options)
    clip = read(remux(data, container, flag_all), [7, 29, 40])
    assert np.array_equal(clip.frames, plain_decode(data)[[7, 29, 40]])


def test_b_frames_stamped_in_decoding_order_keep_their_places():
    def forget_order(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * 512
        # Ending on a key frame leaves no B-frames in the tail to give the false order away.
        while not packets[-1].is_keyframe:
            packets.pop()
        return packets

    data = remux(encode(count=49, options=OPEN_GROUPS), "mp4", forget_order)
    for index in range(40):
        clip = read(data, [index])
        assert (numbers(clip.frames), clip.times) == ([index], (index / 30,))


def in_parts(planned, *cuts):
    parts = (planned.frames(start, stop) for start, stop in pairwise((0, *cuts, None)))
    return [frame for part in parts for frame in part if frame is not None]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", None),
        ("mpegts", "libx264", None),
        ("avi", "libx264", OPEN_GROUPS),
        ("mp4", "libx265", None),
        ("webm", "libvpx-vp9", None),
        ("vob", "mpeg2video", None),
    ],
)
def test_a_video_read_in_parts_is_the_video_read_whole(container, codec, options, exact):
    data, indices = encode(container, codec, options=options), [0, 11, 11, 12, 23, 34, 35, 48, 59]
    planned, expected = plan(data, indices, exact), read(data, indices).frames
    for cut in range(1, len(indices) - 1):
        assert np.array_equal(in_parts(planned, cut, cut + 1), expected), cut


def test_a_part_decodes_only_its_own_groups(decoded):
    planned = plan(ordinary(), [2, 26, 40])
    decoded.clear()
    assert numbers(np.stack([each for each in planned.frames(1, 2) if each is not None])) == [26]
    assert set(decoded) <= set(range(24, 36))


def test_the_last_part_finds_that_the_end_of_a_video_is_not_as_promised():
    with pytest.raises(MispredictedError):
        in_parts(plan(mispredicted(), [2, 26]), 1)


def test_a_part_that_meets_an_unexpected_frame_does_not_vouch_for_the_others():
    """Read whole, the frames given so far are compared with a scan's. Damage can shift them."""
    data, indices = encode("mpegts", options=OPEN_GROUPS), range(0, 60, 4)
    with pytest.raises(MispredictedError):
        in_parts(plan(data, indices), *range(1, len(indices)))
    exact = in_parts(plan(data, indices, exact=True), *range(1, len(indices)))
    assert np.array_equal(exact, read(data, indices).frames)
