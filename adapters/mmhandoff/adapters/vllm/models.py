"""vLLM's own models, but for two methods. A request that is not a handoff runs as it always did."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch

from mmhandoff.adapters.models.families import FAMILIES
from mmhandoff.adapters.vllm.plugin import ARCHITECTURES, POSITIONS, ROWS

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class _GivenRows(_Stock):  # type: ignore[misc]
    def embed_multimodal(self, **kwargs: Any) -> Any:
        """The stock method splits rows by their grid, which pruned rows no longer fill."""
        if ROWS in kwargs:
            return tuple(kwargs[ROWS])
        return super().embed_multimodal(**kwargs)


class _GivenPositions(_GivenRows):
    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> Any:
        """After a preemption, `input_tokens` goes on past the prompt with what was generated."""
        first = mm_features[0].data if mm_features else None
        if not first or POSITIONS not in first:
            return super().get_mrope_input_positions(input_tokens, mm_features)
        prompt, following = first[POSITIONS].data[:, :-1], first[POSITIONS].data[:, -1:]
        num_prompt_tokens = prompt.shape[1]
        generated = following + torch.arange(len(input_tokens) - num_prompt_tokens)
        return torch.cat([prompt, generated], dim=1), int(following[0]) - num_prompt_tokens


for _type, _name in ARCHITECTURES.items():
    _family = FAMILIES[_type]
    _given = _GivenPositions if _family.position_scheme == "mrope" else _GivenRows
    _stock = resolve_name(f"vllm.model_executor.models.{_family.vllm_class}")
    globals()[_name] = type(_name, (_given, _stock), {"__module__": __name__})
