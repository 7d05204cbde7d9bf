"""GLM. A video's frames are written with the image's pad, each followed by its time."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer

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


@recipe("glm4v", takes=("image", "video"))
def glm4v(model_type):
    tokens = tokenizer(["<|im_start|>", *_MARKERS.values()])
    config = hf.Glm4vConfig(
        text_config=text_config(tokens, rope_parameters=dict(_ROPE)),
        vision_config=dict(_TOWER),
        **_ids(tokens),
    )
    return config, hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(size=_SIZE), tokens, hf.Glm4vVideoProcessor(size=_SIZE), _TEMPLATE
    )
