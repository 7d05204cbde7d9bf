import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mmhandoff.core.errors import InternalError, InvalidRequestError
from mmhandoff.media import VideoInfo
from tests.media.clips import (
    encode,
    index_first,
    numbers,
    ordinary,
    picture,
    plain_decode,
    read,
    recording,
    remux,
)

SPARSE = [0, 11, 11, 34, 35, 48]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mp4", "libx265"),
        ("mp4", "libvpx-vp9"),
        ("mp4", "libsvtav1"),
        ("mp4", "mpeg4"),
        ("mov", "libx264"),
        ("matroska", "libx264"),
        ("matroska", "libx265"),
        ("webm", "libvpx"),
        ("webm", "libvpx-vp9"),
        ("webm", "libsvtav1"),
        ("avi", "libx264"),
        ("avi", "mpeg4"),
        ("mpegts", "libx264"),
        ("mpegts", "libx265"),
        ("mpegts", "mpeg2video"),
        ("mpeg", "mpeg1video"),
        ("vob", "mpeg2video"),
        ("vob", "libx264"),
        ("flv", "flv"),
        ("flv", "libx264"),
        ("asf", "wmv2"),
        ("asf", "libx264"),
        ("ogg", "libvpx"),
    ],
)
def test_sampled_frames_are_those_of_a_plain_decode(container, codec):
    data = ordinary(container, codec)
    clip = read(data, SPARSE)
    assert clip.source == VideoInfo(num_frames=60, fps=30.0, duration=2.0, width=96, height=64)
    assert numbers(clip.frames) == list(clip.indices) == SPARSE
    assert clip.times == tuple(index / 30 for index in SPARSE)
    assert np.array_equal(clip.frames, plain_decode(data)[SPARSE])
    assert clip.frames.flags.writeable and clip.frames.flags.c_contiguous


@pytest.mark.parametrize(
    ("container", "codec", "pix_fmt", "size"),
    [
        ("mp4", "libx264", "yuv420p10le", (96, 64)),
        ("mp4", "libx265", "yuv420p10le", (96, 64)),
        ("mp4", "libx264", "yuv444p", (97, 63)),
        ("mp4", "libx264", "yuv420p", (854, 482)),
        ("webm", "libvpx-vp9", "yuv420p", (97, 63)),
        ("avi", "mjpeg", "yuvj420p", (96, 64)),
        ("mov", "prores", "yuv422p10le", (96, 64)),
    ],
)
def test_deep_and_odd_sized_frames_are_those_of_a_plain_decode(container, codec, pix_fmt, size):
    data = encode(container, codec, count=14, pix_fmt=pix_fmt, size=size)
    clip = read(data, [1, 13])
    assert (clip.source.width, clip.source.height) == size
    assert numbers(clip.frames) == [1, 13]
    assert np.array_equal(clip.frames, plain_decode(data)[[1, 13]])


def test_the_index_may_be_at_either_end_and_the_data_a_bytearray(tmp_path):
    last, first = ordinary(), index_first(ordinary(), tmp_path)
    assert last.index(b"moov") > last.index(b"mdat") and first.index(b"moov") < first.index(b"mdat")
    assert np.array_equal(read(bytearray(first), SPARSE).frames, read(last, SPARSE).frames)


def test_a_fragmented_mp4_has_no_frame_count_but_is_counted():
    data = encode(muxer={"movflags": "frag_keyframe+empty_moov"})
    assert numbers(read(data).frames) == list(range(60))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", [0, 1, 2, 3])
def test_a_tagged_clip_is_turned_upright(container, quarters, mirrored):
    def tag(stream):  # Anticlockwise, then mirrored.
        stream.set_display_rotation(90 * quarters, hflip=mirrored)

    data = encode(container, count=2, prepare=tag)
    upright = np.rot90(plain_decode(data), quarters, axes=(1, 2))
    clip = read(data)
    assert np.array_equal(clip.frames, upright[:, :, ::-1] if mirrored else upright)
    assert (clip.source.width, clip.source.height) == ((64, 96) if quarters % 2 else (96, 64))


def test_a_phones_portrait_matrix_turns_the_top_of_the_frame_to_the_right():
    data = bytearray(encode(count=1, draw=lambda _, *size: picture(255, *size)))
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, 0, 1 << 16, 0, -1 << 16, 0)
    frame = read(data).frames[0]
    assert frame.shape == (96, 64, 3)
    assert frame[:, 40:].min() > 240 > frame[:, :24].mean()


def test_a_slanted_clip_is_refused():
    with pytest.raises(InvalidRequestError, match=r"media.unsupported.*rotated by \d+ degrees"):
        read(encode(count=1, prepare=lambda stream: stream.set_display_rotation(30)))


def test_an_flv_from_a_live_server_is_read():
    facts = b"\2\0\x0aonMetaData\3\0\6Server\2\0\x0aNGINX RTMP\0\0\x09"
    tag = struct.pack(">I7x", 18 << 24 | len(facts)) + facts
    data = ordinary("flv")[:13] + tag + struct.pack(">I", len(tag)) + ordinary("flv")[13:]
    with av.open(io.BytesIO(data)) as source:
        assert source.format.name == "live_flv"
    assert numbers(read(data, SPARSE).frames) == SPARSE


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "vob", "flv"])
def test_wide_pixels_are_made_square(container):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    clip = read(encode(container, count=6, prepare=widen))
    assert (clip.source.width, clip.source.height) == (128, 64)
    assert clip.frames.shape == (6, 64, 128, 3)
    assert numbers(clip.frames) == list(range(6))


def test_pixels_are_made_square_before_the_turn():
    def tag(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    frames = read(encode(count=6, prepare=tag)).frames
    assert frames.shape == (6, 192, 64, 3)
    assert numbers(np.rot90(frames, -1, axes=(1, 2))) == list(range(6))


def test_a_stream_that_changes_size_keeps_its_first_size():
    larger = encode("mpegts", count=12, size=(192, 128), draw=lambda n, *s: picture(n + 12, *s))
    clip = read(encode("mpegts", count=12) + larger)
    assert clip.frames.shape == (24, 64, 96, 3)
    assert numbers(clip.frames) == list(range(24))


def white(_, width, height):
    return np.full((height, width, 3), 255, np.uint8)


@pytest.mark.parametrize("container", ["mpegts", "flv"])
@pytest.mark.parametrize(
    ("first", "then", "rows", "columns"),
    [
        ((64, 96), (96, 64), (26, 69), (0, 64)),
        ((96, 64), (64, 96), (0, 64), (26, 69)),
        ((64, 96), (640, 320), (32, 64), (0, 64)),
        ((96, 64), (16, 16), (0, 64), (16, 80)),
    ],
)
def test_a_frame_of_another_shape_is_fitted_between_black_bars(
    container, first, then, rows, columns
):
    data = b"".join(encode(container, count=6, size=size, draw=white) for size in (first, then))
    expected = np.zeros((2, *first[::-1], 3), bool)
    expected[0] = expected[1, slice(*rows), slice(*columns)] = True
    assert np.array_equal(read(data, [5, 6]).frames > 127, expected)


def test_a_recording_that_turns_keeps_its_frames_and_times():
    def turn(packets):
        with av.open(io.BytesIO(recording("webm", "libvpx-vp9", first=20, clock=2))) as landscape:
            return packets + [packet for packet in landscape.demux(video=0) if packet.size]

    clip = read(remux(recording("webm", "libvpx-vp9", size=(64, 96)), "webm", turn))
    assert numbers(clip.frames[:20]) + numbers(clip.frames[20:, 26:69]) == list(range(40))
    assert clip.times == tuple(index / 10 for index in range(40))


def test_a_frame_is_fitted_by_the_shape_that_it_shows_at():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    wide = encode("mpegts", count=6, size=(64, 64), draw=white, prepare=widen)
    square = encode("mpegts", count=6, draw=white)
    for data in wide + square, square + wide:
        frames = read(data).frames
        assert frames.shape == (12, 64, 96, 3) and frames.min() > 240


def with_company(container, *, cover, footage):
    """An audio track first, then perhaps a cover, then perhaps the ordinary clip."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output, av.open(io.BytesIO(ordinary())) as source:
        audio = output.add_stream("aac", 8000, layout="mono")
        if cover:
            art = output.add_stream("mjpeg", width=32, height=32, pix_fmt="yuvj420p")
            art.disposition = av.stream.Disposition.attached_pic
        if footage:
            video = output.add_stream_from_template(source.streams.video[0])
        if cover:
            output.mux(art.encode(av.VideoFrame.from_ndarray(picture(255, 32, 32))))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        output.mux(audio.encode(silence) + audio.encode())
        for packet in source.demux() if footage else ():
            if packet.size:
                packet.stream = video
                output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_a_longer_audio_track_ahead_of_the_picture_changes_nothing(container):
    clip = read(with_company(container, cover=False, footage=True), SPARSE)
    assert clip.source == VideoInfo(60, 30.0, 2.0, 96, 64)
    assert numbers(clip.frames) == SPARSE


def test_cover_art_ahead_of_the_picture_is_passed_over():
    data = with_company("mp4", cover=True, footage=True)
    # FFmpeg writes the cover after the tracks. Both are in the last box, so they can swap.
    tracks, cover = data.index(b"trak", data.rindex(b"moov")) - 4, data.rindex(b"udta") - 4
    data = data[:tracks] + data[cover:] + data[tracks:cover]
    with av.open(io.BytesIO(data)) as source:
        assert source.streams.video[0].width == 32
    assert numbers(read(data, SPARSE).frames) == SPARSE


@pytest.mark.parametrize("cover", [False, True])
def test_sound_alone_is_not_a_video(cover):
    with pytest.raises(InvalidRequestError, match=r"media\.no_video_stream"):
        read(with_company("mp4", cover=cover, footage=False))


def gif(frames, **options):
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], **options)
    return file.getvalue()


def numbered_gif(delays_ms):
    frames = [Image.fromarray(picture(number)) for number in range(len(delays_ms))]
    return gif(frames, duration=delays_ms, loop=0)


def test_a_gif_plays_once_at_its_own_rate():
    data = numbered_gif([40] * 10)
    clip = read(data)
    assert clip.source == VideoInfo(10, 25.0, 0.4, 96, 64)
    assert numbers(clip.frames) == list(range(10))
    assert np.array_equal(clip.frames, plain_decode(data))


def test_a_gifs_uneven_delays_are_its_frame_times():
    clip = read(numbered_gif([100, 500, 20, 380]))
    assert clip.times == (0.0, 0.1, 0.6, 0.62)
    assert (clip.source.fps, clip.source.duration) == (4.0, 1.0)


def test_a_gif_without_delays_plays_as_in_a_browser():
    assert read(numbered_gif([0, 0, 0])).times == (0.0, 0.1, 0.2)


@pytest.mark.parametrize(("disposal", "leaves_a_trail"), [(1, True), (2, False)])
def test_a_transparent_gif_is_painted_on_white(disposal, leaves_a_trail):
    frames, expected = [], np.full((3, 8, 24, 3), 255, np.uint8)
    for number in range(3):
        frame = Image.new("P", (24, 8))
        frame.putpalette([0, 0, 0, 200, 0, 0])
        frame.paste(1, (number * 8, 0, number * 8 + 8, 8))
        frames.append(frame)
        expected[number, :, 0 if leaves_a_trail else number * 8 : number * 8 + 8] = (200, 0, 0)
    data = gif(frames, duration=100, transparency=0, disposal=disposal, optimize=False)
    assert np.array_equal(read(data).frames, expected)


def test_a_video_with_alpha_is_painted_on_white():
    file = io.BytesIO()
    with av.open(file, "w", "mov") as output:
        stream = output.add_stream("png", 30, width=3, height=1, pix_fmt="rgba")
        pixels = np.array([[[0, 0, 0, 0], [0, 0, 0, 102], [9, 8, 7, 255]]], np.uint8)
        output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")) + stream.encode())
    assert read(file.getvalue()).frames.tolist() == [[[[255] * 3, [153] * 3, [9, 8, 7]]]]


@pytest.mark.parametrize("kind", [ValueError, EOFError, av.error.InvalidDataError])
def test_the_samplers_own_error_passes_through(kind):
    error = kind(1, "too few frames")

    def choose(info):
        raise error

    with pytest.raises(kind) as caught:
        read(ordinary(), choose)
    assert caught.value is error


def test_numpy_indices_come_back_as_python_numbers():
    clip = read(ordinary(), np.array([3, 30]))
    assert [type(value) for value in clip.indices + clip.times] == [int, int, float, float]


@pytest.mark.parametrize("indices", [[-1], [60], [5, 4]])
def test_a_sampler_that_breaks_its_contract_is_our_fault(indices):
    with pytest.raises(InternalError, match=r"media\.bad_sampler"):
        read(ordinary(), indices)


def test_sampling_no_frames_is_refused():
    with pytest.raises(InvalidRequestError, match=r"media\.no_frames_sampled"):
        read(ordinary(), [])
