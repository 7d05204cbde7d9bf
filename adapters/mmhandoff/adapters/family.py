"""What mmhandoff must be told of a model family, beyond what its processor and config say.

A package registers a `Family` under the entry-point group `mmhandoff.families`, with the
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

    start: str  # the text just before the group's pads
    end: str  # the text just after them
    label: str = ""  # a regular expression for the group's number or time, if the prompt has one
    label_follows: bool = False  # the label comes after `end`, and not before `start`


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` differs from a model that takes only images and attends causally."""

    modalities: tuple[str, ...] = ("image",)  # of "image", "video" and "audio"
    frames: FrameFormat | None = None  # None: a video is one unbroken run of pads
    video_has_image_pads: bool = False  # a video is written with the image's pad token
    # Whether a pad of an image or a video also attends to the later pads of its run. If this is a
    # function, it is called with the checkpoint's config.
    attends_both_ways: bool | Callable[[Any], bool] = False
    vllm: bool = False  # whether the vLLM plug-in may serve it
