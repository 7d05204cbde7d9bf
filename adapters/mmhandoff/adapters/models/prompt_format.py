"""How a checkpoint writes media into a prompt, from its config, its tokenizer and its family."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from mmhandoff.adapters.family import FrameFormat
from mmhandoff.adapters.models.families import MODALITIES, Traits
from mmhandoff.core.model import PromptFormat


def prompt_format(config: Any, tokenizer: Any, family: Traits, has_grids: bool) -> PromptFormat:
    if not (pads := pad_ids(family, partial(_pad_in, config))):
        raise ValueError(f"its config has no {family.modalities[0]}_token_id")
    any_pad = next(iter(pads.values()))  # so that a receiver of 0.1.0 takes no text for a pad
    both_ways = family.attends_both_ways
    is_uncuttable = both_ways(config) if callable(both_ways) else both_ways
    described = PromptFormat(
        vocab_size=config.get_text_config().vocab_size,
        image_pad_id=pads.get("image", any_pad),
        video_pad_id=pads.get("video", any_pad),
        audio_pad_id=pads.get("audio", 0),
        modalities=() if list(pads) == ["image", "video"] else tuple(pads),
        uncuttable=tuple(each for each in pads if is_uncuttable and each != "audio"),
        spatial_merge_size=attrgetter(family.merge_size_path)(config) if has_grids else 1,
    )
    if not (frames := family.frames) or "video" not in pads:
        return described
    side = ("after" if frames.label_follows else "before") if frames.label else "none"
    return replace(
        described,
        timestamps_in_prompt=bool(family.spell_time),
        frame_label="" if family.spell_time else side,
        group_start_ids=tokenizer.encode(frames.start, add_special_tokens=False),
        group_end_ids=tokenizer.encode(frames.end, add_special_tokens=False),
    )


def pad_ids(family: Traits, id_of: Callable[[str], int | None]) -> dict[str, int]:
    """By modality. `id_of` looks up the pad of "image", "video" or "audio" in a config."""
    pads = {}
    for modality in (each for each in MODALITIES if each in family.modalities):
        kind = "image" if modality == "video" and family.video_has_image_pads else modality
        if (pad := id_of(kind)) is not None:
            pads[modality] = pad
    return pads


def _pad_in(config: Any, kind: str) -> int | None:
    """None if the checkpoint lacks that tower, as some of Gemma 4's lack the one for audio."""
    has_tower = getattr(config, "audio_config" if kind == "audio" else "vision_config", True)
    return getattr(config, f"{kind}_token_id", None) if has_tower else None


def label_length(
    frames: FrameFormat, spelt: Callable[[int], str], most: int, text: str = ""
) -> int:
    """How many tokens a frame group's label takes, up to `most`, or 0 if there is no label.

    `spelt(n)` decodes the n tokens nearest to the group, on the label's side. `text` is the label,
    if that is known. Otherwise the label is whatever `frames.label` matches there.
    """
    if not text:
        pattern = f"^(?:{frames.label})" if frames.label_follows else rf"(?:{frames.label})\Z"
        text = match[0] if (match := re.search(pattern, spelt(most))) else ""
    # The outermost token may also hold some of the text beside the label, as in ":<".
    holds = str.startswith if frames.label_follows else str.endswith
    return next((length for length in range(most + 1) if holds(spelt(length), text)), 0)
