"""Decodes a still image: find the format, check the size, decode, and turn it upright."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

import numpy as np
from numpy.typing import NDArray
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.ImageFile import ImageFile
from pillow_heif.as_plugin import HeifImageFile

from mmhandoff.core.errors import (
    InvalidRequestError,
    LimitExceededError,
    MMHandoffError,
    OverloadedError,
)
from mmhandoff.core.limits import Limits
from mmhandoff.media.avif import crop_box
from mmhandoff.media.buffer import BufferFile
from mmhandoff.media.colour import check_samples, to_rgb
from mmhandoff.media.jpeg import load_without_end_marker

# `Image.open` would try every plug-in in the process, and hold images to Pillow's process-wide
# pixel cap in place of ours.
_READERS: dict[str, Callable[[IO[bytes]], ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "HEIC": HeifImageFile,
    "AVIF": AvifImagePlugin.AvifImageFile,
}
_SIGNATURES = {
    "JPEG": (b"\xff\xd8\xff",),
    "PNG": (b"\x89PNG\r\n\x1a\n",),
    "GIF": (b"GIF87a", b"GIF89a"),
    "BMP": (b"BM",),
    "TIFF": tuple(TiffImagePlugin.PREFIXES),
}
_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}


def decode_image(data: bytes | bytearray, limits: Limits) -> NDArray[np.uint8]:
    """Return the picture as [H, W, 3]: upright, RGB, and on white. Of several, the first."""
    with _open(data, limits) as image:
        image = _load(image, data)
        # Only now: the TIFF and HEIC readers turn the picture themselves, and clear the tag.
        turn = _upright_turn(image)
        rgb = to_rgb(image)
        if box := _crop_box(image, data):
            rgb = rgb.crop(box)
        return np.array(rgb if turn is None else rgb.transpose(turn))


def image_size(data: bytes | bytearray, limits: Limits) -> tuple[int, int]:
    """Return the height and width that `decode_image` will give, without decoding any pixel."""
    with _open(data, limits) as image:
        if isinstance(image, PngImagePlugin.PngImageFile):
            _read_late_tags(image)
        left, top, right, bottom = _crop_box(image, data) or (0, 0, *image.size)
        width, height = right - left, bottom - top
        is_sideways = _upright_turn(image) in _SIDEWAYS
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            # Its size allows for the TIFF tag already, but not for an orientation in XMP.
            is_sideways &= ExifTags.Base.Orientation not in image.tag_v2
        return (width, height) if is_sideways else (height, width)


@contextmanager
def _open(data: bytes | bytearray, limits: Limits) -> Iterator[ImageFile]:
    """Read the header. A reader's errors, from here or from the `with`, leave as typed ones."""
    head = bytes(data[:256])
    kind = image_format(head)
    if kind is None:
        cause = f"not an image in any of {', '.join(_READERS)}" if data else "empty"
        raise InvalidRequestError("media.undecodable", f"the file is {cause}")
    try:
        _check_size(_canvas_size(kind, head), limits)
        image = _READERS[kind](cast("IO[bytes]", BufferFile(data)))
        _check_size(image.size, limits)
        check_samples(image)
        if kind == "PNG":
            _rescale_colour_key(image, bits=head[24])
        yield image
    except MMHandoffError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise LimitExceededError(
            "limit.image_pixels", f"the {kind} image is past Pillow's own cap: {error}"
        ) from error
    except MemoryError as error:
        raise OverloadedError("media.out_of_memory", "no memory is free for the image") from error
    except Exception as error:  # The readers report bad input under a dozen exception types.
        cause = str(error).strip() or type(error).__name__
        raise InvalidRequestError(
            "media.undecodable", f"the {kind} image cannot be decoded: {cause}"
        ) from error


def _load(image: ImageFile, data: bytes | bytearray) -> ImageFile:
    try:
        image.load()
    except OSError:
        if image.format != "JPEG":
            raise
        image.close()
        if (mended := load_without_end_marker(data)) is None:
            raise
        return mended
    return image


def _crop_box(image: ImageFile, data: bytes | bytearray) -> tuple[int, int, int, int] | None:
    """The HEIC reader crops for itself, and the AVIF reader does not."""
    return crop_box(data, *image.size) if image.format == "AVIF" else None


def image_format(head: bytes) -> str | None:
    """Name the format of a file that begins with `head`."""
    if head[:4] == b"RIFF" and head[8:12] == b"WEBP":
        return "WebP"
    if head[4:8] == b"ftyp":
        box = head[: int.from_bytes(head[:4], "big")]
        brands = {box[at : at + 4] for at in range(8, len(box), 4)}
        if brands & {b"avif", b"avis"}:
            return "AVIF"
        return "HEIC" if brands & _HEIF_BRANDS else None
    return next((kind for kind, starts in _SIGNATURES.items() if head.startswith(starts)), None)


def _check_size(size: tuple[int, int], limits: Limits) -> None:
    width, height = size
    limits.enforce("image_pixels", width * height, f"pixels in a {width}x{height} image")


def _canvas_size(kind: str, head: bytes) -> tuple[int, int]:
    """The size in the header, for the two readers that allocate a canvas as they open a file."""
    if kind == "GIF":
        return struct.unpack_from("<HH", head, 6)
    if kind != "WebP":
        return 0, 0
    if head[12:16] == b"VP8X":
        return int.from_bytes(head[24:27], "little") + 1, int.from_bytes(head[27:30], "little") + 1
    if head[12:16] == b"VP8L":
        packed = int.from_bytes(head[21:25], "little")
        return (packed & 0x3FFF) + 1, (packed >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", head, 26)
    return width & 0x3FFF, height & 0x3FFF


def _rescale_colour_key(png: Image.Image, bits: int) -> None:
    """Pillow brings samples to 8 bits, but leaves the transparent colour at the file's depth."""
    key = png.info.get("transparency")
    if key is None:
        return
    if png.mode == "L" and key < 1 << bits:
        png.info["transparency"] = key * 255 // ((1 << bits) - 1)
    elif png.mode == "RGB" and bits == 16:
        png.info["transparency"] = tuple(sample >> 8 for sample in key)


def _read_late_tags(png: PngImagePlugin.PngImageFile) -> None:
    """EXIF and XMP may follow the pixels, where Pillow looks only after decoding those."""
    chunks, file = cast("PngImagePlugin.PngStream", png.png), cast("IO[bytes]", png.fp)
    file.seek(png.tile[0].offset - 8)  # the length and name of the first chunk of pixels
    with suppress(struct.error, SyntaxError, UnicodeDecodeError):  # Pillow stops at these too.
        while True:
            name, start, length = chunks.read()
            if name == b"IEND" or (name == b"fcTL" and png.is_animated):
                return
            if name in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
                chunks.call(name, start, length)
            file.seek(start + length + 4)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        # The PNG reader's own `getexif` would decode the pixels.
        return _UPRIGHT.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        return None  # With no readable tag, viewers show the picture as it is stored.
