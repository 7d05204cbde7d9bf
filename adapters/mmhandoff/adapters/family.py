"""What a model family needs to be told, beyond what its own processor and config say.

A package adds one as a `Family` under the entry-point group `mmhandoff.families`, with the
checkpoint's `model_type` as the name. docs/models.md has an example.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

__all__ = ["Family", "FrameFormat"]


@dataclass(frozen=True, kw_only=True)
class FrameFormat:
    """How the processor writes each frame group of a video."""

    start: str  # the text just before its pads
    end: str  # and just after them
    label: str = ""  # a regular expression for its number or time, if it has one
    label_follows: bool = False  # the label comes after `end`, and not before `start`


@dataclass(frozen=True, kw_only=True)
class Family:
    modalities: tuple[str, ...] = ("image",)  # of "image", "video" and "audio"
    frames: FrameFormat | None = None  # None: a video is one run
    video_has_image_pads: bool = False
    # Within a run of an image or a video. A function is given the checkpoint's config.
    attends_both_ways: bool | Callable[[Any], bool] = False
    vllm: bool = False  # whether the vLLM plug-in may serve it
