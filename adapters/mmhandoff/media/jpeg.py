"""Tells a JPEG that lacks only its end marker from one that has lost pixels.

Given the marker, libjpeg decodes both, and fills in what is lost without an error.
"""

from __future__ import annotations

import re
from io import BytesIO

import xxhash
from PIL.JpegImagePlugin import JpegImageFile

_END = b"\xff\xd9"
_START_OF_SCAN = 0xDA
# Any marker but a restart marker, which has no length and stands within a scan.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
# Bytes to append to a file. They begin with ones, where libjpeg would assume zeros, and they hold
# every restart marker.
_NOISE = b"".join(
    b"\xfe" + bytes(range(1, 255, 7)) + bytes([0xFF, restart])
    for restart in [*range(0xD0, 0xD8)] * 2
)


def load_without_end_marker(data: bytes | bytearray) -> JpegImageFile | None:
    """The loaded picture, or None if more than the marker is missing."""
    data = data.removesuffix(_END[:1])
    # Whole scans decode the same whatever follows them. A cut one runs on into what follows.
    try:
        followed = _checksum(_load(data, _NOISE + _END))
        image = _load(data, _END)
    except OSError:
        return None
    return image if _checksum(image) == followed and _has_every_scan(data, image) else None


def _load(data: bytes | bytearray, ending: bytes) -> JpegImageFile:
    image = JpegImageFile(BytesIO(b"".join([data, ending])))
    image.load()
    return image


def _checksum(image: JpegImageFile) -> int:
    return xxhash.xxh3_64_intdigest(image.tobytes())


def _has_every_scan(data: bytes | bytearray, image: JpegImageFile) -> bool:
    """A progressive file may be cut between scans, before each coefficient has its last bit."""
    complete: set[tuple[int, int]] = set()
    at = 0
    while marker := _MARKER.search(data, at):
        at = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        header = data[marker.end() + 3 : at]
        if marker[0][1] == _START_OF_SCAN and at < len(data) and len(header) > 3:
            first, last, bits = header[-3:] if image.info.get("progressive") else (0, 63, 0)
            if bits & 0x0F == 0:
                complete |= {(part, n) for part in header[:-3:2] for n in range(first, last + 1)}
    return len(complete) == 64 * len(image.getbands())
