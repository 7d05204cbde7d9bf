"""Qwen and what is built on it, apart from the families in tiny_models."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.checkpoints.llava import TOWER, decoder
from tests.support.tiny_models import CONTROLS, real_template

_TAGS = [
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
    "<think>",
    "</think>",
]
QWEN3_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 64,
}
_ROPE = {
    "rope_type": "default",
    "rope_theta": LOW_THETA,
    "mrope_section": [4, 2, 2],
    "mrope_interleaved": True,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}
_WINDOWS = {"window_size": 56, "fullatt_block_indexes": [1]}
QWEN3_SIZE = {"shortest_edge": 32 * 32, "longest_edge": 1 << 24}
_IMAGE, _VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))


def _ids(tokens):
    names = {"image": "image_pad", "video": "video_pad"}
    return {
        f"{name}_token_id": tokens.convert_tokens_to_ids(f"<|{names.get(name, name)}|>")
        for name in ("image", "video", "vision_start", "vision_end")
    }


def hybrid(tokens, **own):
    return (
        text_config(
            tokens,
            num_hidden_layers=4,
            head_dim=64,
            rope_parameters=_ROPE | {"partial_rotary_factor": 0.25},
            layer_types=["linear_attention", "full_attention"] * 2,
            linear_key_head_dim=16,
            linear_value_head_dim=16,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
        )
        | own
    )


def _qwen3_processor(tokens, template):
    pixels = {
        "patch_size": 16,
        "size": QWEN3_SIZE,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**pixels), tokens, hf.Qwen3VLVideoProcessor(**pixels), template
    )


@recipe("qwen3_5_moe", real_template=True)
def qwen3_5_moe(model_type):
    tokens = tokenizer(CONTROLS, _TAGS)
    config = hf.Qwen3_5MoeConfig(
        text_config=hybrid(tokens, **_EXPERTS), vision_config=dict(QWEN3_TOWER), **_ids(tokens)
    )
    return config, _qwen3_processor(tokens, real_template("qwen3_5_think"))


@recipe("qwen4", "qwen4_moe", "qwen4_exp")
def qwen4(model_type):
    """No package has its own template, so it borrows that of Qwen3.6."""
    tokens = tokenizer(CONTROLS, _TAGS)
    text = hybrid(
        tokens,
        hc_lowrank=8,
        indexer_n_heads=2,
        indexer_kv_heads=1,
        indexer_head_dim=64,
        indexer_budget=2048,
        indexer_compress_ratio=4,
    )
    if model_type != "qwen4":  # one layer also looks up n-grams of the ids
        text |= _EXPERTS | {
            "ple_layer_ids": [1],
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 256,
            "split_ngram_parts": 2,
        }
    config = hf.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(QWEN3_TOWER), **_ids(tokens)
    )
    return config, _qwen3_processor(tokens, real_template("qwen3_6"))


@recipe("cosmos3_edge")
def cosmos3_edge(model_type):
    """Its processor asks for neither token types nor metadata, so the checkpoint has to."""
    tokens = tokenizer(CONTROLS)
    tokens.init_kwargs["return_mm_token_type_ids"] = True
    rope = {"rope_type": "default", "rope_theta": LOW_THETA, "mrope_section": [4, 2, 2]}
    config = hf.Cosmos3EdgeConfig(
        text_config=text_config(tokens, rope_parameters=rope),
        vision_config=TOWER | {"patch_size": 16, "num_patches": 16},
        projector_hidden_size=48,
        **_ids(tokens),
    )
    return config, hf.Cosmos3EdgeProcessor(
        hf.Cosmos3EdgeImageProcessor(size=QWEN3_SIZE),
        tokens,
        hf.Cosmos3EdgeVideoProcessor(return_metadata=True),
        chatml(_IMAGE, _VIDEO),
    )


def _qwen2_processor(kind, tokens, template, **pixels):
    pixels["size"] = QWEN3_SIZE
    return kind(
        hf.Qwen2VLImageProcessor(**pixels), tokens, hf.Qwen2VLVideoProcessor(**pixels), template
    )


@recipe("llava_onevision1_5")
def llava_onevision1_5(model_type):
    tokens = tokenizer(CONTROLS)
    config = hf.LlavaOnevision15Config(
        text_config=decoder("qwen3", tokens), vision_config=dict(QWEN3_TOWER), **_ids(tokens)
    )
    template = chatml(_IMAGE, _VIDEO)
    return config, _qwen2_processor(hf.Exaone4_5_Processor, tokens, template, temporal_patch_size=1)


@recipe("exaone4_5")
def exaone4_5(model_type):
    pads = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens = tokenizer(["<|im_start|>", "<vision>", "</vision>"], **pads)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    config = hf.Exaone4_5_Config(
        text_config=decoder("exaone4", tokens, **layers),
        vision_config=QWEN3_TOWER | _WINDOWS | {"num_key_value_heads": 1},
        image_token_id=tokens.image_token_id,
        video_token_id=tokens.video_token_id,
    )
    template = chatml(*(f"<vision>{pad}</vision>" for pad in pads.values()))
    return config, _qwen2_processor(hf.Exaone4_5_Processor, tokens, template)


@recipe("hyperclovax_vision_v2")
def hyperclovax_vision_v2(model_type):
    markers = [
        f"<|{name}_{end}|>" for name in ("im", "mime", "image", "video") for end in ("start", "end")
    ]
    tokens = tokenizer(markers, image_token="<|IMAGE_PAD|>", video_token="<|VIDEO_PAD|>")
    config = hf.HyperCLOVAXVisionV2Config(
        text_config=decoder("hyperclovax", tokens),
        vision_config=QWEN3_TOWER | _WINDOWS | {"model_type": "qwen2_5_vl_vision"},
        image_token_id=tokens.image_token_id,
        video_token_id=tokens.video_token_id,
    )
    template = chatml(
        "<|image_start|><|IMAGE_PAD|><|image_end|>",
        # The processor writes the clip's length here, outside the pad's own expansion.
        '<|mime_start|>{"video_duration": <|video_duration|>}<|mime_end|>\n'
        "<|video_start|><|VIDEO_PAD|><|video_end|>",
    )
    return config, _qwen2_processor(hf.HyperCLOVAXVisionV2Processor, tokens, template)


@recipe("video_llama_3")
def video_llama_3(model_type):
    tokens = tokenizer(CONTROLS)
    config = hf.VideoLlama3Config(
        text_config=decoder("qwen2", tokens),
        vision_config=TOWER | {"patch_size": 16},
        **_ids(tokens),
    )
    pixels = {"patch_size": 16, "size": QWEN3_SIZE}
    return config, hf.VideoLlama3Processor(
        hf.VideoLlama3ImageProcessor(**pixels),
        tokens,
        hf.VideoLlama3VideoProcessor(**pixels, do_sample_frames=True, fps=1),
        chatml("<|image_pad|>\n", "<|video_pad|>\n"),
    )


@recipe("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker")
def omni_thinker(model_type):
    is_qwen3 = model_type.startswith("qwen3")
    pad, ends = ("<|{}_pad|>", ("start", "end")) if is_qwen3 else ("<|{}|>", ("bos", "eos"))
    kinds = {"image": "vision", "video": "vision", "audio": "audio"}
    named = {f"{kind}_token": pad.format(kind if is_qwen3 else kind.upper()) for kind in kinds}
    for sense in ("vision", "audio"):
        named[f"{sense}_bos_token"], named[f"{sense}_eos_token"] = (
            f"<|{sense}_{end}|>" for end in ends
        )
    tokens = tokenizer(["<|im_start|>"], **named)
    audio = {
        "d_model": 32,
        "encoder_layers": 1,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 48,
        "output_dim": 64,
        "downsample_hidden_size": 8,
    }
    rope = _ROPE | {"mrope_interleaved": is_qwen3}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text_config(tokens, rope_parameters=rope, **_EXPERTS if is_qwen3 else {}),
        vision_config=QWEN3_TOWER
        | ({"deepstack_visual_indexes": [0, 1]} if is_qwen3 else _WINDOWS),
        audio_config=audio,
        position_id_per_seconds=13 if is_qwen3 else 25,
        vision_start_token_id=tokens.vision_bos_token_id,
        audio_start_token_id=tokens.audio_bos_token_id,
        audio_end_token_id=tokens.audio_eos_token_id,
        **{f"{kind}_token_id": getattr(tokens, f"{kind}_token_id") for kind in kinds},
    )
    placeholders = [
        named[f"{sense}_bos_token"] + named[f"{kind}_token"] + named[f"{sense}_eos_token"]
        for kind, sense in kinds.items()
    ]
    pixels = {"patch_size": config.vision_config.patch_size, "size": QWEN3_SIZE}
    processor = (hf.Qwen3OmniMoeProcessor if is_qwen3 else hf.Qwen2_5OmniProcessor)(
        hf.Qwen2VLImageProcessor(**pixels),
        # The processor gives each pair of frames 128 tokens or more, whatever this size says.
        hf.Qwen2VLVideoProcessor(**pixels, do_sample_frames=True, fps=2),
        hf.WhisperFeatureExtractor(feature_size=128),
        tokens,
        chatml(*placeholders),
    )
    return config, processor
