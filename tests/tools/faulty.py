"""Prefill back ends with a fault planted in each. They pass every rule, since those come first."""

import copy
from dataclasses import replace

import numpy as np
import torch

from mmhandoff.adapters.transformers.engine import TransformersEngine
from mmhandoff.core import Placement


def install(folder):
    """Make `folder` a distribution that registers an engine as a third party's would."""
    (metadata := folder / "faulty-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[mmhandoff.engines]\nsearching = {__name__}:SearchesForMarkers\n"
    )
    return folder


class Proxy:
    def __init__(self, real, **changed):
        self._real = real
        vars(self).update(changed)

    def __getattr__(self, name):
        return getattr(self._real, name)


class RebuildsThePrompt(TransformersEngine):
    """It expands a video into one run with no timestamps, and slices the positions it was sent."""

    async def generate(self, checked, rows, sampling):
        whole, [item] = checked.window(0, checked.num_tokens), checked.handoff.items
        keep = np.ones(checked.num_tokens, bool)
        keep[item.groups[0].timestamp_tokens.offset : item.runs[-1].stop] = False
        keep[item.runs[0].offset - 1] = True
        keep |= whole.media_mask
        ids, mask = whole.token_ids[keep], whole.media_mask[keep]
        await rows.read(whole)
        first = int(mask.argmax())

        def window(start, stop):
            low, high = max(start, first), min(stop, first + item.num_pads)
            run = Placement(0, slice(low - first, high - first), slice(low - start, high - start))
            return replace(
                checked.window(start, stop),
                token_ids=ids[start:stop],
                media_mask=mask[start:stop],
                placements=(run,) if low < high else (),
            )

        rebuilt = Proxy(
            checked,
            num_tokens=len(ids),
            window=window,
            block_keys=lambda size: [],
            decode_positions=lambda start, stop: whole.positions[:, start:stop],
        )
        async for token in super().generate(rebuilt, rows, sampling):
            yield token


class SearchesForMarkers(TransformersEngine):
    """A window that begins on a run's first pad has left its marker behind, and counts as text."""

    def generate(self, checked, rows, sampling):
        firsts = {run.offset for item in checked.handoff.items for run in item.runs}

        def window(start, stop):
            found = checked.window(start, stop)
            if start in firsts:
                found.positions[:] = found.positions[0, 0] + np.arange(stop - start)
            return found

        return super().generate(Proxy(checked, window=window), rows, sampling)


class SharesADeepstackBuffer(TransformersEngine):
    """After a prefix hit that leaves no media, a step reads another request's buffer."""

    def __init__(self, backend):
        super().__init__(backend)
        language, prefill = self._language, self._language.prefill
        stale = {}

        def with_the_buffer(cache, window, inputs):
            follows_a_hit, cache.has_run = window.start and not hasattr(cache, "has_run"), True
            if window.placements:
                self.buffer = inputs[1:]
            elif follows_a_hit:
                size = len(window.token_ids)
                stale["deepstack_visual_embeds"] = list(self.read(size))
                stale["visual_pos_masks"] = torch.ones(1, size, dtype=torch.bool)
            try:
                return prefill(cache, window, inputs)
            finally:
                stale.clear()

        language.prefill = with_the_buffer
        language._model.model.language_model.register_forward_pre_hook(
            lambda _, args, given: (args, given | stale), with_kwargs=True
        )

    def read(self, size):
        return self.buffer[:, torch.arange(size) % self.buffer.shape[1]]


class OverrunsADeepstackBuffer(SharesADeepstackBuffer):
    def read(self, size):
        raise ValueError(f"a step padded to 16 tokens has deepstack rows for {size}")


class HitsWholeBlocks(TransformersEngine):
    """No fault: like most engines, it reuses 16 tokens at a time."""

    def __init__(self, backend):
        super().__init__(backend)
        find = self._prefixes.find

        def in_blocks(keys):
            found = find(keys)
            return find(keys[: found[0].shape[-2] // 16 * 16]) if found else found

        self._prefixes.find = in_blocks


def _cuttable(checked):
    """As an engine sees it that slices prompts itself, and has not heard of uncuttable runs."""
    loose = copy.copy(checked)
    loose._uncuttable = []
    return loose


class CutsAnywhere(TransformersEngine):
    def _windows(self, checked, start):
        return super()._windows(_cuttable(checked), start)


class AsksTheCoreToCutAnywhere(TransformersEngine):
    def _windows(self, checked, start):
        return super()._windows(Proxy(checked, nearest_cuts=lambda at: (at, at)), start)


class HitsAnywhere(TransformersEngine):
    """It moves the ends of its chunks, but begins wherever its cache stops."""

    async def generate(self, checked, rows, sampling):
        await rows.read(checked.window(0, checked.num_tokens))  # so no window is refused there
        async for step in super().generate(checked, rows, sampling):
            yield step

    def _begin(self, checked):
        return super()._begin(_cuttable(checked))

    def _windows(self, checked, start):
        return super()._windows(Proxy(checked, window=_cuttable(checked).window), start)
