"""A large file on disk, which is hashed in small blocks, and read again only if it must be sent."""

from __future__ import annotations

import os
import weakref
from pathlib import Path

from blake3 import blake3

LEAST_BYTES = 16 << 20  # a smaller file is simply read, so that few descriptors are held
_BLOCK_BYTES = 1 << 18


class LocalFile:
    """The file is held open, so it may be renamed or deleted. The encoder detects a rewrite."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        hasher, self._size = blake3(), 0
        # Digests are not cached, since a file can change while its size and times stay the same.
        while block := os.read(self._descriptor, _BLOCK_BYTES):
            hasher.update(block)
            self._size += len(block)
        self.digest = hasher.digest()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        """After a read error this gives too few bytes, and the encoder refuses the upload."""
        start, stop, _ = span.indices(self._size)
        try:
            return os.pread(self._descriptor, stop - start, start)
        except OSError:
            return b""
