"""GLM. A video's frames are written with the image's pad, each followed by its time."""

import transformers as hf

from tests.support.checkpoints.kimi import EXPERTS, LATENT_ATTENTION
from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.tiny_models import real_template

_MARKERS = {
    "image_start": "<|begin_of_image|>",
    "image_end": "<|end_of_image|>",
    "video_start": "<|begin_of_video|>",
    "video_end": "<|end_of_video|>",
    "image": "<|image|>",
    "video": "<|video|>",
}
_TEMPLATE = chatml(
    "<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>"
)
_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "image_size": 56,
    "out_hidden_size": 64,
}
_ROPE = {
    "rope_type": "default",
    "rope_theta": LOW_THETA,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
}
_SIZE = {"shortest_edge": 28 * 28, "longest_edge": 28 * 28 * 15000}


def _ids(tokens):
    return {f"{name}_token_id": tokens.convert_tokens_to_ids(t) for name, t in _MARKERS.items()}


@recipe("glm4v", "glm4v_moe", "glm46v", "glmga", "glm_ocr")
def glm4(model_type):
    tokens = tokenizer(["<|im_start|>", *_MARKERS.values()])
    text = text_config(tokens, rope_parameters=dict(_ROPE))
    if model_type == "glm4v":
        text["attention_bias"] = True  # transformers assumes it, and vLLM does not
    if model_type == "glm4v_moe":
        text |= EXPERTS | {"use_qk_norm": False}  # only vLLM reads it
    if model_type == "glm_ocr":
        text["rope_parameters"] |= {"partial_rotary_factor": 1.0, "mrope_section": [2, 3, 3]}
    config = hf.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(_TOWER), **_ids(tokens)
    )
    stem = {"glm46v": "Glm46V", "glm_ocr": "Glm46V", "glmga": "Glmga"}.get(model_type, "Glm4v")
    images, videos = (
        getattr(hf, f"{stem}{kind}Processor")(size=_SIZE) for kind in ("Image", "Video")
    )
    processor = hf.Glm4vProcessor if stem == "Glm4v" else hf.Glm46VProcessor
    return config, processor(images, tokens, videos, _TEMPLATE)


@recipe("glm5_next", real_template=True)
def glm5_next(model_type):
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "observation")]
    tokens = tokenizer(
        ["[gMASK]", "<sop>", *roles, *_MARKERS.values()],
        ["<think>", "</think>"],
        eos="<|endoftext|>",
    )
    text = text_config(tokens, **LATENT_ATTENTION | EXPERTS) | {
        "qk_rope_head_dim": 0,
        "head_dim": 0,
        "layer_types": ["linear_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "linear_head_dim": 16,
        "linear_num_heads": 4,
        "index_head_dim": 16,
        "index_n_heads": 2,
    }
    vision = _TOWER | {"projection_intermediate_size": 48}
    return hf.Glm5NextConfig(
        text_config=text, vision_config=vision, **_ids(tokens)
    ), hf.Glm5NextProcessor(
        hf.Glm5NextImageProcessor(min_image_tokens=1),
        tokens,
        hf.Glm5NextVideoProcessor(min_image_tokens=1),
        real_template("glm5_3_flash"),
    )
