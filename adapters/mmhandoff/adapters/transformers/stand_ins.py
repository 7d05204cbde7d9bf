"""Stand-ins for the half of a model that is not loaded, so that its own `forward` still runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from mmhandoff.core.errors import InternalError

_LANGUAGE_NAMES = ("language_model", "text_model")


def find_language_model(model: Any) -> tuple[Any, str]:
    """The module that holds the language model and the towers, and the former's attribute name."""
    for parent in (getattr(model, "model", None), model):
        for name in _LANGUAGE_NAMES:
            if hasattr(parent, name):
                return parent, name
    raise ValueError(f"{type(model).__name__} has no {' or '.join(_LANGUAGE_NAMES)}")


class Absent(torch.nn.Module):
    """Stands in for a tower. Given no pixels, `forward` reads only its device and dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype


class _Reached(Exception):
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given


class Recorder(Absent):
    """Stands in for the language model, and ends the forward pass with what it was given.

    Its token embeddings are NaN, so the rows that the towers made stand out.
    """

    def __init__(self, config: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.config = config

    def embed_tokens(self, ids: torch.Tensor) -> torch.Tensor:
        shape = *ids.shape, self.config.hidden_size
        return torch.full(shape, torch.nan, device=self.device, dtype=self.dtype)

    def get_input_embeddings(self) -> Any:
        return self.embed_tokens

    def get_per_layer_inputs(self, *_: Any) -> None:
        """Gemma's per-layer inputs come from the token ids, so prefill makes them."""

    def forward(self, *_: Any, **given: Any) -> NoReturn:
        raise _Reached(given)


def language_inputs(model: Any, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Run a model as far as its `Recorder`, and return the arguments that the recorder got."""
    if hasattr(model, "create_masks_for_generate"):
        # Gemma's masks grow as the square of the length. A dict passes for masks already made.
        inputs = {**inputs, "attention_mask": {}}
    try:
        model(**inputs, use_cache=False)
    except _Reached as reached:
        return reached.given
    raise InternalError("internal.failure", "the model did not call its language model")
