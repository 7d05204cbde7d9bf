"""Handoffs into SGLang. docs/sglang.md shows how to use these with an engine of your own.

The names here are the public ones. Importing them imports neither SGLang nor torch.
"""

from mmhandoff.adapters.sglang.calls import generate, render
from mmhandoff.adapters.sglang.target import describe, engine_args

__all__ = ["describe", "engine_args", "generate", "render"]
