"""Meta's Llama and Muse."""

import transformers as hf

from tests.support.checkpoints.gemma import ROPE, TOWER
from tests.support.checkpoints.kit import LOW_THETA, recipe, text_config, tokenizer
from tests.support.tiny_models import real_template


def controls(names):
    return [f"<|{name}|>" for name in names.split()]


@recipe("llama4", real_template=True)
def llama4(_):
    """Its processor gives pixels in bfloat16, which the caller must cast to the model's type."""
    special = controls("header_start header_end python_start python_end image_start image_end")
    special += controls("image patch tile_x_separator tile_y_separator")
    tokens = tokenizer(special, bos="<|begin_of_text|>", eos="<|eot|>", adds_bos=True)
    widths = {"projector_input_dim": 48, "projector_output_dim": 48, "vision_output_dim": 48}
    config = hf.Llama4Config(
        text_config=text_config(
            tokens,
            intermediate_size=48,
            intermediate_size_mlp=96,
            num_local_experts=4,
            no_rope_layer_interval=2,
            attention_chunk_size=32,
            floor_scale=32,
            rope_theta=LOW_THETA,
        ),
        # The adapter takes four patches at once, and its width is the tower's intermediate one.
        vision_config=TOWER | widths | {"image_size": 56, "intermediate_size": 4 * 32},
        boi_token_index=tokens.convert_tokens_to_ids("<|image_start|>"),
        eoi_token_index=tokens.convert_tokens_to_ids("<|image_end|>"),
        image_token_index=tokens.convert_tokens_to_ids("<|patch|>"),
    )
    images = hf.Llama4ImageProcessor(size={"height": 56, "width": 56})
    return config, hf.Llama4Processor(images, tokens)


def muse_tokenizer():
    special = controls("start message eom patch image_start image_end video vid_start vid_end")
    special += controls("vid_frame_separator audio soft_audio_start soft_audio_end")
    return tokenizer(special, bos="<|begin_of_text|>", eos="<|eot|>", adds_bos=True)


def muse_config(tokens, **text):
    grid = {"num_hidden_layers": 2, "pos_emb_height": 4, "pos_emb_width": 4}
    return {
        "text_config": text_config(tokens, sliding_window=24, rope_parameters=dict(ROPE), **text),
        "vision_config": TOWER | grid,
        "image_token_id": tokens.convert_tokens_to_ids("<|patch|>"),
        "video_token_id": tokens.convert_tokens_to_ids("<|video|>"),
        "out_hidden_size": 4 * 32,
        "projector_hidden_size": 48,
    }


@recipe("muse_glimmer", real_template=True)
def muse_glimmer(_):
    tokens = muse_tokenizer()
    return hf.MuseGlimmerConfig(**muse_config(tokens)), hf.MuseGlimmerProcessor(
        hf.MuseGlimmerImageProcessor(),
        hf.MuseGlimmerVideoProcessor(return_metadata=True),
        tokens,
        real_template("muse_glimmer_v2"),
    )


@recipe("muse_spark", real_template=True)
def muse_spark(_):
    tokens = muse_tokenizer()
    stages = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
    config = hf.MuseSparkConfig(
        audio_config=stages | {"out_hidden_size": 64},
        audio_token_id=tokens.convert_tokens_to_ids("<|audio|>"),
        **muse_config(
            tokens,
            moe_hidden_size=32,
            moe_intermediate_size=48,
            num_local_experts=4,
            num_experts_per_tok=2,
        ),
    )
    return config, hf.MuseSparkProcessor(
        hf.MuseGlimmerImageProcessor(),
        hf.MuseGlimmerVideoProcessor(return_metadata=True),
        tokens,
        hf.MuseSparkFeatureExtractor(),
        real_template("muse_spark_v3"),
    )
