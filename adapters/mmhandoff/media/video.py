"""Decodes the frames that a sampler chooses from a video."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from mmhandoff.core.errors import InternalError, InvalidRequestError, OverloadedError
from mmhandoff.core.limits import Limits
from mmhandoff.media.display import Display
from mmhandoff.media.full_scan import ends_inside_a_frame, full_scan, read_scanned
from mmhandoff.media.packet_index import PacketIndex, index_packets, predict
from mmhandoff.media.seeking import MispredictedError, read_predicted
from mmhandoff.media.timing import Timing
from mmhandoff.media.track import open_track


@dataclass(frozen=True)
class VideoInfo:
    num_frames: int  # those that decode, not those that the container claims
    fps: float  # the stream's rate if it is constant, else the mean
    duration: float  # seconds: num_frames over the rate
    width: int  # as displayed: after pixel aspect and rotation
    height: int


@dataclass(frozen=True)
class Clip:
    frames: NDArray[np.uint8]  # [N, H, W, 3], one for each index; writable and contiguous
    indices: tuple[int, ...]
    times: tuple[float, ...]  # seconds from the first frame; index / fps at a constant rate
    source: VideoInfo


Sampler = Callable[[VideoInfo], Sequence[int]]


def decode_video(data: bytes | bytearray, choose: Sampler, limits: Limits) -> Clip:
    """Decode the frames at `choose(info)`, which are in range and do not decrease.

    `choose` is called again if the frames that decode are not those that the headers promise.
    Its exceptions pass through.
    """
    try:
        return _decode(data, choose, limits)
    except MemoryError as error:
        raise OverloadedError("media.out_of_memory", "no memory is free for the video") from error


def _decode(data: bytes | bytearray, choose: Sampler, limits: Limits) -> Clip:
    with open_track(data, limits) as track:
        packet_index = index_packets(track)
    width, height = packet_index.display.size
    limits.enforce("image_pixels", width * height, f"pixels in a frame shown at {width}x{height}")
    if packet_index.hides_a_cut and ends_inside_a_frame(data, packet_index, limits):
        packet_index.is_broken[-1] = True
    elif packet_index.is_regular:
        with suppress(MispredictedError):
            return _decode_predicted(data, packet_index, choose, limits)
    return _decode_scanned(data, packet_index, choose, limits)


def _decode_predicted(
    data: bytes | bytearray, packet_index: PacketIndex, choose: Sampler, limits: Limits
) -> Clip:
    order = predict(packet_index)
    clip = _blank_clip(
        packet_index.display, packet_index.timing(order, packet_index.stamps[order]), choose, limits
    )
    with open_track(data, limits) as track:
        frames = read_predicted(track, packet_index, order, clip.indices)
        _fill(clip, frames, packet_index.display)
        for _ in frames:  # The rest is checked too: the count and the times rest on it.
            pass
    return clip


def _decode_scanned(
    data: bytes | bytearray, packet_index: PacketIndex, choose: Sampler, limits: Limits
) -> Clip:
    with open_track(data, limits) as track:
        scan = full_scan(track, packet_index)
    clip = _blank_clip(
        packet_index.display, packet_index.timing(scan.order, scan.stamps), choose, limits
    )
    for index, seconds in zip(clip.indices, clip.times, strict=True):
        if scan.is_spoilt[index]:
            raise InvalidRequestError(
                "media.damaged", f"the video is damaged at or just before {seconds:.2f} s"
            )
    with open_track(data, limits) as track:
        _fill(clip, read_scanned(track, scan), packet_index.display)
    return clip


def _blank_clip(display: Display, timing: Timing, choose: Sampler, limits: Limits) -> Clip:
    width, height = display.size
    total = timing.num_frames
    source = VideoInfo(total, float(timing.rate), float(total / timing.rate), width, height)
    chosen = choose(source)
    limits.enforce("frames", len(chosen), "frames sampled from the video")
    limits.enforce(
        "video_pixels",
        len(chosen) * width * height,
        f"pixels in {len(chosen)} frames of {width}x{height}",
    )
    indices = tuple(int(index) for index in chosen)
    if not indices:
        raise InvalidRequestError(
            "media.no_frames_sampled",
            f"the sampling options pick none of the video's {total} frames",
        )
    if any(a > b for a, b in pairwise((0, *indices, total - 1))):
        raise InternalError(
            "media.bad_sampler", f"the sampler's indices decrease, or leave 0 to {total - 1}"
        )
    frames = np.empty((len(indices), height, width, 3), np.uint8)
    return Clip(frames, indices, tuple(map(timing.seconds, indices)), source)


def _fill(clip: Clip, frames: Iterable[tuple[int, VideoFrame]], display: Display) -> None:
    """Take from `frames`, which come in order, until the clip is full."""
    scaler = VideoReformatter()
    slot = 0
    for index, frame in frames:
        if index != clip.indices[slot]:
            continue
        repeats = clip.indices.count(index)
        clip.frames[slot : slot + repeats] = display.show(frame, scaler)
        slot += repeats
        if slot == len(clip.indices):
            return
    raise InvalidRequestError(
        "media.undecodable", f"frame {clip.indices[slot]} of the video cannot be decoded"
    )
