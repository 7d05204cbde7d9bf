"""Kimi, whose decoder is DeepSeek-V3's."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer

LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "head_dim": 8,
}
EXPERTS = {
    "moe_intermediate_size": 24,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
# The settings of the publisher's own image processor, of which vLLM has a copy.
_FOR_VLLM = {
    "patch_size": 14,
    "merge_kernel_size": 2,
    "temporal_merge_kernel_size": 4,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "in_patch_limit": 1024,
    "in_patch_limit_each_frame": 256,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": 512,
    "fixed_output_tokens": None,
}


@recipe("kimi_k25")
def kimi_k25(model_type):
    start, content, end, pad = (f"<|media_{name}|>" for name in ("begin", "content", "end", "pad"))
    video = "<|kimi_k25_video_placeholder|>"
    tokens = tokenizer(["<|im_start|>", start, content, end, pad, video], bos="[BOS]")
    find = tokens.convert_tokens_to_ids
    yarn = {
        "rope_type": "yarn",
        "rope_theta": LOW_THETA,
        "factor": 64.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    }
    # vLLM's latent attention on a CPU takes only the published sizes.
    latent = LATENT_ATTENTION | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    text = text_config(tokens, rope_parameters=yarn, **latent, **EXPERTS)
    text |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # transformers assumes them
    config = hf.Kimi_K25Config(
        # As published, the video's pad is one past the last row of the embeddings.
        text_config=text | {"model_type": "deepseek_v3", "vocab_size": find(video)},
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "pos_emb_height": 8,
            "pos_emb_width": 8,
        },
        projection_hidden_size=32,
        image_token_id=find(pad),
        video_token_id=find(video),
        vision_start_token_id=find(start),
        vision_end_token_id=find(end),
        tie_word_embeddings=False,
    )
    template = chatml(f"{start}image{content}{pad}{end}\n", video)
    images = hf.Kimi_K25ImageProcessor()
    images.media_proc_cfg = _FOR_VLLM
    return config, hf.Kimi_K25Processor(images, tokens, hf.Kimi_K25VideoProcessor(), template)
