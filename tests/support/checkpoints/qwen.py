"""Qwen and what is built on it, apart from the families in tiny_models."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, recipe, text_config, tokenizer
from tests.support.tiny_models import CONTROLS, real_template

_TAGS = [
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
]
_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 64,
}
_ROPE = {
    "rope_type": "default",
    "rope_theta": LOW_THETA,
    "mrope_section": [4, 2, 2],
    "mrope_interleaved": True,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}


def _ids(tokens):
    names = {"image": "image_pad", "video": "video_pad"}
    return {
        f"{name}_token_id": tokens.convert_tokens_to_ids(f"<|{names.get(name, name)}|>")
        for name in ("image", "video", "vision_start", "vision_end")
    }


def _hybrid(tokens, **own):
    return (
        text_config(
            tokens,
            num_hidden_layers=4,
            head_dim=64,
            rope_parameters=_ROPE | {"partial_rotary_factor": 0.25},
            layer_types=["linear_attention", "full_attention"] * 2,
            linear_key_head_dim=16,
            linear_value_head_dim=16,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
        )
        | own
    )


def _qwen3_processor(tokens, template):
    pixels = {
        "patch_size": 16,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 1 << 24},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**pixels), tokens, hf.Qwen3VLVideoProcessor(**pixels), template
    )


@recipe("qwen3_5_moe", takes=("image", "video"), real_template=True)
def qwen3_5_moe(model_type):
    tokens = tokenizer(CONTROLS, _TAGS)
    config = hf.Qwen3_5MoeConfig(
        text_config=_hybrid(tokens, **_EXPERTS), vision_config=dict(_TOWER), **_ids(tokens)
    )
    return config, _qwen3_processor(tokens, real_template("qwen3_5_think"))
