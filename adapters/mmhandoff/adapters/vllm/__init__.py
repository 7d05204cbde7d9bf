"""Handoffs into vLLM. docs/vllm.md shows how to use these with an engine of your own.

The names here are the public ones. Importing them imports neither vLLM nor torch.
"""

from mmhandoff.adapters.vllm.calls import generate, render
from mmhandoff.adapters.vllm.target import describe, engine_args

__all__ = ["describe", "engine_args", "generate", "render"]
