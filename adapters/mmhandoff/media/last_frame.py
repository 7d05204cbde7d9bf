"""Checks the last frame of each recording, where the container does not say if it was cut off."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, cast

import av
import numpy as np
import xxhash
from av.video.frame import VideoFrame

from mmhandoff.core.limits import Limits
from mmhandoff.media.joined import Files
from mmhandoff.media.packet_index import PacketIndex
from mmhandoff.media.track import Track, open_track

if TYPE_CHECKING:
    from mmhandoff.media.track import VideoPacket


def ends_whole(
    files: Files, packet_index: PacketIndex, limits: Limits
) -> Generator[None, None, bool]:
    """Whether each last frame is whole. A cut that a scan would miss is marked in `is_broken`."""
    pictures = yield from _last_pictures(files, packet_index, limits, b"")
    followed = pictures
    if packet_index.decoder_hides_a_cut:
        # A whole packet decodes the same whatever follows it. A cut one runs on into what follows.
        followed = yield from _last_pictures(files, packet_index, limits, b"\xa5" * 64)
        is_cut = [alone != other for alone, other in zip(pictures, followed, strict=True)]
        packet_index.is_broken[packet_index.may_be_cut] |= is_cut
    return followed == pictures and None not in pictures


def _last_pictures(
    files: Files, packet_index: PacketIndex, limits: Limits, suffix: bytes
) -> Generator[None, None, list[int | None]]:
    pictures, position = [], 0
    with open_track(files, limits) as track:
        packets = track.packets()
        for last in np.flatnonzero(packet_index.may_be_cut).tolist():
            since = slice(position, last + 1)
            # In an open group, a frame that shows before its key frame needs the group before.
            stamps = packet_index.stamps[since]
            keys = np.flatnonzero(packet_index.is_key[since] & (stamps <= stamps[-1]))
            start = position + int(keys.max(initial=0))
            yield from track.pass_over(packets, start - position)
            group = islice(packets, last + 1 - start)
            pictures.append((yield from _last_picture(track, group, last, suffix)))
            position = last + 1
    return pictures


def _last_picture(
    track: Track, packets: Iterable[tuple[int, VideoPacket]], last: int, suffix: bytes
) -> Generator[None, None, int | None]:
    """A checksum of the last packet's picture, or None if the decoder finds fault with it."""
    frames: list[VideoFrame] = []
    for number, packet in packets:
        yield None
        if number == last:
            packet = cast("VideoPacket", av.Packet(bytes(packet) + suffix))
        frames = []
        with suppress(av.FFmpegError):
            frames = track.decode(number, packet)
    with suppress(av.FFmpegError):
        frames += track.drain()
    picture = next((frame for frame in frames if frame.pts == last), None)
    if picture is None or picture.is_corrupt:
        return None
    return xxhash.xxh3_64_intdigest(picture.to_ndarray(format="rgb24", threads=1).tobytes())
