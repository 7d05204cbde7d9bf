"""Reads a video's packet headers, and predicts from them which frames it has, in what order."""

from __future__ import annotations

from array import array
from collections.abc import Generator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.clock import Clock
from mmhandoff.media.display import Display
from mmhandoff.media.first_frame import FirstFrame
from mmhandoff.media.footprint import BYTES_PER_PACKET
from mmhandoff.media.joined import is_spliced, require_one_codec, require_one_track
from mmhandoff.media.timing import Timing, close_up, find_timing, restore_ntsc
from mmhandoff.media.track import PACKETS_PER_PAUSE, Track

# In these, a packet is one frame and a key frame is a fresh start. VP8 and MPEG-4 have packets
# that show nothing, and a GIF's frames are painted over one another.
_SEEKABLE_CODECS = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores")
# AVI and ASF store no presentation times, and MPEG-PS only some. Those that FFmpeg makes up for
# them are unreliable.
_DECODING_TIMES = ("avi", "asf", "mpeg")
# The tick of joined files whose own ticks differ.
_MICROSECOND = Fraction(1, 1_000_000)


@dataclass(frozen=True)
class PacketIndex:
    """Each array has one entry for each packet, in file order."""

    recording: NDArray[np.int64]  # counted from 0. Each has its own clock, and decodes alone
    stamps: NDArray[np.int64]  # presentation time, in ticks
    lengths: NDArray[np.int64]  # ticks; 0 if unknown
    is_key: NDArray[np.bool_]
    is_shown: NDArray[np.bool_]  # false where an edit list cuts the frame out
    is_broken: NDArray[np.bool_]  # known to have lost bytes
    may_be_cut: NDArray[np.bool_]  # the container would not report it
    tick: Fraction  # seconds
    claimed_rates: tuple[Fraction, ...]
    display: Display
    decoder_bytes: int
    is_regular: bool  # nothing in the headers speaks against a prediction
    is_seekable: bool
    has_decoding_times: bool  # and no presentation times, so the nth frame takes the nth stamp
    decoder_hides_a_cut: bool  # it reports no error for a packet that is cut short

    def recordings(self) -> list[tuple[int, int]]:
        """The start and stop of each recording's packets."""
        starts = np.flatnonzero(np.diff(self.recording, prepend=-1))
        return list(pairwise([*starts.tolist(), len(self.recording)]))

    def timing(self, order: NDArray[np.int64], stamps: NDArray[np.int64]) -> Timing:
        """The timing of frames that are in the packets `order`, and show at `stamps`."""
        lengths = self.lengths[order]
        stamps = close_up(stamps, lengths, self.recording[order])
        return find_timing(stamps, self.tick, int(lengths[-1]), self.claimed_rates)


def index_packets(
    track: Track, data: bytes | bytearray, first: FirstFrame
) -> Generator[None, None, PacketIndex]:
    """Read every packet's header, and decode nothing."""
    container, claimed_rates = track.format, _claimed_rates(track, first)
    codec = track.decoder.codec.canonical_name
    has_decoding_times = container in _DECODING_TIMES
    times, lengths = array("q"), array("q")
    is_key, is_shown, is_flagged, is_join = bytearray(), bytearray(), bytearray(), bytearray()
    ticks: dict[int, Fraction] = {}  # of each file, by its first packet
    splices: list[int] = []
    join_positions: list[int] = []
    file_number, position, is_regular = -1, 0, True
    for number, packet in track.packets():
        if opens_a_file := file_number != track.file_number:
            file_number, ticks[number] = track.file_number, _tick(track)
            clock = Clock(container, ticks[number], data)
        pts, dts, joins = clock.read(packet)
        times.append(dts if has_decoding_times else pts)
        lengths.append(packet.duration or 0)
        is_key.append(packet.is_keyframe)
        is_shown.append(not packet.is_discard)
        # A transport stream flags a harmless splice as a loss, in one of the two packets before.
        if container == "mpegts" and (
            joins or (is_key[-1] and any(is_flagged[-2:]) and is_spliced(data, packet.pos))
        ):
            splices.append(number)
        if joins:
            join_positions.append(packet.pos or 0)
            require_one_track(container, data, position, join_positions[-1])
        position = packet.pos or position
        is_flagged.append(packet.is_corrupt)
        is_join.append(joins or opens_a_file)
        is_regular &= not packet.has_sidedata("new_extradata")
        if number % PACKETS_PER_PAUSE == 0 or is_join[-1]:
            yield None
    require_one_track(container, data, position, len(data))
    if container == "mpegts":
        yield from require_one_codec(data, track.stream.id, join_positions)

    tick, stamps, durations = _in_one_tick(
        ticks, np.frombuffer(times, np.int64), np.frombuffer(lengths, np.int64)
    )
    if container == "mpeg":
        # FFmpeg may give a page's stamp to the frame that ends there, as well as to the next.
        stamps[:-1] -= durations[:-1] * (np.diff(stamps) == 0)
    keys, joined, flagged = (
        np.frombuffer(bits, np.bool_) for bits in (is_key, is_join, is_flagged)
    )
    starts, shown = np.flatnonzero(joined), np.flatnonzero(is_shown)

    may_be_cut = np.roll(joined, -1) & (container in ("mpegts", "mpeg"))
    for number in splices:
        may_be_cut[number - 1], flagged[max(0, number - 2) : number] = True, False
    # The decoder reorders frames and the stamps do not, so they cannot be presentation times.
    only_rise = has_decoding_times or bool(np.all((np.diff(stamps) > 0) | joined[1:]))
    misordered = first.is_reordered and only_rise
    is_regular &= not flagged.any() and _start_well(starts, stamps, keys, shown, first)
    return PacketIndex(
        recording=np.cumsum(joined) - 1,
        stamps=stamps,
        lengths=durations,
        is_key=keys,
        is_shown=np.frombuffer(is_shown, np.bool_),
        # A transport stream's flags are believed only where the decoder would not notice a loss.
        is_broken=flagged & (container != "mpegts" or codec == "hevc"),
        may_be_cut=may_be_cut,
        tick=tick,
        claimed_rates=claimed_rates,
        display=first.display,
        decoder_bytes=first.decoder_bytes + len(stamps) * BYTES_PER_PACKET,
        is_regular=is_regular,
        is_seekable=codec in _SEEKABLE_CODECS and not misordered,
        has_decoding_times=has_decoding_times,
        decoder_hides_a_cut=codec == "hevc",
    )


def predict(packet_index: PacketIndex) -> NDArray[np.int64]:
    """Return the packet of each frame, supposing that every shown packet decodes to one."""
    shown = np.flatnonzero(packet_index.is_shown)
    return shown[np.lexsort((packet_index.stamps[shown], packet_index.recording[shown]))]


def _start_well(
    starts: NDArray[np.intp],
    stamps: NDArray[np.int64],
    is_key: NDArray[np.bool_],
    shown: NDArray[np.intp],
    first: FirstFrame,
) -> bool:
    """Whether each recording can be expected to decode from its earliest frame on."""
    opening = shown[shown < np.append(starts, len(stamps))[1]]
    if not len(opening) or first.packet != opening[stamps[opening].argmin()]:
        return False
    # A later recording's frames that show before its key frame may need a group that it lacks.
    has_leading_frames = np.minimum.reduceat(stamps, starts) < stamps[starts]
    return bool(is_key[starts].all() and not has_leading_frames[1:].any())


def _tick(track: Track) -> Fraction:
    if not track.stream.time_base:
        raise InvalidRequestError("media.undecodable", "no frame of the video can be decoded")
    return track.stream.time_base


def _in_one_tick(
    ticks: dict[int, Fraction], stamps: NDArray[np.int64], lengths: NDArray[np.int64]
) -> tuple[Fraction, NDArray[np.int64], NDArray[np.int64]]:
    if len(set(ticks.values())) == 1:
        return ticks[0], stamps, lengths
    scales = [float(tick / _MICROSECOND) for tick in ticks.values()]
    scale = np.repeat(scales, np.diff([*ticks, len(stamps)]))
    stamps, lengths = np.rint([stamps * scale, lengths * scale]).astype(np.int64)
    return _MICROSECOND, stamps, lengths


def _claimed_rates(track: Track, first: FirstFrame) -> tuple[Fraction, ...]:
    stream = track.stream
    claims = [stream.average_rate, first.claimed_rate]
    # With nothing to go on, FFmpeg guesses one frame a tick.
    if stream.guessed_rate and stream.time_base and stream.guessed_rate * stream.time_base != 1:
        claims.append(stream.guessed_rate)
    rates = tuple(rate for rate in claims if rate and rate > 0)
    return tuple(restore_ntsc(rate, track.format) for rate in rates)
