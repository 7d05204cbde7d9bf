"""Cohere's models."""

import transformers as hf

from tests.support.checkpoints.gemma import LAYERS, ROPE, TOWER
from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.checkpoints.qwen import QWEN3_SIZE, QWEN3_TOWER

TILE = {"height": 32, "width": 32}
SIGLIP = TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False}


def cohere_tokenizer(special=(), ordinary=(), **named):
    return tokenizer(
        ["<|im_start|>", *special], ordinary, bos="<BOS_TOKEN>", adds_bos=True, **named
    )


def cohere_text(tokens, **own):
    return text_config(tokens, layer_types=LAYERS, sliding_window=24, logit_scale=0.25, **own)


@recipe("aya_vision")
def aya_vision(_):
    markers = ["<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>"]
    tokens = cohere_tokenizer(markers)
    config = hf.AyaVisionConfig(
        text_config=cohere_text(tokens, rope_theta=LOW_THETA),
        vision_config=dict(SIGLIP),
        image_token_index=tokens.convert_tokens_to_ids("<|IMG_PATCH|>"),
        alignment_intermediate_size=96,
    )
    images = hf.GotOcr2ImageProcessor(size=TILE)
    return config, hf.AyaVisionProcessor(
        images, tokens, patch_size=16, img_size=32, chat_template=chatml("<image>")
    )


@recipe("cohere2_vision")
def cohere2_vision(_):
    tokens = cohere_tokenizer(
        boi_token="<|START_OF_IMG|>",
        eoi_token="<|END_OF_IMG|>",
        image_token="<|IMG_PATCH|>",
        img_line_break_token="<|IMG_LINE_BREAK|>",
    )
    config = hf.Cohere2VisionConfig(
        text_config=cohere_text(tokens, rope_theta=LOW_THETA),
        vision_config=dict(SIGLIP),
        image_token_id=tokens.image_token_id,
        alignment_intermediate_size=96,
    )
    images = hf.Cohere2VisionImageProcessor(size=TILE, patch_size=2)  # tokens along a tile's side
    return config, hf.Cohere2VisionProcessor(images, tokens, chatml("<|IMG_PATCH|>"))


@recipe("cohere_compass")
def cohere_compass(_):
    names = {
        "image_token_id": "<|IMAGE_PAD|>",
        "video_token_id": "<|VIDEO_PAD|>",
        "vision_start_token_id": "<|VISION_START|>",
        "vision_end_token_id": "<|VISION_END|>",
    }
    tokens = cohere_tokenizer(names.values())
    axes = ROPE | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
    config = hf.CohereCompassConfig(
        text_config=cohere_text(
            tokens, rope_parameters={"sliding_attention": axes, "full_attention": None}
        ),
        vision_config=QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        tie_word_embeddings=True,  # vLLM takes no other
        **{name: tokens.convert_tokens_to_ids(token) for name, token in names.items()},
    )
    sizes = {"patch_size": 16, "size": QWEN3_SIZE}
    return config, hf.CohereCompassProcessor(
        hf.CohereCompassImageProcessor(**sizes),
        tokens,
        hf.CohereCompassVideoProcessor(**sizes),
        chatml(*(f"<|VISION_START|><|{kind}_PAD|><|VISION_END|>" for kind in ("IMAGE", "VIDEO"))),
    )
