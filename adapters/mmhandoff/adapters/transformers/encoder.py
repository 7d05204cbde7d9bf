"""The encoder back end: the model's own processor, and its towers alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import torch

from mmhandoff.adapters.interface import (
    Backend,
    Expansion,
    FrameList,
    Media,
    Options,
    Piece,
    Planning,
    TemplateInputs,
    Turn,
    expansions_in,
)
from mmhandoff.adapters.models import layout, options
from mmhandoff.adapters.models.prompt import PromptWriter
from mmhandoff.adapters.transformers.device import one_core, watching
from mmhandoff.adapters.transformers.planner import Planner
from mmhandoff.adapters.transformers.towers import TOWERS, write_rows
from mmhandoff.adapters.transformers.weights import load_half, open_checkpoint
from mmhandoff.adapters.transformers.whole_item import WholeItem
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.tensor import ROW_DTYPES, Array
from mmhandoff.media import MispredictedError
from mmhandoff.media.plan import run_to_end

# The patches in a piece, and in a batch. Fewer bring the first rows sooner; a GPU needs more.
_CPU_PATCHES, _GPU_PATCHES = (1024, 1024), (8192, 16384)


class TransformersEncoder:
    def __init__(self, backend: Backend) -> None:
        self._checkpoint = open_checkpoint(backend)
        self._family = self._checkpoint.family
        self._processor = self._checkpoint.load_processor()
        max_tokens = min(backend.limits.max_prompt_tokens, self._checkpoint.context_tokens - 1)
        self._writer = PromptWriter(self._processor, self._checkpoint.identity.format, max_tokens)
        self._model = load_half(backend, self._checkpoint, vision=True)  # last, since it is slow
        self.model = self._checkpoint.identity
        self.context_tokens = self._checkpoint.context_tokens
        self._whole_item = WholeItem(self._checkpoint, self._processor, self._model, backend.limits)
        if design := self._family.tower:  # only `batch_patches` makes this a `PlansItems`
            self._tower = TOWERS[design]
            is_cpu = self._model.device.type == "cpu"
            patches, self.batch_patches = _CPU_PATCHES if is_cpu else _GPU_PATCHES
            self._planner = Planner(self._checkpoint, self._processor, backend.limits, patches)

    def options_for(self, given: Options, modalities: Collection[str]) -> Mapping[str, Options]:
        chosen = options.split(self._processor, given, modalities)
        if self._family.tiles_lone_images_only and list(modalities).count("image") > 1:
            chosen["image"] = {**chosen["image"], options.AMONG_OTHERS: True}
        return chosen

    def options_for_part(self, of_chat: Options, own: Options, modality: str) -> Options:
        return options.for_part(self._processor, of_chat, own, modality)

    def plan(self, media: Media | FrameList, given: Options, exact: bool) -> Planning:
        return self._planner.plan(media, given, exact)

    @torch.inference_mode()
    def run_tower(self, pieces: Sequence[Piece], into: Sequence[Array]) -> Sequence[Array]:
        with watching(self._model.device):
            levels = self._tower(self._model, pieces)
            return write_rows(levels, [self._num_rows(piece) for piece in pieces], into)

    def prepare(self, media: Media, given: Options) -> tuple[Expansion, Iterator[Array]]:
        if not self._family.tower:
            return self._whole_item.prepare(media, given)
        try:
            expansion, pieces = _all_pieces(self.plan(media, given, exact=False))
        except MispredictedError:
            expansion, pieces = _all_pieces(self.plan(media, given, exact=True))
        return expansion, map(self._run_alone, pieces)

    def lay_out(self, turns: Sequence[Turn]) -> Handoff:
        return self.lay_out_chat(turns, TemplateInputs())

    def lay_out_chat(self, turns: Sequence[Turn], inputs: TemplateInputs) -> Handoff:
        prompt = self._writer.write(turns, inputs)
        with one_core():
            return layout.describe(self._checkpoint, self._model, prompt, expansions_in(turns))

    def _num_rows(self, piece: Piece) -> int:
        return piece.grid.t * piece.grid.cells_per_step(self.model.format.spatial_merge_size)

    def _run_alone(self, piece: Piece) -> Array:
        rows = np.empty((self._num_rows(piece), self.model.row_width), ROW_DTYPES[self.model.dtype])
        return self.run_tower([piece], [rows])[0]


def _all_pieces(planning: Planning) -> tuple[Expansion, list[Piece]]:
    plan = run_to_end(planning)
    return plan.expansion, [piece for piece in plan.pieces if piece]
