"""Registers the models that take a handoff's positions and rows, and the server's renderer.

vLLM calls `register` in each of its processes, whatever it serves. All have names of their own, so
that nothing stock changes.
"""

from __future__ import annotations

import logging

from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.core.errors import InvalidRequestError

# The fields of a multimodal item that those models read.
ROWS = "mmhandoff_rows"  # [pads, row width]
POSITIONS = "mmhandoff_positions"  # [3, prompt tokens + 1]; the last is the first new token's
# Under vLLM's own server, the field that tells the connector what to fetch: JSON, as bytes.
ORDER = "mmhandoff_order"

TOKENIZER_MODE = "mmhandoff"  # vLLM chooses a renderer by this

STOCK = {
    "qwen2_vl": "qwen2_vl.Qwen2VLForConditionalGeneration",
    "qwen2_5_vl": "qwen2_5_vl.Qwen2_5_VLForConditionalGeneration",
    "qwen3_vl": "qwen3_vl.Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration",
    "smolvlm": "smolvlm.SmolVLMForConditionalGeneration",
}
# By model type: the name of a class that models.py makes.
ARCHITECTURES = {
    model_type: f"Handoff{STOCK[model_type].rpartition('.')[2]}"
    for model_type, family in FAMILIES.items()
    if family.vllm
}


def register() -> None:
    from vllm import ModelRegistry
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    # vLLM's server raises the root logger to ERROR, which would hide warnings such as a failover.
    if not (log := logging.getLogger("mmhandoff")).level:
        log.setLevel(logging.WARNING)
    for name in ARCHITECTURES.values():
        ModelRegistry.register_model(name, f"{__package__}.models:{name}")
    TokenizerRegistry.register(TOKENIZER_MODE, "vllm.tokenizers.hf", "CachedHfTokenizer")
    RENDERER_REGISTRY.register(TOKENIZER_MODE, f"{__package__}.renderer", "HandoffRenderer")


def architecture_of(model_type: str) -> str:
    if model_type not in ARCHITECTURES:
        raise InvalidRequestError(
            "model.unsupported",
            f"model type {model_type!r} is not supported on vLLM; these are: "
            + ", ".join(ARCHITECTURES),
        )
    return ARCHITECTURES[model_type]
