"""Files that a command is given: their bytes, their JSON, and a handoff in any stored form."""

from __future__ import annotations

import io
import json
import re
import sys
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from mmhandoff import core
from mmhandoff.client.saved import parse_saved
from mmhandoff.core import Handoff, InvalidHandoffError, InvalidRequestError
from mmhandoff.v1 import handoff_pb2

_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined end to end keep their BOMs
_NOT_TEXT = re.compile(rb"[\x00-\x08\x0e-\x19]")
_SAFETENSORS = re.compile(rb".{4}\0{4}\{", re.DOTALL)  # the length of a JSON header, and its start
_MSGPACK_MAP = re.compile(rb"[\x80-\x8f\xde\xdf]")
_FORMS = "a saved handoff, protobuf bytes, an envelope or JSON"


def name_of(path: Path) -> str:
    return "standard input" if path == Path("-") else str(path)


def read_bytes(path: Path) -> bytes:
    try:
        if path == Path("-"):
            return sys.stdin.buffer.read()
        if not path.is_char_device():  # which may never end
            return path.read_bytes()
        reason: str | None = "it is a device; for standard input, give -"
    except OSError as error:
        reason = error.strerror
    raise InvalidRequestError("file.unreadable", f"cannot read {str(path)!r}: {reason}")


def read_handoff(path: Path) -> Handoff:
    _, content = read_stored(path)
    if not isinstance(content, Handoff):
        raise malformed(path, "it is JSON, but not a handoff; `mmhandoff encode` saves one")
    return content


def read_stored(path: Path) -> tuple[str, object]:
    """The file's form, judged by content, and what it holds: an unchecked handoff, or JSON."""
    data = read_bytes(path)
    if _SAFETENSORS.match(data):
        return "saved file", parse_saved(data, name_of(path))
    try:
        if _MSGPACK_MAP.match(data) and b"mmhandoff" in data:
            return "msgpack envelope", core.from_msgpack(data)
        if _NOT_TEXT.search(data, 0, 4096) and encoding_of(data) != "utf-16":
            return "protobuf", _protobuf(data)
        return _from_json(_one_value(data))
    except ValueError as error:
        raise malformed(path, str(error)) from None
    except InvalidHandoffError as error:
        raise InvalidHandoffError(error.rule, f"{name_of(path)}: {error.message}") from None


def malformed(path: Path, reason: str) -> InvalidHandoffError:
    return InvalidHandoffError("file.malformed", f"{name_of(path)}: {reason}")


def _protobuf(data: bytes) -> Handoff:
    try:
        handoff = core.from_bytes(data)
    except InvalidHandoffError:
        message = f"it is cut short or damaged, or is not {_FORMS}"
        raise InvalidHandoffError("wire.malformed", message) from None
    if not (handoff.version.major or handoff.model.family or handoff.token_ids):
        raise ValueError(f"it is not {_FORMS}")  # many files parse as unknown fields
    return handoff


def _one_value(data: bytes) -> Any:
    try:
        values = json_values(data)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not values:
        raise ValueError("it is empty")
    if len(values) > 1:
        raise ValueError(f"it holds {len(values)} JSON values; give one, as in <(sed -n 1p FILE)")
    return values[0]


def _from_json(value: Any) -> tuple[str, object]:
    if not isinstance(value, dict):
        return "JSON", value
    if "mmhandoff" in value:
        return "JSON envelope", core.from_json(value)
    message = value.get("handoff", value)  # as grpcurl prints a handoff, or a call that holds one
    version = message.get("version") if isinstance(message, dict) else None
    if not (isinstance(version, dict) and "major" in version):
        return "JSON", value
    try:
        parsed = json_format.ParseDict(message, handoff_pb2.Handoff(), ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError, OverflowError) as error:
        # The rest of its message quotes the value, which could be a lease's id.
        fields = ".".join(re.findall(r"Failed to parse (\w+) field", str(error)))
        raise ValueError(f"{fields or 'a field'} does not fit the Handoff message") from None
    return "protobuf JSON", core.from_proto(parsed)


def encoding_of(data: bytes) -> str:
    """UTF-16 only by its BOM: a guess from zero bytes would misread a damaged UTF-8 file."""
    return "utf-16" if json.detect_encoding(data) == "utf-16" else "utf-8-sig"


def json_text(data: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()
    except UnicodeDecodeError as error:
        byte, encoding = error.object[error.start], error.encoding.upper()
        raise ValueError(f"byte {byte:#x} is not {encoding}; save the file as UTF-8") from None


def json_values(data: bytes) -> list[Any]:
    """Every value in the file. They may follow one another, as in JSON Lines."""
    text = json_text(data)
    decoder, values, index = json.JSONDecoder(object_pairs_hook=_without_repeats), [], 0
    while (gap := _GAP.match(text, index)) and gap.end() < len(text):
        try:
            value, index = decoder.raw_decode(text, gap.end())
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        values.append(value)
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found
