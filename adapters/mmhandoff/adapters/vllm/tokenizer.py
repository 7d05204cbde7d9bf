"""The tokenizer that goes with the renderer, since vLLM chooses both by one name."""

from __future__ import annotations

from typing import Any

from vllm.tokenizers.hf import CachedHfTokenizer


class HandoffTokenizer(CachedHfTokenizer):  # type: ignore[misc]
    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """The encoder's. vLLM keeps transformers from preferring tekken.json only in mode "hf"."""
        return super().from_pretrained(*args, **kwargs | {"mistral_format": False})
