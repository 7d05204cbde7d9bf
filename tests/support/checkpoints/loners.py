"""Families with no close relative: MiniMax-M3, Step and dots."""

import transformers as hf

from tests.support.checkpoints.kimi import EXPERTS, LATENT_ATTENTION
from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.checkpoints.llava import TOWER

_SIZE = {"shortest_edge": 28 * 28, "longest_edge": 1 << 24}


@recipe("minimax_m3_vl")
def minimax_m3_vl(model_type):
    """No video: its processor does not resize frames, and fails unless 28 divides their sides."""
    image, video, *markers = (
        f"]<]{name}[>[" for name in ("image", "video", "start of image", "end of image")
    )
    tokens = tokenizer(["<|im_start|>", image, video, *markers])
    text = text_config(
        tokens,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": LOW_THETA,
            "partial_rotary_factor": 0.5,
        },
        rotary_dim=8,
        num_local_experts=4,
        num_experts_per_tok=2,
        intermediate_size=24,
        dense_intermediate_size=96,
        shared_intermediate_size=24,
        layer_types=["full_attention", "indexed_attention"],
        mlp_layer_types=["dense", "sparse"],
        index_n_heads=2,
        index_head_dim=16,
    )
    config = hf.MiniMaxM3VLConfig(
        text_config=text,
        vision_config=TOWER | {"patch_size": 14},
        image_token_index=tokens.convert_tokens_to_ids(image),
        video_token_index=tokens.convert_tokens_to_ids(video),
        projector_hidden_size=48,
    )
    return config, hf.MiniMaxM3VLProcessor(
        hf.MiniMaxM3VLImageProcessor(), tokens, hf.MiniMaxM3VLVideoProcessor(), chatml(image, video)
    )


@recipe("step3p7")
def step3p7(model_type):
    names = ("im_patch", "im_start", "im_end", "patch_start", "patch_end", "patch_newline")
    tokens = tokenizer(["<|im_start|>", *(f"<{name}>" for name in names)])
    text = text_config(
        tokens,
        rope_theta=LOW_THETA,
        partial_rotary_factors=[0.5, 1.0],
        layer_types=["full_attention", "sliding_attention"],
        mlp_layer_types=["dense", "sparse"],
        sliding_window=16,
        num_sliding_attention_heads=6,
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=24,
        share_expert_dim=24,
    )
    config = hf.Step3p7Config(
        text_config=text,
        vision_config=TOWER | {"image_size": 96, "mlp_ratio": 1.5, "max_position_embeddings": 144},
        image_token_id=tokens.convert_tokens_to_ids("<im_patch>"),
    )
    images = hf.Step3p7ImageProcessor(
        size={"height": 96, "width": 96}, patch_size=64, vision_patch_size=8
    )
    return config, hf.Step3p7Processor(images, tokens, chatml("<im_patch>"))


@recipe("dots3_note")
def dots3_note(model_type):
    image = "<|img|>", "<|imgpad|>", "<|endofimg|>"
    audio = "<|audio_comp_start|>", "<|audio_comp_pad|>", "<|audio_comp_end|>"
    tokens = tokenizer(["<|im_start|>", *image, *audio, "<|video_pad|>"])
    attention = LATENT_ATTENTION | {"head_dim": 24, "num_attention_heads": 4}
    text = text_config(
        tokens,
        rope_theta=LOW_THETA,
        swa_rope_theta=LOW_THETA,
        layer_types=["indexed_attention", "sliding_attention"],
        sliding_window=16,
        shared_experts_intermediate_size=24,
        index_head_dim=16,
        index_n_heads=2,
        **attention | EXPERTS,
        **{f"swa_{name}": size for name, size in attention.items()},
    )
    tower = TOWER | {"patch_size": 14, "adapter_out_dim": 64}
    config = hf.Dots3NoteConfig(
        text_config=text,
        vision_config=tower
        | {"adapter_in_dim": 32, "moe_intermediate_size": 24, "pyramid_num_routed": [-1, 4]},
        audio_config=tower | {"adapter_input_size": 32, "downsample_hidden_size": 8},
        image_token_id=tokens.convert_tokens_to_ids(image[1]),
        video_token_id=tokens.convert_tokens_to_ids("<|video_pad|>"),
        audio_token_id=tokens.convert_tokens_to_ids(audio[1]),
    )
    pixels = {"size": _SIZE, "patch_size": 14, "temporal_patch_size": 1}
    return config, hf.Dots3NoteProcessor(
        hf.Qwen2VLImageProcessor(**pixels),
        tokens,
        hf.Qwen3VLVideoProcessor(**pixels),
        hf.Dots3NoteFeatureExtractor(),
        chatml("".join(image), "<|video_pad|>", "".join(audio)),
    )
