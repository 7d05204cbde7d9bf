"""The language model, run on one window at a time. Every method blocks."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from mmhandoff.adapters.models.arrays import to_torch
from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.core.tensor import Array
from mmhandoff.core.window import Window

Cache = Any  # a transformers cache, which holds all of one request's state


class Inputs(NamedTuple):
    """A window's own copy of all that the model reads."""

    embeddings: torch.Tensor  # [size, hidden_size]
    deepstack: torch.Tensor  # [levels, media tokens, hidden_size]


class LanguageModel:
    """It calls the text stack directly. The wrapper around that keeps one delta for everyone."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._model = model
        self._device, self._dtype = model.device, getattr(torch, checkpoint.identity.dtype)
        self._levels = checkpoint.identity.deepstack_levels
        self._hidden_size = checkpoint.identity.hidden_size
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
        """`[media tokens, row width]`, on the device, and not yet filled."""
        shape = int(window.media_mask.sum()), (1 + self._levels) * self._hidden_size
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def place(self, window: Window, rows: Sequence[Array] | torch.Tensor) -> Inputs:
        """Copy each row to where the model reads it. Nothing of `rows` is kept or written to.

        `rows` is every item's whole tensor, or else from `room_for_rows`.
        """
        counts = [each.rows.stop - each.rows.start for each in window.placements]
        if isinstance(rows, torch.Tensor):
            sources = list(torch.split(rows, counts))
        else:
            sources = [_borrow(rows[each.item][each.rows]) for each in window.placements]
        embeddings = self._embed(window.token_ids)
        deepstack = embeddings.new_empty(self._levels, sum(counts), self._hidden_size)
        targets = torch.split(deepstack, counts, dim=1)
        for placement, source, target in zip(window.placements, sources, targets, strict=True):
            levels = source.to(self._device).view(len(source), -1, self._hidden_size).swapaxes(0, 1)
            embeddings[placement.tokens] = levels[0]
            target.copy_(levels[1:])
        return Inputs(embeddings, deepstack)

    def prefill(self, cache: Cache, window: Window, inputs: Inputs) -> torch.Tensor:
        """The hidden state of the window's last prompt token."""
        deepstack = {}
        if inputs.deepstack.numel():
            mask = torch.from_numpy(window.media_mask).to(self._device)
            levels = list(inputs.deepstack)
            deepstack = {"visual_pos_masks": mask[None], "deepstack_visual_embeds": levels}
        hidden = self._forward(cache, inputs.embeddings, window.positions, **deepstack)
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


def _borrow(rows: Array) -> torch.Tensor:
    """A view, only to be read. Torch has no read-only tensors, and warns of a read-only array."""
    data = rows.view(np.uint8)
    described = data.__array_interface__ | {"data": (data.ctypes.data, False)}
    writable = np.asarray(SimpleNamespace(__array_interface__=described, owner=rows))
    return to_torch(writable.view(rows.dtype))
