import io
import json
import struct
import subprocess
import sys
import zlib
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from mmhandoff.core.errors import LimitExceededError
from tests.media import clips, sounds, stills

HUGE = (8192, 4352)  # 51 MiB as decoded
SMALL_CAP = {"max_image_pixels": 1 << 20}


@pytest.fixture
def capped(tmp_path):
    def run(data, num_frames=0, spare_mib=96, **limits):
        """Return the outcome, and the MiB spent on it."""
        path = tmp_path / "media"
        path.write_bytes(data)
        arguments = [str(path), str(spare_mib), str(num_frames), json.dumps(limits)]
        done = subprocess.run(
            [sys.executable, "-m", "tests.media.capped", *arguments],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return tuple(json.loads(done.stdout))

    return run


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "HEIF", "AVIF"]),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"icc_profile": b"makes it the extended layout"}),
    ],
)
def test_an_image_may_have_exactly_the_limit(kind, options):
    data = stills.save(stills.quarters(), kind, **options)
    assert stills.read(data, max_image_pixels=2048).shape == (32, 64, 3)
    with pytest.raises(LimitExceededError, match=r"limit.image_pixels.*64x32.*2048.*2047"):
        stills.read(data, max_image_pixels=2047)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "HEIF", "AVIF"])
def test_pillows_own_cap_neither_applies_nor_is_changed(kind, monkeypatch):
    data = stills.save(stills.quarters(), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert stills.read(data).shape == (32, 64, 3)
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize("kind", ["TIFF", "WEBP"])
def test_pillows_own_cap_is_reported_as_a_limit_where_a_reader_insists(kind, monkeypatch):
    data = stills.save(stills.quarters(), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(LimitExceededError, match=r"limit.image_pixels.*Pillow's own cap"):
        stills.read(data)


@pytest.mark.parametrize(
    ("name", "found"), [("image_pixels", 96 * 64), ("video_pixels", 3 * 96 * 64), ("frames", 3)]
)
def test_a_video_may_have_exactly_the_limit(name, found):
    assert len(clips.read(clips.ordinary(), [0, 0, 9], **{f"max_{name}": found}).frames) == 3
    with pytest.raises(LimitExceededError, match=rf"limit.{name}.*{found}.*{found - 1}"):
        clips.read(clips.ordinary(), [0, 0, 9], **{f"max_{name}": found - 1})


def test_a_frame_is_held_to_the_limit_as_displayed():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(10)

    with pytest.raises(LimitExceededError, match=r"limit.image_pixels.*960x64"):
        clips.read(clips.encode(count=1, prepare=widen), max_image_pixels=10_000)


def black_png(side):
    return stills.png((side, side), 1, 0, zlib.compress(bytes(side * (1 + side // 8)), 1))


def test_a_small_png_of_too_many_pixels_is_refused_before_it_is_unpacked(capped):
    data = black_png(16_400)
    outcome, spent_mib = capped(data)
    assert outcome == "limit.image_pixels" and spent_mib < 16
    assert capped(data, max_image_pixels=1 << 30)[0] == "media.out_of_memory"  # The cap is real.


def test_readers_that_allocate_on_opening_are_stopped_first(capped):
    gif = bytearray(stills.save(stills.quarters(), "GIF", disposal=2))
    struct.pack_into("<HH", gif, 6, 12_000, 12_000)
    struct.pack_into("<HH", gif, gif.index(b",\0\0\0\0") + 5, 12_000, 12_000)
    webp = bytearray(stills.save(stills.quarters(), "WEBP"))
    struct.pack_into("<HH", webp, 26, 16_000, 16_000)
    for data in (gif, webp):
        outcome, spent_mib = capped(data, **SMALL_CAP)
        assert outcome == "limit.image_pixels" and spent_mib < 16


@cache
def flat(container, codec, size, count=1):
    def draw(_, width, height):
        return np.zeros((height, width, 3), np.uint8)

    options = {"preset": "ultrafast"} if codec == "libx264" else None
    return clips.encode(container, codec, count=count, size=size, draw=draw, options=options)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "flv", "vob", "asf"])
def test_a_huge_frame_is_refused_before_it_is_decoded(container, capped):
    data = clips.remux(flat("mp4", "libx264", HUGE), "mpegts")
    data = clips.remux(data, container)
    outcome, spent_mib = capped(data, 1, **SMALL_CAP)
    assert outcome == "limit.image_pixels" and spent_mib < 40


def test_a_stream_that_grows_midway_is_refused_before_the_frame_is_decoded(capped):
    huge = clips.remux(flat("mp4", "libx264", HUGE), "mpegts")
    outcome, spent_mib = capped(clips.ordinary("mpegts") + huge, 2, **SMALL_CAP)
    assert outcome == "limit.image_pixels" and spent_mib < 40


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9", "libsvtav1", "mpeg4"])
def test_a_frame_that_grows_past_the_limit_is_not_taken_for_damage(codec):
    container = "webm" if codec in ("libvpx-vp9", "libsvtav1") else "mpegts"
    # With fewer than three frames, x265 leaves its decode timestamps uninitialised.
    large = flat(container, codec, (1920, 1280), 3)

    def grow(packets):
        last = packets[-1]
        with av.open(io.BytesIO(large)) as source:
            packet = av.Packet(bytes(next(source.demux(video=0))))
        packet.pts = packet.dts = max(p.pts for p in packets) + last.duration
        packet.time_base, packet.is_keyframe = last.time_base, True
        return [*packets, packet]

    data = clips.remux(clips.ordinary(container, codec), container, grow)
    assert clips.read(data, lambda info: [info.num_frames - 1]).frames.max() < 8
    with pytest.raises(LimitExceededError, match=r"limit\.image_pixels"):
        clips.read(data, [0], max_image_pixels=10_000)


def test_a_recording_that_turns_takes_no_more_than_the_plan_says(capped):
    data = flat("mpegts", "libx264", (720, 1280), 10) + flat("mpegts", "libx264", (1280, 720), 10)
    outcome, spent_mib = capped(data, -20, spare_mib=512)
    assert outcome == "decoded" and spent_mib <= clips.plan(data).decoder_bytes / 2**20


def test_a_joined_file_is_held_to_the_limit_too():
    data = clips.ordinary("flv") + flat("flv", "libx264", (1920, 1280))
    with pytest.raises(LimitExceededError, match=r"limit\.image_pixels"):
        clips.read(data, [0], max_image_pixels=10_000)


def test_too_many_sampled_pixels_are_refused_before_any_are_kept(capped):
    data = flat("mp4", "libx264", (1280, 720), 4)
    assert capped(data, 2049)[0] == "limit.frames"
    assert capped(data, 2000, max_video_pixels=1 << 30)[0] == "limit.video_pixels"
    assert capped(data, 2000)[0] == "media.out_of_memory"  # The cap is real.


def test_only_the_sampled_frames_are_kept(capped):
    data = flat("mp4", "libx264", (640, 360), 600)  # 400 MiB as RGB, 200 MiB as decoded
    assert capped(data, 32, spare_mib=160)[0] == "decoded"


@pytest.mark.parametrize(
    ("codec", "pix_fmt", "options"),
    [
        ("libx264", "yuv420p", {"preset": "ultrafast", "x264-params": "ref=16:bframes=3"}),
        ("libx265", "yuv420p10le", None),
    ],
)
def test_streamed_frames_take_no_more_than_the_plan_says(codec, pix_fmt, options, capped):
    def draw(number, width, height):
        return np.full((height, width, 3), number, np.uint8)

    data = clips.encode("mp4", codec, size=(960, 540), pix_fmt=pix_fmt, options=options, draw=draw)
    outcome, spent_mib = capped(data, -60, spare_mib=512)
    assert outcome == "decoded"
    assert spent_mib <= clips.plan(data).decoder_bytes / 2**20
    assert spent_mib < 60 * 960 * 540 * 3 / 2**20 * 0.75  # less than keeping them would take


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: sounds.silent_flac(2000), "limit.audio_seconds"),  # 4 GB as decoded
        (lambda: sounds.silent_flac(2000, in_one_packet=True), "media.damaged"),
        (lambda: sounds.wav(bytes(1 << 20), rate=2**31 - 1), "media.unsupported"),
        (lambda: sounds.wav(bytes(60), rate=1), "media.unsupported"),
        (lambda: sounds.wav(bytes(1 << 20), channels=500), "media.unsupported"),
    ],
    ids=["no length", "one packet", "fast", "slow", "channels"],
)
def test_audio_is_refused_before_it_takes_the_memory(capped, make, rule):
    outcome, mib = capped(make(), "audio", max_audio_seconds=60)
    assert outcome == rule
    assert mib < 48


def test_audio_takes_little_more_memory_than_its_samples(capped):
    data = sounds.wav(bytes(600 * 48000 * 2), rate=48000, channels=2, bits=8)  # 37 MiB of samples
    outcome, mib = capped(data, "audio")
    assert outcome == "decoded"
    assert mib < 64
    assert capped(data, "audio", spare_mib=24)[0] == "media.out_of_memory"
