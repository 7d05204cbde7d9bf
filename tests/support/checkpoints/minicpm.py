"""MiniCPM-V. The processor numbers each image of a prompt and cuts it into slices."""

import transformers as hf

from tests.support.checkpoints.kit import chatml, recipe, tokenizer
from tests.support.checkpoints.llava import TOWER
from tests.support.checkpoints.qwen import hybrid

_STEMS = {"minicpmv4_6": "MiniCPMV4_6", "minicpmv4_7": "MiniCPMV4_7", "minicpm_ocr": "MiniCPMOcr"}


@recipe(*_STEMS)
def minicpm(model_type):
    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    for name in ("image", "slice", "image_id"):
        named |= {f"{name}_start_token": f"<{name}>", f"{name}_end_token": f"</{name}>"}
    tokens = tokenizer(["<|im_start|>"], **named)
    ids = {"image_token_id": tokens.image_token_id, "video_token_id": tokens.video_token_id}
    if model_type == "minicpmv4_7":  # which places the slices on one canvas
        markers = ("image_start", "image_end", "slice_start", "slice_end")
        ids |= {f"{name}_id": getattr(tokens, f"{name}_token_id") for name in markers}
        [ids["newline_id"]] = tokens.encode("\n")
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=hybrid(tokens, model_type="qwen3_5_text"),
        vision_config=dict(TOWER),
        insert_layer_id=0,
        **ids,
    )
    stem = _STEMS[model_type]
    images, videos = (
        getattr(hf, f"{stem.replace('4_7', '4_6')}{kind}Processor")(
            scale_resolution=64, patch_size=8
        )
        for kind in ("Image", "Video")
    )
    template = chatml("<|image_pad|>\n", "<|video_pad|>\n")
    return config, getattr(hf, f"{stem}Processor")(images, videos, tokens, template)
