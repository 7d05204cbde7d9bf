"""How many threads a video's decoder gets, and how much memory it may then hold."""

from __future__ import annotations

import os

from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame

from mmhandoff.media.display import Display, has_alpha

# Each decoding thread holds frames of its own, which takes too much memory past this size.
_MAX_THREADED_PIXELS = 1 << 24
_MAX_THREADS = 4
# Below level 6, which each codec numbers in its own way, reference frames have at most this many
# pixels together.
_LEVEL_6 = {"h264": 60, "hevc": 180}
_REFERENCE_PIXELS = 54_000_000
_FIXED_BYTES = 8 << 20
# The container's own index, and the arrays that check the prediction.
BYTES_PER_PACKET = 128


def num_threads(decoder: VideoCodecContext) -> int:
    """At most half the cores, since the tower and other requests need the rest."""
    if decoder.width * decoder.height > _MAX_THREADED_PIXELS:
        return 1
    return max(1, min(_MAX_THREADS, len(os.sched_getaffinity(0)) // 2))


def decoder_bytes(decoder: VideoCodecContext, first: VideoFrame, display: Display) -> int:
    """An upper estimate for a stream that keeps to its level and to the size of `first`."""
    pixels = first.width * first.height
    # Beside the references: one for each thread, one on its way out, and one being converted.
    num_frames = _max_references(decoder, pixels) + num_threads(decoder) + 2
    # Motion vectors and borders add up to a byte a pixel.
    frame_bytes = pixels * (first.format.padded_bits_per_pixel + 8) // 8
    # RGB three times: the frame last given, the next, and its upright copy. Blending takes more.
    shown_bytes = display.size[0] * display.size[1] * (24 if has_alpha(first) else 9)
    return num_frames * frame_bytes + shown_bytes + _FIXED_BYTES


def _max_references(decoder: VideoCodecContext, pixels: int) -> int:
    codec = decoder.codec.canonical_name
    if codec not in _LEVEL_6:
        return 8  # as in VP9 and AV1
    if 0 < (decoder.level or 0) < _LEVEL_6[codec]:
        return min(16, max(6, _REFERENCE_PIXELS // pixels))
    return 16
