"""All that differs between model families. docs/models.md shows how to add one.

It imports neither torch nor an engine, so that the light tools can read it too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from mmhandoff.core.errors import InvalidRequestError


class Timestamps(NamedTuple):
    """How the processor writes a frame group's time."""

    spell: Callable[[float], str]
    pattern: str  # matches whatever `spell` gives


@dataclass(frozen=True, kw_only=True)
class Family:
    tower: Literal["patches", "tiles"]  # a design in transformers/towers.py
    vision_modules: tuple[str, ...]  # attributes of `model.model`
    language_module: str
    # Matches the names of the tower's tensors in a checkpoint. Group 1 is the name less its prefix.
    vision_weights: str
    merge_size_path: str  # from the config to the spatial merge size
    position_scheme: str
    interleaves_mrope: bool = False  # in transformers, whatever the config says
    has_deepstack: bool = False
    timestamps: Timestamps | None = None  # None: a video is one run, with no times
    group_start: tuple[str, ...] = ()
    group_end: tuple[str, ...] = ()
    marker_pattern: str  # matches each token that frames an image, a tile or a frame group
    # The prompt or the positions depend on the length of the source video.
    needs_duration: bool = False
    # The chat path samples frames even though the video processor's own default is not to.
    samples_by_default: bool = False
    drops_images_beside_video: bool = False  # when its processor is given both in one call
    vllm_class: str | None = None  # under `vllm.model_executor.models`, if the plug-in serves it


_QWEN2 = Family(
    tower="patches",
    vision_modules=("visual",),
    language_module="language_model",
    # transformers 5.5.4 saves Qwen3.5's tower under the language model's prefix.
    vision_weights=r"(?:model\.)?(?:language_model\.)?visual\.(.*)",
    merge_size_path="vision_config.spatial_merge_size",
    position_scheme="mrope",
    marker_pattern=r"<\|vision_(start|end)\|>",
)
_QWEN3 = replace(
    _QWEN2,
    interleaves_mrope=True,
    has_deepstack=True,
    timestamps=Timestamps(lambda seconds: f"<{seconds:.1f} seconds>", r"<\d+\.\d seconds>"),
    group_start=("<|vision_start|>",),
    group_end=("<|vision_end|>",),
)

FAMILIES = {
    "qwen2_vl": replace(_QWEN2, vllm_class="qwen2_vl.Qwen2VLForConditionalGeneration"),
    "qwen2_5_vl": replace(
        _QWEN2, needs_duration=True, vllm_class="qwen2_5_vl.Qwen2_5_VLForConditionalGeneration"
    ),
    "qwen3_vl": replace(_QWEN3, vllm_class="qwen3_vl.Qwen3VLForConditionalGeneration"),
    "qwen3_vl_moe": replace(_QWEN3, vllm_class="qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration"),
    "qwen3_5": replace(_QWEN3, has_deepstack=False),
    "cosmos3_omni": replace(
        _QWEN3,
        vision_weights=r"(?:model\.visual\.)?"
        r"((?:blocks|merger|patch_embed|pos_embed|deepstack_merger_list)\..*)",
    ),
    "smolvlm": Family(
        tower="tiles",
        vision_modules=("vision_model", "connector"),
        language_module="text_model",
        vision_weights=r"model\.((?:vision_model|connector)\..*)",
        merge_size_path="scale_factor",
        position_scheme="plain",
        timestamps=Timestamps(
            lambda seconds: f"{int(seconds // 60):02d}:{int(seconds % 60):02d}:",
            r"(?<!\d)\d\d+:\d\d:",
        ),
        group_start=("<fake_token_around_image>", "<global-img>"),
        group_end=("<fake_token_around_image>",),
        marker_pattern=r"<fake_token_around_image>|<global-img>|<row_\d+_col_\d+>",
        needs_duration=True,
        samples_by_default=True,
        drops_images_beside_video=True,
        vllm_class="smolvlm.SmolVLMForConditionalGeneration",
    ),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InvalidRequestError(
            "model.unsupported",
            f"model type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}",
        )
    return FAMILIES[model_type]
