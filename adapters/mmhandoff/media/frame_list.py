"""A video that comes as an image file for each frame."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from mmhandoff.core.errors import InvalidRequestError, MMHandoffError
from mmhandoff.core.limits import Limits
from mmhandoff.media.image import decode_image, image_size

Files = Sequence[bytes | bytearray]


def frame_size(files: Files, limits: Limits) -> Generator[None, None, tuple[int, int]]:
    """The height and width that every header gives. It pauses after each file."""
    with _naming(0):
        first = image_size(files[0], limits)
    for number in range(1, len(files)):
        yield None
        with _naming(number):
            _require_size(image_size(files[number], limits), first)
    return first


def frames(
    files: Files, limits: Limits, start: int = 0, stop: int | None = None
) -> Iterator[NDArray[np.uint8]]:
    first: Sequence[int] = ()
    for number, file in enumerate(files[start:stop], start):
        with _naming(number):
            frame = decode_image(file, limits)
            _require_size(frame.shape, first := first or frame.shape)
        yield frame


def decode_all(files: Files, limits: Limits) -> NDArray[np.uint8]:
    with _naming(0):
        height, width = image_size(files[0], limits)
    what = f"pixels in {len(files)} frames of {width}x{height}"
    limits.enforce("video_pixels", len(files) * height * width, what)
    return np.stack(list(frames(files, limits)))


def _require_size(found: Sequence[int], first: Sequence[int]) -> None:
    if found != first:
        message = f"it is {found[1]}x{found[0]}, but the first frame is {first[1]}x{first[0]}"
        raise InvalidRequestError("frames.invalid", message)


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except MMHandoffError as error:
        raise type(error)(error.rule, f"frame {number}: {error.message}") from None
