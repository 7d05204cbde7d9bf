"""Finds a video's frames by decoding them all, where its headers cannot be trusted."""

from __future__ import annotations

from array import array
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.packet_index import PacketIndex
from mmhandoff.media.track import Track


@dataclass(frozen=True)
class FullScan:
    order: NDArray[np.int64]  # [frames]: the packet that holds each frame
    stamps: NDArray[np.int64]  # [frames]: presentation time, in ticks
    is_spoilt: NDArray[np.bool_]  # [frames]: whole itself, but perhaps built on a damaged frame
    is_frame: NDArray[np.bool_]  # for each picture that the decoder gives: whether it counts


def full_scan(track: Track, packet_index: PacketIndex) -> Generator[None, None, FullScan]:
    """Decode the whole video, and keep no pixels."""
    numbers, key_flags = array("q"), bytearray()
    is_damaged = packet_index.is_broken.copy()
    for picture in _pictures(track, is_damaged):
        if picture is None:
            yield None
            continue
        if picture.pts is None:
            raise InvalidRequestError("media.no_frame_rate", "a frame has no timestamp")
        numbers.append(picture.pts)
        key_flags.append(picture.key_frame)
        is_damaged[picture.pts] |= picture.is_corrupt
    order, is_key = np.frombuffer(numbers, np.int64), np.frombuffer(key_flags, np.bool_)

    is_frame = ~is_damaged[order]
    if len(order) and (not packet_index.is_key[0] or is_damaged[: order[0] + 1].any()):
        # With no key frame to build on, some decoders paint onto grey.
        is_frame &= np.logical_or.accumulate(is_key & is_frame)
    if track.format == "avi" and is_damaged[-1] and (depth := track.decoder.reorder_depth):
        # These may show after B-frames that were cut off, and AVI does not say how many.
        is_frame[-depth:] = False
    # AVI stamps packets in decoding order, so the nth picture takes the nth time.
    stamps = np.sort(packet_index.stamps[order])[is_frame]
    order, is_key = order[is_frame], is_key[is_frame]
    if not len(order):
        raise InvalidRequestError("media.undecodable", "no whole frame of the video can be decoded")

    # A frame may build on any packet from the last key frame up to its own.
    last_key = order[np.maximum.accumulate(np.where(is_key, np.arange(len(order)), 0))]
    faults_so_far = np.cumsum(is_damaged)
    return FullScan(order, stamps, faults_so_far[order] > faults_so_far[last_key], is_frame)


def read_scanned(
    track: Track, scan: FullScan, last: int
) -> Iterator[tuple[int, VideoFrame] | None]:
    """Yield (index, frame) up to frame `last`. One thread meets the same faults on each pass."""
    is_frame = iter(scan.is_frame)
    index = 0
    for picture in _pictures(track):
        if picture is None:
            yield None
        elif next(is_frame, False):
            yield index, picture
            if index == last:
                return
            index += 1


def _pictures(
    track: Track, is_damaged: NDArray[np.bool_] | None = None
) -> Iterator[VideoFrame | None]:
    """Decode every packet, and mark in `is_damaged` those that fail."""
    for number, packet in track.packets():
        try:
            yield from track.decode(number, packet)
        except av.FFmpegError:
            if is_damaged is not None:
                is_damaged[number] = True
        yield None
    try:
        yield from track.drain()
    except av.FFmpegError:
        if is_damaged is not None:
            is_damaged[-1] = True
