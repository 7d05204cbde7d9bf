"""A chat's files: their names, the encoder that each belongs to, and which of them are sent.

An encoder that leads a request is a caller of its peers, so it uses these too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from blake3 import blake3
from xxhash import xxh3_64_digest

from mmhandoff.client.local_file import LocalFile
from mmhandoff.rpc.channels import UPLOAD_HEADER
from mmhandoff.v1 import chat_pb2

Upload = bytes | bytearray | memoryview | LocalFile

_WANTED = "mmhandoff-wanted-bin"
_MESSAGE_BYTES = 1 << 20


def digest_of(data: Upload) -> bytes:
    return data.digest if isinstance(data, LocalFile) else blake3(data).digest()


def files_of(part: chat_pb2.Part) -> Sequence[chat_pb2.MediaFile]:
    """There are none in text, or in frames that come as pixels."""
    kind = part.WhichOneof("kind")
    return [getattr(part, kind)] if kind in ("image", "video", "audio") else part.frames.files


def name_of(part: chat_pb2.Part) -> bytes:
    """What a caller knows of an item before any encoder has seen it, and so what picks its home."""
    first = next(iter(files_of(part)), chat_pb2.MediaFile())
    return (part.uuid or first.url).encode() or first.digest or part.frames.digest


def ranked(name: bytes, addresses: Iterable[str]) -> list[str]:
    """Its home first. By rendezvous hashing, an encoder that leaves moves only its own items."""
    short = xxh3_64_digest(name)  # a URL may be long
    return sorted(addresses, key=lambda address: xxh3_64_digest(short + address.encode()))


def asking_for(is_wanted: Sequence[bool]) -> list[tuple[str, str | bytes]]:
    """The response headers by which an encoder asks for these of the uploads."""
    if all(is_wanted):
        return [UPLOAD_HEADER]
    bits = sum(1 << index for index, wanted in enumerate(is_wanted) if wanted)
    return [UPLOAD_HEADER, (_WANTED, bits.to_bytes(-(-len(is_wanted) // 8), "little"))]


def asked_for(uploads: Sequence[Upload], headers: Iterable[tuple[str, Any]]) -> Iterator[bytes]:
    """The data of each message that those headers ask for."""
    if UPLOAD_HEADER not in (headers := tuple(headers)):
        return
    given = dict(headers).get(_WANTED)
    bits = -1 if given is None else int.from_bytes(given, "little")
    for upload in (each for index, each in enumerate(uploads) if bits >> index & 1):
        data = upload if isinstance(upload, LocalFile) else memoryview(upload)
        for start in range(0, len(data), _MESSAGE_BYTES):
            yield bytes(data[start : start + _MESSAGE_BYTES])
