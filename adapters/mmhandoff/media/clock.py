"""Follows a file's clock from packet to packet, and tells a gap from a new recording."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.joined import is_spliced

if TYPE_CHECKING:
    from mmhandoff.media.track import VideoPacket

# These containers are made for broadcast, so their clocks wrap around and may be set anew.
_WRAPS = {"mpegts": 1 << 33, "mpeg": 1 << 33, "flv": 1 << 32}
# The ffmpeg command uses the same two thresholds.
_JITTER_SECONDS = Fraction(1, 10)
_MAX_GAP_SECONDS = 10


class Clock:
    def __init__(self, container: str, tick: Fraction, data: bytes | bytearray) -> None:
        self._container, self._data = container, data
        self._jitter = int(_JITTER_SECONDS / tick)
        self._max_gap = int(_MAX_GAP_SECONDS / tick)
        self._offset = 0
        self._dts: int | None = None  # the last packet's
        self._step = 0  # from that to when the next is due
        self._end: int | None = None  # when the latest frame so far stops showing
        self._is_open_ended = False  # the file has not said how long that frame shows

    def read(self, packet: VideoPacket) -> tuple[int, int, bool]:
        """A packet's presentation and decoding times, and whether it begins another recording.

        Times run on within a recording. Times in two recordings cannot be compared.
        """
        pts, dts, length = packet.pts, packet.dts, packet.duration or 0
        is_join = False
        if dts is not None:
            if self._dts is not None:
                step = dts + self._offset - self._dts
                if 0 < step <= self._max_gap:
                    self._step = step
                elif is_join := self._follow_jump(step, packet):
                    self._end = None
            self._dts = dts + self._offset
        elif self._dts is not None:
            self._dts += self._step
        self._step = length or self._step

        if pts is None:
            pts = dts
        if pts is not None:
            pts += self._offset
        elif self._is_open_ended:
            raise InvalidRequestError("media.no_frame_rate", "a frame has no timestamp")
        else:
            pts = self._end or 0
        if self._end is None or pts + length > self._end:
            self._end, self._is_open_ended = pts + length, length <= 0
        return pts, pts if self._dts is None else self._dts, is_join

    def _follow_jump(self, step: int, packet: VideoPacket) -> bool:
        """Undo a wrap or a reset of the clock. Return whether another recording begins."""
        if wrap := _WRAPS.get(self._container):
            # FFmpeg also adds a whole turn, of 26 hours, to a clock that it finds too early.
            turns = (step + wrap // 2) // wrap
            self._offset -= turns * wrap
            step -= turns * wrap
        went_back, leapt = step < -self._jitter, step - self._step > self._max_gap
        match self._container:
            case "mpegts":
                is_join = (step <= 0 or leapt) and is_spliced(self._data, packet.pos)
            case "mpeg":
                is_join = went_back or leapt
            case "flv" | "matroska":
                is_join = went_back and packet.is_keyframe
            case _:
                return False
        if went_back and wrap and not is_join:
            self._offset += self._step - step  # The pictures run on, so their times must.
        return is_join
