"""LLaVA and its descendants: a tower with square tiles, then a projector."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.tiny_models import real_template

TILE, PATCH = 32, 8
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": TILE,
    "patch_size": PATCH,
}
SQUARE = {"height": TILE, "width": TILE}
_CROPPED = {"size": {"shortest_edge": TILE}, "crop_size": SQUARE}
_CLIP_COUNTS = {
    "patch_size": PATCH,
    "vision_feature_select_strategy": "default",
    "num_additional_image_tokens": 1,
}


def decoder(model_type, tokens, **own):
    rope = {"rope_type": "default", "rope_theta": LOW_THETA}
    return text_config(tokens, model_type=model_type, rope_parameters=rope) | own


def _llama_tokens(*special, **named):
    return tokenizer(special, bos="<s>", eos="</s>", adds_bos=True, image_token="<image>", **named)


def _clip_config(model_type, tokens, text="llama", **own):
    return hf.AutoConfig.for_model(
        model_type,
        text_config=decoder(text, tokens),
        vision_config=TOWER | {"model_type": "clip_vision_model"},
        image_token_index=tokens.image_token_id,
        **own,
    )


@recipe("llava", "vipllava")
def llava(model_type):
    tokens = _llama_tokens("<|im_start|>", "<|im_end|>")
    own = {"vision_feature_layer": [-2, -1, 0]} if model_type == "vipllava" else {}
    return _clip_config(model_type, tokens, **own), hf.LlavaProcessor(
        hf.CLIPImageProcessor(**_CROPPED), tokens, chat_template=chatml("<image>\n"), **_CLIP_COUNTS
    )


def _pinpoints(shapes=((1, 2), (2, 1), (2, 2), (3, 1), (1, 3))):
    return {"image_grid_pinpoints": [[TILE * rows, TILE * columns] for rows, columns in shapes]}


@recipe("llava_next", real_template=True)
def llava_next(model_type):
    tokens = _llama_tokens()
    config = _clip_config(model_type, tokens, "mistral", **_pinpoints())
    config.text_config.sliding_window = None
    images = hf.LlavaNextImageProcessor(**_CROPPED, **_pinpoints())
    return config, hf.LlavaNextProcessor(
        images, tokens, chat_template=real_template("llava_next"), **_CLIP_COUNTS
    )


@recipe("llava_onevision")
def llava_onevision(model_type):
    tokens = tokenizer(["<|im_start|>"], image_token="<image>", video_token="<video>")
    pinpoints = _pinpoints([(rows, columns) for rows in (1, 2, 3) for columns in (1, 2, 3)])
    most = {"vision_aspect_ratio": "anyres_max_3"}  # so that a wide picture is scaled down to it
    config = hf.LlavaOnevisionConfig(
        text_config=decoder("qwen2", tokens),
        vision_config=TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=tokens.image_token_id,
        video_token_index=tokens.video_token_id,
        **pinpoints | most,
    )
    pixels = {"size": SQUARE, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return config, hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(**pixels, **pinpoints),
        tokens,
        hf.LlavaOnevisionVideoProcessor(**pixels),
        num_image_tokens=(TILE // PATCH) ** 2,
        vision_feature_select_strategy="full",
        chat_template=chatml("<image>", "<video>"),
        **most,
    )


@recipe("llava_next_video")
def llava_next_video(model_type):
    tokens = _llama_tokens("<|im_start|>", "<|im_end|>", video_token="<video>")
    config = _clip_config(
        model_type, tokens, video_token_index=tokens.video_token_id, **_pinpoints()
    )
    return config, hf.LlavaNextVideoProcessor(
        hf.LlavaNextVideoVideoProcessor(**_CROPPED),
        hf.LlavaNextImageProcessor(**_CROPPED, **_pinpoints()),
        tokens,
        chatml("<image>\n", "<video>\n"),
        **_CLIP_COUNTS,
    )


@recipe("video_llava")
def video_llava(model_type):
    tokens = _llama_tokens("<|im_start|>", "<|im_end|>", video_token="<video>")
    config = _clip_config(model_type, tokens, video_token_index=tokens.video_token_id)
    config.vision_config.patch_size = 2 * PATCH  # every frame is kept, and none is pooled
    return config, hf.VideoLlavaProcessor(
        hf.VideoLlavaImageProcessor(**_CROPPED),
        hf.VideoLlavaVideoProcessor(**_CROPPED),
        tokens,
        chat_template=chatml("<image>\n", "<video>\n"),
        **_CLIP_COUNTS | {"patch_size": 2 * PATCH},
    )


@recipe("aria")
def aria(model_type):
    """Its processor takes no other size than 490 or 980 pixels, so the patches grow instead."""
    tokens = tokenizer(["<|im_start|>", "<fim_prefix>", "<fim_suffix>"], image_token="<|img|>")
    config = hf.AriaConfig(
        text_config=decoder("aria_text", tokens, moe_num_experts=4, num_key_value_heads=4),
        vision_config=TOWER
        | {"model_type": "idefics3_vision", "image_size": 980, "patch_size": 70},
        projector_patch_to_query_dict={7 * 7: 8, 14 * 14: 16},
        image_token_index=tokens.image_token_id,
    )
    template = chatml("<fim_prefix><|img|><fim_suffix>")
    return config, hf.AriaProcessor(hf.AriaImageProcessor(), tokens, template, {490: 8, 980: 16})
