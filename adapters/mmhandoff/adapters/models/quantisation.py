"""Whether a checkpoint is quantised, and where, from its files alone."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path

from mmhandoff.adapters.models.identity import stored_tensors

_PLAIN = ("F64", "F32", "F16", "BF16", "I64", "BOOL")  # the last two are indices and masks


def method_of(folder: Path) -> str | None:
    """Such as "fp8" or "awq"."""
    with suppress(ValueError, AttributeError):  # whatever loads a malformed file reports it
        config = json.loads((folder / "config.json").read_bytes())
        for part in (config, config.get("text_config") or {}):
            if settings := part.get("quantization_config"):
                return str(settings.get("quant_method", "an unnamed method"))
    return "modelopt" if (folder / "hf_quant_config.json").is_file() else None


def quantised_tensor(folder: Path, vision_weights: str, *, vision: bool) -> str | None:
    """The name and type of one in that half of the model, if it has any.

    Each tool has a way of its own to list the layers that it left alone, so the tensors are asked.
    """
    found = (
        f"{tensor.name} is {tensor.dtype}"
        for tensor in stored_tensors(folder)
        if tensor.dtype not in _PLAIN and bool(re.fullmatch(vision_weights, tensor.name)) == vision
    )
    return min(found, default=None)
