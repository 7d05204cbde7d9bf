"""The tokenizer of `--tokenizer-mode mmhandoff`, a flag by which vLLM also picks the renderer.

It is apart from renderer.py so that a process that only tokenises need not import the HTTP server.
"""

from __future__ import annotations

from typing import Any

from vllm.tokenizers.hf import CachedHfTokenizer


class HandoffTokenizer(CachedHfTokenizer):  # type: ignore[misc]
    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Ignores Mistral's tekken.json, as the encoder does. vLLM does so only in mode "hf"."""
        return super().from_pretrained(*args, **kwargs | {"mistral_format": False})
