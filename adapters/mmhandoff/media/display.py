"""Shows a decoded frame as a player would: square pixels, upright, and on white."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from av.sidedata.sidedata import Type
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.media.colour import on_white

# Encoders round each side to a whole block, so a rescaled stream keeps its shape only roughly.
_SHAPE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Display:
    """The steps from a stored frame to a shown one, in the order of the fields."""

    stored: tuple[int, int]  # width and height of the first frame
    stretched: tuple[int, int]  # the same with square pixels
    transpose: bool
    mirror_x: bool
    mirror_y: bool

    @classmethod
    def of(cls, first: VideoFrame, pixel_aspect: Fraction | None) -> Display:
        # The matrix maps (x, y) to (ax + cy, bx + dy). An angle alone would lose a mirroring.
        matrix = first.side_data.get(Type.DISPLAYMATRIX)
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        straight, crossed = abs(a) + abs(d), abs(b) + abs(c)
        if min(straight, crossed) * 100 > max(straight, crossed):
            raise InvalidRequestError(
                "media.unsupported",
                f"the video is rotated by {first.rotation} degrees, not by a multiple of 90",
            )
        transpose = crossed > straight
        return cls(
            stored=(first.width, first.height),
            stretched=(max(1, round(first.width * (pixel_aspect or 1))), first.height),
            transpose=transpose,
            mirror_x=(c if transpose else a) < 0,
            mirror_y=(b if transpose else d) < 0,
        )

    @property
    def size(self) -> tuple[int, int]:
        """Width and height as shown."""
        return self.stretched[::-1] if self.transpose else self.stretched

    def show(
        self, frame: VideoFrame, pixel_aspect: Fraction | None, scaler: VideoReformatter
    ) -> NDArray[np.uint8]:
        """Return [H, W, 3] at `size`, contiguous.

        `pixel_aspect` is the frame's own. It matters only if its shape is not the first frame's.
        """
        size = self._fitted(frame, pixel_aspect)
        pixels = scaler.reformat(frame, *size, format="rgb24", threads=1).to_ndarray()
        if has_alpha(frame):
            # The colours stay those of the RGB conversion, which rounds unlike the RGBA one.
            alpha = frame.reformat(*size, format="rgba", threads=1).to_ndarray()[..., 3]
            pixels = np.asarray(on_white(Image.fromarray(np.dstack([pixels, alpha]))))
        if size != self.stretched:
            across, down = self.stretched[0] - size[0], self.stretched[1] - size[1]
            bars = (down // 2, down - down // 2), (across // 2, across - across // 2), (0, 0)
            pixels = np.pad(pixels.astype(np.uint8, copy=False), bars)
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        pixels = pixels[:: -1 if self.mirror_y else 1, :: -1 if self.mirror_x else 1]
        return np.ascontiguousarray(pixels, np.uint8)

    def _fitted(self, frame: VideoFrame, pixel_aspect: Fraction | None) -> tuple[int, int]:
        """The largest size within `stretched` that keeps the frame's shape."""
        shape = Fraction(frame.width, frame.height)
        shown = shape * (pixel_aspect or 1)
        if _is_like(shape, *self.stored) or _is_like(shown, *self.stretched):
            return self.stretched
        width, height = self.stretched
        return max(1, min(width, round(height * shown))), max(1, min(height, round(width / shown)))


def _is_like(shape: Fraction, width: int, height: int) -> bool:
    return abs(shape * height / width - 1) <= _SHAPE_TOLERANCE


def has_alpha(frame: VideoFrame) -> bool:
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
