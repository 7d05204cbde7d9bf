"""Decodes the wanted frames of a video, and as few others as it can.

A seek here passes over packets without decoding them. Reading a packet from memory costs little,
and unlike a container's own seek it cannot land in the wrong place.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import av
import numpy as np
from av.video.frame import PictureType, VideoFrame
from numpy.typing import NDArray

from mmhandoff.media.packet_index import PacketIndex, predict
from mmhandoff.media.track import Track

if TYPE_CHECKING:
    from mmhandoff.media.track import VideoPacket


class UnexpectedFrameError(Exception):
    """The decoder did not give the frames that were expected of it."""


def read_predicted(
    track: Track, packet_index: PacketIndex, indices: Sequence[int], checks_ends: bool
) -> Iterator[tuple[int, VideoFrame] | None]:
    """Yield (index, frame) for `indices` and others, checking each against the prediction.

    The frames are good only if the iterator ends without `UnexpectedFrameError`.
    With `checks_ends` it decodes both ends of each recording, since that is where frames are lost.
    """
    track.hurry()
    order = predict(packet_index)
    packets = track.packets()
    position = 0
    # With no presentation times and no seeks, all that was predicted is the number of frames.
    knows_order = packet_index.is_seekable or not packet_index.has_decoding_times
    index_of = np.full(len(packet_index.stamps), -1)
    index_of[order] = np.arange(len(order))
    for start, stop in _stretches(packet_index, order, index_of, indices, checks_ends):
        # In an open group, frames that show before the key frame need the group before it.
        floor = index_of[start] if start else 0
        within = index_of[start:stop]
        expected = iter(order[np.sort(within[within >= floor])])
        try:
            yield from track.pass_over(packets, start - position)
            for frame in _decode(track, islice(packets, stop - start)):
                if frame is None:
                    yield None
                    continue
                if frame.pts is not None and 0 <= index_of[frame.pts] < floor:
                    continue
                number = next(expected, -1)
                false_start = start and number == start and not _is_fresh_start(frame)
                misplaced = frame.pts != number if knows_order else number < 0
                if misplaced or frame.is_corrupt or false_start:
                    raise UnexpectedFrameError
                yield int(index_of[number]), frame
        except av.FFmpegError as error:
            raise UnexpectedFrameError from error
        if next(expected, None) is not None:
            raise UnexpectedFrameError
        position = stop


def _decode(
    track: Track, packets: Iterable[tuple[int, VideoPacket]]
) -> Iterator[VideoFrame | None]:
    for number, packet in packets:
        yield from track.decode(number, packet)
        yield None
    yield from track.drain()


def _stretches(
    packet_index: PacketIndex,
    order: NDArray[np.int64],
    index_of: NDArray[np.int64],
    indices: Sequence[int],
    checks_ends: bool,
) -> list[tuple[int, int]]:
    """Return the ranges of packets to decode, each from a key frame, in file order."""
    keys = np.flatnonzero(packet_index.is_key & packet_index.is_shown)
    recordings, recording = packet_index.recordings(), packet_index.recording
    if not packet_index.is_seekable or np.any(np.diff(index_of[keys]) < 0):
        return recordings
    firsts = np.flatnonzero(np.diff(recording[order], prepend=-1))
    lasts = np.append(firsts[1:], len(order)) - 1
    last_packets = np.maximum.reduceat(order, firsts)
    ends = [firsts, lasts, index_of[last_packets]] if checks_ends else []
    visited = np.unique(np.concatenate([*ends, indices]))
    starts = np.append(0, keys)[np.searchsorted(index_of[keys], visited, side="right")]
    if np.any(starts > order[visited]):
        return recordings
    stretches: list[tuple[int, int]] = []
    for start, last in zip(starts.tolist(), order[visited].tolist(), strict=True):
        if (
            stretches
            and start <= stretches[-1][1]
            and recording[stretches[-1][0]] == recording[start]
        ):
            start, stop = stretches.pop()
            last = max(last, stop - 1)
        stretches.append((start, last + 1))
    return stretches


def _is_fresh_start(frame: VideoFrame) -> bool:
    """Containers also flag frames that only begin a gradual refresh, or flag every frame."""
    return frame.key_frame and frame.pict_type == PictureType.I
