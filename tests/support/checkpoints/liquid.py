"""Liquid's models, which have short convolutions among their layers."""

import transformers as hf

from tests.support.checkpoints.gemma import ROPE, TOWER
from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.checkpoints.qwen import QWEN3_SIZE
from tests.support.tiny_models import real_template


@recipe("lfm2_vl", real_template=True)
def lfm2_vl(_):
    cells = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 11) for column in range(1, 11)]
    tokens = tokenizer(
        ["<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>", *cells],
        ["<think>", "</think>"],
        bos="<|startoftext|>",
        adds_bos=True,
        image_token="<image>",
        image_start_token="<|image_start|>",
        image_end_token="<|image_end|>",
        image_thumbnail_token="<|img_thumbnail|>",
    )
    config = hf.Lfm2VlConfig(
        text_config=text_config(
            tokens,
            layer_types=["conv", "full_attention"],
            block_auto_adjust_ff_dim=False,
            conv_dim=64,  # only vLLM reads these two
            block_dim=64,
            rope_theta=LOW_THETA,
        ),
        vision_config=TOWER | {"num_patches": 16, "vision_use_head": False},
        image_token_id=tokens.image_token_id,
        projector_hidden_size=48,
    )
    images = hf.Lfm2VlImageProcessor(tile_size=64, min_image_tokens=2, max_image_tokens=6)
    return config, hf.Lfm2VlProcessor(images, tokens, real_template("lfm2_2_5_vl"))


@recipe("lfm3_vl")
def lfm3_vl(_):
    names = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokens = tokenizer(["<|im_start|>"], bos="<|startoftext|>", **names)
    partial = {"rope_type": "proportional", "partial_rotary_factor": 0.5}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    config = hf.Lfm3VlConfig(
        text_config=text_config(
            tokens,
            num_hidden_layers=3,
            layer_types=["conv", "full_attention", "sliding_attention"],
            sliding_window=24,
            rope_parameters={"sliding_attention": dict(ROPE), "full_attention": ROPE | partial},
        ),
        vision_config=TOWER | layers | {"num_key_value_heads": 1},
        projector_hidden_size=48,
        **{f"{name}_id": getattr(tokens, f"{name}_id") for name in names},
    )
    sizes = {"patch_size": 16, "size": QWEN3_SIZE}
    return config, hf.Lfm3VlProcessor(
        hf.Qwen2VLImageProcessor(**sizes),
        tokens,
        hf.Qwen3VLVideoProcessor(**sizes),
        chatml(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))),
    )
