"""Tiny checkpoints with random weights, which run each family's real model and processor."""

from importlib.metadata import distribution

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "cosmos3_omni")

# In this order they take their real ids in Qwen's vocabulary.
_NAMES = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start
    quad_end vision_start vision_end vision_pad image_pad video_pad"""
CONTROLS = [f"<|{name}|>" for name in _NAMES.split()]
# Added tokens that are not special, as in the published checkpoints.
TAGS = [f"<{end}{name}>" for name in ("tool_call", "tool_response", "think") for end in ("", "/")]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif message.role != 'system' %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def small_vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    text = "user assistant system seconds What is in this video and image? Compare:< them"
    tokenizer.train_from_iterator([text, *text.split()], trainer)
    return tokenizer


def qwen_vocabulary():
    path = distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
    return TikTokenConverter(vocab_file=str(path), pattern=QWEN_SPLIT).converted()


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def build(
    folder,
    family="qwen3_vl",
    *,
    vocabulary=small_vocabulary,
    seed=0,
    text=(),
    vision=(),
    template=None,
):
    """`template` names a real one, such as "qwen3_vl" or "qwen3_5_think"."""
    backend = vocabulary()
    backend.add_special_tokens(CONTROLS)
    if template:
        backend.add_tokens(TAGS)
    tokenizer = hf.TokenizersBackend(tokenizer_object=backend, eos_token="<|im_end|>")
    processor = _processor(family, tokenizer)
    if template:
        processor.chat_template = real_template(template)
    processor.save_pretrained(folder)

    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>")
        for name, token in [("image", "image_pad"), ("video", "video_pad")]
        + [(marker, marker) for marker in ("vision_start", "vision_end")]
    }
    text_config = _text_config(family, len(tokenizer), tokenizer.eos_token_id) | dict(text)
    config = hf.AutoConfig.for_model(
        family,
        text_config=text_config,
        vision_config=_vision_config(family, text_config["hidden_size"]) | dict(vision),
        tie_word_embeddings=family == "qwen2_vl",  # as its smallest real checkpoint has
        **ids,
    )
    torch.manual_seed(seed)
    model = hf.AutoModelForImageTextToText.from_config(config)
    # At the usual 0.02, a wrong position barely moves the logits.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(0, min(0.2, 1.6 / weight[0].numel() ** 0.5))
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    return folder


def _processor(family, tokenizer):
    is_qwen2 = family.startswith("qwen2")
    shared = {
        "patch_size": 16,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 1 << 24},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    kind = {"qwen2_vl": hf.Qwen2VLProcessor, "qwen2_5_vl": hf.Qwen2_5_VLProcessor}
    videos = hf.Qwen2VLVideoProcessor if is_qwen2 else hf.Qwen3VLVideoProcessor
    return kind.get(family, hf.Qwen3VLProcessor)(
        image_processor=hf.Qwen2VLImageProcessor(**shared),
        video_processor=videos(**shared),
        tokenizer=tokenizer,
        chat_template=TEMPLATE,
    )


def _text_config(family, vocab_size, eos):
    config = {
        "vocab_size": vocab_size,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 16384,
        "bos_token_id": None,
        "eos_token_id": eos,
        # A low base, so that every axis turns the keys noticeably.
        "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [4, 2, 2]},
    }
    if not family.startswith("qwen2"):  # transformers assumes it, and vLLM reads it
        config["rope_parameters"]["mrope_interleaved"] = True
    if family == "qwen3_vl_moe":
        config |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    if family == "qwen3_5":
        config["rope_parameters"]["partial_rotary_factor"] = 1.0
        config |= {
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        }
    return config


def _vision_config(family, hidden_size):
    config = {"depth": 3, "num_heads": 2, "patch_size": 16}
    if family == "qwen2_vl":
        return config | {"embed_dim": 32, "hidden_size": hidden_size}
    config |= {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": hidden_size}
    if family == "qwen2_5_vl":
        return config | {"window_size": 64, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    config["num_position_embeddings"] = 64
    return config if family == "qwen3_5" else config | {"deepstack_visual_indexes": [0, 1, 2]}
