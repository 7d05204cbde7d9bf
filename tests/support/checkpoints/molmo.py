"""Ai2's Molmo, which follows a small view of a picture with overlapping crops of it."""

import transformers as hf

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer

NAMES = {
    "image_start_token": "<im_start>",
    "image_end_token": "<im_end>",
    "image_patch_token": "<im_patch>",
    "image_col_token": "<im_col>",
    "low_res_image_start_token": "<low_res_im_start>",
    "image_token": "<|image|>",
    "image_low_res_token": "<im_low>",
    "frame_start_token": "<frame_start>",
    "frame_end_token": "<frame_end>",
    "video_token": "<|video|>",
}
POINTING = {
    "point_patch_token": "<|POINT_PATCH|>",
    "point_subpatch_token": "<|POINT_SUBPATCH|>",
    "point_location_token": "<|POINT_LOC|>",
    "segmentation_mask_token": "<|SEG_MASK|>",
    "center_patch_token": "<|CENTER_PATCH|>",
}
CROP = {"size": {"height": 48, "width": 48}, "patch_size": 8}
TEMPLATE = chatml("<|image|>", "<|video|>")


def molmo_config(tokens):
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 16}
    names = ("image_start", "image_end", "low_res_image_start", "frame_start", "frame_end")
    adapter = {"vision_feature_layer": [1, 0], "text_hidden_size": 64}
    return {f"{name}_token_id": getattr(tokens, f"{name}_token_id") for name in names} | {
        "image_patch_id": tokens.image_patch_token_id,
        "vision_config": tower | {"num_hidden_layers": 2, "image_size": [48, 48], "patch_size": 8},
        "adapter_config": tower | adapter,
    }


def crops():
    return hf.Molmo2ImageProcessor(max_crops=4, overlap_margins=[2, 2], **CROP)


@recipe("molmo2")
def molmo2(_):
    """The tokens of media are in a second table of embeddings, and have no logits.

    transformers takes one video in a prompt at most, and no image beside it.
    """
    tokens = tokenizer(["<|im_start|>"], bos="<|im_end|>", **NAMES)
    sizes = {"vocab_size": tokens.image_start_token_id, "additional_vocab_size": 16}
    config = hf.Molmo2Config(
        text_config=text_config(tokens, rope_theta=LOW_THETA, **sizes), **molmo_config(tokens)
    )
    videos = hf.Molmo2VideoProcessor(**CROP)
    return config, hf.Molmo2Processor(crops(), videos, tokens, TEMPLATE)


@recipe("molmo3")
def molmo3(_):
    tokens = tokenizer(["<|im_start|>"], **NAMES, **POINTING)
    config = hf.Molmo3Config(
        text_config=text_config(tokens, rope_theta=LOW_THETA),
        image_low_res_id=tokens.image_low_res_token_id,
        point_patch_id=tokens.point_patch_token_id,
        point_subpatch_id=tokens.point_subpatch_token_id,
        point_loc_id=tokens.point_location_token_id,
        seg_mask_id=tokens.segmentation_mask_token_id,
        center_patch_id=tokens.center_patch_token_id,
        point_query_dims=[32, 32, 32],
        subpatch_hidden_size=32,
        patch_position_embedding_size=32,
        **molmo_config(tokens),
    )
    videos = hf.Molmo3VideoProcessor(**CROP)
    return config, hf.Molmo3Processor(crops(), videos, tokens, TEMPLATE)
