"""How a checkpoint writes media into a prompt, from its config, its tokenizer and its family."""

from __future__ import annotations

from dataclasses import replace
from operator import attrgetter
from typing import Any

from mmhandoff.adapters.models.families import MODALITIES, Traits
from mmhandoff.core.model import PromptFormat


def prompt_format(config: Any, tokenizer: Any, family: Traits, has_grids: bool) -> PromptFormat:
    pads = _pad_ids(config, family)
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


def _pad_ids(config: Any, family: Traits) -> dict[str, int]:
    """Of the modalities that this checkpoint has. Some of Gemma 4's have no audio tower."""
    pads = {}
    for modality in (each for each in MODALITIES if each in family.modalities):
        kind = "image" if modality == "video" and family.video_has_image_pads else modality
        tower = getattr(config, "audio_config" if modality == "audio" else "vision_config", True)
        if tower and (pad := getattr(config, f"{kind}_token_id", None)) is not None:
            pads[modality] = pad
    if not pads:
        raise ValueError(f"its config has no {family.modalities[0]}_token_id")
    return pads
