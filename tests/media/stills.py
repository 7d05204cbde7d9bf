"""Makes images, including kinds that Pillow cannot write."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

from mmhandoff.core.limits import Limits
from mmhandoff.media import decode_image, image_size

RED, GREEN, BLUE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)


def quarters(colours=((RED, GREEN), (BLUE, BLACK))):
    """A 64x32 picture in four flat quarters."""
    return Image.fromarray(np.array(colours, np.uint8).repeat(16, axis=0).repeat(32, axis=1))


def save(image, kind, **options):
    file = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.register_heif_opener()
    image.save(file, kind, **options)
    return file.getvalue()


def png(size, bits, colour_type, compressed_rows, key=None):
    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", *size, bits, colour_type, 0, 0, 0))
        + (chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)) if key else b"")
        + chunk(b"IDAT", compressed_rows)
        + chunk(b"IEND", b"")
    )


def read(data, **limits):
    """Every still that the tests decode also checks `image_size`."""
    pixels = decode_image(data, Limits(**limits))
    assert image_size(data, Limits(**limits)) == pixels.shape[:2]
    return pixels
