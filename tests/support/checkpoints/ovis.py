"""Ovis. The tower's own table gives the rows of the markers around an image, too."""

import transformers as hf

from tests.support.checkpoints.kit import chatml, recipe, tokenizer
from tests.support.checkpoints.llava import SQUARE, TOWER, decoder


@recipe("ovis2")
def ovis2(model_type):
    atom, *markers = (f"<IMG_{name}>" for name in ("ATOM", "START", "GRID", "COL", "ROW", "END"))
    tokens = tokenizer(["<|im_start|>", atom, *markers])
    text = decoder("qwen2", tokens)
    config = hf.Ovis2Config(
        text_config=text,
        vision_config=TOWER | {"vocab_size": 32, "hidden_stride": 2},
        image_token_id=tokens.convert_tokens_to_ids(atom),
        visual_indicator_token_ids=tokens.convert_tokens_to_ids(markers),
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
    )
    images = hf.Ovis2ImageProcessor(size=SQUARE, crop_to_patches=True, max_patches=9)
    return config, hf.Ovis2Processor(images, tokens, chatml("<image>\n"), image_seq_length=4)


@recipe("ovis2_5")
def ovis2_5(model_type):
    named = {}
    for kind in ("image", "video"):
        named[f"{kind}_token"] = f"<|{kind}_pad|>"
        named |= {f"{kind}_{end}_token": f"<ovis_{kind}_{end}>" for end in ("start", "end")}
    tokens = tokenizer(["<|im_start|>"], **named)
    config = hf.Ovis2_5Config(
        text_config=decoder("qwen3", tokens),
        vision_config=TOWER | {"vocab_size": 32, "patch_size": 16, "image_size": 64},
        **{f"{name}_id": getattr(tokens, f"{name}_id") for name in named},
    )
    size = {"shortest_edge": 32 * 32, "longest_edge": 1344 * 1792}
    return config, hf.Ovis2_5Processor(
        hf.Ovis2_5ImageProcessor(size=size),
        tokens,
        hf.Ovis2_5VideoProcessor(size=size),
        chatml("<|image_pad|>\n", "<|video_pad|>\n"),
    )
