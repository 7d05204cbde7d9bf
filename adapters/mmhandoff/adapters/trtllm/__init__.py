"""Checked handoffs around your own TensorRT-LLM objects. See docs/tensorrt-llm.md.

The names here are the public ones. torch and the engine are imported when one is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmhandoff.adapters.trtllm.calls import decode_async, decode_state, generate_async
    from mmhandoff.adapters.trtllm.outputs import encode

__all__ = ["decode_async", "decode_state", "encode", "generate_async"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".outputs" if name == "encode" else ".calls", __name__), name)
