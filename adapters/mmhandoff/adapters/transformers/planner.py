"""Plans an item from its size, and then makes its pieces as its pixels arrive."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
import torch

from mmhandoff.adapters.interface import (
    Expansion,
    FrameList,
    Media,
    Options,
    Piece,
    Plan,
    Planning,
    SampledVideo,
)
from mmhandoff.adapters.models import options, video
from mmhandoff.adapters.models.checkpoint import Checkpoint
from mmhandoff.adapters.transformers.device import one_core
from mmhandoff.adapters.transformers.processing import PROCESSING, Processing, Size
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.handoff import Grid
from mmhandoff.core.limits import Limits
from mmhandoff.core.tensor import Array
from mmhandoff.media import MispredictedError, decode_image, frame_list, image_size

_VideoPlanning = Generator[int | None, None, video.PlannedVideo]  # it pauses as `Planning` does
_Pieces = Generator[Piece | None, None, None]

# Memory estimates, in bytes for each pixel.
_DECODING = 24  # an image: the reader's buffers, and a copy each to flatten, turn and export it
_RESIZING = 4  # each of the input, the first pass and the output, since torch pads RGB to four
_UINT8, _FLOAT32 = 3, 12


class Planner:
    def __init__(
        self, checkpoint: Checkpoint, processor: Any, limits: Limits, piece_patches: int
    ) -> None:
        self._checkpoint, self._processor = checkpoint, processor
        self._limits, self._piece_patches = limits, piece_patches
        self._has_seconds = "second_per_grid_ts" in processor.model_input_names
        self._cached_processing = lru_cache(64)(self._new_processing)

    def plan(self, media: Media | FrameList, given: Options, exact: bool) -> Planning:
        if isinstance(media, FrameList):
            return self._plan_video(self._plan_frames(media, given, exact), given)
        if media.modality == "image" and not isinstance(media.content, SampledVideo):
            return self._plan_image(media.content, given, exact)
        sampler, family = self._processor.video_processor, self._checkpoint.family
        clip = video.plan(media.content, given, sampler, family, self._limits, exact)
        return self._plan_video(clip, given)

    def _plan_image(self, data: bytes | bytearray, given: Options, exact: bool) -> Planning:
        size = image_size(data, self._limits)
        if exact:
            yield prod(size) * _DECODING
            size = decode_image(data, self._limits).shape[:2]
        with _in_processor("image", size):
            processing = self._cached_processing("image", json.dumps(given, sort_keys=True))
            grid, facts = processing.image_grid(size)
            pixels = processing.counted_pixels(size, grid)
            self._limits.enforce("image_pixels", pixels, "pixels after resizing")
            text = self._processor.replace_image_token(facts, image_idx=0)
        tiling = 4 * grid.t * prod(processing.resized(grid)) * _UINT8  # tiling makes four copies
        return self._plan(
            Expansion(modality="image", text=text, grid=grid),
            self._image_pieces(data, size, processing, grid),
            processing,
            size,
            source_bytes=prod(size) * _DECODING + tiling,
        )

    def _plan_frames(self, listed: FrameList, given: Options, exact: bool) -> _VideoPlanning:
        size = yield from frame_list.frame_size(listed.files, self._limits)
        if exact:
            yield prod(size) * _DECODING
            size = decode_image(listed.files[0], self._limits).shape[:2]
        frames = partial(frame_list.frames, listed.files, self._limits)
        clip = video.PlannedVideo(
            frames=lambda start, stop: video.with_pauses(frames(start, stop)),
            size=size,
            decoder_bytes=prod(size) * _DECODING,
            **listed.timing,
        )
        video.check_sampled(clip, given, self._checkpoint.family)
        return clip

    def _plan_video(self, planning: _VideoPlanning, given: Options) -> Planning:
        clip = yield from planning
        given = options.for_frames(self._processor.video_processor, given, len(clip.times))
        with _in_processor("video", clip.size):
            own = json.dumps(options.after_sampling(given), sort_keys=True)
            processing = self._cached_processing("video", own)
            grid = processing.video_grid(len(clip.times), clip.size)
            group = processing.frames_per_step
            pixels = grid.t * group * processing.counted_pixels(clip.size, grid)
            self._limits.enforce("video_pixels", pixels, "pixels after resizing")
            metadata = video.metadata(clip)
            tower = self._checkpoint.config.vision_config
            rate = tower.tokens_per_second if self._has_seconds else None
            timing = video.timing(clip.times, group, metadata, rate)
            shape = torch.tensor([[grid.t, grid.h, grid.w]])
            text = self._processor.replace_video_token(
                {"video_grid_thw": shape, "video_metadata": [metadata]}, video_idx=0
            )
        pieces_of = partial(self._video_pieces, clip, processing, grid)
        plan = self._plan(
            Expansion(modality="video", text=text, grid=grid, **timing),
            pieces_of(range(grid.t)),
            processing,
            clip.size,
            source_bytes=clip.decoder_bytes,
        )
        return replace(plan, pieces_of=pieces_of, steps_per_piece=self._steps_per_piece(grid))

    def _plan(
        self,
        expansion: Expansion,
        pieces: _Pieces,
        processing: Processing,
        size: Size,
        source_bytes: int,
    ) -> Plan:
        grid = expansion.grid
        per_piece = self._steps_per_piece(grid)
        piece_pixels = per_piece * processing.frames_per_step * prod(processing.resized(grid))
        height, width = processing.largest(grid)
        resizing = (prod(size) + max(size[0], height) * width + 2 * height * width) * _RESIZING
        return Plan(
            expansion=expansion,
            pieces=pieces,
            num_pieces=-(-grid.t // per_piece),
            piece_bytes=piece_pixels * _FLOAT32,
            # While a piece is made it exists three times: as bytes, normalised, and as patches.
            decoder_bytes=source_bytes + resizing + piece_pixels * (_UINT8 + 2 * _FLOAT32),
        )

    def _steps_per_piece(self, grid: Grid) -> int:
        return min(grid.t, max(1, self._piece_patches // (grid.h * grid.w)))

    def _image_pieces(
        self, data: bytes | bytearray, size: Size, processing: Processing, grid: Grid
    ) -> _Pieces:
        image = _as_planned(decode_image(data, self._limits), size)
        with _in_processor("image", size):
            tiles = list(processing.resize_image(image, grid))
        del image
        if len(tiles) != grid.t:
            raise MispredictedError(f"the image has {len(tiles)} tiles, not {grid.t}")
        count = self._steps_per_piece(grid)
        while tiles:
            yield _take_piece("image", size, processing, tiles, count, replace(grid, t=count))
            count = min(count, len(tiles))

    def _video_pieces(
        self, clip: video.PlannedVideo, processing: Processing, grid: Grid, stretch: range
    ) -> _Pieces:
        per_piece, group = self._steps_per_piece(grid), processing.frames_per_step
        resized: list[torch.Tensor] = []
        start, stop = stretch.start * group, min(stretch.stop * group, len(clip.times))
        due = stop - start
        with closing(clip.frames(start, stop)) as frames:
            for frame in frames:
                if frame is None:
                    yield None
                    continue
                with _in_processor("video", clip.size):
                    small = processing.resize_frame(_as_planned(frame, clip.size), grid)
                    # A copy, since a frame that is already the right size is the decoder's own.
                    resized.append(small.clone(memory_format=torch.contiguous_format))
                del frame, small
                due -= 1
                # The last piece waits for the decoder's last checks.
                if due > 0 and len(resized) == per_piece * group:
                    whole = replace(grid, t=per_piece)
                    yield _take_piece("video", clip.size, processing, resized, len(resized), whole)
        if due:
            raise MispredictedError(f"{stop - start - due} frames came, not {stop - start}")
        resized += resized[-1:] * (-len(resized) % group)
        rest = replace(grid, t=len(resized) // group)
        yield _take_piece("video", clip.size, processing, resized, len(resized), rest)

    def _new_processing(self, modality: str, given: str) -> Processing:
        """The arguments that a call of the whole processor would end up with, found once."""
        processor, checkpoint = self._processor, self._checkpoint
        merged = processor._merge_kwargs(
            tokenizer_init_kwargs=processor.tokenizer.init_kwargs, **json.loads(given)
        )
        resizer = getattr(processor, f"{modality}_processor")
        settings = resizer._merge_and_standardize_kwargs(**merged[f"{modality}s_kwargs"])
        resizer._validate_preprocess_kwargs(**settings)
        design = PROCESSING[str(checkpoint.family.tower)]
        return design(resizer, settings, checkpoint.config.vision_config)


def _take_piece(
    modality: str,
    size: Size,
    processing: Processing,
    resized: list[torch.Tensor],
    count: int,
    grid: Grid,
) -> Piece:
    """Removes the first `count` of `resized`, so that the caller keeps nothing of the piece."""
    with _in_processor(modality, size):
        pixels = torch.stack(resized[:count])
        del resized[:count]
        if pixels.shape[-2:] != processing.resized(grid):
            raise MispredictedError(f"resizing gave {list(pixels.shape)} for the grid {grid}")
        return Piece(grid, processing.for_tower(pixels))


def _as_planned(pixels: Array, size: Size) -> torch.Tensor:
    if pixels.shape[:2] != size:
        raise MispredictedError(f"the pixels have shape {pixels.shape}, but {size} was planned")
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"])).permute(2, 0, 1)


@contextmanager
def _in_processor(modality: str, size: Size) -> Iterator[None]:
    try:
        with one_core():
            yield
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        message = f"the model's processor refuses this {size[1]}x{size[0]} {modality}: {error}"
        raise InvalidRequestError("media.unprocessable", message) from None
