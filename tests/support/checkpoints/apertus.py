"""Apertus, which turns a picture into codes and looks their rows up among its own embeddings."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, chatml, recipe, text_config, tokenizer

CODES = 64


@recipe("apertus1p5")
def apertus1p5(_):
    """It takes sound too, but an untrained codebook gives every sound the same code."""
    tokens = tokenizer(
        ["<|im_start|>"],
        [f"<|{kind} token {code}|>" for kind in ("visual", "audio") for code in range(CODES)],
        bos="<s>",
        adds_bos=True,
        image_token="<|image|>",
        boi_token="<|img_start|>",
        eoi_token="<|img_end|>",
        image_wrapper_token="<|img_token_start|>",
        eol_token="<|img_end_of_row|>",
        audio_token="<|audio|>",
        boa_token="<|audio_start|>",
        eoa_token="<|audio_end|>",
    )
    first = tokens.convert_tokens_to_ids("<|visual token 0|>")
    rope = {"rope_type": "default", "rope_theta": LOW_THETA}
    config = hf.Apertus1p5Config(
        text_config=text_config(tokens, output_vocab_size=first, rope_parameters=rope),
        vision_config={
            "codebook_size": CODES,
            "embed_dim": 16,
            "latent_channels": 16,
            "base_channels": 32,
            "channel_multiplier": [1] * 5,
            "num_res_blocks": 1,
        },
        audio_config={
            "codebook_size": CODES,
            "codebook_dim": 16,
            "hidden_size": 16,
            "num_filters": 2,
            "num_lstm_layers": 1,
        },
        image_token_id=tokens.image_token_id,
        audio_token_id=tokens.audio_token_id,
        image_token_offset=first,
        audio_token_offset=first + CODES,
    )
    return config, hf.Apertus1p5Processor(
        hf.Apertus1p5ImageProcessor(size={"min_pixels": 32 * 32, "max_pixels": 128 * 128}),
        hf.WavTokenizerFeatureExtractor(),
        tokens,
        chatml(image="<|image|>", audio="<|audio|>"),
    )
