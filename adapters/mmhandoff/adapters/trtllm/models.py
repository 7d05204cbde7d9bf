"""The model types whose prefill TensorRT-LLM can run apart from their encoder.

Any other model is refused here, and so is a handoff that the engine could not run.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InvalidHandoffError, InvalidRequestError
from mmhandoff.core.model import ModelIdentity

NO_TOWER = "TLLM_MULTIMODAL_DISAGGREGATED"  # "1": the workers build no vision tower


@dataclass(frozen=True, kw_only=True)
class Split:
    """How the engine separates one model type's encoder from its prefill."""

    position_scheme: str = "mrope"
    reads_layout_field: bool = False  # its processor reads `multimodal_input_layout`, if present
    needs_tower: bool = False  # its forward pass raises without one, even when given rows
    cannot_encode: str = ""  # why its `MultimodalEncoder` is not served, if it is not


_QWEN3 = Split(reads_layout_field=True)

SPLITS = {
    "cosmos3_edge": replace(
        _QWEN3, cannot_encode="it sizes and cuts media with a processor of its own"
    ),
    "cosmos3_omni": _QWEN3,
    "llava_next": Split(
        position_scheme="plain",
        needs_tower=True,
        cannot_encode="it takes rows from the tower's last layer but one, whatever the config says",
    ),
    "qwen2_5_vl": Split(),
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
}
# The engine splits these too, but no encoder here can make a handoff for one.
_UNDESCRIBED = (
    "cosmos3",
    "nemotron_h_omni",
    "NemotronH_Nano_VL_V2",
    "NemotronH_Nano_Omni_Reasoning_V3",
)


def open_checkpoint(name: str, folder: Path) -> Checkpoint:
    """The type is judged first, since no proof or `--allow-model-type` would make it run here."""
    model_type = _stated_type(folder)
    if model_type and model_type not in SPLITS:
        problem = "TensorRT-LLM has no prefill apart from its encoder"
        if model_type in _UNDESCRIBED:
            problem = "no layout can be described"
        raise _unsupported(
            f"{problem} for model type {model_type!r}. These are served on TensorRT-LLM: "
            + ", ".join(SPLITS)
        )
    if model_type and model_type not in transformers.CONFIG_MAPPING:
        raise _unknown_to_transformers(model_type)
    checkpoint = Checkpoint(name, folder)
    model = checkpoint.identity
    # The engine may register a config for a type whose model class, and so positions, are unknown.
    if model.position_scheme != SPLITS[model.family].position_scheme:
        raise _unknown_to_transformers(model.family)
    if model.format.uncuttable:
        raise _unsupported(
            f"{name!r} attends both ways within a run of pads, and TensorRT-LLM may end a chunk "
            "or a reused prefix inside one; use another engine"
        )
    return checkpoint


def require_encoder(model: ModelIdentity) -> None:
    if reason := SPLITS[model.family].cannot_encode:
        raise _unsupported(
            f"TensorRT-LLM's encoder is not served for model type {model.family!r}, since "
            f"{reason}; use the built-in encoder, whose handoffs its prefill takes"
        )


def require_prefill(llm: Any, model: ModelIdentity) -> None:
    """Each of these would raise in the forward pass, and so fail every request in the batch."""
    if not getattr(llm.input_processor, "support_mm_disagg", False):
        message = f"this release of TensorRT-LLM takes no rows for model type {model.family!r}"
        raise InvalidHandoffError("engine.unsupported", message)
    if unknown := set(model.format.pad_ids.values()) - _row_token_ids(llm):
        message = f"this release of TensorRT-LLM does not put rows at the pad id {min(unknown)}"
        raise InvalidHandoffError("engine.unsupported", message)
    if SPLITS[model.family].needs_tower and os.environ.get(NO_TOWER) == "1":
        message = f"model type {model.family!r} needs an LLM that was started without {NO_TOWER}=1"
        raise InvalidRequestError("setting.invalid", message)


def require_runnable(llm: Any, checked: CheckedHandoff) -> None:
    handoff = checked.handoff
    require_prefill(llm, handoff.model)
    for token_id in _row_token_ids(llm) - set(handoff.model.format.pad_ids.values()):
        if token_id in handoff.token_ids:
            message = f"the prompt has token {token_id} as text, but TensorRT-LLM wants a row there"
            raise InvalidHandoffError("engine.unsupported", message, "token_ids")


def _row_token_ids(llm: Any) -> set[int]:
    """The token ids at which the engine puts rows.

    It is empty for an older release, which puts rows at ids past the vocabulary.
    """
    processor = llm.input_processor
    of_media, markers = (
        set() if ids is None else set(ids.tolist())
        for ids in (processor.get_mm_token_ids(), processor.get_mm_special_token_ids())
    )
    return of_media - markers


def _stated_type(folder: Path) -> str:
    try:
        return str(json.loads((folder / "config.json").read_bytes()).get("model_type"))
    except (OSError, ValueError, AttributeError):  # `Checkpoint` reports it
        return ""


def _unknown_to_transformers(model_type: str) -> InvalidRequestError:
    return _unsupported(
        f"transformers {transformers.__version__} has no model of type {model_type!r}, so its "
        "layout is not known; install a release that has one beside TensorRT-LLM"
    )


def _unsupported(message: str) -> InvalidRequestError:
    return InvalidRequestError("model.unsupported", message)
