"""A chat's files: their digests, the encoder that each is routed to, and which are uploaded.

An encoder that shares a request with its peers is their caller, so it uses this module too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from blake3 import blake3
from xxhash import xxh3_64_digest

from mmhandoff.client.local_file import LocalFile
from mmhandoff.v1 import chat_pb2

Upload = bytes | bytearray | memoryview | LocalFile

# The encoder's word that it will read the whole upload. Without it a refusal could arrive in the
# middle of a write, and gRPC would then report the failed write and lose the refusal.
_UPLOAD_HEADER = ("mmhandoff-upload", "go")
_WANTED = "mmhandoff-wanted-bin"  # one bit for each upload; absent if all are wanted
_MESSAGE_BYTES = 1 << 20


def digest_of(data: Upload) -> bytes:
    return data.digest if isinstance(data, LocalFile) else blake3(data).digest()


def files_of(part: chat_pb2.Part) -> Sequence[chat_pb2.MediaFile]:
    """The part's media files. Text has none, nor have frames that come as pixels."""
    kind = part.WhichOneof("kind")
    return [getattr(part, kind)] if kind in ("image", "video", "audio") else part.frames.files


def name_of(part: chat_pb2.Part) -> bytes:
    """The key by which an item is routed: its uuid, or else its URL, or else its digest."""
    first = next(iter(files_of(part)), chat_pb2.MediaFile())
    return (part.uuid or first.url).encode() or first.digest or part.frames.digest


def ranked(name: bytes, addresses: Iterable[str]) -> list[str]:
    """The encoders in order of preference for the item with this name. The first is its home.

    This is rendezvous hashing, so when an encoder leaves, only its own items move.
    """
    short = xxh3_64_digest(name)  # a URL may be long
    return sorted(addresses, key=lambda address: xxh3_64_digest(short + address.encode()))


def asking_for(is_wanted: Sequence[bool]) -> list[tuple[str, str | bytes]]:
    """The response headers by which an encoder asks for the uploads that it lacks."""
    if all(is_wanted):
        return [_UPLOAD_HEADER]
    bits = sum(1 << index for index, wanted in enumerate(is_wanted) if wanted)
    return [_UPLOAD_HEADER, (_WANTED, bits.to_bytes(-(-len(is_wanted) // 8), "little"))]


def asked_for(uploads: Sequence[Upload], headers: Iterable[tuple[str, Any]]) -> Iterator[bytes]:
    """The uploads that the headers of `asking_for` ask for, cut into messages."""
    if _UPLOAD_HEADER not in (headers := tuple(headers)):
        return
    given = dict(headers).get(_WANTED)
    bits = -1 if given is None else int.from_bytes(given, "little")
    for upload in (each for index, each in enumerate(uploads) if bits >> index & 1):
        data = upload if isinstance(upload, LocalFile) else memoryview(upload)
        for start in range(0, len(data), _MESSAGE_BYTES):
            yield bytes(data[start : start + _MESSAGE_BYTES])
