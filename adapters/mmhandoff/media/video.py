"""Decodes the frames that a sampler chooses from a video, all at once."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.limits import Limits
from mmhandoff.media.plan import Replanned, Sampler, VideoInfo, VideoPlan, plan_video, run_to_end
from mmhandoff.media.track import memory_errors


@dataclass(frozen=True)
class Clip:
    frames: NDArray[np.uint8]  # [N, H, W, 3], one for each index; writable and contiguous
    indices: tuple[int, ...]
    times: tuple[float, ...]  # seconds from the first frame; index / fps at a constant rate
    source: VideoInfo


def decode_video(data: bytes | bytearray, choose: Sampler, limits: Limits) -> Clip:
    """Decode the frames at `choose(info)`, which are in range and do not decrease.

    `choose` is called again if the frames that decode are not those that the headers promise.
    Its exceptions pass through.
    """
    plan = run_to_end(plan_video(data, choose, limits))
    try:
        return _keep_frames(plan, limits)
    except Replanned as error:
        plan = error.exact
    return _keep_frames(plan, limits)


def _keep_frames(plan: VideoPlan, limits: Limits) -> Clip:
    count, width, height = len(plan.indices), plan.source.width, plan.source.height
    limits.enforce(
        "video_pixels", count * width * height, f"pixels in {count} frames of {width}x{height}"
    )
    with memory_errors(), closing(plan.frames()) as frames:
        kept = np.empty((count, height, width, 3), np.uint8)
        for slot, frame in enumerate(frame for frame in frames if frame is not None):
            kept[slot] = frame
    return Clip(kept, plan.indices, plan.times, plan.source)
