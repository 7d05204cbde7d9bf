"""Idefics, and Granite's models, of which one descends from it."""

import transformers as hf

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.kit import (
    LOW_THETA,
    chatml,
    recipe,
    text_config,
    tokenizer,
)
from tests.support.tiny_models import real_template

MARKERS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]
CELLS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SIGLIP = TOWER | {"image_size": 32, "patch_size": 8}
GRANITE = {
    "embedding_multiplier": 3.0,  # at the published 12, a random model hardly heeds its context
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.125,
    "logits_scaling": 4.0,
    "rope_theta": LOW_THETA,
}


@recipe("idefics2", real_template=True)
def idefics2(_):
    tokens = tokenizer(MARKERS, bos="<s>", eos="</s>", adds_bos=True)
    config = hf.Idefics2Config(
        text_config=text_config(tokens, model_type="mistral", rope_theta=LOW_THETA),
        vision_config=TOWER | {"image_size": 70, "patch_size": 14},
        perceiver_config={
            "hidden_size": 64,
            "resampler_n_latents": 4,
            "resampler_depth": 1,
            "resampler_n_heads": 4,
            "resampler_head_dim": 16,
            "num_key_value_heads": 2,
        },
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
    )
    images = hf.Idefics2ImageProcessor(
        size={"shortest_edge": 28, "longest_edge": 70}, do_image_splitting=True
    )
    return config, hf.Idefics2Processor(images, tokens, 4, real_template("idefics2"))


@recipe("idefics3", real_template=True)
def idefics3(_):
    """The tags of its tiles are ordinary text."""
    tokens = tokenizer(MARKERS, bos="<|begin_of_text|>", eos="<|end_of_text|>")
    config = hf.Idefics3Config(
        text_config=text_config(tokens, model_type="llama", rope_theta=LOW_THETA),
        vision_config=dict(SIGLIP),
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=tokens.pad_token_id,
    )
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    return config, hf.Idefics3Processor(images, tokens, 4, real_template("idefics3"))


@recipe("granite_docling")
def granite_docling(_):
    tokens = tokenizer(["<|im_start|>", *MARKERS, "<global-img>", *CELLS])
    levels = {"num_hidden_layers": 2, "deepstack_visual_indexes": [0, 1]}
    config = hf.GraniteDoclingConfig(
        text_config=text_config(tokens, **GRANITE),
        vision_config=SIGLIP | levels | {"patch_size": 4, "out_hidden_size": 64},
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=tokens.pad_token_id,
    )
    images = hf.GraniteDoclingImageProcessor(size={"height": 32, "width": 32}, max_patches=12)
    return config, hf.GraniteDoclingProcessor(images, tokens, 4, chatml("<image>"))


@recipe("granite4_vision")
def granite4_vision(_):
    tokens = tokenizer(["<|im_start|>", "<image>"])
    grids = [[32, 32], [32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]
    shared = {"vision_feature_select_strategy": "full", "downsample_rate": "2/4"}
    # The Q-Former has a head for each 64 of the tower's width.
    tower = {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 32, "patch_size": 4}
    config = hf.Granite4VisionConfig(
        text_config=text_config(tokens, **GRANITE, num_hidden_layers=6, tie_word_embeddings=True),
        vision_config=TOWER | tower | {"model_type": "siglip_vision_model"},
        qformer_config={
            "num_hidden_layers": 1,
            "intermediate_size": 48,
            "cross_attention_frequency": 1,
            "use_qformer_text_input": False,
        },
        image_token_index=tokens.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
        deepstack_layer_map=[[-2, 1], [-1, 0]],
        spatial_target_layers=[2, 3, 4, 5],
        tie_word_embeddings=True,
        **shared,
    )
    tile = {"height": 32, "width": 32}
    images = hf.LlavaNextImageProcessor(size=tile, crop_size=tile, image_grid_pinpoints=grids)
    return config, hf.Granite4VisionProcessor(
        images, tokens, patch_size=4, chat_template=chatml("<image>\n"), **shared
    )
