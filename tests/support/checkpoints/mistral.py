"""Models with Pixtral's tower, which ends each line of a picture with a token of text."""

import transformers as hf

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.kit import (
    LOW_THETA,
    chatml,
    recipe,
    text_config,
    tokenizer,
)
from tests.support.tiny_models import real_template

PIXTRAL = TOWER | {"model_type": "pixtral", "image_size": 112, "patch_size": 14}


def mistral_tokenizer():
    paired = "INST SYSTEM_PROMPT MODEL_SETTINGS AVAILABLE_TOOLS TOOL_RESULTS THINK"
    special = [f"[{slash}{name}]" for name in paired.split() for slash in ("", "/")]
    special += ["[TOOL_CALLS]", "[ARGS]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    return tokenizer(special, bos="<s>", eos="</s>", adds_bos=True)


def pixtral_processor(tokens):
    """Mistral Medium's template has the same format, but opens with a very long system turn."""
    images = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    template = real_template("mistral_large_4_v2")
    return hf.PixtralProcessor(images, tokens, 14, spatial_merge_size=2, chat_template=template)


@recipe("mistral3")
def mistral3(_):
    tokens = mistral_tokenizer()
    config = hf.Mistral3Config(
        text_config=text_config(
            tokens, model_type="mistral", rope_theta=LOW_THETA, sliding_window=None
        ),
        vision_config=dict(PIXTRAL),
        image_token_index=tokens.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    return config, pixtral_processor(tokens)


@recipe("mistral_large4", real_template=True)
def mistral_large4(_):
    tokens = mistral_tokenizer()
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 512}
    config = hf.MistralLarge4Config(
        text_config=text_config(
            tokens,
            num_hidden_layers=4,
            num_key_value_heads=4,
            moe_intermediate_size=48,
            n_routed_experts=4,
            num_experts_per_tok=2,
            kv_lora_rank=32,
            qk_rope_head_dim=8,
            qk_nope_head_dim=8,
            v_head_dim=16,
            index_head_dim=16,
            index_n_heads=2,
            rope_parameters=yarn | {"rope_theta": LOW_THETA, "attention_factor": 1.0},
        ),
        vision_config=PIXTRAL | {"hidden_act": "silu"},
        image_token_index=tokens.convert_tokens_to_ids("[IMG]"),
    )
    return config, pixtral_processor(tokens)


@recipe("lighton_ocr")
def lighton_ocr(_):
    """It writes no token between lines, though its tokenizer names one."""
    tokens = tokenizer(
        ["<|im_start|>"],
        image_token="<|image_pad|>",
        image_break_token="<|vision_pad|>",
        image_end_token="<|vision_end|>",
    )
    config = hf.LightOnOcrConfig(
        text_config=text_config(tokens, model_type="qwen3", rope_theta=LOW_THETA),
        vision_config=PIXTRAL | {"hidden_act": "silu"},
        image_token_id=tokens.image_token_id,
    )
    images = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=28)
    return config, hf.LightOnOcrProcessor(images, tokens, chat_template=chatml("<|image_pad|>"))
