"""Works out which frames of a video are wanted, and later decodes them one at a time.

Every generator here yields None as a pause, at which its caller may do other work or close it.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeVar, cast

import numpy as np
import xxhash
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from mmhandoff.core.errors import InternalError, InvalidRequestError
from mmhandoff.core.limits import Limits
from mmhandoff.media.first_frame import first_frame
from mmhandoff.media.full_scan import FullScan, full_scan, read_scanned
from mmhandoff.media.joined import Files, split_files
from mmhandoff.media.last_frame import ends_whole
from mmhandoff.media.packet_index import PacketIndex, index_packets, predict
from mmhandoff.media.seeking import UnexpectedFrameError, read_predicted
from mmhandoff.media.timing import Picks, Slots
from mmhandoff.media.track import open_track

T = TypeVar("T")
Frames = Generator[NDArray[np.uint8] | None, None, None]


@dataclass(frozen=True)
class VideoInfo:
    num_frames: int  # those that decode, not those that the container claims
    fps: float  # the stream's rate if it is constant, else the mean
    duration: float  # seconds: num_frames over the rate
    width: int  # as displayed: after pixel aspect and rotation
    height: int
    slots: Slots | None = field(default=None, compare=False, repr=False)  # if the rate varies


# A sampler returns frame indices or, where the rate varies, the result of `slots.pick`.
Sampler = Callable[[VideoInfo], Sequence[int] | Picks]


class MispredictedError(Exception):
    """A file's pixels contradict the plan that was made from its headers."""


class Replanned(MispredictedError):
    """Carries the plan that the scan gave, so that whoever can use it need not scan again."""

    def __init__(self, cause: str, exact: VideoPlan) -> None:
        super().__init__(cause)
        self.exact = exact


@dataclass(frozen=True)
class _Video:
    files: Files
    choose: Sampler
    limits: Limits
    packet_index: PacketIndex


@dataclass(frozen=True)
class VideoPlan:
    """It holds no decoder and no pixels. Plans of the same frames and times are equal."""

    source: VideoInfo
    indices: tuple[int, ...]
    times: tuple[float, ...]  # seconds from the first frame; index / fps at a constant rate
    decoder_bytes: int = field(compare=False)  # the most that `frames` holds at once
    _video: _Video = field(compare=False, repr=False)
    _scan: FullScan | None = field(compare=False, repr=False)  # None for a prediction

    def frames(self, start: int = 0, stop: int | None = None) -> Frames:
        """Yield a contiguous [H, W, 3] for `indices[start:stop]`. A repeat is the same array.

        Run it to its end, since the last checks come after the last frame. It may call the
        sampler again, and raises `MispredictedError` if the plan or a frame proves wrong. A video
        that is read in parts is right only if no part raises it.
        """
        indices = self.indices[start:stop]
        if self._scan is not None:
            yield from self._read(indices)
            return
        checksums: list[int] = []
        with suppress(UnexpectedFrameError), closing(self._read(indices)) as frames:
            for frame in frames:
                if frame is not None:
                    checksums.append(_checksum(frame))
                yield frame
            return
        frame = None
        if len(indices) < len(self.indices):  # the other parts' frames cannot be compared here
            raise MispredictedError("the video's headers did not lead to the frames they promise")
        yield from self._resume(checksums)

    def _resume(self, checksums: Sequence[int]) -> Frames:
        """Scan the file, and give the other frames if the plan and those given were right."""
        exact = yield from _plan_by_scan(self._video)
        if exact != self:
            found, promised = exact.source, self.source
            raise Replanned(
                f"the video has {found.num_frames} frames in {found.duration:.3f} s, and its "
                f"headers promise {promised.num_frames} in {promised.duration:.3f} s"
                if found != promised
                else "the video's frames do not show at the times that its headers promise",
                exact,
            )
        given = iter(checksums)
        with closing(exact._read(exact.indices)) as frames:
            for frame in frames:
                if frame is None or (checksum := next(given, None)) is None:
                    yield frame
                elif checksum != _checksum(frame):
                    raise Replanned("the video's headers led to the wrong frames", exact)

    def _read(self, indices: Sequence[int]) -> Frames:
        packet_index, checks_ends = self._video.packet_index, indices[-1] == self.indices[-1]
        scaler = VideoReformatter()
        slot = 0
        with open_track(self._video.files, self._video.limits) as track:
            if self._scan is None:
                decoded = read_predicted(track, packet_index, indices, checks_ends)
            else:
                decoded = read_scanned(track, packet_index, self._scan, indices[-1])
            for found in decoded:
                if found is None:
                    yield None
                elif slot < len(indices) and found[0] == indices[slot]:
                    pixels = packet_index.display.show(
                        found[1], track.decoder.sample_aspect_ratio, scaler
                    )
                    while slot < len(indices) and found[0] == indices[slot]:
                        yield pixels
                        slot += 1
                    del pixels
        if slot < len(indices):
            raise InvalidRequestError(
                "media.undecodable", f"frame {indices[slot]} of the video cannot be decoded"
            )


def plan_video(
    data: bytes | bytearray, choose: Sampler, limits: Limits, *, exact: bool = False
) -> Generator[int | None, None, VideoPlan]:
    """Plan the frames at `choose(info)`, which are in range and do not decrease.

    The plan comes from the headers and the first frame. If they cannot be trusted, or if `exact`,
    the whole file is scanned, and then the plan cannot be wrong. Before it decodes more than the
    first frame, it yields the bytes that its decoder will hold. The sampler's exceptions pass
    through.
    """
    files = yield from split_files(data)
    with open_track(Files(data, files.bounds[:2]), limits) as track:
        first = yield from first_frame(track)
    width, height = first.display.size
    limits.enforce("image_pixels", width * height, f"pixels in a frame shown at {width}x{height}")
    # Opened again, so that the first frame's decoder is not held through the pauses.
    with open_track(files, limits) as track:
        packet_index = yield from index_packets(track, data, first)
    video = _Video(files, choose, limits, packet_index)
    needs_scan, may_be_cut = exact or not packet_index.is_regular, packet_index.may_be_cut.any()
    if needs_scan or may_be_cut:
        yield packet_index.decoder_bytes
    if may_be_cut:
        needs_scan |= not (yield from ends_whole(files, packet_index, limits))
    if needs_scan:
        return (yield from _plan_by_scan(video))
    return _sample(video, None)


def run_to_end(planning: Generator[object, None, T]) -> T:
    """What a generator returns, for a caller that has no use for its pauses."""
    try:
        while True:
            next(planning)
    except StopIteration as end:
        return cast("T", end.value)


def _plan_by_scan(video: _Video) -> Generator[None, None, VideoPlan]:
    with open_track(video.files, video.limits) as track:
        scan = yield from full_scan(track, video.packet_index)
    plan = _sample(video, scan)
    for index, seconds in zip(plan.indices, plan.times, strict=True):
        if scan.is_spoilt[index]:
            raise InvalidRequestError(
                "media.damaged", f"the video is damaged at or just before {seconds:.2f} s"
            )
    return plan


def _sample(video: _Video, scan: FullScan | None) -> VideoPlan:
    packet_index = video.packet_index
    order = predict(packet_index) if scan is None else scan.order
    timing = packet_index.timing(order, packet_index.stamps[order] if scan is None else scan.stamps)
    total = timing.num_frames
    rate, size = timing.rate, packet_index.display.size
    source = VideoInfo(total, float(rate), float(total / rate), *size, timing.slots())
    picks = video.choose(source)
    chosen = picks.indices if isinstance(picks, Picks) else picks
    video.limits.enforce("frames", len(chosen), "frames sampled from the video")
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
    times = picks.times if isinstance(picks, Picks) else tuple(map(timing.seconds, indices))
    return VideoPlan(source, indices, times, packet_index.decoder_bytes, video, scan)


def _checksum(frame: NDArray[np.uint8]) -> int:
    return xxhash.xxh3_64_intdigest(frame.data)
