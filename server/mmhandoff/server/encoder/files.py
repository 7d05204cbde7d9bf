"""Files that have been brought in, kept so that they need not come again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from mmhandoff.client.upload import files_of
from mmhandoff.core.keys import digest
from mmhandoff.media import Validators
from mmhandoff.v1 import chat_pb2

_ENTRY_BYTES = 1024  # beside its value: the key, and Python's own objects


class Content(NamedTuple):
    digest: bytes  # worked out here, never taken from a caller
    data: bytes | bytearray


class FileCache:
    """An LRU of files by digest, and of the URLs and uuids that lead to them, all within a salt."""

    def __init__(self, max_bytes: int) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()  # oldest first

    def get(self, key: bytes) -> Any:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: bytes, value: object, num_bytes: int) -> None:
        self.remove(key)
        if (num_bytes := num_bytes + _ENTRY_BYTES) <= self._max_bytes:
            self._entries[key] = value, num_bytes
            self.used_bytes += num_bytes
        while self.used_bytes > self._max_bytes:
            self.remove(next(iter(self._entries)))

    def remove(self, key: bytes) -> None:
        self.used_bytes -= self._entries.pop(key, (None, 0))[1]


class Shelf:
    """What the cache has under one salt."""

    def __init__(self, cache: FileCache, salt: str) -> None:
        self._cache = cache
        self._salt = digest(["files", salt])

    def by_digest(self, name: bytes) -> Content | None:
        found: Content | None = self._cache.get(self._key("digest", name))
        return found

    def by_url(self, url: str) -> tuple[Content, Validators] | None:
        name, validators = self._cache.get(self._key("url", url.encode())) or (b"", None)
        return (content, validators) if validators and (content := self.by_digest(name)) else None

    def by_uuid(self, modality: str, uuid: str) -> chat_pb2.Part | None:
        """With its files named by digest, if they are all still here."""
        if (found := self._cache.get(self._key(modality, uuid.encode()))) is None:
            return None
        part = chat_pb2.Part.FromString(found)
        names = [file.digest for file in files_of(part)] or [part.frames.digest]
        return part if all(map(self.by_digest, names)) else None

    def keep(self, content: Content) -> None:
        self._cache.put(self._key("digest", content.digest), content, len(content.data))

    def keep_url(self, url: str, content: Content, validators: Validators | None) -> None:
        self._cache.remove(key := self._key("url", url.encode()))
        if validators:
            self.keep(content)
            size = len(validators.url) + sum(map(len, validators.headers.values()))
            self._cache.put(key, (content.digest, validators), size)

    def keep_uuid(self, modality: str, part: chat_pb2.Part, contents: Sequence[Content]) -> None:
        for content in contents:
            self.keep(content)
        named = by_digests(part, contents)
        named.ClearField("options_json")
        data = named.SerializeToString()
        self._cache.put(self._key(modality, part.uuid.encode()), data, len(data))

    def _key(self, kind: str, name: bytes) -> bytes:
        return digest(kind, self._salt, name)


def by_digests(part: chat_pb2.Part, contents: Sequence[Content]) -> chat_pb2.Part:
    """A copy in which every file is an upload with a digest, however it came."""
    (named := chat_pb2.Part()).CopyFrom(part)
    if not (files := files_of(named)):
        named.frames.digest = contents[0].digest
    for file, content in zip(files, contents, strict=False):
        file.upload_bytes, file.digest = len(content.data), content.digest
    return named
