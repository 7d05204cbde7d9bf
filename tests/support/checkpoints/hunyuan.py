"""Hunyuan. A learned row ends each line of a picture."""

import transformers as hf

from tests.support.checkpoints.kimi import EXPERTS, LATENT_ATTENTION
from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.checkpoints.llava import TOWER

_START, _END, _IMAGE, _VIDEO = (
    f"<\uff5chy_place\u2581holder\u2581no\u2581{number}\uff5c>" for number in (100, 101, 102, 106)
)
_TOWER = TOWER | {"patch_size": 16, "max_image_size": 256, "out_hidden_size": 64}
_SIZE = {"shortest_edge": 32 * 32, "longest_edge": 2048 * 2048}
_ROPE = {"rope_type": "default", "rope_theta": LOW_THETA}


@recipe("hunyuan_vl")
def hunyuan_vl(model_type):
    tokens = tokenizer(
        ["<|im_start|>"], image_token=_IMAGE, image_start_token=_START, image_end_token=_END
    )
    config = hf.HunYuanVLConfig(
        text_config=text_config(tokens, rope_parameters=_ROPE | {"mrope_section": [2, 2, 2, 2]}),
        vision_config=dict(_TOWER),
        image_token_id=tokens.image_token_id,
        im_start_id=tokens.image_start_token_id,
        im_end_id=tokens.image_end_token_id,
    )
    images = hf.HunYuanVLImageProcessor(size=_SIZE)
    return config, hf.HunYuanVLProcessor(images, tokens, chatml(_START + _IMAGE + _END))


@recipe("hy_v4_vl")
def hy_v4_vl(model_type):
    tokens = tokenizer(["<|im_start|>", _START, _END], image_token=_IMAGE, video_token=_VIDEO)
    text = text_config(tokens, index_head_dim=16, index_n_heads=2, **LATENT_ATTENTION | EXPERTS)
    config = hf.HYV4VLConfig(
        text_config=text | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
        vision_config=dict(_TOWER),
        image_token_id=tokens.image_token_id,
        video_token_id=tokens.video_token_id,
    )
    return config, hf.HYV4VLProcessor(
        hf.HYV4VLImageProcessor(size=_SIZE),
        tokens,
        hf.HYV4VLVideoProcessor(),
        chatml(_START + _IMAGE + _END, _START + _VIDEO + _END),
    )
