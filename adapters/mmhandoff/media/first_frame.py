"""Decodes a video's first frame, for what its headers do not say."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from fractions import Fraction

import av
from av.video.frame import VideoFrame

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.display import Display
from mmhandoff.media.footprint import decoder_bytes
from mmhandoff.media.track import Track

# An undamaged video gives a frame within this many packets. They are decoded without a pause, so
# that a video does not wait for its turn while it holds a decoder that no budget counts.
_UNPAUSED_PACKETS = 4


@dataclass(frozen=True)
class FirstFrame:
    packet: int | None  # the number of its packet; None if the decoder met a fault on the way
    display: Display
    decoder_bytes: int
    claimed_rate: Fraction | None  # by the codec, as against the container
    is_reordered: bool  # the stream may have B-frames


def first_frame(track: Track) -> Generator[None, None, FirstFrame]:
    """`track` is of the first file alone, whose decoder may hold the frame back to its end."""
    frames: list[VideoFrame] = []
    is_undamaged = True
    for number, packet in track.packets():
        if number >= _UNPAUSED_PACKETS:
            yield None
        try:
            if frames := track.decode(number, packet):
                break
        except av.FFmpegError:
            is_undamaged = False
    frames = frames or track.drain()
    if not frames:
        raise InvalidRequestError("media.undecodable", "no frame of the video can be decoded")
    first = frames[0]
    pixel_aspect = track.stream.sample_aspect_ratio or track.decoder.sample_aspect_ratio
    display = Display.of(first, pixel_aspect)
    return FirstFrame(
        packet=first.pts if is_undamaged and not first.is_corrupt else None,
        display=display,
        decoder_bytes=decoder_bytes(track.decoder, first, display),
        claimed_rate=track.decoder.framerate,
        is_reordered=track.decoder.has_b_frames,
    )
