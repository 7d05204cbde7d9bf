"""Google's Gemma and its relatives."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, recipe, text_config, tokenizer
from tests.support.tiny_models import real_template

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LAYERS = ["sliding_attention", "full_attention"]
NEWLINES = ["\n" * count for count in range(1, 6)]  # each is one token, even across an item's edge
ROPE = {"rope_type": "default", "rope_theta": LOW_THETA}


@recipe("gemma3", real_template=True)
def gemma3(_):
    tokens = tokenizer(
        ["<start_of_turn>", "<end_of_turn>"],
        NEWLINES,
        bos="<bos>",
        eos="<eos>",
        adds_bos=True,
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    scaled = {"rope_type": "linear", "factor": 8.0}
    config = hf.Gemma3Config(
        text_config=text_config(
            tokens,
            layer_types=LAYERS,
            sliding_window=24,
            query_pre_attn_scalar=16,
            rope_parameters={"sliding_attention": dict(ROPE), "full_attention": ROPE | scaled},
        ),
        vision_config=TOWER | {"image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=tokens.boi_token_id,
        eoi_token_index=tokens.eoi_token_id,
        image_token_index=tokens.image_token_id,
        eos_token_id=tokens.convert_tokens_to_ids(["<eos>", "<end_of_turn>"]),
    )
    images = hf.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    return config, hf.Gemma3Processor(images, tokens, real_template("gemma3"), image_seq_length=16)


def gemma4_tokenizer():
    pairs = [(f"<|{name}>", f"<{name}|>") for name in ("turn", "channel", "tool", "tool_call")]
    others = ["<|tool_response>", "<tool_response|>", "<|think|>", '<|"|>', "<|video|>"]
    return tokenizer(
        [*(token for pair in pairs for token in pair), *others],
        NEWLINES,
        bos="<bos>",
        eos="<eos>",
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
        audio_token="<|audio|>",
    )


def gemma4_config(tokens, **text):
    """The window holds an image, of at most 70 tokens, but not two."""
    partial = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    names = [f"{name}_token_id" for name in ("boi", "eoi", "image", "boa", "audio")]
    return {name: getattr(tokens, name) for name in names} | {
        "eoa_token_index": tokens.eoa_token_id,
        "video_token_id": tokens.convert_tokens_to_ids("<|video|>"),
        "eos_token_id": tokens.convert_tokens_to_ids(["<eos>", "<turn|>"]),
        "text_config": text_config(
            tokens,
            num_hidden_layers=4,
            layer_types=LAYERS * 2,
            sliding_window=80,
            global_head_dim=32,
            use_bidirectional_attention="vision",
            final_logit_softcapping=30.0,
            rope_parameters={"sliding_attention": dict(ROPE), "full_attention": ROPE | partial},
            **text,
        ),
    }


@recipe("gemma4", real_template=True)
def gemma4(_):
    """With both the small releases' per-layer inputs and the large ones' attention."""
    tokens = gemma4_tokenizer()
    shared = gemma4_config(
        tokens,
        vocab_size_per_layer_input=text_config(tokens)["vocab_size"],
        hidden_size_per_layer_input=8,
        pad_token_id=0,  # media takes its per-layer inputs, and vLLM assumes the published id
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    )
    patches = {"patch_size": 4, "pooling_kernel_size": 3}
    vision = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    vision["default_output_length"] = 70  # only vLLM reads it
    audio = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma4Config(
        vision_config=TOWER | patches | vision,
        audio_config=audio | {"subsampling_conv_channels": [16, 4], "output_proj_dims": 48},
        **shared,
    )
    return config, hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(feature_size=16),
        hf.Gemma4ImageProcessor(max_soft_tokens=70, **patches),  # the fewest that it allows
        tokens,
        hf.Gemma4VideoProcessor(num_frames=2, **patches),
        real_template("gemma4_v5"),
        image_seq_length=70,
    )


@recipe("gemma4_unified", real_template=True)
def gemma4_unified(_):
    tokens = gemma4_tokenizer()
    patches = {"patch_size": 4, "pooling_kernel_size": 3}
    config = hf.Gemma4UnifiedConfig(
        vision_config=patches
        | {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 70}
        | {"num_soft_tokens": 70},  # only vLLM reads it
        audio_config={},
        **gemma4_config(tokens, attention_k_eq_v=True, num_global_key_value_heads=1),
    )
    return config, hf.Gemma4UnifiedProcessor(
        hf.Gemma4UnifiedAudioFeatureExtractor(),
        hf.Gemma4UnifiedImageProcessor(max_soft_tokens=70, **patches),
        tokens,
        hf.Gemma4UnifiedVideoProcessor(num_frames=2, **patches),
        real_template("gemma4_v10"),
        image_seq_length=70,
    )
