"""Makes videos whose frames carry their own number, and reads them the plain way."""

import io
import os
from contextlib import contextmanager
from fractions import Fraction
from functools import cache

import av
import numpy as np

from mmhandoff.core.limits import Limits
from mmhandoff.media import decode_video, plan_video

BITS = 8
QUICK = {
    "libx264": {"preset": "veryfast", "x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0"},
    "libx265": {
        "preset": "ultrafast",
        "x265-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:log-level=none:pools=1",
    },
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "g": "12", "crf": "20", "b": "0"},
    "libvpx": {"deadline": "realtime", "g": "12", "b": "500k"},
    "libsvtav1": {"preset": "12", "g": "12", "svtav1-params": "lp=1"},
    "mpeg4": {"g": "12", "bf": "2", "b": "500k", "sc_threshold": "1000000000"},
    "mpeg2video": {"g": "12", "bf": "2", "b": "500k", "sc_threshold": "1000000000"},
}


def picture(number, width=96, height=64):
    """The number in binary bars, over a moving texture that makes frames depend on each other."""
    y, x = np.mgrid[:height, :width]
    pixels = np.dstack([(x + number) * 7 % 256, y * 5 % 256, (x + y + number) % 16 * 16])
    bars = (number >> (np.arange(width) * BITS // width)) & 1
    pixels[: height // 2] = bars[:, None] * 255
    return pixels.astype(np.uint8)


def numbers(frames):
    """Read back what `picture` wrote on each frame."""
    _, height, width, _ = frames.shape
    columns = ((np.arange(BITS) + 0.5) * width / BITS).astype(int)
    return ((frames[:, height // 4, columns, 1] > 127) @ (1 << np.arange(BITS))).tolist()


@contextmanager
def _same_scheduling():
    """As root, SVT-AV1 makes its caller a real-time thread, which starves every other process."""
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        os.sched_setscheduler(0, *before)


@_same_scheduling()
def encode(
    container="mp4",
    codec="libx264",
    *,
    count=60,
    slots=None,
    rate=30,
    size=(96, 64),
    pix_fmt="yuv420p",
    options=None,
    muxer=None,
    prepare=None,
    draw=picture,
):
    """Frame n shows at slots[n] / rate seconds. `prepare` may change the stream before use."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=muxer or {}) as output:
        stream = output.add_stream(codec, rate, {**QUICK.get(codec, {}), **(options or {})})
        stream.width, stream.height = size
        stream.pix_fmt = pix_fmt
        if prepare:
            prepare(stream)
        for number, slot in enumerate(range(count) if slots is None else slots):
            frame = av.VideoFrame.from_ndarray(draw(number, *size), format="rgb24")
            frame.pts, frame.time_base = slot, 1 / Fraction(rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@cache
def ordinary(container="mp4", codec="libx264"):
    return encode(container, codec)


def recording(container="mpegts", codec="libx264", *, first=0, clock=0, count=20, **settings):
    """Frames numbered from `first`, with a clock that begins at `clock` seconds."""
    settings = {"rate": 10, "draw": lambda n, *size: picture(first + n, *size)} | settings
    start = round(clock * settings["rate"])
    return encode(container, codec, slots=range(start, start + count), **settings)


SLIDE_GREYS = (20, 70, 120, 170, 220)


@cache
def slides(container="mp4", codec="libx264"):
    """A screen recording of 42 s: five slides of one frame each, with half-second fades between.

    Slide n shows from 8.5 n seconds. One more frame marks the end of the last.
    """
    slots, greys = [], []
    for number, grey in enumerate(SLIDE_GREYS):
        start = number * 510
        fade = range(30 if grey != SLIDE_GREYS[-1] else 0)
        slots += [start, *(start + 480 + step for step in fade)]
        greys += [grey, *(grey + 10 + step for step in fade)]
    slots, greys = [*slots, 42 * 60 - 1], [*greys, greys[-1]]

    def draw(number, width, height):
        return np.full((height, width, 3), greys[number], np.uint8)

    return encode(container, codec, slots=slots, rate=60, size=(64, 64), draw=draw)


def remux(data, container, edit=lambda packets: packets, muxer=None):
    """Copy the video's packets, as `edit` leaves them, into another container."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container, muxer) as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in edit([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def packet_spans(data):
    """The offset and size of each packet, in file order."""
    with av.open(io.BytesIO(data)) as source:
        return [(packet.pos, packet.size) for packet in source.demux(video=0) if packet.size]


def index_first(data, folder):
    """Rewrite an MP4 with its index ahead of the frames, which FFmpeg does only on disk."""
    path = folder / "index-first.mp4"
    with (
        av.open(io.BytesIO(data)) as source,
        av.open(str(path), "w", options={"movflags": "faststart"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return path.read_bytes()


def plain_decode(data):
    """The oracle: every frame, as transformers reads them."""
    with av.open(io.BytesIO(data)) as source:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in source.decode(video=0)])


def every_frame(info):
    return range(info.num_frames)


def read(data, choose=every_frame, **limits):
    """`choose` is a sampler, or the indices themselves."""
    return decode_video(data, choose if callable(choose) else lambda _: choose, Limits(**limits))


def plan(data, choose=every_frame, exact=False):
    """Run `plan_video` to its end. `choose` is as in `read`."""
    planning = plan_video(
        data, choose if callable(choose) else lambda _: choose, Limits(), exact=exact
    )
    while True:
        try:
            next(planning)
        except StopIteration as done:
            return done.value


def zeroed(data, number):
    """The same file, with nothing but zeros in one packet."""
    offset, size = packet_spans(data)[number]
    return data[:offset] + bytes(size) + data[offset + size :]


def mispredicted(count=60, **settings):
    """Its headers promise `count` frames, but the last does not decode. `settings` are `encode`'s.

    A plan finds out only at the end, and an exact one has `count - 1` sound frames.
    """
    options = {"x264-params": "keyint=12:scenecut=0:bframes=0"}
    return zeroed(encode(count=count, options=options, **settings), count - 1)
