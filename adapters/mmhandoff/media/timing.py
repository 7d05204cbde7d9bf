"""Works out a video's rate and frame times from its timestamps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidRequestError

# Times that have been through Matroska stay rounded to this, in whatever container they end.
_MILLISECOND = Fraction(1, 1000)
# FFmpeg reads these containers' rates into small integers, and errs by up to this share.
_RATE_ERRORS = {"matroska": Fraction(1, 1_000_000), "flv": Fraction(1, 10_000)}
# A slot is never split finer than this for the sake of a few frames that come close together.
_FINE_SLOT = Fraction(1, 30)
_MAX_SLOTS = 1 << 20


@dataclass(frozen=True)
class Picks:
    """Frames chosen from a video whose rate varies, and the time to give the model for each."""

    indices: tuple[int, ...]
    times: tuple[float, ...]


@dataclass(frozen=True)
class Slots:
    """A video whose rate varies, as it would play at a constant rate. A slot is one such frame."""

    count: int
    rate: float  # slots a second
    _times: NDArray[np.float64]  # [frames]
    _first_slots: NDArray[np.int64]  # [frames]: the slot nearest to each of those times

    def pick(self, slots: Sequence[int]) -> Picks:
        """The frame on show in each slot. A frame that is held over takes the later slot's time."""
        wanted = np.asarray(slots, np.int64)
        indices = np.searchsorted(self._first_slots, wanted, side="right") - 1
        is_held = self._first_slots[indices] < wanted
        times = np.where(is_held, wanted / self.rate, self._times[indices])
        return Picks(tuple(indices.tolist()), tuple(times.tolist()))


@dataclass(frozen=True)
class Timing:
    num_frames: int
    rate: Fraction  # frames a second; the mean, if it varies
    tick: Fraction  # seconds
    ticks: NDArray[np.int64] | None  # [frames], from the first frame; None at a constant rate

    def seconds(self, index: int) -> float:
        if self.ticks is None:
            return index / float(self.rate)
        return float(int(self.ticks[index]) * self.tick)

    def slots(self) -> Slots | None:
        """None where each frame is a slot: at a constant rate, or within a frame of one."""
        if self.ticks is None:
            return None
        in_frames = self.ticks / self.ticks[-1] * (self.num_frames - 1)
        if np.abs(in_frames - np.arange(self.num_frames)).max() < 1:
            return None
        gaps = np.diff(self.ticks)
        gaps, duration = gaps[gaps > 0], self.num_frames / self.rate
        shortest, usual = int(gaps.min()) * self.tick, int(np.median(gaps)) * self.tick
        rate = 1 / max(shortest, min(usual, _FINE_SLOT), duration / _MAX_SLOTS)
        times = self.ticks * float(self.tick.numerator) / self.tick.denominator
        first_slots = np.floor(times * float(rate) + 0.5).astype(np.int64)
        count = max(round(duration * rate), int(first_slots[-1]) + 1)
        return Slots(count, float(rate), times, first_slots)


def close_up(
    stamps: NDArray[np.int64], lengths: NDArray[np.int64], recording: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Start each recording as the last frame of the one before it ends. All are [frames]."""
    gaps, is_join = np.diff(stamps), np.diff(recording) > 0
    if not is_join.any():
        return stamps
    # Where no length is stated, the recording's shortest gap stands in, if it has any.
    ends, never = np.flatnonzero(is_join), np.iinfo(np.int64).max
    within = np.where(is_join, never, gaps)[: ends[-1] + 1]
    shortest = np.minimum.reduceat(within, np.append(0, ends[:-1] + 1))
    gaps[ends] = np.where(lengths[ends] > 0, lengths[ends], shortest * (shortest < never))
    return np.append(0, np.cumsum(gaps))


def find_timing(
    stamps: NDArray[np.int64], tick: Fraction, last_ticks: int, claimed: Sequence[Fraction]
) -> Timing:
    """A claimed rate is believed only if every timestamp agrees with it.

    `stamps` is in rising order. `last_ticks` is how long the last frame shows, or 0 if unknown.
    """
    ticks = stamps - stamps[0]
    count, span = len(ticks), int(ticks[-1])
    if count == 1 and (claimed or last_ticks > 0):
        return Timing(count, claimed[0] if claimed else 1 / (last_ticks * tick), tick, None)
    if span <= 0:
        raise InvalidRequestError(
            "media.no_frame_rate", "the video's timestamps give its frames no duration"
        )
    for rate in (*claimed, (count - 1) / (span * tick)):
        if _keeps_to(rate, ticks, tick):
            return Timing(count, rate, tick, None)
    if last_ticks <= 0:
        last_ticks = int(np.median(np.diff(ticks)))
    return Timing(count, count / ((span + last_ticks) * tick), tick, ticks)


def restore_ntsc(rate: Fraction, container: str) -> Fraction:
    """From Matroska, 60000/1001 arrives as 19001/317."""
    ntsc = Fraction(round(rate * Fraction(1001, 1000)) * 1000, 1001)
    return ntsc if abs(ntsc - rate) < rate * _RATE_ERRORS.get(container, 0) else rate


def _keeps_to(rate: Fraction, ticks: NDArray[np.int64], tick: Fraction) -> bool:
    period = 1 / (rate * tick)
    drift = ticks - np.arange(len(ticks)) * float(period)
    # Where a tick is about a frame long, a drift of one is a dropped frame and not rounding.
    rounding = min(max(tick, _MILLISECOND) / tick, period / 4)
    return bool(np.ptp(drift) <= float(rounding))
