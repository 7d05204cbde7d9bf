"""Registers the models that take a handoff's positions and rows.

vLLM calls `register` in each of its processes, whatever it serves. The models have names of their
own, so that no stock model changes.
"""

from __future__ import annotations

from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.core.errors import InvalidRequestError

# The fields of a multimodal item that those models read.
ROWS = "mmhandoff_rows"  # [pads, row width]
POSITIONS = "mmhandoff_positions"  # [3, prompt tokens + 1]; the last is the first new token's


# By model type: the name of a class that models.py makes.
ARCHITECTURES = {
    model_type: f"Handoff{family.vllm_class.rpartition('.')[2]}"
    for model_type, family in FAMILIES.items()
    if family.vllm_class
}


def register() -> None:
    from vllm import ModelRegistry

    for name in ARCHITECTURES.values():
        ModelRegistry.register_model(name, f"{__package__}.models:{name}")


def architecture_of(model_type: str) -> str:
    if model_type not in ARCHITECTURES:
        raise InvalidRequestError(
            "model.unsupported",
            f"model type {model_type!r} is not supported on vLLM; these are: "
            + ", ".join(ARCHITECTURES),
        )
    return ARCHITECTURES[model_type]
