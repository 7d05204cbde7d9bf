"""Checks the end of a video whose container does not say whether it was cut off."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, cast

import av
import numpy as np
import xxhash

from mmhandoff.core.limits import Limits
from mmhandoff.media.packet_index import PacketIndex
from mmhandoff.media.track import open_track, pass_over

if TYPE_CHECKING:
    from mmhandoff.media.track import VideoPacket


def ends_whole(
    data: bytes | bytearray, packet_index: PacketIndex, limits: Limits
) -> Generator[None, None, bool]:
    """Whether the last packet gives a whole frame. A cut that a scan would miss is marked."""
    picture = yield from _last_picture(data, packet_index, limits, b"")
    if packet_index.decoder_hides_a_cut:
        # A whole packet decodes the same whatever follows it. A cut one runs on into what follows.
        followed = yield from _last_picture(data, packet_index, limits, b"\xa5" * 64)
        if followed != picture:
            packet_index.is_broken[-1] = True
            return False
    return picture is not None


def _last_picture(
    data: bytes | bytearray, packet_index: PacketIndex, limits: Limits, suffix: bytes
) -> Generator[None, None, int | None]:
    """A checksum of the last packet's picture, or None if the decoder finds fault with it."""
    last = len(packet_index.is_key) - 1
    # In an open group, a frame that shows before its key frame needs the group before.
    starts = packet_index.is_key & (packet_index.stamps <= packet_index.stamps[last])
    picture = None
    with open_track(data, limits) as track:
        packets = track.packets()
        yield from pass_over(packets, int(np.flatnonzero(starts).max(initial=0)))
        for number, packet in packets:
            yield None
            if number == last:
                packet = cast("VideoPacket", av.Packet(bytes(packet) + suffix))
            try:
                frames = track.decode(number, packet)
                frames += track.drain() if number == last else []
            except av.FFmpegError:
                continue
            picture = next((frame for frame in frames if frame.pts == last), picture)
        if picture is None or picture.is_corrupt:
            return None
        return xxhash.xxh3_64_intdigest(picture.to_ndarray(format="rgb24", threads=1).tobytes())
