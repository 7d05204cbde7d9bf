"""Decodes an audio file to mono samples at a model's rate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
from av.audio.frame import AudioFrame
from av.audio.resampler import AudioResampler

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.limits import Limits
from mmhandoff.core.tensor import Array
from mmhandoff.media.audio_track import SLACK_SECONDS, AudioTrack, open_audio

# The resampler's filter grows with the ratio of the rates.
_MIN_RATE, _MAX_RATE = 1_000, 768_000
_MAX_CHANNELS = 64
# Close to soxr's "HQ", which transformers and librosa use. FFmpeg's default lets aliases through.
_FILTER_TAPS, _KAISER_BETA, _CUTOFF = 192, 12, 0.957


def audio_seconds(data: bytes | bytearray, limits: Limits) -> float | None:
    """The length that the headers predict, if they give one. Past the limit, it is refused."""
    with open_audio(data) as track:
        return _predicted(track, limits)


def decode_audio(data: bytes | bytearray, rate: int, limits: Limits) -> Array:
    """float32 [ceil(seconds * rate)]: the mean of the channels, with full scale at 1."""
    output = bytearray()  # it grows in place, where joining arrays would take twice the memory
    with open_audio(data) as track:
        _predicted(track, limits)
        frames = _within_limits(track.frames(), limits)
        # Files that were joined may differ in rate.
        for source_rate, stretch in groupby(frames, lambda frame: frame.sample_rate):
            blocks = _mono(stretch)
            for block in blocks if source_rate == rate else _resampled(blocks, source_rate, rate):
                if not np.isfinite(block).all():
                    raise InvalidRequestError(
                        "media.unsupported", "the audio has samples that are NaN or infinite"
                    )
                output += block.data
    if not output:
        raise InvalidRequestError("media.undecodable", "the audio has no samples")
    samples = np.frombuffer(output, np.float32)
    if track.is_padded and track.seconds and len(samples) / rate < track.seconds + SLACK_SECONDS:
        samples = samples[: math.ceil(round(track.seconds * rate, 6))]
    limits.enforce("audio_seconds", math.ceil(len(samples) / rate), "seconds of audio")
    return samples


def _predicted(track: AudioTrack, limits: Limits) -> float | None:
    if track.seconds is not None and track.seconds - SLACK_SECONDS > limits.max_audio_seconds:
        limits.enforce("audio_seconds", math.ceil(track.seconds), "seconds of audio")
    return track.seconds


def _within_limits(frames: Iterable[AudioFrame], limits: Limits) -> Iterator[AudioFrame]:
    seconds = 0.0
    for frame in frames:
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        if not _MIN_RATE <= rate <= _MAX_RATE or channels > _MAX_CHANNELS:
            raise InvalidRequestError(
                "media.unsupported",
                f"the audio has {channels} channels at {rate} Hz, but may have at most "
                f"{_MAX_CHANNELS}, at {_MIN_RATE} to {_MAX_RATE} Hz",
            )
        if (seconds := seconds + frame.samples / rate) - SLACK_SECONDS > limits.max_audio_seconds:
            limits.enforce("audio_seconds", math.ceil(seconds), "seconds of audio, at least")
        yield frame


def _mono(frames: Iterable[AudioFrame]) -> Iterator[Array]:
    """FFmpeg's own downmix would weight the channels, and drop the bass one."""
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name)):
        to_float = AudioResampler("flt", threads=1)
        for frame in (each for source in alike for each in to_float.resample(source)):
            channels = frame.to_ndarray().reshape(frame.samples, -1).T.copy()
            with np.errstate(all="ignore"):  # the result is checked
                mean = channels.mean(axis=0)
            yield mean


def _resampled(blocks: Iterable[Array], source_rate: int, rate: int) -> Iterator[Array]:
    cutoff = _CUTOFF * min(1, source_rate / rate)  # FFmpeg takes it as a share of the new rate
    options = {
        "filter_size": f"{_FILTER_TAPS}",
        "kaiser_beta": f"{_KAISER_BETA}",
        "cutoff": f"{cutoff}",
    }
    resampler = AudioResampler("flt", "mono", rate, options=options, threads=1)
    num_read = num_given = 0

    def through(block: Array) -> Iterator[Array]:
        frame = AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.sample_rate = source_rate
        return (each.to_ndarray()[0] for each in resampler.resample(frame))

    for block in blocks:
        num_read += len(block)
        for result in through(block):
            num_given += len(result)
            yield result
    # Silence pushes the rest out. A flush would give nothing of a clip shorter than the filter.
    silence = np.zeros(_FILTER_TAPS * math.ceil(source_rate / rate), np.float32)
    while (missing := -(-num_read * rate // source_rate) - num_given) > 0:
        for result in through(silence):
            num_given += len(result)
            yield result[:missing]
            missing = max(0, missing - len(result))
