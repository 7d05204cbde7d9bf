"""When a video's frames were shown. The engine reports none of this, so it comes from its input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from transformers.video_utils import VideoMetadata

from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.adapters.models.video import timing
from mmhandoff.core.errors import InvalidRequestError

Timing = dict[str, Any]  # fields of an `Expansion`

_FIELD = "multi_modal_data.video"


def is_untimed(checkpoint: Checkpoint, modality: str) -> bool:
    """The engine hides a video's times from Qwen2.5-VL's processor, which then assumes 24 fps."""
    return modality == "video" and checkpoint.family.needs_duration


def of_frames(checkpoint: Checkpoint, times: Sequence[float], facts: Any) -> Timing:
    tower = checkpoint.config.vision_config
    rate = tower.tokens_per_second if is_untimed(checkpoint, "video") else None
    return timing(times, tower.temporal_patch_size, facts, rate)


def of_video_data(checkpoint: Checkpoint, video: Any) -> Timing:
    metadata = getattr(video, "metadata", {})
    indices, fps = metadata.get("frames_indices"), metadata.get("fps") or 0
    if indices is None or not _is_positive(fps):
        message = "a video must be a VideoData whose metadata has frames_indices and fps"
        raise InvalidRequestError("frames.times_missing", message, _FIELD)
    if len(indices) != len(video.frames):
        message = f"a video has {len(video.frames)} frames but {len(indices)} frames_indices"
        raise InvalidRequestError("frames.invalid", message, _FIELD)
    total = metadata.get("total_num_frames") or (metadata.get("duration") or 0) * fps
    if is_untimed(checkpoint, "video") and not _is_positive(total):
        message = "this model needs a video's metadata to have total_num_frames or duration"
        raise InvalidRequestError("frames.length_missing", message, _FIELD)
    facts = VideoMetadata(total or None, fps, frames_indices=list(indices))
    return of_frames(checkpoint, [float(index / fps) for index in indices], facts)


def _is_positive(number: float) -> bool:
    return 0 < number < math.inf
