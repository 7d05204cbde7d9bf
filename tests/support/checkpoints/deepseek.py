"""DeepSeek's models that see, and the readers of documents that share SAM's tower with them."""

import transformers as hf

from tests.support.checkpoints.kit import chatml, recipe, tokenizer
from tests.support.checkpoints.llava import PATCH, SQUARE, TILE, TOWER, decoder

_PAD = "<image_placeholder>"
_ROWS = (TILE // PATCH) ** 2
_SAM = {
    "hidden_size": 16,
    "mlp_dim": 32,
    "output_channels": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "image_size": 64,
    "patch_size": 4,
    "window_size": 6,
    "global_attn_indexes": [1],
}
_SAM_SQUARE = {"height": 64, "width": 64}


def _tokens(**named):
    start = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
    return tokenizer(["<|im_start|>"], bos=start, adds_bos=True, **named)


@recipe("deepseek_vl", "deepseek_vl_hybrid")
def deepseek_vl(model_type):
    tokens = _tokens(image_token=_PAD)
    settings = {
        "text_config": decoder("llama", tokens),
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False},
        "image_token_id": tokens.image_token_id,
        "tie_word_embeddings": False,
    }
    rest = tokens, chatml(_PAD), _ROWS
    if model_type == "deepseek_vl":
        images = hf.DeepseekVLImageProcessor(size=SQUARE, min_size=4)
        return hf.DeepseekVLConfig(**settings), hf.DeepseekVLProcessor(images, *rest)
    settings["high_res_vision_config"] = _SAM | {"model_type": "sam_vision_model"}
    images = hf.DeepseekVLHybridImageProcessor(size=SQUARE, high_res_size=_SAM_SQUARE, min_size=4)
    return hf.DeepseekVLHybridConfig(**settings), hf.DeepseekVLHybridProcessor(images, *rest)


@recipe("janus")
def janus(model_type):
    tokens = _tokens(image_token=_PAD, boi_token="<begin_of_image>", eoi_token="<end_of_image>")
    painter = {
        "num_embeddings": 16,
        "latent_channels": 32,
        "base_channels": 32,
        "channel_multiplier": [1],
        "num_res_blocks": 1,
        "projection_dim": 64,
        "image_token_embed_dim": 64,
    }
    tower = {name: size for name, size in TOWER.items() if name != "intermediate_size"}
    config = hf.JanusConfig(
        text_config=decoder("llama", tokens),
        vision_config=tower | {"projection_dim": 64, "num_image_tokens": _ROWS},
        vq_config=painter,
        image_token_id=tokens.image_token_id,
        tie_word_embeddings=False,
    )
    images = hf.JanusImageProcessor(size=SQUARE, min_size=4)
    return config, hf.JanusProcessor(
        images, tokens, chatml(_PAD + "\n"), use_default_system_prompt=True, num_image_tokens=_ROWS
    )


def _reader(model_type, tokens, sam, encoder, **text):
    experts = {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "mlp_layer_types": ["dense", "sparse"],
    }
    return hf.AutoConfig.for_model(
        model_type,
        text_config=decoder(f"{model_type}_text", tokens, **experts, **text),
        vision_config={
            "sam_config": _SAM | sam | {"downsample_channels": [16, 32]},
            "encoder_config": TOWER | encoder,
        },
        image_token_id=tokens.image_token_id,
    )


@recipe("deepseek_ocr2")
def deepseek_ocr2(model_type):
    """The model's code fixes the rows: 256 for the whole picture and 144 for each tile."""
    tokens = _tokens(image_token="<image>")
    sam = {"image_size": 128, "patch_size": 2}
    config = _reader(model_type, tokens, sam, {"num_key_value_heads": 1, "vocab_size": 8})
    images = hf.DeepseekOcr2ImageProcessor(size={"height": 128, "width": 128}, tile_size=96)
    return config, hf.DeepseekOcr2Processor(images, tokens, chatml("<image>\n"), patch_size=2)


@recipe("unlimited_ocr")
def unlimited_ocr(model_type):
    tokens = _tokens(image_token="<image>")
    config = _reader(model_type, tokens, {"image_size": 128, "patch_size": 8}, {}, sliding_window=2)
    images = hf.UnlimitedOcrImageProcessor(
        size={"height": 128, "width": 128}, tile_size=96, maximum_pad_value=96, max_patches=6
    )
    return config, hf.UnlimitedOcrProcessor(images, tokens, chatml("<image>"), patch_size=8)


@recipe("got_ocr2")
def got_ocr2(model_type):
    """The processor fixes the rows at 256."""
    tokens = tokenizer(["<|im_start|>", "<img>", "</img>", "<imgpad>"])
    config = hf.GotOcr2Config(
        text_config=decoder("qwen2", tokens),
        vision_config=_SAM | {"patch_size": 1},
        image_token_index=tokens.convert_tokens_to_ids("<imgpad>"),
    )
    images = hf.GotOcr2ImageProcessor(size=_SAM_SQUARE)
    return config, hf.GotOcr2Processor(images, tokens, chatml("<img><imgpad></img>\n"))
