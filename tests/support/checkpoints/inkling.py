"""Inkling, which has relative positions and short convolutions in every layer."""

import transformers as hf

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.kit import recipe, text_config, tokenizer
from tests.support.tiny_models import real_template

_NAMES = """message_system message_user message_model message_tool end_message content_text
    content_image content_audio_input audio_end content_thinking content_xml
    content_invoke_tool_json unused_200053 unused_200054"""


def inkling_tokenizer():
    special = [f"<|{name}|>" for name in _NAMES.split()]
    return tokenizer(special, eos="<|content_model_end_sampling|>")


def inkling_text(tokens, **own):
    shrunk = text_config(
        tokens,
        unpadded_vocab_size=len(tokens),
        layer_types=["hybrid_sliding", "hybrid"],
        swa_num_attention_heads=4,
        swa_num_key_value_heads=2,
        swa_head_dim=16,
        sliding_window_size=24,
        d_rel=4,
        rel_extent=32,
        log_scaling_n_floor=32,
        moe_intermediate_size=96,
        n_routed_experts=4,
        num_experts_per_tok=2,
    )
    return shrunk | own


@recipe("inkling_mm_model", real_template=True)
def inkling(_):
    tokens = inkling_tokenizer()
    processor = hf.InklingProcessor(
        hf.InklingFeatureExtractor(feature_size=16),
        hf.InklingImageProcessor(size={"height": 14, "width": 14}),
        tokens,
        real_template("inkling"),
    )
    names = [f"{kind}{bos}_token_id" for kind in ("image", "audio") for bos in ("", "_bos")]
    config = hf.InklingConfig(
        text_config=inkling_text(
            tokens, mlp_layer_types=["dense", "sparse"], logits_mup_width_multiplier=2.0
        ),
        # With fewer layers it needs scipy, and with more it has 100 million weights.
        vision_config={"patch_size": 14, "num_hidden_layers": 4},
        audio_config={"n_mel_bins": 16, "mel_vocab_size": 16},
        **{name: getattr(processor, name) for name in names},
    )
    return config, processor


@recipe("inkling2", "inkling2_loop")
def inkling2(model_type):
    """With the first Inkling's template."""
    tokens = inkling_tokenizer()
    text = inkling_text(tokens, n_layers_per_attn_res_block=1)
    if model_type == "inkling2_loop":
        text |= {
            "num_hidden_layers": 4,
            "layer_types": text["layer_types"] * 2,
            "loop_layer_index_start": 1,
            "loop_layer_index_end": 3,
            "loop_gate_rank": 8,
        }
    widths = {"posemb_grid_size": 4, "projection_hidden_dim": 48, "text_hidden_size": 64}
    processor = hf.Inkling2Processor(hf.Inkling2ImageProcessor(), tokens, real_template("inkling"))
    config = hf.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=TOWER | widths,
        image_token_id=processor.image_token_id,
    )
    return config, processor
