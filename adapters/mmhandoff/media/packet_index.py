"""Reads a video's packet headers, and predicts from them which frames it has, in what order."""

from __future__ import annotations

from array import array
from collections.abc import Generator
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.display import Display
from mmhandoff.media.first_frame import FirstFrame
from mmhandoff.media.footprint import BYTES_PER_PACKET
from mmhandoff.media.timing import Timing, find_timing, restore_ntsc
from mmhandoff.media.track import PACKETS_PER_PAUSE, Track

if TYPE_CHECKING:
    from mmhandoff.media.track import VideoPacket

# In these, a packet is one frame and a key frame is a fresh start. VP8 and MPEG-4 have packets
# that show nothing, and a GIF's frames are painted over one another.
_SEEKABLE_CODECS = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores")


@dataclass(frozen=True)
class PacketIndex:
    """Each array has one entry for each packet, in file order."""

    stamps: NDArray[np.int64]  # presentation time, in ticks
    lengths: NDArray[np.int64]  # ticks; 0 if unknown
    is_key: NDArray[np.bool_]
    is_shown: NDArray[np.bool_]  # false where an edit list cuts the frame out
    is_broken: NDArray[np.bool_]  # known to have lost bytes
    tick: Fraction  # seconds
    claimed_rates: tuple[Fraction, ...]
    display: Display
    decoder_bytes: int
    is_regular: bool  # nothing in the headers speaks against a prediction
    is_seekable: bool
    container_hides_a_cut: bool  # it would not report that the last packet is cut short
    decoder_hides_a_cut: bool

    def timing(self, order: NDArray[np.int64], stamps: NDArray[np.int64]) -> Timing:
        """The timing of frames that are in the packets `order`, and show at `stamps`."""
        return find_timing(stamps, self.tick, int(self.lengths[order[-1]]), self.claimed_rates)


def index_packets(track: Track, first: FirstFrame) -> Generator[None, None, PacketIndex]:
    """Read every packet's header, and decode nothing."""
    stream = track.stream
    codec = track.decoder.codec.canonical_name
    stamps, lengths = array("q"), array("q")
    is_key, is_shown, is_broken = bytearray(), bytearray(), bytearray()
    # A transport stream also flags a harmless join, so it is believed only where the decoder
    # would not notice a real loss.
    trusts_flags = track.format != "mpegts" or codec == "hevc"
    clock = _Clock(track.format)
    is_regular = True
    for number, packet in track.packets():
        stamps.append(clock.stamp(packet))
        lengths.append(packet.duration or 0)
        is_key.append(packet.is_keyframe)
        is_shown.append(not packet.is_discard)
        is_corrupt = packet.is_corrupt
        is_broken.append(is_corrupt and trusts_flags)
        if is_corrupt or packet.has_sidedata("new_extradata"):
            is_regular = False
        if number % PACKETS_PER_PAUSE == 0:
            yield None
    if not stream.time_base:
        raise InvalidRequestError("media.undecodable", "no frame of the video can be decoded")
    times = np.frombuffer(stamps, np.int64)
    # The decoder reorders frames and the stamps do not, so they cannot be presentation times.
    misordered = first.is_reordered and bool(np.all(times[1:] > times[:-1]))
    shown = np.flatnonzero(is_shown)
    starts_as_predicted = len(shown) > 0 and first.packet == int(shown[times[shown].argmin()])
    return PacketIndex(
        stamps=times,
        lengths=np.frombuffer(lengths, np.int64),
        is_key=np.frombuffer(is_key, np.bool_),
        is_shown=np.frombuffer(is_shown, np.bool_),
        is_broken=np.frombuffer(is_broken, np.bool_),
        tick=stream.time_base,
        claimed_rates=_claimed_rates(track, first),
        display=first.display,
        decoder_bytes=first.decoder_bytes + len(times) * BYTES_PER_PACKET,
        is_regular=is_regular and bool(is_key[0]) and starts_as_predicted,
        is_seekable=codec in _SEEKABLE_CODECS and not misordered,
        container_hides_a_cut=track.format == "mpegts",
        decoder_hides_a_cut=codec == "hevc",
    )


def predict(packet_index: PacketIndex) -> NDArray[np.int64]:
    """Return the packet of each frame, supposing that every shown packet decodes to one."""
    shown = np.flatnonzero(packet_index.is_shown)
    return shown[np.argsort(packet_index.stamps[shown], kind="stable")]


class _Clock:
    """Gives each packet a time on one unbroken clock."""

    def __init__(self, container: str) -> None:
        self._container = container
        self._offset = 0
        self._last_dts: int | None = None
        self._end: int | None = None  # when the latest frame so far stops showing
        self._is_open_ended = False  # no one has said how long that frame shows

    def stamp(self, packet: VideoPacket) -> int:
        dts, length = packet.dts, packet.duration or 0
        # AVI stores no presentation times, and those that FFmpeg makes up for it are unreliable.
        pts = dts if self._container == "avi" or packet.pts is None else packet.pts
        if pts is None:
            if self._is_open_ended:
                raise InvalidRequestError("media.no_frame_rate", "a frame has no timestamp")
            pts = (self._end or 0) - self._offset
        if self._container == "mpegts" and dts is not None:
            # Recordings that are joined end to end each bring their own clock.
            if self._end is not None and self._last_dts is not None and dts < self._last_dts:
                self._offset = self._end - pts
            self._last_dts = dts
        pts += self._offset
        if self._end is None or pts + length > self._end:
            self._end, self._is_open_ended = pts + length, length <= 0
        return pts


def _claimed_rates(track: Track, first: FirstFrame) -> tuple[Fraction, ...]:
    stream = track.stream
    claims = [stream.average_rate, first.claimed_rate]
    # With nothing to go on, FFmpeg guesses one frame a tick.
    if stream.guessed_rate and stream.time_base and stream.guessed_rate * stream.time_base != 1:
        claims.append(stream.guessed_rate)
    rates = tuple(rate for rate in claims if rate and rate > 0)
    return tuple(map(restore_ntsc, rates)) if track.format == "matroska" else rates
