"""A handoff in msgpack or JSON. Each envelope wraps the protobuf bytes, so nothing is lost."""

from __future__ import annotations

import base64
from collections.abc import Mapping

import msgpack

from mmhandoff.core.errors import InvalidHandoffError
from mmhandoff.core.handoff import MAJOR, Handoff
from mmhandoff.core.wire import from_bytes, to_bytes

_MAX_KEYS = 64


def to_msgpack(handoff: Handoff) -> bytes:
    """The handoff as a msgpack map, for a queue or an RPC system other than gRPC."""
    packed: bytes = msgpack.packb({"mmhandoff": MAJOR, "handoff": to_bytes(handoff)})
    return packed


def from_msgpack(data: bytes) -> Handoff:
    """Read what `to_msgpack` wrote, or raise `InvalidHandoffError`. It does not call `check`."""
    try:
        envelope = msgpack.unpackb(data, max_map_len=_MAX_KEYS, max_array_len=_MAX_KEYS)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise _malformed(f"it is not msgpack, or is too large or deep ({error!r:.200})") from None
    payload = _payload(envelope)
    if not isinstance(payload, bytes):
        raise _malformed("'handoff' is not binary")
    return from_bytes(payload)


def to_json(handoff: Handoff) -> dict[str, object]:
    """The handoff as a dictionary that any JSON library can write. Its content is base64."""
    return {"mmhandoff": MAJOR, "handoff": base64.b64encode(to_bytes(handoff)).decode()}


def from_json(envelope: Mapping[str, object]) -> Handoff:
    """Read what `to_json` gave, or raise `InvalidHandoffError`. It does not call `check`."""
    payload = _payload(envelope)
    if not isinstance(payload, str):
        raise _malformed("'handoff' is not a string")
    try:
        data = base64.b64decode(payload, validate=True)
    except ValueError as error:
        raise _malformed(f"'handoff' is not base64 ({error})") from None
    return from_bytes(data)


def _payload(envelope: object) -> object:
    if not isinstance(envelope, Mapping) or not {"mmhandoff", "handoff"} <= envelope.keys():
        raise _malformed("it is not a map with the keys 'mmhandoff' and 'handoff'")
    major = envelope["mmhandoff"]
    if not isinstance(major, int | float):
        raise _malformed("'mmhandoff' is not a version number")
    if major != MAJOR:
        raise InvalidHandoffError(
            "version.major_unsupported",
            f"the envelope is of major version {major}, but this release reads {MAJOR}",
            "mmhandoff",
        )
    return envelope["handoff"]


def _malformed(reason: str) -> InvalidHandoffError:
    return InvalidHandoffError("envelope.malformed", f"not a handoff envelope: {reason}")
