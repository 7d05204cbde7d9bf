"""Reads an AVIF's crop, its "clean aperture" box, which Pillow neither applies nor reports."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from fractions import Fraction

_VERSION_BYTES = 4  # a version and flags, with which some boxes begin


def crop_box(data: bytes | bytearray, width: int, height: int) -> tuple[int, int, int, int] | None:
    """Left, top, right and bottom, before any rotation. A crop that is impossible is ignored."""
    clap = next((body for name, body in _properties(memoryview(data)) if name == b"clap"), b"")
    try:
        terms = struct.unpack_from(">4IiIiI", clap)
        across, down, shift_x, shift_y = map(Fraction, terms[::2], terms[1::2])
    except (struct.error, ZeroDivisionError):
        return None
    # The shifts are those of the centre. A side that falls between pixels is rounded down.
    left, top = (width - across) / 2 + shift_x, (height - down) / 2 + shift_y
    if min(left, top) < 0 or min(across, down) < 1 or left + across > width or top + down > height:
        return None
    return int(left), int(top), int(left) + int(across), int(top) + int(down)


def _properties(file: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The property boxes of the primary picture. Its alpha, tiles and thumbnail have their own."""
    meta = _child(file, b"meta")[_VERSION_BYTES:]
    primary = int.from_bytes(_child(meta, b"pitm")[_VERSION_BYTES:], "big")
    tables = _child(meta, b"iprp")
    listed = list(_boxes(_child(tables, b"ipco")))
    for name, links in _boxes(tables):
        if name != b"ipma" or len(links) < _VERSION_BYTES:
            continue
        id_bytes, link_bytes = 4 if links[0] else 2, 2 if links[3] & 1 else 1
        at = _VERSION_BYTES + 4  # past the number of items
        while at + id_bytes < len(links):
            item, count = int.from_bytes(links[at : at + id_bytes], "big"), links[at + id_bytes]
            first = at + id_bytes + 1
            at = first + count * link_bytes
            for link in range(first, at, link_bytes) if item == primary else ():
                # Counted from 1, below a bit that marks the property as essential.
                number = int.from_bytes(links[link : link + link_bytes], "big")
                number &= (1 << 8 * link_bytes - 1) - 1
                if 0 < number <= len(listed):
                    yield listed[number - 1]


def _child(parent: memoryview, name: bytes) -> memoryview:
    return next((body for found, body in _boxes(parent) if found == name), parent[:0])


def _boxes(parent: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(parent) >= 8:
        (size, name), header = struct.unpack_from(">I4s", parent), 8
        if size == 1:
            size, header = int.from_bytes(parent[8:16], "big"), 16
        size = max(header, size or len(parent))
        yield name, parent[header:size]
        parent = parent[size:]
