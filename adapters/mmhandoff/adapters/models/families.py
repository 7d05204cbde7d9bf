"""The model types that are served, and how each differs from the shared path.

It imports neither torch nor an engine, so that the light tools can read it too.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import Any, Literal

from mmhandoff.adapters.family import Family, FrameFormat
from mmhandoff.adapters.models.unserved import UNSERVED
from mmhandoff.core.errors import InvalidRequestError

_ENTRY_POINTS = "mmhandoff.families"
MODALITIES = ("image", "video", "audio")

# Matches every tensor but the language model's, which checkpoints store under several prefixes.
_NOT_LANGUAGE = (
    r"(?!(?:.*\.)?(?:language_model|lm_head|mtp)\.|(?:model\.)?text_model\."
    r"|(?:model\.)*(?:llm|layers|embed_tokens|tok_embeddings|norm|output|lerope)\.)"
    r"(?:model\.)?(.*)"
)


@dataclass(frozen=True, kw_only=True)
class Traits(Family):
    """A `Family` with more fields, which are not public and which only built-in families set."""

    # The tower's design, from transformers/towers.py, if items are planned and batched in pieces.
    # None: each item is prepared whole.
    tower: Literal["patches", "tiles"] | None = None
    # Matches the names of the tower's tensors in a checkpoint. Group 1 is the name less its prefix.
    vision_weights: str = _NOT_LANGUAGE
    merge_size_path: str = "vision_config.spatial_merge_size"  # where the config has it
    position_scheme: str | None = None  # None: "mrope" if the model has `get_rope_index`
    interleaves_mrope: bool = False  # transformers does so, whatever the config says
    ignores_deepstack: bool = False  # the config lists deepstack levels that the model never uses
    # A frame group's label, from its time. It is set only for formats that release 0.1.0 can read.
    spell_time: Callable[[float], str] | None = None
    marker_pattern: str = ""  # matches each token that frames an image, a tile or a frame group
    # The prompt or the positions depend on the length of the source video.
    needs_duration: bool = False
    # The chat path samples frames even though the video processor's own default is not to.
    samples_by_default: bool = False
    drops_images_beside_video: bool = False  # when its processor is given both in one call
    tiles_lone_images_only: bool = False  # an image has other rows when the prompt has several


_IMAGE_AND_VIDEO = ("image", "video")
_SECONDS = r"<\d+\.\d seconds>"

_QWEN2 = Traits(
    modalities=_IMAGE_AND_VIDEO,
    tower="patches",
    # transformers 5.5.4 saves Qwen3.5's tower under the language model's prefix.
    vision_weights=r"(?:model\.)?(?:language_model\.)?visual\.(.*)",
    position_scheme="mrope",
    marker_pattern=r"<\|vision_(start|end)\|>",
)
_QWEN3 = replace(
    _QWEN2,
    interleaves_mrope=True,
    frames=FrameFormat(start="<|vision_start|>", end="<|vision_end|>", label=_SECONDS),
    spell_time=lambda seconds: f"<{seconds:.1f} seconds>",
)
_SMOLVLM = Traits(
    modalities=_IMAGE_AND_VIDEO,
    tower="tiles",
    vision_weights=r"model\.((?:vision_model|connector)\..*)",
    video_has_image_pads=True,
    merge_size_path="scale_factor",
    position_scheme="plain",
    frames=FrameFormat(
        start="<fake_token_around_image><global-img>",
        end="<fake_token_around_image>",
        label=r"(?<!\d)\d\d+:\d\d:",
    ),
    spell_time=lambda seconds: f"{int(seconds // 60):02d}:{int(seconds % 60):02d}:",
    marker_pattern=r"<fake_token_around_image>|<global-img>|<row_\d+_col_\d+>",
    needs_duration=True,
    samples_by_default=True,
    drops_images_beside_video=True,
)
_GEMMA4 = Family(
    modalities=MODALITIES,
    frames=FrameFormat(start="<|image>", end="<image|>", label=r"\d\d+:\d\d "),
    attends_both_ways=lambda config: config.text_config.use_bidirectional_attention == "vision",
)
_GLM = Family(
    modalities=_IMAGE_AND_VIDEO,
    frames=FrameFormat(
        start="<|begin_of_image|>",
        end="<|end_of_image|>",
        label=r"\d+(\.\d seconds)?",
        label_follows=True,
    ),
    video_has_image_pads=True,
)
_INTERNVL = Family(
    modalities=_IMAGE_AND_VIDEO,
    frames=FrameFormat(start="<img>", end="</img>", label=r"Frame\d+: "),
    video_has_image_pads=True,
)
_KIMI = Family(
    modalities=_IMAGE_AND_VIDEO,
    frames=FrameFormat(
        start="<|media_begin|>video<|media_content|>",
        end="<|media_end|>",
        label=r"\d\d:\d\d:\d\d\.\d{3}",
    ),
)
_LIKE_QWEN3 = Family(modalities=_IMAGE_AND_VIDEO, frames=_QWEN3.frames)


def _each(model_types: str, family: Family) -> dict[str, Family]:
    return dict.fromkeys(model_types.split(), family)


# tests/models/test_parity.py holds each of these to transformers.
FAMILIES: dict[str, Family] = {
    **_each(
        """aria aya_vision cohere2_vision deepseek_ocr2 deepseek_vl deepseek_vl_hybrid
        granite_docling hyperclovax_vision_v2 idefics3 inkling2 inkling2_loop lfm2_vl lighton_ocr
        llama4 llava llava_next minimax_m3_vl mistral3 mistral_large4 muse_glimmer muse_spark
        paddleocr_vl qianfan_ocr step3p7 video_llama_3 vipllava""",
        Family(),
    ),
    **_each(
        "exaone4_5 llava_next_video llava_onevision1_5 video_llava",
        Family(modalities=_IMAGE_AND_VIDEO),
    ),
    **_each("glm46v glm4v glm4v_moe glm5_next glm_ocr glmga", _GLM),
    **_each("cosmos3_edge lfm3_vl qwen4 qwen4_exp qwen4_moe", _LIKE_QWEN3),
    "cohere_compass": Family(
        modalities=_IMAGE_AND_VIDEO,
        frames=FrameFormat(start="<|VISION_START|>", end="<|VISION_END|>", label=_SECONDS),
    ),
    "dots3_note": Family(modalities=MODALITIES),
    "gemma3": Family(attends_both_ways=True),
    **_each("gemma4 gemma4_unified", _GEMMA4),
    "inkling_mm_model": Family(modalities=("image", "audio")),
    "internvl": _INTERNVL,
    "kimi_k25": _KIMI,
    "llava_onevision": Traits(modalities=_IMAGE_AND_VIDEO, tiles_lone_images_only=True),
    "qwen2_audio": Family(modalities=("audio",)),
    # The items of these types are planned and batched.
    "cosmos3_omni": replace(
        _QWEN3,
        vision_weights=r"(?:model\.visual\.)?"
        r"((?:blocks|merger|patch_embed|pos_embed|deepstack_merger_list)\..*)",
    ),
    "qwen2_5_vl": replace(_QWEN2, needs_duration=True),
    "qwen2_vl": _QWEN2,
    **_each("qwen3_5 qwen3_5_moe", replace(_QWEN3, ignores_deepstack=True)),
    **_each("qwen3_vl qwen3_vl_moe", _QWEN3),
    "smolvlm": _SMOLVLM,
}


def served_types() -> list[str]:
    return sorted({*FAMILIES, *entry_points(group=_ENTRY_POINTS).names})


def family_of(model_type: object, allowed: Collection[str] = ()) -> Traits:
    """A registered family overrides a built-in one. A type that is only `allowed` gets defaults."""
    name = str(model_type)
    if family := _registered(name) or FAMILIES.get(name):
        return family if isinstance(family, Traits) else Traits(**vars(family))
    if name in UNSERVED:
        problem = f"cannot be served: {UNSERVED[name]}"
    elif name in allowed:
        return Traits(modalities=MODALITIES)
    else:
        problem = (
            "has not been shown to give right answers. Prove it with `mmhandoff check --model "
            f"MODEL`, for each kind of media that you will send, and then give both services "
            f"--allow-model-type {name}"
        )
    message = f"model type {model_type!r} {problem}. These are served: {', '.join(served_types())}"
    raise InvalidRequestError("model.unsupported", message)


def _registered(model_type: str) -> Family | None:
    for entry in entry_points(group=_ENTRY_POINTS, name=model_type):
        try:
            family: Any = entry.load()
            if not isinstance(family, Family):
                raise TypeError(f"it is a {type(family).__name__}, not a Family")
            if not set() < set(family.modalities) <= set(MODALITIES):
                raise ValueError(f"its modalities {family.modalities!r} are not among {MODALITIES}")
        except Exception as error:  # it runs another package's code
            message = f"cannot load the family {model_type!r} from {entry.value}: {error}"
            raise InvalidRequestError("model.unloadable", message) from None
        return family
    return None
