"""A read-only file over bytes in memory. `io.BytesIO` would copy a `bytearray` whole."""

from __future__ import annotations

import io


class BufferFile(io.BufferedIOBase):
    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        end = None if size is None or size < 0 else self._position + size
        # A slice of `bytes` that spans it all is the same object; a view saves a second copy.
        source = self._data if isinstance(self._data, bytes) else memoryview(self._data)
        chunk = bytes(source[self._position : end])
        self._position += len(chunk)
        return chunk

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._data)}[whence]
        if origin + offset < 0:
            # FFmpeg tries such seeks to learn the size, and expects a status, not an exception.
            return -1
        self._position = origin + offset
        return self._position

    def tell(self) -> int:
        return self._position
