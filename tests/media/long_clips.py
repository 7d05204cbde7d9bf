"""Long H.264 clips, made quickly by repeating the packets of one group of pictures."""

import io

import av
import numpy as np

from tests.media import clips


def make(seconds, width, height, rate=30, group=60):
    """A slow pan over a blotchy scene, which starts again at each key frame."""
    shape = (height // 16, width // 16 + group, 3)
    blotches = av.VideoFrame.from_ndarray(
        np.random.default_rng(0).integers(256, size=shape, dtype="u1")
    )
    scene = blotches.to_ndarray(width=16 * shape[1], height=height)
    once = clips.encode(
        count=group,
        rate=rate,
        size=(width, height),
        options={"x264-params": f"keyint={group}:scenecut=0", "crf": "28"},
        draw=lambda number, *_: np.ascontiguousarray(scene[:, 2 * number : 2 * number + width]),
    )
    file = io.BytesIO()
    with av.open(io.BytesIO(once)) as source, av.open(file, "w", "mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0], opaque=True)
        packets = [packet for packet in source.demux(video=0) if packet.size]
        for turn in range(seconds * rate // group):
            for packet in packets:
                shift = int(turn * group / (rate * packet.time_base))
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts = packet.pts + shift, packet.dts + shift
                copy.duration, copy.is_keyframe = packet.duration, packet.is_keyframe
                copy.stream, copy.time_base = stream, packet.time_base
                output.mux(copy)
    return file.getvalue()
