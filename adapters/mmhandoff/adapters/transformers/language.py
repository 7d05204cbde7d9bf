"""The language model, run on one window at a time. Every method blocks."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from mmhandoff.adapters.models.arrays import borrow
from mmhandoff.adapters.models.bus import copy_rows
from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.adapters.transformers.stand_ins import find_language_model
from mmhandoff.core.tensor import Array
from mmhandoff.core.window import Window

Cache = Any  # a transformers cache, which holds all of one request's state
Inputs = torch.Tensor  # a window's own copy of its rows: [levels, media tokens, hidden_size]

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # what models call their mask of media


class LanguageModel:
    """Runs the model's own `forward`, with a hook that puts rows into the text stack's input.

    Positions are always given, since the model keeps only one mRoPE delta for all requests.
    """

    def __init__(self, checkpoint: Checkpoint, model: Any, reuses_prefixes: bool) -> None:
        self._model, self._identity = model, checkpoint.identity
        self._device, self._dtype = model.device, getattr(torch, checkpoint.identity.dtype)
        self._text_config = model.config.get_text_config()
        self._media: tuple[torch.Tensor, Inputs] | None = None  # of the step that is running
        text_stack = getattr(*find_language_model(model))
        text_stack.register_forward_pre_hook(self._put_rows, with_kwargs=True)
        taken = inspect.signature(model.forward).parameters
        self._types_name = next((name for name in _TOKEN_TYPES if name in taken), _TOKEN_TYPES[0])
        end = model.generation_config.eos_token_id
        # Without a generation_config.json, as for Qwen3.5, only the tokenizer names a turn's end.
        ends = [*(end if isinstance(end, list) else [end]), checkpoint.tokenizer.eos_token_id]
        size = checkpoint.identity.format.vocab_size
        self.end_ids = frozenset(each for each in ends if each is not None and 0 <= each < size)
        self.reuses_prefixes = reuses_prefixes and _can_cut_back(self._text_config)

    def new_cache(self, states: Sequence[torch.Tensor] = ()) -> Cache:
        """To reuse prefixes, sliding-window layers keep every token. Their masks hide old ones."""
        cache = DynamicCache(config=None if self.reuses_prefixes else self._text_config)
        for layer in range(len(states) // 2):
            cache.update(states[2 * layer], states[2 * layer + 1], layer)
        return cache

    @staticmethod
    def states(cache: Cache) -> list[torch.Tensor]:
        return [state for layer in cache.layers for state in (layer.keys, layer.values)]

    def room_for_rows(self, window: Window) -> torch.Tensor:
        """`[media tokens, row width]`, on the device, and not yet filled."""
        shape = int(window.media_mask.sum()), self._identity.row_width
        return torch.empty(shape, dtype=self._dtype, device=self._device)

    def place(self, window: Window, rows: Sequence[Array] | torch.Tensor) -> Inputs:
        """`rows` is a filled `room_for_rows`, or every item's whole tensor to copy from."""
        if isinstance(rows, torch.Tensor):
            own = rows
        else:
            own, first = self.room_for_rows(window), 0
            for placement in window.placements:
                source = borrow(rows[placement.item][placement.rows])
                copy_rows(own[first : (first := first + len(source))], source)
        return torch.unflatten(own, 1, (-1, self._identity.hidden_size)).swapaxes(0, 1)

    def prefill(self, cache: Cache, window: Window, inputs: Inputs) -> torch.Tensor:
        """The logits after the window's last prompt token."""
        mask, types = torch.from_numpy(window.media_mask).to(self._device), {}
        if uncuttable := self._identity.format.uncuttable:
            pads = [self._identity.format.pad_ids[modality] for modality in uncuttable]
            # The model indexes these by a token's place in the whole prompt.
            sees_run = np.pad(
                window.media_mask & np.isin(window.token_ids, pads), (window.start, 0)
            )
            types[self._types_name] = torch.from_numpy(sees_run).to(self._device, torch.long)[None]
        self._media = (mask, inputs) if window.placements else None
        padding = len(window.token_ids) - (window.stop - window.start)
        try:
            return self._forward(cache, window.token_ids, window.positions, padding, **types)
        finally:
            self._media = None

    def decode(self, cache: Cache, token_id: int, positions: Array) -> torch.Tensor:
        return self._forward(cache, [token_id], positions)

    def _forward(
        self, cache: Cache, ids: Array | list[int], positions: Array, padding: int = 0, **types: Any
    ) -> torch.Tensor:
        output = self._model(
            input_ids=torch.as_tensor(ids, device=self._device)[None],
            position_ids=torch.from_numpy(positions).unsqueeze(-2).to(self._device),
            cache=cache,
            use_cache=True,
            logits_to_keep=1 + padding,
            **types,
        )
        logits: torch.Tensor = output.logits[0, -1 - padding]
        return logits

    def _put_rows(self, _: Any, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if self._media:
            mask, (main, *deepstack) = self._media
            given["inputs_embeds"][0, mask] = main
            if deepstack:
                given |= {"visual_pos_masks": mask[None], "deepstack_visual_embeds": deepstack}
        return args, given


def _can_cut_back(text_config: Any) -> bool:
    """Whether a cache can be cut back to a prefix. Recurrent and compressing layers cannot be."""
    kinds = [type(layer).__name__ for layer in DynamicCache(config=text_config).layers]
    while kinds[-1:] == ["DummyLayer"]:  # these share an earlier layer's keys and values
        kinds.pop()
    return set(kinds) <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
