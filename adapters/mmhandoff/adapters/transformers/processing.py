"""The steps of each design's processor, taken one at a time so that no item is held whole.

Sizes come from the processor's own `resize`, which does no work on an empty batch.
Pixels are `[3, height, width]`, and uint8 until they are normalised.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from PIL.Image import Resampling
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.handoff import Grid

Size = tuple[int, int]  # height, width

_NORMALISING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_TILE_SIDE_CAP = 4096  # SmolVLM's processors never resize to more


class Processing(ABC):
    """`resizer` is the image or video processor, and `settings` are all of its arguments."""

    patch_size: int
    frames_per_step: int  # of the grid. An image is repeated to fill one

    def __init__(self, resizer: Any, settings: Mapping[str, Any], vision_config: Any) -> None:
        self._resizer, self._settings, self._vision = resizer, settings, vision_config
        self.patch_size = vision_config.patch_size
        self.frames_per_step = settings.get("temporal_patch_size", 1)

    @abstractmethod
    def image_grid(self, size: Size) -> tuple[Grid, dict[str, Any]]:
        """The grid, and the inputs from which the processor writes the image's text."""

    @abstractmethod
    def video_grid(self, num_frames: int, size: Size) -> Grid: ...

    @abstractmethod
    def resize_image(self, image: torch.Tensor, grid: Grid) -> Sequence[torch.Tensor]:
        """One picture for each step of the grid: the image itself, or its tiles."""

    @abstractmethod
    def resize_frame(self, frame: torch.Tensor, grid: Grid) -> torch.Tensor: ...

    @abstractmethod
    def for_tower(self, resized: torch.Tensor) -> torch.Tensor:
        """The tower's input, from `[frames or tiles, 3, height, width]` for whole steps."""

    def resized(self, grid: Grid) -> Size:
        return grid.h * self.patch_size, grid.w * self.patch_size

    def counted_pixels(self, size: Size, grid: Grid) -> int:
        """What one image or frame counts for against the pixel limits."""
        return prod(self.resized(grid))

    def largest(self, grid: Grid) -> Size:
        """A bound on the sides of what resizing makes on its way to `grid`."""
        return self.resized(grid)

    def _normalised(self, pixels: torch.Tensor) -> Any:
        return self._resizer.rescale_and_normalize(pixels, *map(self._settings.get, _NORMALISING))

    def _in_fastest_order(self, pixels: torch.Tensor) -> torch.Tensor:
        """Interleaved colours resize faster, to the same pixels for every filter but "nearest"."""
        return pixels.contiguous() if self._settings["resample"] == Resampling.NEAREST else pixels


class _Patches(Processing):
    """Qwen's: any resolution, as flat patches. A video's size depends on its length."""

    def image_grid(self, size: Size) -> tuple[Grid, dict[str, Any]]:
        grid = self._grid(1, _no_pixels(3, *size))
        return grid, {"image_grid_thw": torch.tensor([[grid.t, grid.h, grid.w]])}

    def video_grid(self, num_frames: int, size: Size) -> Grid:
        return self._grid(
            -(-num_frames // self.frames_per_step),
            _no_pixels(max(num_frames, self.frames_per_step), 3, *size),
            temporal_factor=self.frames_per_step,
            cap_pixels_per_frame=self._settings["cap_pixels_per_frame"],
            max_video_tokens=self._settings["max_video_tokens"],
        )

    def resize_image(self, image: torch.Tensor, grid: Grid) -> Sequence[torch.Tensor]:
        return [self.resize_frame(image, grid)]

    def resize_frame(self, frame: torch.Tensor, grid: Grid) -> torch.Tensor:
        height, width = self.resized(grid)
        size, resample = SizeDict(height=height, width=width), self._settings["resample"]
        resized: torch.Tensor = TorchvisionBackend.resize(
            self._resizer, self._in_fastest_order(frame), size, resample
        )
        return resized

    def for_tower(self, resized: torch.Tensor) -> torch.Tensor:
        is_video = "pixel_values_videos" in self._resizer.model_input_names
        patches: torch.Tensor = self._resizer.patchify(
            self._normalised(resized[None] if is_video else resized),
            patch_size=self.patch_size,
            merge_size=self._settings["merge_size"],
            temporal_patch_size=self.frames_per_step,
        )[0]
        return patches[0]

    def _grid(self, steps: int, pixels: torch.Tensor, **of_video: Any) -> Grid:
        settings = self._settings
        factor = self.patch_size * settings["merge_size"]
        if settings["do_resize"]:
            size, resample = settings["size"], settings["resample"]
            pixels = self._resizer.resize(pixels, size, resample, factor=factor, **of_video)
        height, width = pixels.shape[-2:]
        if height % factor or width % factor:
            raise ValueError(f"without do_resize, its sides must be multiples of {factor}")
        return Grid(steps, height // self.patch_size, width // self.patch_size)


class _Tiles(Processing):
    """SmolVLM's: squares of one size. A frame is one, and an image is several and an overview."""

    def image_grid(self, size: Size) -> tuple[Grid, dict[str, Any]]:
        side, rows, columns = self._settings["max_image_size"]["longest_edge"], 0, 0
        if self._settings["do_image_splitting"]:
            pixels = self._resize(_no_pixels(3, *size))
            height, width = self._resizer.resize_for_vision_encoder(pixels, side).shape[-2:]
            if max(height, width) > side:
                rows, columns = height // side, width // side
        return self._grid(rows * columns + 1, side, side), {"rows": [[rows]], "cols": [[columns]]}

    def video_grid(self, num_frames: int, size: Size) -> Grid:
        return self._grid(num_frames, *self._resize(_no_pixels(3, *size)).shape[-2:])

    def resize_image(self, image: torch.Tensor, grid: Grid) -> Sequence[torch.Tensor]:
        later = dict.fromkeys(("do_rescale", "do_normalize", "do_pad", "return_tensors"))
        made = self._resizer._preprocess(
            [[self._in_fastest_order(image)]], **{**self._settings, **later}
        )
        tiles: list[torch.Tensor] = made["pixel_values"][0]
        return tiles

    def resize_frame(self, frame: torch.Tensor, grid: Grid) -> torch.Tensor:
        return self._resize(self._in_fastest_order(frame))

    def for_tower(self, resized: torch.Tensor) -> torch.Tensor:
        tiles: torch.Tensor = self._normalised(resized)
        return tiles

    def counted_pixels(self, size: Size, grid: Grid) -> int:
        """The pixels after the first resize, which keeps the shape and follows `size`."""
        return self._first_side**2 * min(size) // max(size)

    def largest(self, grid: Grid) -> Size:
        side = max(self._first_side, *self.resized(grid))
        return side, side

    @property
    def _first_side(self) -> int:
        return min(self._settings["size"].longest_edge or 0, _TILE_SIDE_CAP)

    def _resize(self, pixels: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        if settings["do_resize"]:
            pixels = self._resizer.resize(pixels, settings["size"], resample=settings["resample"])
        return pixels

    def _grid(self, tiles: int, height: int, width: int) -> Grid:
        side = self._vision.image_size
        if height != side or width != side:
            raise InvalidRequestError(
                "options.invalid",
                f"the options give tiles of {width}x{height}, but the model takes only "
                f"{side}x{side}",
            )
        return Grid(tiles, side // self.patch_size, side // self.patch_size)


PROCESSING: dict[str, type[Processing]] = {"patches": _Patches, "tiles": _Tiles}


def _no_pixels(*shape: int) -> torch.Tensor:
    return torch.empty(0, *shape, dtype=torch.uint8)
