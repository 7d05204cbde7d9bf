"""InternVL and its relatives, which cut a picture into tiles and add a thumbnail."""

import transformers as hf

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer

TILE = {"height": 32, "width": 32}


def internvl_tokenizer():
    return tokenizer(
        ["<|im_start|>"],
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )


@recipe("internvl")
def internvl(_):
    tokens = internvl_tokenizer()
    config = hf.InternVLConfig(
        text_config=text_config(tokens, model_type="qwen2", rope_theta=LOW_THETA),
        vision_config=TOWER | {"image_size": 32, "patch_size": 8, "attention_bias": True},
        image_token_id=tokens.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return config, hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size=TILE),
        tokens,
        hf.InternVLVideoProcessor(size=TILE, do_sample_frames=True, num_frames=4),
        image_seq_length=4,
        chat_template=chatml(image="<IMG_CONTEXT>\n", video="<video>\n"),
    )


@recipe("qianfan_ocr")
def qianfan_ocr(_):
    tokens = internvl_tokenizer()
    config = hf.QianfanOCRConfig(
        text_config=text_config(tokens, model_type="qwen3", rope_theta=LOW_THETA),
        vision_config=TOWER | {"image_size": 32, "patch_size": 8},
        image_token_id=tokens.context_image_token_id,
        image_seq_length=4,
        # Only vLLM reads the rest.
        force_image_size=32,
        select_layer=-1,
        ps_version="v2",
        min_dynamic_patch=1,
        max_dynamic_patch=12,
        dynamic_image_size=True,
        use_thumbnail=True,
    )
    images = hf.GotOcr2ImageProcessor(size=TILE)
    return config, hf.QianfanOCRProcessor(images, tokens, 4, chatml(image="<image>\n"))
