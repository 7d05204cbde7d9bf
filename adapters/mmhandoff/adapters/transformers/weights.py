"""Loads one half of a model: the vision tower for the encoder, or the rest for prefill."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.models.checkpoint import Checkpoint, first_line
from mmhandoff.adapters.models.weight_files import quantisation_method, quantised_tensor
from mmhandoff.adapters.transformers.device import choose_device
from mmhandoff.adapters.transformers.stand_ins import Absent, Recorder, find_language_model
from mmhandoff.core.errors import InvalidRequestError

_WEIGHT_SCALE = re.compile(r"scale_inv|weight_scale|pre_quant_scale")


def open_checkpoint(backend: Backend) -> Checkpoint:
    if backend.engine_args:
        message = f"the built-in engine takes no arguments, but has {sorted(backend.engine_args)}"
        raise InvalidRequestError("setting.invalid", message)
    device = choose_device(backend.device)
    dtype = "float32" if backend.dtype == "auto" and device.type == "cpu" else backend.dtype
    return Checkpoint(backend.name, backend.folder, dtype, backend.allowed_types)


def load_half(backend: Backend, checkpoint: Checkpoint, *, vision: bool) -> Any:
    """Models are built on the meta device, so what is deleted there is never read or held."""
    with checkpoint.load_errors():
        whole = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(checkpoint.config)]
    gaps: list[tuple[Any, str]] = []

    def __init__(model: Any, config: Any) -> None:
        whole.__init__(model, config)
        parent, language = find_language_model(model)
        towers = dict(parent.named_children()).keys() - {language, "lm_head"}
        gaps[:] = [(parent, name) for name in ([language] if vision else towers)]
        for _, name in gaps:
            delattr(parent, name)
        if vision:
            vars(model)["_modules"].pop("lm_head", None)
            model.all_tied_weights_keys = model._tied_weights_keys = {}

    # transformers finds a checkpoint's key renamings by the class's name and module.
    half: Any = type(
        whole.__name__, (whole,), {"__init__": __init__, "__module__": whole.__module__}
    )
    with checkpoint.load_errors():
        config = _tower_config(checkpoint) if vision else _language_config(checkpoint)
        try:
            model, report = half.from_pretrained(
                backend.folder,
                config=config,
                dtype=getattr(torch, checkpoint.identity.dtype),
                use_safetensors=True,
                output_loading_info=True,
            )
        except ImportError as error:
            if _quantisation_settings(config):
                raise _cannot_run(checkpoint, first_line(error)) from None
            raise
        # transformers fills these at random, and the answers would be fluent nonsense.
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{len(missing)} weights are missing, such as {missing[0]}")
        _require_scales_used(checkpoint, report["unexpected_keys"], vision)
        model = model.to(choose_device(backend.device)).eval().requires_grad_(False)
    place = model.device, getattr(torch, checkpoint.identity.dtype)
    for parent, name in gaps:
        setattr(
            parent, name, Recorder(config.get_text_config(), *place) if vision else Absent(*place)
        )
    return model


def _tower_config(checkpoint: Checkpoint) -> Any:
    """Quantised releases leave the tower alone, so it needs no quantiser."""
    if tensor := quantised_tensor(checkpoint.folder, checkpoint.family.vision_weights, vision=True):
        raise _quantised_tower(checkpoint, tensor)
    config = copy.deepcopy(checkpoint.config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _language_config(checkpoint: Checkpoint) -> Any:
    """Without the right quantiser, transformers would take quantised values for plain weights."""
    settings = _quantisation_settings(checkpoint.config)
    tensor = quantised_tensor(checkpoint.folder, checkpoint.family.vision_weights, vision=False)
    if tensor and not (settings and AutoHfQuantizer.supports_quant_method(settings)):
        raise _cannot_run(checkpoint, f"{tensor}, and transformers has no quantiser for it")
    return checkpoint.config


def _require_scales_used(checkpoint: Checkpoint, unused: Iterable[str], vision: bool) -> None:
    """transformers drops scales that it has no place for, such as Qwen3-VL-MoE's FP8 experts'."""
    tower = re.compile(checkpoint.family.vision_weights)
    for name in sorted(unused):
        if _WEIGHT_SCALE.search(name) and bool(tower.fullmatch(name)) == vision:
            refusal = _quantised_tower if vision else _cannot_run
            raise refusal(checkpoint, f"transformers would ignore {name}")


def _quantisation_settings(config: Any) -> Any:
    parts = config, config.get_text_config()
    stated = (getattr(part, "quantization_config", None) for part in parts)
    return next(filter(None, stated), None)


def _quantised_tower(checkpoint: Checkpoint, reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        "model.unloadable",
        f"the vision tower of {checkpoint.name!r} is quantised ({reason}), and the encoder runs "
        "only a plain one; give it the unquantised release",
    )


def _cannot_run(checkpoint: Checkpoint, reason: str) -> InvalidRequestError:
    method = quantisation_method(checkpoint.folder) or "a method that it does not name"
    return InvalidRequestError(
        "model.unloadable",
        f"{checkpoint.name!r} is quantised with {method}, which the built-in engine cannot run "
        f"here: {reason.rstrip('.')}. Use --engine vllm or --engine trtllm, or the unquantised "
        "release",
    )
