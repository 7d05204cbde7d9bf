"""Subclasses of vLLM's models that take a handoff's rows and positions, with no vision tower.

A request that is not a handoff runs as it does on the stock class.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm import ModelRegistry
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import supports_mrope
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from mmhandoff.adapters.vllm.plugin import MISTRAL_WEIGHTS, POSITIONS, PREFIX, ROWS, extensible

# The mixins below get their base class in `__getattr__`, so mypy cannot see its members.
if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class _GivenRows(_Stock):  # type: ignore[misc]
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._room_for_rows: torch.Tensor | None = None
        config = vllm_config.model_config
        if any(Path(config.model).glob(MISTRAL_WEIGHTS)):  # vLLM loads the first pattern it finds
            self.allow_patterns_overrides = ["model.safetensors", "model-*.safetensors"]
        if not get_pp_group().is_first_rank:  # no other stage sees rows
            return
        width, vision = config.get_hidden_size(), getattr(config.hf_config, "vision_config", None)
        levels = len(getattr(vision, "deepstack_visual_indexes", None) or ())
        is_unallocated = any(each.is_meta for each in getattr(self, "deepstack_input_embeds", ()))
        if levels and (is_unallocated or not getattr(self, "use_deepstack", True)):
            self._restore_deepstack(levels, vllm_config.scheduler_config.max_num_batched_tokens)
        if not config.multimodal_config.skip_mm_profiling:
            budget = MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
            # With no tower to profile, vLLM would give the encoder cache's memory to the KV cache.
            if not budget.mm_max_toks_per_item:
                self._room_for_rows = torch.empty(budget.encoder_cache_size, width * (1 + levels))

    def _restore_deepstack(self, levels: int, num_tokens: int) -> None:
        """Without a tower, the stock constructor turns deepstack off or allocates no buffers."""
        self.use_deepstack, self.deepstack_num_level = True, levels
        self.multiscale_dim = self.visual_dim * levels
        shape = num_tokens, self.config.text_config.hidden_size
        self.deepstack_input_embeds = [torch.zeros(shape) for _ in range(levels)]

    def embed_multimodal(self, **kwargs: Any) -> Any:
        """The stock method splits rows by their grid, which pruned rows no longer fill."""
        if ROWS in kwargs:
            return tuple(kwargs[ROWS])
        return super().embed_multimodal(**kwargs)

    def embed_input_ids(
        self, input_ids: Any, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Any:
        """This runs before every step, and is never part of a CUDA graph."""
        # `forward` clears a step's deepstack rows, but a chunk of one token can replay the decode
        # graph in its place. The next step would add those rows again.
        if num_stale := getattr(self, "deepstack_input_embeds_num_tokens", 0):
            self._clear_deepstack_input_embeds(num_stale)
        if multimodal_embeddings is not None and len(multimodal_embeddings):
            self._room_for_rows = None  # the encoder cache now needs the memory that it reserved
        return super().embed_input_ids(
            input_ids, multimodal_embeddings, is_multimodal=is_multimodal
        )

    def get_encoder_cudagraph_config(self) -> Any:
        """vLLM would send a handoff's rows to the tower's graph, which looks for pixels."""
        return replace(super().get_encoder_cudagraph_config(), modalities=[])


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


def __getattr__(name: str) -> type:
    """Makes the class of that name, which imports only the one model that it extends."""
    stock_name = name.removeprefix(PREFIX)
    if stock_name == name or stock_name not in extensible():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    stock = ModelRegistry.models[stock_name].load_model_cls()
    given = _GivenPositions if supports_mrope(stock) else _GivenRows
    made = globals()[name] = type(name, (given, stock), {"__module__": __name__})
    return made
