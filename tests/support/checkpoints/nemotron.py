"""NVIDIA's Nemotron, which has Mamba layers and no positions."""

import transformers as hf

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.kit import chatml, recipe, text_config, tokenizer


@recipe("nemotron_h_omni")
def nemotron_h_omni(_):
    """A video's rows go to the image's token."""
    special = ["<|im_start|>", "<image>", "<img>", "</img>"]
    tokens = tokenizer([*special, "<so_embedding>", "<so_start>", "<so_end>"])
    text = text_config(
        tokens,
        layers_block_type=["linear_attention", "moe", "full_attention", "moe"],
        mamba_num_heads=4,
        mamba_head_dim=16,
        ssm_state_size=16,
        n_groups=2,
        chunk_size=16,
        n_routed_experts=4,
        moe_intermediate_size=48,
        moe_shared_expert_intermediate_size=48,
    )
    del text["num_hidden_layers"]  # it is counted from their types
    hearing = {"num_mel_bins": 16, "subsampling_conv_channels": 8, "projection_hidden_size": 48}
    config = hf.NemotronH_Omni_Reasoning_V3_Config(
        text_config=text,
        vision_config=TOWER | {"max_img_size": 256, "video_temporal_patch_size": 2},
        audio_config=TOWER | hearing | {"projection_bias": False},
        vision_hidden_size=32,
        projector_hidden_size=48,
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        audio_token_id=tokens.convert_tokens_to_ids("<so_embedding>"),
    )
    images = hf.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=16, max_num_patches=256)
    return config, hf.NemotronH_Omni_Reasoning_V3Processor(
        images,
        hf.NemotronH_Omni_Reasoning_V3VideoProcessor(
            video_target_num_patches=24,
            do_sample_frames=True,
            num_frames=4,
            norm_mean=images.image_mean,
            norm_std=images.image_std,
        ),
        tokens,
        hf.ParakeetFeatureExtractor(feature_size=16),
        chatml("<image>\n", "<video>\n", "<so_embedding>\n"),
    )
