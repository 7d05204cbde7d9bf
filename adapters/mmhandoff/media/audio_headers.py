"""What FFmpeg does not tell of an audio file: its tags' size, its true length, and lost pages."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass

from mmhandoff.core.errors import InvalidRequestError

_ID3V1_BYTES, _APE_FOOTER_BYTES = 128, 32
_MAX_TAGS = 16
_BARE_FRAMES = re.compile(rb"fLaC|\xff|\0{8}")  # FLAC; or MP3 or AAC, perhaps after padding
_MAX_CHUNKS = 1024
# A program that writes a WAV to a pipe states no length, or one near 1, 2 or 4 GiB.
_PLACEHOLDER_BYTES = 10**9
# Some programs state the length of the whole file in place of that of its samples.
_WAV_SLACK_BYTES = 128
_CHUNK_NAME = re.compile(rb"[A-Za-z0-9_ ]{4}")
_OGG_PAGE = re.compile(rb"OggS\x00")
_OGG_HEADER_BYTES = 27
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


@dataclass(frozen=True)
class WavLength:
    seconds: float
    is_misstated: bool  # so the samples run to the end of the file


def without_tags(data: bytes | bytearray) -> memoryview:
    """FFmpeg cannot find the format behind a large ID3 tag, and takes an APE tag for sound."""
    view = memoryview(data)
    for _ in range(_MAX_TAGS):
        if not _has(view, b"ID3") or len(view) < 10:
            break
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(view[9:5:-1]))
        view = view[10 + size + (10 if view[5] & 0x10 else 0) :]
    # Other containers say where their sound ends, and its samples may spell anything.
    if _BARE_FRAMES.match(view):
        if _has(view[-_ID3V1_BYTES:], b"TAG"):
            view = view[:-_ID3V1_BYTES]
        if len(footer := view[-_APE_FOOTER_BYTES:]) > 23 and _has(footer, b"APETAGEX"):
            header = _APE_FOOTER_BYTES if footer[23] & 0x80 else 0
            view = view[: -(header + max(_little(footer[12:16]), _APE_FOOTER_BYTES))]
    return view


def wav_length(file: memoryview) -> WavLength | None:
    """None unless it is a plain RIFF WAV. One that is cut off is refused."""
    if not (_has(file, b"RIFF") and _has(file[8:], b"WAVE")):
        return None
    start, bytes_per_second = 12, 0
    for _ in range(_MAX_CHUNKS):
        name, stated = bytes(file[start : start + 4]), _little(file[start + 4 : start + 8])
        if (start := start + 8) > len(file):
            raise cut_off("it ends before its samples begin")
        if name == b"fmt ":
            bytes_per_second = _little(file[start + 8 : start + 12])
        if name == b"data":
            break
        start += stated + stated % 2
    else:
        return None
    present = len(file) - start
    if present + _WAV_SLACK_BYTES < stated < _PLACEHOLDER_BYTES:
        raise cut_off(f"its header gives {stated} bytes of samples, but {present} follow")
    is_misstated = stated > present or not _ends_samples(file[start + stated :], stated)
    seconds = (present if is_misstated else stated) / max(bytes_per_second, 1)
    return WavLength(seconds, is_misstated)


def _ends_samples(rest: memoryview, stated: int) -> bool:
    """Whether `rest` can follow a WAV's samples: padding, a tag, or another chunk."""
    if len(rest) <= (_WAV_SLACK_BYTES if stated else 0):
        return True
    # An odd chunk is followed by a byte of padding, which some programs leave out.
    return any(
        _has(chunk, b"ID3") or (_CHUNK_NAME.match(chunk) and _little(chunk[4:8]) <= len(chunk))
        for chunk in (rest, rest[stated % 2 :])
    )


def mp3_states_length(file: memoryview) -> bool:
    """Without a Xing header, or where more was joined on, FFmpeg guesses from the bit rate."""
    if not (found := re.search(rb"(?:Xing|Info)\0\0\0(.)(.{4})(.{4})", file[:64], re.DOTALL)):
        return False
    flags, frames, size = (int.from_bytes(field, "big") for field in found.groups())
    return flags & 3 == 3 and frames > 0 and len(file) <= size + size // 16


def check_ogg_pages(file: memoryview) -> None:
    """FFmpeg passes over a page that is cut off or damaged, and says nothing."""
    start = 0
    while _OGG_PAGE.match(file, start):
        table = start + _OGG_HEADER_BYTES
        count = _little(file[table - 1 : table])
        if (end := table + count + sum(file[table : table + count])) > len(file):
            raise cut_off("it ends in the middle of an Ogg page")
        # Ogg's checksum is zlib's with the bits of each byte mirrored, and nothing inverted.
        page = bytearray(file[start:end]).translate(_MIRRORED)
        stated, page[22:26] = int.from_bytes(page[22:26], "big"), bytes(4)
        if zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF != stated:
            raise damaged(f"at byte {start}")
        start = end
    if _OGG_PAGE.search(file, start):
        raise damaged(f"at byte {start}")


def damaged(where: str) -> InvalidRequestError:
    return InvalidRequestError("media.damaged", f"the audio is damaged {where}")


def cut_off(evidence: str) -> InvalidRequestError:
    return InvalidRequestError("media.undecodable", f"the audio is cut off: {evidence}")


def _has(view: memoryview, prefix: bytes) -> bool:
    return bytes(view[: len(prefix)]) == prefix


def _little(field: memoryview) -> int:
    return int.from_bytes(field, "little")
