"""The language model, run on one window at a time. Every method blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.core.tensor import Array
from mmhandoff.core.window import Window

Cache = Any  # a transformers cache, which holds all of one request's state


class LanguageModel:
    """It calls the text stack directly. The wrapper around that keeps one delta for everyone."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._model = model
        self._device, self._dtype = model.device, getattr(torch, checkpoint.identity.dtype)
        self._row_shape = 1 + checkpoint.identity.deepstack_levels, checkpoint.identity.hidden_size
        self._stack = getattr(model.model, checkpoint.family.language_module)
        end = model.generation_config.eos_token_id
        # Without a generation_config.json, as for Qwen3.5, only the tokenizer names a turn's end.
        ends = [*(end if isinstance(end, list) else [end]), checkpoint.tokenizer.eos_token_id]
        size = checkpoint.identity.format.vocab_size
        self.end_ids = frozenset(each for each in ends if each is not None and 0 <= each < size)
        # A recurrent or sliding layer has overwritten what it held for an earlier token.
        self.can_cut_back = all(type(layer) is DynamicLayer for layer in self.new_cache().layers)

    def new_cache(self, states: Sequence[torch.Tensor] = ()) -> Cache:
        cache = DynamicCache(config=self._stack.config)
        for layer in range(len(states) // 2):
            cache.update(states[2 * layer], states[2 * layer + 1], layer)
        return cache

    @staticmethod
    def states(cache: Cache) -> list[torch.Tensor]:
        return [state for layer in cache.layers for state in (layer.keys, layer.values)]

    def room_for_rows(self, window: Window) -> torch.Tensor:
        """`[media tokens, levels, hidden_size]`, on the device, and not yet filled."""
        shape = (int(window.media_mask.sum()), *self._row_shape)
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def prefill(self, cache: Cache, window: Window, rows: Array | torch.Tensor) -> torch.Tensor:
        """The hidden state of the window's last prompt token.

        `rows` is from `window.gather`, or from `room_for_rows`.
        """
        embeddings = self._embed(window.token_ids)
        deepstack = {}
        if window.placements:
            mask = torch.from_numpy(window.media_mask).to(self._device)
            if isinstance(rows, torch.Tensor):
                main, *levels = rows.unbind(1)
            else:
                main, *levels = to_torch(rows).to(self._device)[:, mask]
            embeddings[mask] = main
            if levels:
                deepstack = {"visual_pos_masks": mask[None], "deepstack_visual_embeds": levels}
        hidden = self._forward(cache, embeddings, window.positions, **deepstack)
        return hidden[window.stop - window.start - 1]

    def decode(self, cache: Cache, token_id: int, positions: Array) -> torch.Tensor:
        return self._forward(cache, self._embed([token_id]), positions)[0]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._model.lm_head(hidden)
        return logits

    def _embed(self, token_ids: Array | list[int]) -> torch.Tensor:
        ids = torch.as_tensor(token_ids, device=self._device)
        embeddings: torch.Tensor = self._stack.get_input_embeddings()(ids)
        return embeddings

    def _forward(
        self, cache: Cache, embeddings: torch.Tensor, positions: Array, **deepstack: Any
    ) -> torch.Tensor:
        output = self._stack(
            inputs_embeds=embeddings[None],
            position_ids=torch.from_numpy(positions).unsqueeze(-2).to(self._device),
            cache=cache,
            use_cache=True,
            **deepstack,
        )
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden
