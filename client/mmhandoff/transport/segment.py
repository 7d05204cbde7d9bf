"""Shared-memory segments: making one, mapping another's, and removing those whose owners ended.

An owner holds a lock on its segment for life. The kernel drops it however the owner ends, and it
means the same in every container, which a process id does not.
"""

from __future__ import annotations

import errno
import fcntl
import logging
import math
import mmap
import os
import re
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mmhandoff.transport.address_space import page_above, page_below
from mmhandoff.transport.ranges import Range, Ranges

_log = logging.getLogger("mmhandoff.transport")

_NAME = re.compile(r"mmhandoff-[0-9a-f]{32}")
_SPARE_BYTES = 256 << 20  # a window of 8,192 rows of 32 KiB, after which a reader checks the stamp
_PUNCH_BYTES = 4 << 20  # at a time, since madvise holds the GIL


class Segment:
    """A sparse file. Only what has been backed may be touched, or a full disk is SIGBUS.

    That holds for reading too, and a reader that has lost its pin may read a hole before it sees
    that the slot is stale. So holes are punched only while the folder has room to spare, and from
    then on that room is left to such readers.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self.name = f"mmhandoff-{secrets.token_hex(16)}"
        self._path = folder / self.name
        self._backed = Ranges()  # whole pages
        self._lock = threading.Lock()  # for `_backed`
        self._has_holes = False
        # One thread, so that a range which is punched and then backed is so in that order.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="segment")
        self._punching: Future[None] | None = None
        self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            os.ftruncate(self._file, size)
            self.memory = mmap.mmap(self._file, size)
        except OSError:
            self.close()
            raise

    def span_for(self, size: int) -> int:
        """How many of the segment's addresses an arena with a budget of `size` should use."""
        if not size <= self._free_bytes() < size + 2 * _SPARE_BYTES:
            return len(self.memory)
        # It could punch no holes here, so slots that were spread would fill the folder.
        _log.info(
            "%s has under %d bytes beyond max_held_bytes, so rows may wait for a gap",
            *(self._path.parent, 2 * _SPARE_BYTES),
        )
        return size

    def is_backed(self, start: int, stop: int) -> bool:
        """Whether these bytes can be used now, with no wait for `back`."""
        return not (self._punching and not self._punching.done()) and not self._lacking(start, stop)

    def back(self, start: int, stop: int) -> bool:
        """Allocate these bytes, and say whether there was room. It blocks."""
        return self._thread.submit(self._back, start, stop).result()

    def punch(self, pages: Sequence[Range]) -> None:
        """Give these pages back, in the background. They then read as zeros."""
        self._punching = self._thread.submit(self._punch, pages)

    def close(self) -> None:
        self._thread.shutdown()
        self._path.unlink(missing_ok=True)
        os.close(self._file)

    def _lacking(self, start: int, stop: int) -> list[Range]:
        with self._lock:
            return self._backed.missing(page_below(start), min(page_above(stop), len(self.memory)))

    def _back(self, start: int, stop: int) -> bool:
        # Ask only for what is lacking: on failure, tmpfs drops every untouched page of a request.
        lacking = self._lacking(start, stop)
        try:
            needed = sum(high - low for low, high in lacking)
            if needed and self._has_holes and self._free_bytes() < needed + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            for low, high in lacking:
                os.posix_fallocate(self._file, low, high - low)
                with self._lock:
                    self._backed.add(low, high)
        except OSError as error:
            _log.warning(
                "%s has no room for %d bytes (%s), so these rows will not be in shared memory",
                *(self._path, stop - start, error.strerror),
            )
            return False
        return True

    def _punch(self, pages: Sequence[Range]) -> None:
        if self._free_bytes() < _SPARE_BYTES:
            return
        self._has_holes = True
        try:
            for start, stop in pages:
                with self._lock:
                    self._backed.remove(start, stop)
                for low in range(start, stop, _PUNCH_BYTES):
                    self.memory.madvise(mmap.MADV_REMOVE, low, min(_PUNCH_BYTES, stop - low))
        except OSError as error:
            _log.warning("%s cannot give back its free pages: %s", self._path, error.strerror)

    def _free_bytes(self) -> float:
        folder = os.fstatvfs(self._file)
        # A tmpfs with no limit reports zeros.
        return folder.f_bavail * folder.f_frsize if folder.f_blocks else math.inf


def map_segment(folder: Path, name: str) -> mmap.mmap | None:
    """A read-only mapping, or None if that is not a segment of ours on this host."""
    if not _NAME.fullmatch(name):
        return None
    with suppress(OSError, ValueError), _open(folder / name) as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    return None


def reclaim(folder: Path) -> None:
    """Remove the segments whose owners have ended."""
    for path in folder.glob("mmhandoff-*"):
        if _NAME.fullmatch(path.name):
            with suppress(OSError), _open(path) as file:
                # An owner takes its lock before it gives the file a size.
                if os.fstat(file.fileno()).st_size:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


def _open(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0)
