"""Which frames the model's processor would pick, and what it must be told about them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers.video_utils import VideoMetadata

from mmhandoff.adapters.interface import Options, SampledVideo
from mmhandoff.adapters.models.families import Traits
from mmhandoff.adapters.models.options import SAMPLING, frames_per_group
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.limits import Limits
from mmhandoff.core.tensor import Array
from mmhandoff.media import Picks, Sampler, VideoInfo, decode_video, plan_video


@dataclass(frozen=True, kw_only=True)
class PlannedVideo:
    """A `SampledVideo` whose frames are still to come."""

    # `frames(start, stop)` decodes the frames of `times[start:stop]`. None is a pause.
    frames: Callable[[int, int], Generator[Array | None, None, None]]
    size: tuple[int, int]  # height, width
    decoder_bytes: int
    times: tuple[float, ...]
    indices: tuple[int, ...] | None
    fps: float | None
    total_frames: int | None
    duration: float | None


def sample(
    content: bytes | bytearray | SampledVideo,
    options: Options,
    sampler: Any,
    family: Traits,
    limits: Limits,
) -> SampledVideo:
    """Decode the frames that `sampler`, the model's video processor, would choose."""
    if isinstance(content, SampledVideo):
        check_sampled(content, options, family)
        return content
    clip = decode_video(content, _chooser(options, sampler, family, limits), limits)
    return SampledVideo(
        frames=clip.frames, times=clip.times, indices=clip.indices, **_length(clip.source)
    )


def plan(
    content: bytes | bytearray | SampledVideo,
    options: Options,
    sampler: Any,
    family: Traits,
    limits: Limits,
    exact: bool,
) -> Generator[int | None, None, PlannedVideo]:
    """Choose the same frames as `sample`, from the headers. It pauses as `Planning` does."""
    if isinstance(content, SampledVideo):
        check_sampled(content, options, family)
        return PlannedVideo(
            frames=lambda start, stop: with_pauses(content.frames[start:stop]),
            size=content.frames.shape[1:3],
            decoder_bytes=content.frames[0].nbytes,
            times=content.times,
            indices=content.indices,
            fps=content.fps,
            total_frames=content.total_frames,
            duration=content.duration,
        )
    choose = _chooser(options, sampler, family, limits)
    clip = yield from plan_video(content, choose, limits, exact=exact)
    return PlannedVideo(
        frames=clip.frames,
        size=(clip.source.height, clip.source.width),
        decoder_bytes=clip.decoder_bytes,
        times=clip.times,
        indices=clip.indices,
        **_length(clip.source),
    )


def with_pauses(frames: Iterable[Array]) -> Generator[Array | None, None, None]:
    return (step for frame in frames for step in (frame, None))


def _length(source: VideoInfo) -> dict[str, Any]:
    return {"fps": source.fps, "total_frames": source.num_frames, "duration": source.duration}


def _asked(options: Options) -> tuple[bool | None, Options]:
    """Whether to sample, if the caller said, and how."""
    asked = {name: options[name] for name in SAMPLING if name in options}
    return asked.pop("do_sample_frames", None), asked


def check_sampled(content: SampledVideo | PlannedVideo, options: Options, family: Traits) -> None:
    wanted, asked = _asked(options)
    if wanted or (asked and wanted is None):
        raise InvalidRequestError(
            "options.invalid",
            f"{min(asked, default='do_sample_frames')} asks to sample frames that the caller "
            "has already sampled",
        )
    if family.needs_duration and content.duration is None:
        raise InvalidRequestError(
            "frames.length_missing",
            "this model needs the source's length: give duration, or total_frames and fps",
        )


def _chooser(options: Options, sampler: Any, family: Traits, limits: Limits) -> Sampler:
    wanted, asked = _asked(options)
    if wanted is False and asked:
        message = f"{min(asked)} has no effect when do_sample_frames is false"
        raise InvalidRequestError("options.invalid", message)
    if wanted is None:
        wanted = bool(asked) or sampler.do_sample_frames or family.samples_by_default
    rates = (asked.get(name) or getattr(sampler, name, None) for name in ("fps", "num_frames"))
    if wanted and not any(rates):
        message = "this model has no sampling rate of its own; give fps or num_frames"
        raise InvalidRequestError("options.invalid", message)
    # A sampler makes a list of this length, whatever the length of the video.
    limits.enforce("frames", asked.get("num_frames", 0), "num_frames")
    if wanted and not family.tower and _ignores(sampler, asked):
        if bounds := _frame_bounds(asked):
            message = f"{min(bounds)} cannot be given with fps or num_frames to this model"
            raise InvalidRequestError("options.invalid", message)
        sampler = _EvenSampler
    return lambda source: _choose(source, asked, sampler) if wanted else range(source.num_frames)


def _choose(source: VideoInfo, asked: Options, sampler: Any) -> Sequence[int] | Picks:
    """A sampler spreads its picks by index, so it is shown only videos of a constant rate."""
    slots = source.slots
    if slots is None or asked.get("num_frames") == source.num_frames:
        return _spread(source.num_frames, source.fps, source.duration, asked, sampler)
    return slots.pick(_spread(slots.count, slots.rate, source.duration, asked, sampler))


def _spread(count: int, fps: float, duration: float, asked: Options, sampler: Any) -> Sequence[int]:
    facts = VideoMetadata(count, fps, duration=duration)
    if "min_frames" in asked or "max_frames" in asked:
        # Qwen3-VL's sampler accepts these arguments, and then reads only its attributes.
        sampler = type(sampler)(**sampler.to_dict() | _frame_bounds(asked))
    try:
        indices: list[int] = np.asarray(sampler.sample_frames(facts, **asked)).tolist()
    except (ValueError, ZeroDivisionError) as error:
        if "fps" in asked and "num_frames" in asked:
            raise InvalidRequestError("options.invalid", str(error)) from None
        # A sampler fails when it rounds the count to none, or to more than there are.
        group, rate = frames_per_group(sampler), asked.get("fps") or getattr(sampler, "fps", None)
        most = group if rate and rate * duration < group else count
        return range(min(count, asked.get("num_frames") or asked.get("max_frames") or most))
    return [min(index, count - 1) for index in indices] or [0]


def _ignores(sampler: Any, asked: Options) -> bool:
    """Whether a sampler ignores what was asked, as Gemma 4's does `fps` and GLM's `num_frames`."""

    def picks(**given: Any) -> list[int]:
        return list(_spread(80, 10, 8, given, sampler))

    if asked.keys() >= {"fps", "num_frames"}:
        return False
    if "fps" in asked:
        return picks(fps=0.5) == picks(fps=2)
    return "num_frames" in asked and picks(num_frames=4) == picks(num_frames=8)


class _EvenSampler:
    """In place of a sampler that would ignore what is asked."""

    @staticmethod
    def sample_frames(facts: Any, fps: float = 0, num_frames: int = 0) -> list[int]:
        total = facts.total_num_frames
        count = min(total, num_frames or max(1, int(facts.duration * fps)))
        return [number * total // count for number in range(count)]


def _frame_bounds(asked: Options) -> dict[str, int]:
    return {name: asked[name] for name in ("min_frames", "max_frames") if name in asked}


def fill_first_group(frames: Array, group: int) -> Array:
    """Repeat the last frame of a clip shorter than one group. The processor pads longer clips."""
    if len(frames) >= group:
        return frames
    return frames[np.minimum(np.arange(group), len(frames) - 1)]


def metadata(video: SampledVideo | PlannedVideo) -> Any:
    """Processors know times only as index / fps, and assume 24 fps when they are told nothing."""
    indices, fps = video.indices, video.fps
    if indices and fps and video.times == tuple(index / fps for index in indices):
        total = video.total_frames or (video.duration and video.duration * fps)
        return VideoMetadata(total, fps, duration=video.duration, frames_indices=list(indices))
    # At one frame a second, an index is a time, and a frame count is a duration.
    return VideoMetadata(
        video.duration, 1.0, duration=video.duration, frames_indices=list(video.times)
    )


def _group_times(times: Sequence[float], group: int) -> tuple[float, ...]:
    """The mean of each group's first and last frame. A short last group repeats its last frame."""
    return tuple(
        (times[first] + times[min(first + group, len(times)) - 1]) / 2
        for first in range(0, len(times), group)
    )


def timing(
    times: Sequence[float], group: int, facts: Any, offsets_per_second: float | None
) -> dict[str, Any]:
    """Fields of an `Expansion`. `offsets_per_second` is None unless positions follow seconds."""
    fields: dict[str, Any] = {"timestamps": _group_times(times, group)}
    if offsets_per_second is not None:
        step = float(np.float32(group / facts.sampled_fps))  # as the model is given it
        fields |= _time_axis(times[::group], step, offsets_per_second)
    return fields


def _time_axis(starts: Sequence[float], step: float, offsets_per_second: float) -> dict[str, Any]:
    """`starts` has the time of each group's first frame. `step` is the processor's gap between two.

    The processor assumes that frames are spread evenly over the source. Where they are not, as
    after a gap or in part of a video, `step` would give wrong times, so the real ones are used.
    """
    elapsed = [start - starts[0] for start in starts]
    # Sampling that includes both ends of the source strays by up to half a step.
    if all(abs(seconds - index * step) <= 0.75 * step for index, seconds in enumerate(elapsed)):
        return {"seconds_per_step": step}
    return {"time_offsets": tuple(int(seconds * offsets_per_second) for seconds in elapsed)}
