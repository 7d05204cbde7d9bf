"""Finds a video's frames by decoding them all, where its headers cannot be trusted."""

from __future__ import annotations

from array import array
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, cast

import av
import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.packet_index import PacketIndex
from mmhandoff.media.track import Track

if TYPE_CHECKING:
    from mmhandoff.media.track import VideoPacket


class FullScan(NamedTuple):
    order: NDArray[np.int64]  # [frames]: the packet that holds each frame
    stamps: NDArray[np.int64]  # [frames]: presentation time, in ticks
    is_spoilt: NDArray[np.bool_]  # [frames]: whole itself, but perhaps built on a damaged frame
    is_frame: NDArray[np.bool_]  # for each picture that the decoder gives: whether it counts


def full_scan(track: Track, packet_index: PacketIndex) -> Generator[None, None, FullScan]:
    """Decode the whole video, and keep no pixels."""
    packets, is_damaged = track.packets(), packet_index.is_broken.copy()
    scans: list[FullScan] = []
    for start, stop in packet_index.recordings():
        pictures = _pictures(track, islice(packets, stop - start), is_damaged)
        scan = yield from _scan_recording(track, pictures, packet_index, is_damaged, start, stop)
        # A key frame that is followed by others was not merely cut off.
        if start and not len(scan.order) and packet_index.is_key[start : stop - 1].any():
            raise InvalidRequestError(
                "media.unsupported",
                f"recording {len(scans) + 1} of those joined in the video cannot be decoded; "
                "it is damaged, or has another codec than the first",
            )
        scans.append(scan)
    whole = FullScan(*map(np.concatenate, zip(*scans, strict=True)))
    if not len(whole.order):
        raise InvalidRequestError("media.undecodable", "no whole frame of the video can be decoded")
    return whole


def _scan_recording(
    track: Track,
    pictures: Iterable[VideoFrame | None],
    packet_index: PacketIndex,
    is_damaged: NDArray[np.bool_],
    start: int,
    stop: int,
) -> Generator[None, None, FullScan]:
    numbers, key_flags = array("q"), bytearray()
    for picture in pictures:
        if picture is None:
            yield None
            continue
        if picture.pts is None:
            raise InvalidRequestError("media.no_frame_rate", "a frame has no timestamp")
        numbers.append(picture.pts)
        key_flags.append(picture.key_frame)
        is_damaged[picture.pts] |= picture.is_corrupt
    order, is_key = np.frombuffer(numbers, np.int64), np.frombuffer(key_flags, np.bool_)

    is_whole = ~is_damaged[order] & (order >= start)
    if len(order) and (not packet_index.is_key[start] or is_damaged[start : order[0] + 1].any()):
        # With no key frame to build on, some decoders paint onto grey.
        is_whole &= np.logical_or.accumulate(is_key & is_whole)
    depth = track.decoder.reorder_depth
    if packet_index.has_decoding_times and is_damaged[stop - 1] and depth:
        # The last pictures may show after B-frames that were cut off, so their times are unknown.
        is_whole[-depth:] = False
    is_shown = packet_index.is_shown[order]
    is_frame = is_whole & is_shown
    # Where packets are stamped in decoding order, the nth picture takes the nth time.
    stamped = np.sort(order[is_shown])
    if packet_index.has_decoding_times and depth and len(stamped) > 1:
        # B-frames that were skipped after the first picture would have shown before it.
        stamped[0] = max(stamped[0], stamped[1] - int(np.median(np.diff(stamped))))
    stamps = np.sort(packet_index.stamps[stamped])[is_whole[is_shown]]
    order, is_key, is_shown = order[is_whole], is_key[is_whole], is_shown[is_whole]

    # A frame may build on any packet from the last key frame up to its own.
    last_key = order[np.maximum.accumulate(np.where(is_key, np.arange(len(order)), 0))]
    faults_so_far = np.cumsum(is_damaged[start:stop])
    is_spoilt = faults_so_far[order - start] > faults_so_far[last_key - start]
    return FullScan(order[is_shown], stamps, is_spoilt[is_shown], is_frame)


def read_scanned(
    track: Track, packet_index: PacketIndex, scan: FullScan, last: int
) -> Iterator[tuple[int, VideoFrame] | None]:
    """Yield (index, frame) up to frame `last`. One thread meets the same faults on each pass."""
    packets, is_frame = track.packets(), iter(scan.is_frame)
    index = 0
    for start, stop in packet_index.recordings():
        for picture in _pictures(track, islice(packets, stop - start)):
            if picture is None:
                yield None
            elif next(is_frame, False):
                yield index, picture
                if index == last:
                    return
                index += 1


def _pictures(
    track: Track,
    packets: Iterable[tuple[int, VideoPacket]],
    is_damaged: NDArray[np.bool_] | None = None,
) -> Iterator[VideoFrame | None]:
    """Decode one recording's packets, and mark in `is_damaged` those that fail."""
    number = 0
    for number, packet in packets:
        try:
            yield from track.decode(number, _unhidden(packet))
        except av.FFmpegError:
            if is_damaged is not None:
                is_damaged[number] = True
        yield None
    try:
        yield from track.drain()
    except av.FFmpegError:
        if is_damaged is not None:
            is_damaged[number] = True


def _unhidden(packet: VideoPacket) -> VideoPacket:
    """The decoder withholds what an edit list cuts out, and that may be the only key frame."""
    if not packet.is_discard:
        return packet
    copy = cast("VideoPacket", av.Packet(bytes(packet)))
    copy.is_keyframe = packet.is_keyframe
    for side_data in packet.iter_sidedata():
        copy.set_sidedata(side_data)
    return copy
