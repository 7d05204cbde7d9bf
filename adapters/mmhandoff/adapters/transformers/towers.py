"""The two designs of vision tower: how each one's processor output is sized, and how it is run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch

from mmhandoff.adapters.interface import Options
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.handoff import Grid

Inputs = Mapping[str, Any]  # what the processor returns for one item

# Patches per call of the tower. Fewer bring the first rows sooner; a GPU needs more to be busy.
_CPU_PATCHES, _GPU_PATCHES = 1024, 8192


class Tower(Protocol):
    def resized_pixels(self, processor: Any, shape: tuple[int, ...], options: Options) -> int:
        """The pixels that processing will make of `[frames?, height, width]`, found cheaply."""

    def grid(self, config: Any, inputs: Inputs) -> Grid: ...

    def run(self, model: Any, inputs: Inputs, grid: Grid) -> Iterator[torch.Tensor]:
        """`[rows, width]`, a whole number of grid steps at a time."""


class PatchTower:
    """Qwen's: any resolution, flat patches, and attention within one frame group only."""

    def resized_pixels(self, processor: Any, shape: tuple[int, ...], options: Options) -> int:
        if len(shape) == 2:
            images = processor.image_processor
            return int(images.get_number_of_image_patches(*shape, options) * images.patch_size**2)
        videos = processor.video_processor
        patches = videos.get_num_of_video_patches(*shape, options)
        return int(patches * videos.temporal_patch_size * videos.patch_size**2)

    def grid(self, config: Any, inputs: Inputs) -> Grid:
        return Grid(*inputs.get("video_grid_thw", inputs.get("image_grid_thw"))[0].tolist())

    def run(self, model: Any, inputs: Inputs, grid: Grid) -> Iterator[torch.Tensor]:
        visual, step_patches = model.model.visual, grid.h * grid.w
        patches = inputs.get("pixel_values_videos", inputs.get("pixel_values"))
        most = _CPU_PATCHES if visual.device.type == "cpu" else _GPU_PATCHES
        for block in patches.split(step_patches * max(1, most // step_patches)):
            shape = [[len(block) // step_patches, grid.h, grid.w]]
            output = visual(
                block.to(visual.device, visual.dtype),
                grid_thw=torch.tensor(shape, device=visual.device),
            )
            yield torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


class TileTower:
    """SmolVLM's: square tiles of one size, each encoded alone. A video frame is one tile."""

    def resized_pixels(self, processor: Any, shape: tuple[int, ...], options: Options) -> int:
        frames, resizer = (shape[0], "video") if len(shape) == 3 else (1, "image")
        size = options.get("size") or dict(getattr(processor, f"{resizer}_processor").size)
        side = max(size.values())
        return int(frames * side * side * min(shape[-2:]) / max(shape[-2:]))

    def grid(self, config: Any, inputs: Inputs) -> Grid:
        _, tiles, _, height, width = inputs["pixel_values"].shape
        vision = config.vision_config
        if height != vision.image_size or width != vision.image_size:
            raise InvalidRequestError(
                "options.invalid",
                f"the options give tiles of {width}x{height}, but the model takes only "
                f"{vision.image_size}x{vision.image_size}",
            )
        return Grid(tiles, height // vision.patch_size, width // vision.patch_size)

    def run(self, model: Any, inputs: Inputs, grid: Grid) -> Iterator[torch.Tensor]:
        for tile in inputs["pixel_values"].split(1, dim=1):
            yield model.model.get_image_features(tile.to(model.device)).pooler_output[0]


TOWERS: dict[str, Tower] = {"patches": PatchTower(), "tiles": TileTower()}
