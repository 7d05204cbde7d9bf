"""The shared path: an item goes whole through the model's own processor and forward pass.

The item is put alone in a prompt. Its text is what the processor writes there, and its rows are
what the model then hands its language model at those pads.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from mmhandoff.adapters.interface import Expansion, Media, Options, SampledVideo
from mmhandoff.adapters.models import options, video
from mmhandoff.adapters.models.checkpoint import Checkpoint, first_line
from mmhandoff.adapters.models.pending import PendingRows
from mmhandoff.adapters.models.template import placeholder_part
from mmhandoff.adapters.transformers.device import one_core, watching
from mmhandoff.adapters.transformers.stand_ins import language_inputs
from mmhandoff.adapters.transformers.towers import write_rows
from mmhandoff.core.errors import InternalError, InvalidRequestError, LimitExceededError
from mmhandoff.core.handoff import Grid
from mmhandoff.core.limits import Limits
from mmhandoff.core.tensor import Array
from mmhandoff.media import audio_seconds, decode_audio, decode_image

_SPANS = "text_replacement_offsets"
_MAX_ASPECT = 200  # as in Qwen's processor
_LONG_SECONDS = 31  # just past the 30 s that most feature extractors keep
_TAIL_SECONDS = 0.1  # a feature extractor may leave out less than this as an unfinished frame


class WholeItem:
    def __init__(self, checkpoint: Checkpoint, processor: Any, model: Any, limits: Limits) -> None:
        self._checkpoint, self._processor, self._model = checkpoint, processor, model
        self._limits, self._identity = limits, checkpoint.identity

    def prepare(self, media: Media, given: Options) -> tuple[Expansion, PendingRows]:
        modality, times = media.modality, tuple[float, ...]()
        if modality == "video" or isinstance(media.content, SampledVideo):
            inputs, times = self._video(media.content, given)
        elif modality == "audio":
            inputs = self._audio(media.content)
        else:
            inputs = self._image(media.content, given)
        if _SPANS not in inputs:
            message = f"the model's processor does not tell what it writes for this {modality}"
            raise InvalidRequestError("model.unsupported", message)
        [[first, *others]] = inputs.pop(_SPANS)
        is_pad = inputs["input_ids"][0] == self._identity.format.pad_ids[modality]
        pads = is_pad.nonzero()[:, 0].numpy()
        if not (pads := pads[: len(pads) // (1 + len(others))]).size:
            message = f"the model's processor makes no tokens of this {modality}; is it too short?"
            raise InvalidRequestError("media.unprocessable", message)
        grid = self._grid(modality, inputs, pads)
        expansion = Expansion(
            modality=modality,
            text=first["replacement"],
            grid=grid,
            timestamps=self._group_times(times, grid.t) if times else (),
        )
        held_bytes = sum(each.nbytes for each in _tensors(inputs))
        run = partial(self._run, inputs, is_pad, len(pads))
        return expansion, PendingRows(run, len(pads), self._identity, held_bytes)

    def _image(self, data: bytes | bytearray, given: Options) -> Any:
        image, own = Image.fromarray(decode_image(data, self._limits)), dict(given)
        options.require_no_growth(self._processor, given, "image")
        self._bound_resizing("image", 1, image.size, given)
        count = 2 if own.pop(options.AMONG_OTHERS, False) else 1
        inputs = self._process("image", count, images=[[image] * count], **own)
        self._limits.enforce("image_pixels", _num_pixels(inputs) // count, "pixels after resizing")
        return inputs

    def _video(
        self, content: bytes | bytearray | SampledVideo, given: Options
    ) -> tuple[Any, tuple[float, ...]]:
        resizer = self._processor.video_processor
        clip = video.sample(content, given, resizer, self._checkpoint.family, self._limits)
        given = options.for_frames(resizer, given, len(clip.times))
        options.require_no_growth(self._processor, given, "video")
        frames, group = clip.frames, options.frames_per_group(resizer)
        self._bound_resizing("video", len(frames), frames.shape[1:3], given)

        def process(chosen: Array) -> Any:
            described = {"video_metadata": [video.metadata(clip)], **options.after_sampling(given)}
            return self._process(
                "video", 1, videos=[chosen], input_data_format="channels_last", **described
            )

        # Unless `size` bounds the area, estimate the video's pixels from its first group.
        if len(frames) > group and not options.area_bounds(resizer):
            pixels = _num_pixels(process(frames[:group])) * len(frames) // group
            self._limits.enforce("video_pixels", pixels, "pixels after resizing")
        try:
            inputs = process(frames)
        except InvalidRequestError:
            if len(frames) >= group:
                raise
            inputs = process(video.fill_first_group(frames, group))  # some take only whole groups
        self._limits.enforce("video_pixels", _num_pixels(inputs), "pixels after resizing")
        return inputs, clip.times

    def _bound_resizing(
        self, modality: str, count: int, sides: Sequence[int], own: Options
    ) -> None:
        """CLIP's processors enlarge the shorter side to their size before they crop the longer."""
        size = own.get("size") or options.size_of(getattr(self._processor, f"{modality}_processor"))
        if size.keys() != {"shortest_edge"}:
            return
        if (ratio := max(sides) / min(sides)) > _MAX_ASPECT:
            message = f"one side is {ratio:.0f} times the other, and the most is {_MAX_ASPECT}"
            raise InvalidRequestError("media.unprocessable", message)
        pixels = int(count * ratio * size["shortest_edge"] ** 2)
        self._limits.enforce(f"{modality}_pixels", pixels, "pixels after resizing")

    def _audio(self, data: bytes | bytearray) -> Any:
        """A feature extractor silently cuts long audio short, so check that it reads the end."""
        seconds = audio_seconds(data, self._limits) or 0
        if seconds <= _LONG_SECONDS or self._hears_long_audio:
            samples = decode_audio(data, self._rate, self._limits)
            inputs, seconds = self._process_audio(samples), len(samples) / self._rate
            if seconds < 1 or self._hears_end(samples, inputs):
                return inputs
        raise LimitExceededError(
            "limit.audio_seconds",
            f"the audio lasts {seconds:.1f} s, and the model's processor would drop its end; "
            "send it in shorter parts. Most models take 30 s",
        )

    @property
    def _rate(self) -> int:
        return int(self._processor._audio_processor.sampling_rate)

    @cached_property
    def _hears_long_audio(self) -> bool:
        """If not, a long file is refused before it is decoded."""
        silence = np.zeros(_LONG_SECONDS * self._rate, np.float32)
        return self._hears_end(silence, self._process_audio(silence))

    def _hears_end(self, samples: Array, inputs: Any) -> bool:
        """Whether noise in the last moment of `samples` changes the processor's `inputs`."""
        altered = samples.copy()
        tail = altered[-int(self._rate * _TAIL_SECONDS) :]
        tail += np.random.default_rng(0).uniform(-0.5, 0.5, len(tail))
        return not all(map(torch.equal, _tensors(inputs), _tensors(self._process_audio(altered))))

    def _process_audio(self, samples: Array) -> Any:
        return self._process("audio", 1, audio=[samples], sampling_rate=self._rate)

    def _process(self, modality: str, count: int, **given: Any) -> Any:
        turn = {"role": "user", "content": [placeholder_part(modality)] * count}
        text = self._processor.apply_chat_template([turn], tokenize=False)
        try:
            with one_core():
                return self._processor(
                    text=text, return_tensors="pt", **{f"return_{_SPANS}": True}, **given
                )
        except (ValueError, RuntimeError, ZeroDivisionError, IndexError, StopIteration) as error:
            message = f"the model's processor refuses this {modality}: {first_line(error)}"
            raise InvalidRequestError("media.unprocessable", message) from None

    def _grid(self, modality: str, inputs: Any, pads: Array) -> Grid:
        """A model without grids gets a made-up one, a step for each group, that is never sent."""
        num_runs = 1 + np.count_nonzero(np.diff(pads) != 1)
        if modality == "video" and num_runs > 1 and not self._checkpoint.family.frames:
            raise InvalidRequestError(
                "model.unsupported",
                f"the model's processor writes a video as {num_runs} runs, so its family must be "
                "registered with a FrameFormat",
            )
        if self._checkpoint.has_grids:
            return Grid(*inputs[f"{modality}_grid_thw"][0].tolist())
        steps = int(num_runs) if modality == "video" else 1
        return Grid(steps, 1, len(pads) // steps)

    def _group_times(self, times: tuple[float, ...], num_groups: int) -> tuple[float, ...]:
        """The time of each group's first frame."""
        starts = times[:: options.frames_per_group(self._processor.video_processor)]
        if len(starts) == num_groups:
            return starts
        return tuple(times[number * len(times) // num_groups] for number in range(num_groups))

    @torch.inference_mode()
    def _run(self, inputs: Any, is_pad: torch.Tensor, num_rows: int, into: Array) -> Array:
        model = self._model
        with watching(model.device):
            try:
                given = language_inputs(model, inputs.to(model.device, dtype=model.dtype))
            except (RuntimeError, IndexError) as error:
                if num_rows > 1:
                    raise
                # Given a single row, Mistral's model squeezes away the axis of rows.
                message = (
                    f"it is too small, since the model fails on one token: {first_line(error)}"
                )
                raise InvalidRequestError("media.unprocessable", message) from None
            embeddings, is_pad = given["inputs_embeds"][0], is_pad.to(model.device)
            if not embeddings[~is_pad].isnan().all():
                message = "the model also puts rows at tokens that are not pads"
                raise InternalError("rows.count_mismatch", message)
            levels = [embeddings[is_pad], *(given.get("deepstack_visual_embeds") or ())]
            return write_rows([level[:num_rows] for level in levels], [num_rows], [into])[0]


def _tensors(inputs: Any) -> list[torch.Tensor]:
    return [each for each in inputs.values() if torch.is_tensor(each)]


def _num_pixels(inputs: Any) -> int:
    return sum(each.numel() for each in _tensors(inputs) if each.is_floating_point()) // 3
