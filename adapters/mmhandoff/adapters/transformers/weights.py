"""Loads one half of a model: the vision tower for the encoder, or the rest for prefill."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.models.checkpoint import Checkpoint, first_line
from mmhandoff.core.errors import InvalidRequestError


def open_checkpoint(backend: Backend) -> Checkpoint:
    if backend.engine_args:
        message = f"the built-in engine takes no arguments, but has {sorted(backend.engine_args)}"
        raise InvalidRequestError("setting.invalid", message)
    device = _device(backend.device)
    dtype = "float32" if backend.dtype == "auto" and device.type == "cpu" else backend.dtype
    return Checkpoint(backend.name, backend.folder, dtype)


def load_half(backend: Backend, checkpoint: Checkpoint, *, vision: bool) -> Any:
    """Models are built on the meta device, so what is deleted there is never read or held."""
    family = checkpoint.family
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(checkpoint.config)]

    def __init__(model: Any, config: Any) -> None:
        whole.__init__(model, config)
        for name in (family.language_module,) if vision else family.vision_modules:
            delattr(model.model, name)
        if vision:
            del model.lm_head
            model.all_tied_weights_keys = model._tied_weights_keys = {}

    # transformers finds a checkpoint's key renamings by the class's name and module.
    half: Any = type(
        whole.__name__, (whole,), {"__init__": __init__, "__module__": whole.__module__}
    )
    with checkpoint.load_errors():
        model, report = half.from_pretrained(
            backend.folder,
            dtype=getattr(torch, checkpoint.identity.dtype),
            use_safetensors=True,
            output_loading_info=True,
        )
        # transformers fills these at random, and the answers would be fluent nonsense.
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}")
        return model.to(_device(backend.device)).eval().requires_grad_(False)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        message = f"device {name!r} cannot be used: {first_line(error)}"
        raise InvalidRequestError("setting.invalid", message) from None
    return device
