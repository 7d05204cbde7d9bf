"""The encoder back end: our decoding and prompt, and the engine's processor and vision tower."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from mmhandoff.adapters.interface import (
    Backend,
    Expansion,
    Media,
    Options,
    SampledVideo,
    TemplateInputs,
    Turn,
    expansions_in,
)
from mmhandoff.adapters.models import layout, options, video
from mmhandoff.adapters.models.arrays import also_on_device, to_torch
from mmhandoff.adapters.models.bus import copy_rows
from mmhandoff.adapters.models.pending import PendingRows
from mmhandoff.adapters.models.prompt import PromptWriter, Spliced
from mmhandoff.adapters.trtllm import outputs, target, timing
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.model import PromptFormat
from mmhandoff.core.positions import with_implied_positions
from mmhandoff.core.tensor import Array
from mmhandoff.media import decode_image


class TrtllmEncoder:
    """Each item is a request of its own, so that it is cached alone and a prompt may mix them.

    The service has one thread for the tower, so an image and a video never share a batch.
    """

    def __init__(self, backend: Backend) -> None:
        self._limits = backend.limits
        self._encoder = target.start("MultimodalEncoder", backend)
        self._checkpoint = target.checkpoint_of(self._encoder)
        try:
            target.require_own_process(self._encoder)
            self._processor = self._checkpoint.load_processor()
        except BaseException:
            self.close()
            raise
        max_tokens = min(backend.limits.max_prompt_tokens, self._checkpoint.context_tokens - 1)
        self._writer = _Writer(self._processor, self._checkpoint.identity.format, max_tokens)
        self.model = self._checkpoint.identity
        self.context_tokens = self._checkpoint.context_tokens

    def options_for(self, given: Options, modalities: Collection[str]) -> Mapping[str, Options]:
        return options.split(self._processor, given, modalities)

    def options_for_part(self, of_chat: Options, own: Options, modality: str) -> Options:
        return options.for_part(self._processor, of_chat, own, modality)

    def prepare(self, media: Media, given: Options) -> tuple[Expansion, Iterator[Array]]:
        timings = []
        if media.modality == "image" and not isinstance(media.content, SampledVideo):
            pixels = decode_image(media.content, self._limits)
            self._bound_resizing("image", pixels, given)
            content = Image.fromarray(pixels)
        else:
            content, given, times = self._video(media, given)
            timings.append(times)
        inputs = {
            "prompt": _framed(self._processor, media.modality),
            "multi_modal_data": {media.modality: [content]},
            "mm_processor_kwargs": dict(given),
        }
        processed = outputs.process(self._encoder, self._checkpoint, inputs, timings)
        token_ids = processed.inputs.prompt_token_ids
        has_own_markers = media.modality == "video" and self.model.format.timestamps_in_prompt
        own_ids = token_ids if has_own_markers else token_ids[1:-1]
        text = self._checkpoint.tokenizer.backend_tokenizer.decode(own_ids, False)
        expansion = replace(processed.expansions[0], text=text)
        grid, run = expansion.grid, partial(self._run, processed)
        num_rows = grid.t * grid.cells_per_step(self.model.format.spatial_merge_size)
        return expansion, PendingRows(run, num_rows, self.model, processed.pixels.nbytes)

    def lay_out(self, turns: Sequence[Turn]) -> Handoff:
        return self.lay_out_chat(turns, TemplateInputs())

    def lay_out_chat(self, turns: Sequence[Turn], inputs: TemplateInputs) -> Handoff:
        prompt = self._writer.write(turns, inputs)
        items = layout.items_of(self._checkpoint, prompt, expansions_in(turns))
        token_ids = tuple(prompt.token_ids.tolist())
        return with_implied_positions(Handoff(model=self.model, token_ids=token_ids, items=items))

    def close(self) -> None:
        self._encoder.shutdown()

    def _run(self, processed: outputs.Processed, into: Array) -> Array:
        encoded = outputs.run(self._encoder, processed)
        outputs.check_alone(self._checkpoint, processed.expansions[0], encoded, self._limits)
        copy_rows(to_torch(into), encoded.rows[0])
        return also_on_device(into, encoded.rows[0])

    def _video(self, media: Media, given: Options) -> tuple[Any, Options, timing.Timing]:
        """The engine's `VideoData`, the options for its processor, and the video's times."""
        from tensorrt_llm.inputs.multimodal_data import VideoData

        sampler = self._processor.video_processor
        clip = video.sample(media.content, given, sampler, self._checkpoint.family, self._limits)
        frames = video.fill_first_group(clip.frames, sampler.temporal_patch_size)
        given = options.after_sampling(options.for_frames(sampler, given, len(frames)))
        self._bound_resizing("video", frames, given)
        facts = video.metadata(clip)
        indices = facts.frames_indices
        metadata = {
            "fps": facts.fps,
            "frames_indices": indices + indices[-1:] * (len(frames) - len(indices)),
        }
        data = VideoData(frames=list(map(Image.fromarray, frames)), metadata=metadata)
        return data, given, timing.of_frames(self._checkpoint, clip.times, facts)

    def _bound_resizing(self, modality: str, pixels: Array, given: Options) -> None:
        """Applies the pixel limit to an estimate of the size after resizing.

        The engine's release of transformers cannot count patches without making them.
        """
        size = given.get("size") or dict(getattr(self._processor, f"{modality}_processor").size)
        area = math.prod(pixels.shape[:-1])
        if given.get("do_resize", True):
            # Qwen2.5's size bounds a frame, and Qwen3's the whole video.
            is_of_frame = modality == "video" and not self.model.format.timestamps_in_prompt
            scale = len(pixels) if is_of_frame else 1
            area = max(size["shortest_edge"] * scale, min(area, size["longest_edge"] * scale))
        self._limits.enforce(f"{modality}_pixels", area, "pixels after resizing")


class _Writer(PromptWriter):
    def __init__(self, processor: Any, prompt_format: PromptFormat, max_tokens: int) -> None:
        super().__init__(processor, prompt_format, max_tokens)
        slots = [processor.video_token, processor.image_token]
        if prompt_format.timestamps_in_prompt:  # such a video's text has the markers in it
            slots.insert(0, _framed(processor, "video"))
        self._slots = re.compile("|".join(map(re.escape, slots)))

    def _splice(self, text: str, items: Sequence[Expansion]) -> Spliced:
        """Puts each item's text in its slot. The engine's release of transformers cannot."""
        spliced, *between = self._slots.split(text)
        spans = []
        for item, after in zip(items, between, strict=True):
            spans.append((len(spliced), len(spliced) + len(item.text)))
            spliced += item.text + after
        return spliced, spans


def _framed(processor: Any, modality: str) -> str:
    pad = getattr(processor, f"{modality}_token")
    return f"<|vision_start|>{pad}<|vision_end|>"
