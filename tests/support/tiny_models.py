"""Tiny checkpoints with random weights, which run each family's real model and processor.

Their files are written as Qwen publishes them, and not as transformers would save them. Only the
sizes are shrunk: of the weights, the vocabulary, the context and the smallest picture. Patches are
16 pixels wide in every family, unless `vision` says otherwise.
"""

import json
import re
from importlib.metadata import distribution
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "cosmos3_omni")

# In this order they take their real ids in Qwen's vocabulary.
_NAMES = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start
    quad_end vision_start vision_end vision_pad image_pad video_pad"""
CONTROLS = [f"<|{name}|>" for name in _NAMES.split()]
# Added tokens that are not special. Qwen2-VL has none, and Qwen2.5-VL the first eight.
_TAGS = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|>
    <|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>"""
_NUM_TAGS = {"qwen2_vl": 0, "qwen2_5_vl": 8}
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEMPLATES = {"qwen2_vl": "qwen2_5_vl", "qwen2_5_vl": "qwen2_5_vl", "qwen3_5": "qwen3_5_think"}
_SAMPLING = {
    "qwen2_vl": {"temperature": 0.01, "top_p": 0.001, "top_k": 1},
    "qwen2_5_vl": {"temperature": 1e-6, "repetition_penalty": 1.05},
}
_QWEN3_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.0}
_UNTIED = ("qwen3_vl_moe", "cosmos3_omni")  # the smallest releases of the others are tied


def small_vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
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
    dtype="bfloat16",
    spare_rows=True,
):
    """`template` names another real one than the family's own, such as "qwen3_5_nothink".

    `spare_rows` gives the embeddings more rows than there are tokens.
    """
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    template = real_template(template or _TEMPLATES.get(family, "qwen3_vl"))
    tokenizer = _write_tokenizer(folder, family, vocabulary(), template)
    num_tokens = tokenizer.get_vocab_size()
    text = {"vocab_size": num_tokens // 32 * 32 + 32 if spare_rows else num_tokens} | dict(text)
    config = _config(family, tokenizer, dtype, text, dict(vision))
    write_json(folder / "config.json", config)
    _write_processor(folder, family, config["vision_config"]["patch_size"], template)
    if family != "qwen3_5":
        ends = [tokenizer.token_to_id(token) for token in ("<|im_end|>", "<|endoftext|>")]
        ids = {"bos_token_id": ends[1], "pad_token_id": ends[1], "eos_token_id": ends}
        sampling = {"do_sample": True} | _SAMPLING.get(family, _QWEN3_SAMPLING)
        write_json(folder / "generation_config.json", ids | sampling)
    torch.manual_seed(seed)
    write_weights(folder, _weights(folder, family, num_tokens, dtype))
    return folder


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2))


def write_template(folder, template):
    """transformers reads this file before any chat_template.jinja."""
    write_json(folder / "chat_template.json", {"chat_template": template})


def read_weights(folder):
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    return {name: weight.clone() for shard in shards for name, weight in shard.items()}


def write_weights(folder, weights, num_shards=3):
    """In place of any that are there. Each half of the model is spread over every shard."""
    for path in folder.glob("*.safetensors"):
        path.unlink()
    is_qwen3_5 = read_json(folder / "config.json")["model_type"] == "qwen3_5"
    stem, places = "model.safetensors" if is_qwen3_5 else "model", {}
    for number in range(num_shards):
        file = f"{stem}-{number + 1:05}-of-{num_shards:05}.safetensors"
        shard = {name: weights[name].contiguous() for name in sorted(weights)[number::num_shards]}
        save_file(shard, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
    sizes = {"total_size": sum(weight.nbytes for weight in weights.values())}
    write_json(folder / "model.safetensors.index.json", {"metadata": sizes, "weight_map": places})


def _write_tokenizer(folder, family, tokenizer, template):
    tokenizer.model.save(str(folder))  # vocab.json and merges.txt
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(_TAGS.split()[: _NUM_TAGS.get(family)])
    tokenizer.save(str(folder / "tokenizer.json"))
    added = read_json(folder / "tokenizer.json")["added_tokens"]
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {token.pop("id"): token for token in added},
        "additional_special_tokens": CONTROLS[1:],
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "add_prefix_space": False,
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": False,
        "model_max_length": 131072,
        "chat_template": template,
    }
    write_json(folder / "tokenizer_config.json", settings)
    return tokenizer


def _write_processor(folder, family, patch_size, template):
    shared = {"patch_size": patch_size, "temporal_patch_size": 2, "merge_size": 2}
    least, most = (2 * patch_size) ** 2, 1 << 24
    if family.startswith("qwen2"):  # videos take their settings from the same file
        images = shared | {
            "min_pixels": least,
            "max_pixels": most,
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": f"{'Qwen2' if family == 'qwen2_vl' else 'Qwen2_5_'}VLProcessor",
        }
    else:
        shared |= {
            "size": {"shortest_edge": least, "longest_edge": most},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "processor_class": "Qwen3VLProcessor",
        }
        images = shared | {"image_processor_type": "Qwen2VLImageProcessorFast"}
        videos = shared | {"video_processor_type": "Qwen3VLVideoProcessor"}
        write_json(folder / "video_preprocessor_config.json", videos)
    write_json(folder / "preprocessor_config.json", images)
    if family == "qwen3_5":
        (folder / "chat_template.jinja").write_text(template)
    else:
        write_template(folder, template)


def _config(family, tokenizer, dtype, text, vision):
    names = hf.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    text = _text_config(family, tokenizer) | text
    config = {
        "architectures": [names[family]],
        "model_type": family,
        "tie_word_embeddings": family not in _UNTIED,
        "image_token_id": tokenizer.token_to_id("<|image_pad|>"),
        "video_token_id": tokenizer.token_to_id("<|video_pad|>"),
        "vision_start_token_id": tokenizer.token_to_id("<|vision_start|>"),
        "vision_end_token_id": tokenizer.token_to_id("<|vision_end|>"),
        "vision_config": _vision_config(family, text["hidden_size"]) | vision,
    }
    if family.startswith("qwen2"):
        return config | text | {"torch_dtype": dtype, "transformers_version": "4.41.2"}
    if family not in _UNTIED:
        text["tie_word_embeddings"] = True
    return config | {"text_config": text | {"dtype": dtype}, "transformers_version": "4.57.0.dev0"}


def _text_config(family, tokenizer):
    config = {
        "hidden_size": 64,
        "hidden_act": "silu",
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-6,
    }
    start, end = (tokenizer.token_to_id(token) for token in ("<|endoftext|>", "<|im_end|>"))
    base = {"rope_theta": 100}  # low, so that every axis turns the keys noticeably
    axes = {"mrope_section": [4, 2, 2]}
    interleaved = axes | {"rope_type": "default", "mrope_interleaved": True}
    if family == "qwen3_5":
        return config | {
            "model_type": "qwen3_5_text",
            "eos_token_id": start,  # which is not what ends a turn
            "head_dim": 64,
            "rope_parameters": base | interleaved | {"partial_rotary_factor": 0.25},
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "full_attention_interval": 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "mtp_num_hidden_layers": 1,
        }
    config |= base | {"bos_token_id": start, "eos_token_id": end}
    if family.startswith("qwen2"):
        unused = {"use_sliding_window": False, "sliding_window": 32768, "max_window_layers": 4}
        return config | unused | {"rope_scaling": axes | {"type": "mrope"}}
    config |= {"model_type": "qwen3_vl_text", "head_dim": 16, "rope_scaling": interleaved}
    if family == "qwen3_vl_moe":
        config |= {
            "model_type": "qwen3_vl_moe_text",
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "norm_topk_prob": True,
            # transformers tells transposed experts by their shape, so none may be square.
            "moe_intermediate_size": 96,
        }
    return config


def _vision_config(family, hidden_size):
    config = {
        "depth": 3,
        "num_heads": 2,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    if family == "qwen2_vl":
        return config | {"in_chans": 3, "embed_dim": 32, "mlp_ratio": 4, "hidden_size": hidden_size}
    config |= {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": hidden_size}
    if family == "qwen2_5_vl":
        windows = {"window_size": 64, "fullatt_block_indexes": [1]}
        return config | windows | {"in_chans": 3, "hidden_act": "silu", "tokens_per_second": 2}
    return config | {
        "model_type": "qwen3_vl" if family == "cosmos3_omni" else family,
        "in_channels": 3,
        "hidden_act": "gelu_pytorch_tanh",
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [] if family == "qwen3_5" else [0, 1, 2],
    }


def _weights(folder, family, num_tokens, dtype):
    model = hf.AutoModelForImageTextToText.from_config(
        hf.AutoConfig.from_pretrained(folder), dtype=torch.float32
    )
    weights = {}
    for name, weight in model.requires_grad_(False).named_parameters():  # a tied one comes once
        if weight.ndim > 1:  # at the usual 0.02, a wrong position barely moves the logits
            weight.normal_(0, min(0.2, 1.6 / weight[0].numel() ** 0.5))
        else:  # or a bias or a norm that was never loaded would look right
            weight += 0.05 * torch.randn_like(weight)
        if "q_norm" in name:  # or attention would be nearly even, and answers repeat one token
            weight += 1
        if re.search("embed_tokens|lm_head", name):
            weight[num_tokens:] = 0  # never trained, and so never the likeliest
        if ".experts." in name:
            weight = weight.mT
        is_wide = re.search(r"linear_attn\.(A_log|norm)", name)
        weights[_published_name(family, name)] = weight.to(
            torch.float32 if is_wide else getattr(torch, dtype)
        )
    if family == "qwen3_5":  # of the head for speculative decoding, which transformers leaves out
        norm = weights["model.language_model.norm.weight"]
        weights["mtp.norm.weight"] = norm.clone()
        weights["mtp.fc.weight"] = norm.new_ones(len(norm), 2 * len(norm))
    return weights


def _published_name(family, name):
    if family.startswith("qwen2"):
        return name.replace("model.visual.", "visual.").replace(".language_model.", ".")
    if family == "cosmos3_omni":
        return re.sub(r"^model\.(visual|language_model)\.", "", name)
    return name
