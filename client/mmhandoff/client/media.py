"""A media part's content: sampled frames, a PIL image, a data URL, a file, or a web address."""

from __future__ import annotations

import base64
import io
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import numpy as np
from numpy.typing import ArrayLike

from mmhandoff.client.local_file import LEAST_BYTES, LocalFile
from mmhandoff.core.errors import InvalidRequestError, NotAllowedError
from mmhandoff.core.tensor import bytes_of
from mmhandoff.v1 import chat_pb2

_SCHEME = re.compile(r"(data|file):|([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# A video file may have this label by mistake, so the content must be a JPEG or a list as well.
_JPEG_FRAMES = re.compile(r"\s*(?i:data:video/jpeg;base64),(?=/9j/|[^,]*,)")
_ORIENTATION = 0x0112  # an EXIF tag
_LOADING = threading.Lock()  # requests may share a PIL image that still reads from its file
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


@dataclass(frozen=True, eq=False)
class Frames:
    """A video that you have decoded and sampled. Send it as `{"type": "video", "video": frames}`.

    Give `times`, or `indices` and `fps`. Some models also need the source's length: `duration`,
    or `total_frames` and `fps`. Nothing is assumed; what a model needs and lacks is refused.

    Attributes:
        pixels: `[count, height, width, 3]`, uint8 RGB.
        indices: Each frame's index in the source video.
        fps: The frame rate of the source, not of the sampling.
        times: Each frame's time, in seconds from the source's first frame.
        total_frames: The number of frames in the source.
        duration: The length of the source, in seconds.
    """

    pixels: ArrayLike
    _: KW_ONLY
    indices: Sequence[int] | None = None
    fps: float | None = None
    times: Sequence[float] | None = None
    total_frames: int | None = None
    duration: float | None = None


def describe_frames(frames: Frames, field: str) -> tuple[chat_pb2.SampledFrames, memoryview]:
    try:
        pixels = np.ascontiguousarray(frames.pixels)
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
            raise ValueError(
                f"pixels are {pixels.dtype} {list(pixels.shape)} but must be "
                "uint8 [count, height, width, 3]"
            )
        count, height, width, _ = pixels.shape
        message = chat_pb2.SampledFrames(
            count=count,
            height=height,
            width=width,
            indices=None if frames.indices is None else np.asarray(frames.indices).tolist(),
            fps=frames.fps,
            times=None if frames.times is None else np.asarray(frames.times).tolist(),
            total_frames=frames.total_frames,
            duration=frames.duration,
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError("frames.invalid", f"{field}: {error}", field) from None
    return message, bytes_of(pixels)


def jpeg_frame_urls(url: str) -> list[str] | None:
    """A data URL for each frame of vLLM's `data:video/jpeg;base64,A,B,C`. None for other URLs."""
    if not (header := _JPEG_FRAMES.match(url)):
        return None
    return [f"data:;base64,{each}" for each in url[header.end() :].split(",")]


def is_pil_image(source: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # the SDK does not depend on it
    return pillow is not None and isinstance(source, pillow.Image)


def pil_image_bytes(image: Any, field: str) -> bytes:
    """A PIL image as a lossless file. Its EXIF orientation is kept, as in the original file."""
    file = io.BytesIO()
    try:
        with _LOADING:
            image.load()  # first, since some readers then turn the picture, and clear the tag
        exif = image.getexif()
        upright = type(exif)()
        upright[_ORIENTATION] = exif.get(_ORIENTATION, 1)
        kind = "PNG" if image.mode in _PNG_MODES else "TIFF"
        # A copy, since saving writes to the image's attributes, and threads may share it.
        copy = image.copy()
        if image.format is None and image.mode in ("RGB", "L"):
            copy.info.pop("transparency", None)  # `convert` leaves one that may hide opaque pixels
        copy.save(file, kind, exif=upright, compress_level=1, compression="raw")
    except (OSError, ValueError, TypeError, SyntaxError, AssertionError) as error:
        message = f"{field}: cannot read this PIL image: {str(error) or 'its file is closed'}"
        raise InvalidRequestError("media.unreadable", message, field) from None
    return file.getvalue()


def resolve(
    url: str, field: str, local_files: bool = True, *, lazily: bool = False
) -> bytes | LocalFile | str:
    """What to upload, or the URL itself if it is for the encoder to fetch.

    With `lazily`, a large file stays on disk, as a `LocalFile`.
    """
    match = _SCHEME.match(url.lstrip())
    scheme = (match[1] or match[2]).lower() if match else "file"
    if scheme == "file" and not local_files:
        message = f"{field} names a local file; send a data URL or an http(s) URL"
        raise NotAllowedError("media.local_file", message, field)
    if match is None:
        return _read(url, field, lazily)
    url = url.strip()
    if scheme == "data":
        return _decode(url, field)
    if scheme in ("http", "https"):
        return url
    if scheme == "file":
        return _read(_path_of(url, field), field, lazily)
    raise _bad_url(field, f"the scheme {scheme!r} is not data, file, http or https")


def _path_of(url: str, field: str) -> str:
    # People paste paths after "file://" unescaped, so "#" and "?" are part of the name.
    try:
        parts = urlsplit(url.replace("#", "%23").replace("?", "%3F"))
    except ValueError as error:
        raise _bad_url(field, str(error)) from None
    if parts.netloc not in ("", "localhost"):
        raise _bad_url(field, f"a file URL names the host {parts.netloc!r}; write file:///path")
    return url2pathname(parts.path)


def _read(name: str, field: str, lazily: bool) -> bytes | LocalFile:
    try:
        path = Path(name).expanduser() if name.startswith("~/") else Path(name)
        if path.is_char_device():  # may never end
            raise ValueError("it is a device, not a file")
        is_large = path.is_file() and path.stat().st_size >= LEAST_BYTES
        return LocalFile(path) if lazily and is_large else path.read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"{field}: cannot read {name[:200]!r}: {reason}"
        raise InvalidRequestError("media.unreadable", message, field) from None


def _decode(url: str, field: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise _bad_url(field, "a data URL needs a comma before its content")
    if is_base64 := header.rstrip().lower().endswith(";base64"):
        with suppress(ValueError):  # tidying a large video would take longer than decoding it
            return base64.b64decode(payload, validate=True)
    try:
        data = unquote_to_bytes(payload)
        if not is_base64:
            return data
        text = b"".join(data.split()).rstrip(b"=").translate(bytes.maketrans(b"-_", b"+/"))
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise _bad_url(field, f"the data URL is not valid base64 ({error})") from None


def _bad_url(field: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError("media.bad_url", f"{field}: {reason}", field)
