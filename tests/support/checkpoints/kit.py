"""What the recipes for tiny checkpoints share. Each has its family's real model and processor."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf

from tests.support.tiny_models import small_vocabulary

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
}
LOW_THETA = 100  # so that a wrong position turns the keys noticeably


@dataclass(frozen=True)
class Recipe:
    parts: Callable  # gives the config and the processor
    has_real_template: bool


RECIPES = {}  # by model type


def recipe(*model_types, real_template=False):
    """The function is given the model type."""

    def register(parts):
        RECIPES.update(dict.fromkeys(model_types, Recipe(parts, real_template)))
        return parts

    return register


def tokenizer(special=(), ordinary=(), *, bos=None, eos="<|im_end|>", adds_bos=False, **named):
    """`named` are the attributes that a processor reads, such as `image_token="<image>"`."""
    backend = small_vocabulary()
    tokens = [eos, "<pad>", *filter(None, [bos]), *special, *named.values()]
    backend.add_special_tokens(list(dict.fromkeys(tokens)))
    backend.add_tokens(list(ordinary))
    return hf.TokenizersBackend(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=eos,
        pad_token="<pad>",
        add_bos_token=adds_bos,
        extra_special_tokens=named,
    )


def text_config(tokens, **own):
    ids = {
        f"{name}_token_id": getattr(tokens, f"{name}_token_id") for name in ("bos", "eos", "pad")
    }
    return TEXT | ids | {"vocab_size": len(tokens) // 32 * 32 + 32} | own


def chatml(image="", video="", audio=""):
    """A home-made template, for a family whose own is in no package."""
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        f"{{% elif part.type == 'image' %}}{{{{ {image!r} }}}}"
        f"{{% elif part.type == 'video' %}}{{{{ {video!r} }}}}"
        f"{{% elif part.type == 'audio' %}}{{{{ {audio!r} }}}}"
        "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def write(folder, config, processor, seed=0):
    """As transformers saves them, which puts the weights under their published names."""
    torch.manual_seed(seed)
    model = hf.AutoModelForMultimodalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.ndim > 1:  # at the usual 0.02, a wrong position barely moves the logits
            weight.normal_(0, min(0.2, 1.6 / weight[0].numel() ** 0.5))
        else:  # or a bias or a norm that was never loaded would look right
            weight += 0.05 * torch.randn_like(weight)
        if re.search("embed_tokens|lm_head", name) and weight.ndim == 2:
            weight[len(processor.tokenizer) :] = 0  # never trained, and so never the likeliest
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
