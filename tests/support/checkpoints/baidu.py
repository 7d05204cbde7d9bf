"""ERNIE and PaddleOCR."""

from importlib.metadata import distribution

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer
from tests.support.checkpoints.llava import TOWER

_SIZE = {"shortest_edge": 28 * 28, "longest_edge": 28 * 28 * 1196}
_ROPE = {"rope_type": "default", "rope_theta": LOW_THETA}


def _named(kind):
    ends = {"token": "PLACEHOLDER", "start_token": "START", "end_token": "END"}
    return {f"{kind}_{name}": f"<|{kind.upper()}_{end}|>" for name, end in ends.items()}


def _placeholder(kind):
    return "<|{0}_START|><|{0}_PLACEHOLDER|><|{0}_END|>".format(kind.upper())


@recipe("ernie4_5_vl_moe")
def ernie4_5_vl_moe(model_type):
    named = _named("image") | _named("video")
    tokens = tokenizer(["<|im_start|>"], **named)
    text = text_config(
        tokens,
        rope_parameters=_ROPE | {"mrope_section": [3, 3, 2]},
        moe_intermediate_size=[24, 16],
        moe_num_experts=4,
        moe_k=2,
    )
    config = hf.Ernie4_5_VLMoeConfig(
        text_config=text,
        vision_config={"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2},
        **{f"{name}_id": getattr(tokens, f"{name}_id") for name in named},
    )
    # It draws the time on each frame, in a font that is saved with the checkpoint.
    font = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return config, hf.Ernie4_5_VLMoeProcessor(
        hf.Ernie4_5_VLMoeImageProcessor(size=_SIZE),
        tokens,
        hf.Ernie4_5_VLMoeVideoProcessor(size=_SIZE, font=str(font), min_frames=4, fps=2),
        chatml(_placeholder("image"), _placeholder("video")),
    )


@recipe("paddleocr_vl")
def paddleocr_vl(model_type):
    tokens = tokenizer(["<|im_start|>"], **_named("image"))
    config = hf.PaddleOCRVLConfig(
        text_config=text_config(tokens, rope_parameters=_ROPE | {"mrope_section": [2, 3, 3]}),
        vision_config=TOWER | {"image_size": 56, "patch_size": 14},
        image_token_id=tokens.image_token_id,
        vision_start_token_id=tokens.image_start_token_id,
        vision_end_token_id=tokens.image_end_token_id,
    )
    images = hf.PaddleOCRVLImageProcessor(size=_SIZE)
    return config, hf.PaddleOCRVLProcessor(images, tokens, chatml(_placeholder("image")))
