"""Registers the models that take a handoff's positions and rows, and the server's renderer.

vLLM calls `register` in each of its processes, whatever it serves. Everything is registered
under a new name, so vLLM's own models and renderers are unchanged.
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

from mmhandoff.adapters.vllm import whole_runs

# The fields of a multimodal item that those models read.
ROWS = "mmhandoff_rows"  # [pads, row width]
POSITIONS = "mmhandoff_positions"  # [3, prompt tokens + 1]; the last is the first new token's
# Under vLLM's own server, the field that tells the connector what to fetch: JSON, as bytes.
ORDER = "mmhandoff_order"

TOKENIZER_MODE = "mmhandoff"  # vLLM chooses a renderer by this
# With these files in a folder, vLLM prefers Mistral's own formats, which the encoder never reads.
MISTRAL_WEIGHTS = "consolidated*.safetensors"

PREFIX = "Handoff"  # before vLLM's own name for an architecture


def register() -> None:
    """Only names are registered. models.py makes a class when vLLM asks for it."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry

    # vLLM's server raises the root logger to ERROR, which would hide warnings such as a failover.
    if not (log := logging.getLogger("mmhandoff")).level:
        log.setLevel(logging.WARNING)
    for stock in extensible():
        name = PREFIX + stock
        ModelRegistry.register_model(name, f"{__package__}.models:{name}")
        MODELS_CONFIG_MAP[name] = _config_hooks(stock)
    TokenizerRegistry.register(TOKENIZER_MODE, f"{__package__}.tokenizer", "HandoffTokenizer")
    RENDERER_REGISTRY.register(TOKENIZER_MODE, f"{__package__}.renderer", "HandoffRenderer")


def extensible() -> Collection[str]:
    """The multimodal architectures that vLLM implements itself."""
    from vllm.model_executor.models.registry import _MULTIMODAL_MODELS

    return frozenset(_MULTIMODAL_MODELS)


def _config_hooks(stock: str) -> type:
    """vLLM looks up config hooks by architecture name, so a new name must inherit the old one's."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    inherited: Any = MODELS_CONFIG_MAP.get(stock, VerifyAndUpdateConfig)

    class Hooks(inherited):  # type: ignore[misc]
        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            inherited.verify_and_update_config(vllm_config)
            whole_runs.configure(vllm_config)
            _keep_attention_tuning(vllm_config.model_config)

    return Hooks


def _keep_attention_tuning(config: Any) -> None:
    """vLLM would switch Llama 4's temperature tuning by max_model_len, ignoring the config."""
    if (is_on := getattr(config.hf_text_config, "attn_temperature_tuning", None)) is not None:
        config.override_generation_config.setdefault("attn_temperature_tuning", is_on)
