"""What is known of each model type on vLLM: whether it is served, by which class, and its traps."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from mmhandoff.adapters.models.families import family_of, served_types
from mmhandoff.adapters.models.unserved import UNSERVED
from mmhandoff.adapters.shared.launch import require_interleaved
from mmhandoff.adapters.vllm.plugin import PREFIX, extensible
from mmhandoff.core.errors import InvalidRequestError

# tests/vllm/models/test_types.py holds each of these to transformers.
PROVEN = (
    "cohere_compass",
    "cosmos3_edge",
    "cosmos3_omni",
    "exaone4_5",
    "gemma3",
    "gemma4",
    "glm4v",
    "glm4v_moe",
    "glm_ocr",
    "idefics3",
    "internvl",
    "kimi_k25",
    "lfm2_vl",
    "lfm3_vl",
    "llama4",
    "llava",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "mistral3",
    "muse_glimmer",
    "paddleocr_vl",
    "qianfan_ocr",
    "qwen2_5_vl",
    "qwen2_audio",
    "qwen2_vl",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
    "smolvlm",
)
# The types of release 0.1.0. They get these classes whatever architectures their configs list.
ARCHITECTURES = {
    "qwen2_vl": "HandoffQwen2VLForConditionalGeneration",
    "qwen2_5_vl": "HandoffQwen2_5_VLForConditionalGeneration",
    "qwen3_vl": "HandoffQwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "HandoffQwen3VLMoeForConditionalGeneration",
    "smolvlm": "HandoffSmolVLMForConditionalGeneration",
}
# Types that vLLM has a class for, and the reason why each is not served.
UNFIT = {
    "cohere2_vision": "vLLM scales its logits, and transformers does not",
    "gemma4_unified": "vLLM attends both ways only in its sliding layers, and transformers in all",
    "glm5_next": "vLLM takes its media only through the Rust front end",
    "step3p7": (
        "vLLM does not start on transformers' config class, whose head count differs by layer "
        "and whose tower lacks fields that vLLM reads"
    ),
    **dict.fromkeys(
        ("inkling_mm_model", "muse_spark", "qwen4_exp"),
        "vLLM's class is built on Triton and other GPU kernels, so it has not been tested",
    ),
    **dict.fromkeys(
        ("inkling2", "inkling2_loop", "minimax_m3_vl"),
        "vLLM's class needs GPU libraries, so it has not been tested",
    ),
}
# A value that transformers assumes but vLLM reads from config.json, and what vLLM does without it.
_ASSUMED = {
    "glm4v": ("attention_bias", True, "drop those weights"),
    "kimi_k25": ("scoring_func", "sigmoid", "choose other experts"),
}
# The rotary table's size over max_position_embeddings, where it is known to be more than 1.
_ROTARY_HEADROOM = {"qwen2_vl": 4, "qwen2_5_vl": 4}


def architecture_of(config: Mapping[str, Any]) -> str:
    """The plug-in's name for the model of a checkpoint's config.json."""
    if (model_type := config["model_type"]) in ARCHITECTURES:
        return ARCHITECTURES[model_type]
    named: list[str] = config.get("architectures") or []
    stock = next((name for name in named if name in extensible()), None)
    has_opted_in = model_type in served_types() and family_of(model_type).vllm
    if stock and (model_type in PROVEN or has_opted_in):
        return PREFIX + stock
    if known := UNFIT.get(model_type) or UNSERVED.get(model_type):
        reason = known
    elif stock is None:
        reason = f"vLLM has no multimodal model of its own for the architectures {named}"
    else:
        reason = "it has not been shown to give right answers there"
    raise InvalidRequestError(
        "model.unsupported",
        f"model type {model_type!r} is not served on vLLM: {reason}. These are: "
        + ", ".join(PROVEN),
    )


def refuse_misread_config(config: Any) -> None:
    """Refuses a checkpoint that vLLM would load, but then run differently from transformers."""
    text, family = config.get_text_config(), family_of(config.model_type)
    require_interleaved(config, "vLLM")
    if assumed := _ASSUMED.get(config.model_type):
        name, value, otherwise = assumed
        if getattr(text, name, None) != value:
            raise InvalidRequestError(
                "model.unsupported",
                f'config.json lacks "{name}": {json.dumps(value)}; transformers assumes it for '
                f"this family, but vLLM would {otherwise}",
            )
    if getattr(text, "hidden_size_per_layer_input", 0) and text.pad_token_id != 0:
        problem = (
            f"pad_token_id is {text.pad_token_id}; transformers gives media that token's per-layer "
            "inputs, but vLLM gives it those of token 0"
        )
    elif family.ignores_deepstack and vars(config.vision_config).get("deepstack_visual_indexes"):
        problem = (
            "config.json lists deepstack_visual_indexes; transformers ignores them for this "
            "family, but vLLM would look for those rows"
        )
    else:
        return
    raise InvalidRequestError("model.unsupported", problem)


def stock_takes_handoffs(model_config: Any) -> bool:
    """Whether vLLM's own class can stand in for the plug-in's. Only the Qwen-VL classes can."""
    return bool(model_config.uses_mrope) and model_config.hf_config.model_type in ARCHITECTURES


@cache
def rotary_table_size(folder: str, model_type: str) -> int:
    """How many positions vLLM computes for this model, before any rope scaling."""
    from transformers import AutoConfig

    trained: int = AutoConfig.from_pretrained(folder).get_text_config().max_position_embeddings
    return trained * _ROTARY_HEADROOM.get(model_type, 1)
