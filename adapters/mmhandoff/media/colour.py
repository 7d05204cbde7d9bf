"""Brings any pixel format that an image may have to 8-bit RGB on white."""

from __future__ import annotations

import io

import numpy as np
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin

from mmhandoff.core.errors import InvalidRequestError

_WHITE_IS_ZERO = 0


def check_samples(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise InvalidRequestError(
            "media.unsupported",
            "the image has signed, 32-bit or floating-point samples, which set no black or white",
        )


def to_rgb(image: Image.Image) -> Image.Image:
    """RGB and grey profiles are not applied, since the models' own processors apply none."""
    if image.mode.startswith("I;16"):
        return _narrow_grey(image).convert("RGB")
    if image.mode == "CMYK":
        return _print_to_screen(image)
    if image.has_transparency_data:
        return on_white(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def on_white(rgba: Image.Image) -> Image.Image:
    page = Image.new("RGB", rgba.size, "white")
    page.paste(rgba, mask=rgba)
    return page


def _narrow_grey(image: Image.Image) -> Image.Image:
    """Keep the top 8 bits. Pillow's conversion clips at 255, which turns most of it white."""
    samples = np.asarray(image)
    bits, inverted = 16, False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = image.tag_v2[ExifTags.Base.BitsPerSample][0]
        inverted = image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    grey = (samples >> (bits - 8)).astype(np.uint8)
    if inverted:
        grey = ~grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _print_to_screen(image: Image.Image) -> Image.Image:
    """CMYK to RGB through the image's ICC profile, or by Pillow's formula if there is none."""
    if profile := image.info.get("icc_profile"):
        try:
            inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(inks, screen, "CMYK", "RGB").apply(image)
        except (OSError, ImageCms.PyCMSError):
            pass  # Viewers also ignore a profile that is broken or is not for CMYK.
    return image.convert("RGB")
