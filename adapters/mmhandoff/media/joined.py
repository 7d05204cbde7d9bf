"""Finds in a video's bytes where one recording was joined to the end of another."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mmhandoff.core.errors import InvalidRequestError

# FFmpeg stops at a second file header of these kinds, or takes it for a frame.
_FILE_HEADERS = (
    re.compile(rb"FLV\x01[\x00-\x07]\x00{3}\x09\x00{4}"),
    re.compile(rb"OggS\x00\x02\x00{8}"),
    re.compile(re.escape(bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c"))),  # ASF
)
_HEADER_BYTES = 16
_BYTES_PER_PAUSE = 1 << 20
_MAX_FILES = 1024

_TS_BYTES, _TS_SYNC, _TS_PADDING = 188, 0x47, 0x1FFF
_TS_STRIDES = (188, 192, 204)  # plain, with arrival times, and with error correction
_TS_LOOK_BACK = 4096  # packets: enough to meet the tables again
_TS_UNIT_START = re.compile(rb"\x47(?=([\x40-\x7f].)([\x10-\x1f\x30-\x3f])(.))", re.DOTALL)
_PICTURE_START = re.compile(rb"\x00\x00\x01[\xe0-\xef]")
_TRACK_TABLE = re.compile(rb"\x00\x02[\xb0-\xb3]")  # a "program map"
_TS_REACH = 8 << 20  # bytes: enough to meet a frame of every track


@dataclass(frozen=True)
class Files:
    """One file, or several of one container that were joined end to end."""

    data: bytes | bytearray
    bounds: tuple[int, ...]  # where each begins, and where the last ends


def split_files(data: bytes | bytearray) -> Generator[None, None, Files]:
    starts, last = [0], 0
    if header := next((header for header in _FILE_HEADERS if header.match(data)), None):
        for chunk in range(1, len(data), _BYTES_PER_PAUSE):
            yield None
            for found in header.finditer(data, chunk, chunk + _BYTES_PER_PAUSE + _HEADER_BYTES):
                # An Ogg file opens with one such page for each of its tracks.
                is_next_track = data.rfind(b"OggS", last, found.start()) == last
                if found.start() > last and not is_next_track:
                    starts.append(found.start())
                last = found.start()
            if len(starts) > _MAX_FILES:
                raise InvalidRequestError(
                    "media.unsupported", f"the video is joined from more than {_MAX_FILES} files"
                )
    return Files(data, (*starts, len(data)))


def is_spliced(transport_stream: bytes | bytearray, position: int | None) -> bool:
    """Whether the frame at `position` fails to follow on from the one before it.

    A muxer counts the packets of each track and table, modulo 16. FFmpeg checks only the picture's
    count, which runs on by chance at one join in 16.
    """
    if position is None:
        return False
    data = np.frombuffer(transport_stream, np.uint8)
    for stride in _TS_STRIDES:
        # FFmpeg's position is a stride before the packet's end.
        newest = position + stride - _TS_BYTES
        starts = np.arange(newest, -1, -stride)[:_TS_LOOK_BACK]
        if newest + 6 <= len(data) and np.all(data[starts[:4]] == _TS_SYNC):
            break
    else:
        return True
    sync, high, low, flags, extra, marks = data[starts + np.arange(6)[:, None]].astype(int)
    pids = (high & 0x1F) << 8 | low
    is_counted = (flags & 0x10 > 0) & (pids != _TS_PADDING)
    is_marked = (flags & 0x20 > 0) & (extra > 0) & (marks & 0x80 > 0)  # "discontinuity"
    since = next(iter(np.flatnonzero(is_counted & (pids == pids[0]))[1:]), len(pids))
    if np.any(sync[: since + 1] != _TS_SYNC) or is_marked[:since].any():
        return True
    # Sorted by track, each packet stands just ahead of the one that came before it.
    counted = np.flatnonzero(is_counted & (sync == _TS_SYNC))
    counted = counted[np.argsort(pids[counted], kind="stable")]
    later, earlier = counted[:-1], counted[1:]
    skips = (pids[later] == pids[earlier]) & ((flags[later] - flags[earlier]) % 16 != 1)
    return bool(np.any(skips & (later < since)))


def require_one_track(container: str, data: bytes | bytearray, last: int, stop: int) -> None:
    """In MPEG-TS and MPEG-PS, no new picture track may begin between a last frame and `stop`.

    FFmpeg would take that for a second camera, and so the recording would be left out.
    """
    if (tracks_in := {"mpegts": _picture_pids, "mpeg": _picture_ids}.get(container)) is None:
        return
    later = tracks_in(data, last + _TS_BYTES, min(stop, last + _TS_REACH))
    if later and later - tracks_in(data, last - _TS_REACH, last + _TS_BYTES):
        raise InvalidRequestError(
            "media.unsupported",
            f"the recording that is joined on after byte {last} has its picture on another track "
            "(a PID or stream id); send each as a video of its own",
        )


def require_one_codec(
    transport_stream: bytes | bytearray, pid: int, joins: Sequence[int]
) -> Iterator[None]:
    """FFmpeg reads every recording in the first one's codec, and may find no frame in another.

    The program maps are read at the start, just before each join and at the end, with pauses.
    """
    entry = re.compile(rb"(?s)(.)%b[\xf0-\xf3]" % re.escape((0xE000 | pid).to_bytes(2, "big")))
    codecs: set[bytes] = set()
    stops = [_TS_REACH, *joins, len(transport_stream)]
    for start, stop in pairwise([0, *sorted(stops)]):
        for _, at in _unit_starts(transport_stream, max(start, stop - _TS_REACH), stop):
            if _TRACK_TABLE.match(transport_stream, at):
                # Its entries follow 13 bytes of header, which name the clock's PID.
                found = entry.search(transport_stream, at + 13, at + _TS_BYTES - 4)
                codecs |= {bytes(found[1])} if found else set()
        yield None
    if len(codecs) > 1:
        raise InvalidRequestError(
            "media.unsupported",
            "the recordings that are joined in the video have different codecs; send each as a "
            "video of its own",
        )


def _picture_pids(data: bytes | bytearray, start: int, stop: int) -> set[int]:
    return {pid for pid, at in _unit_starts(data, start, stop) if _PICTURE_START.match(data, at)}


def _picture_ids(data: bytes | bytearray, start: int, stop: int) -> set[int]:
    return {header[0][-1] for header in _PICTURE_START.finditer(data, start, stop)}


def _unit_starts(data: bytes | bytearray, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The PID and the payload's place, of each packet that seems to begin a frame or a table."""
    for header in _TS_UNIT_START.finditer(data, start, stop):
        [flags], [extra] = header[2], header[3]
        payload = header.start() + 4 + (1 + extra if flags & 0x20 else 0)
        yield int.from_bytes(header[1], "big") & _TS_PADDING, payload
