"""The encoder back end: the model's own processor, and its vision tower alone."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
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
from mmhandoff.adapters.models.arrays import to_numpy
from mmhandoff.adapters.models.prompt import PromptWriter
from mmhandoff.adapters.transformers.towers import TOWERS
from mmhandoff.adapters.transformers.weights import load_half, open_checkpoint
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.tensor import Array
from mmhandoff.media import decode_image


class TransformersEncoder:
    def __init__(self, backend: Backend) -> None:
        self._limits = backend.limits
        self._checkpoint = open_checkpoint(backend)
        self._family = self._checkpoint.family
        self._tower = TOWERS[self._family.tower]
        self._processor = self._checkpoint.load_processor()
        self._writer = PromptWriter(self._processor, self._family)
        self._model = load_half(backend, self._checkpoint, vision=True)  # last, since it is slow
        self.model = self._checkpoint.identity
        self.context_tokens = self._checkpoint.context_tokens

    def options_for(self, given: Options, modalities: Collection[str]) -> Mapping[str, Options]:
        return options.split(self._processor, given, modalities)

    def prepare(self, media: Media, given: Options) -> tuple[Expansion, Iterator[Array]]:
        # One item a call, since some processors drop an image that comes with a video.
        if media.modality == "image" and not isinstance(media.content, SampledVideo):
            pixels = decode_image(media.content, self._limits)
            inputs = self._process("image", pixels, given, images=[Image.fromarray(pixels)])
            timing: dict[str, Any] = {}
        else:
            inputs, timing = self._process_video(media, given)
        grid = self._tower.grid(self._checkpoint.config, inputs)
        text = inputs["text_replacement_offsets"][0][0]["replacement"]
        expansion = Expansion(modality=media.modality, text=text, grid=grid, **timing)
        return expansion, map(to_numpy, self._tower.run(self._model, inputs, grid))

    def lay_out(self, turns: Sequence[Turn]) -> Handoff:
        return self.lay_out_chat(turns, TemplateInputs())

    def lay_out_chat(self, turns: Sequence[Turn], inputs: TemplateInputs) -> Handoff:
        prompt = self._writer.write(turns, inputs)
        return layout.describe(self._checkpoint, self._model, prompt, expansions_in(turns))

    def _process_video(self, media: Media, given: Options) -> tuple[Any, dict[str, Any]]:
        sampler = self._processor.video_processor
        clip = video.sample(media.content, given, sampler, self._family, self._limits)
        group_frames = getattr(sampler, "temporal_patch_size", 1)
        frames = video.fill_first_group(clip.frames, group_frames)
        inputs = self._process(
            "video",
            frames,
            options.after_sampling(given),
            videos=[frames],
            video_metadata=[video.metadata(clip)],
            input_data_format="channels_last",
        )
        timing: dict[str, Any] = {"timestamps": video.group_times(clip.times, group_frames)}
        if (steps := inputs.get("second_per_grid_ts")) is not None:
            rate = self._checkpoint.config.vision_config.tokens_per_second
            timing |= video.time_axis(clip.times[::group_frames], float(steps[0]), rate)
        return inputs, timing

    def _process(self, modality: str, pixels: Array, given: Options, **media: Any) -> Any:
        try:
            resized = self._tower.resized_pixels(self._processor, pixels.shape[:-1], given)
            self._limits.enforce(f"{modality}_pixels", resized, "pixels after resizing")
            return self._processor(
                text=getattr(self._processor, f"{modality}_token"),
                return_tensors="pt",
                return_text_replacement_offsets=True,
                **media,
                **given,
            )
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            height, width = pixels.shape[-3:-1]
            message = f"the model's processor refuses this {width}x{height} {modality}: {error}"
            raise InvalidRequestError("media.unprocessable", message) from None
