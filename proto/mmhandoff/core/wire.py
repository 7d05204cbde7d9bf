"""Values to and from protobuf. Nothing is checked or repaired here, and nothing is dropped."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from mmhandoff.core.errors import InvalidHandoffError, InvalidRequestError
from mmhandoff.core.handoff import FrameGroup, Grid, Handoff, Item, Mrope, Span, Version
from mmhandoff.core.model import ModelIdentity, PromptFormat
from mmhandoff.core.tensor import InlineBytes, Lease, TensorHandle
from mmhandoff.core.value import Value
from mmhandoff.v1 import handoff_pb2, model_pb2, tensor_pb2

M = TypeVar("M", bound=Message)
V = TypeVar("V", bound=Value)
_Reader = Callable[[Any], object]

_MAX_CACHED_BYTES = 4096  # of a model's identity, so that a sender cannot bloat the cache

# Each value's fields have the names of its message's fields, so one walk converts them all.
_PAIRS: tuple[tuple[type[Value], type[Message]], ...] = (
    (Handoff, handoff_pb2.Handoff),
    (Version, handoff_pb2.Version),
    (Item, handoff_pb2.Item),
    (Grid, handoff_pb2.Grid),
    (Span, handoff_pb2.Span),
    (FrameGroup, handoff_pb2.FrameGroup),
    (Mrope, handoff_pb2.Mrope),
    (ModelIdentity, model_pb2.ModelIdentity),
    (PromptFormat, model_pb2.PromptFormat),
    (TensorHandle, tensor_pb2.TensorHandle),
    (InlineBytes, tensor_pb2.InlineBytes),
    (Lease, tensor_pb2.Lease),
)
_MESSAGE_OF = dict(_PAIRS)
_VALUE_OF = {message: value for value, message in _PAIRS}

# Where these are absent the value is None. Any other absent message reads as its defaults.
_OPTIONAL = frozenset(
    ("mrope", "delta", "seconds_per_step", "retention_mask", "timestamp", "timestamp_tokens")
)
_REPEATED_SCALARS = frozenset(
    (
        "token_ids",
        "special_token_offsets",
        "required_features",
        "shape",
        "group_start_ids",
        "group_end_ids",
        "modalities",
        "uncuttable",
    )
)


def from_proto(message: handoff_pb2.Handoff) -> Handoff:
    """A `mmhandoff.v1.Handoff` message as a `Handoff`. It does not call `check`."""
    return read(message, Handoff)


def to_proto(handoff: Handoff) -> handoff_pb2.Handoff:
    """The handoff as a `mmhandoff.v1.Handoff` message, with any fields of a newer release kept."""
    if not isinstance(handoff, Handoff):
        hint = "; pass its .handoff" if hasattr(handoff, "handoff") else ""
        message = f"a Handoff is needed, not {type(handoff).__name__}{hint}"
        raise InvalidRequestError("argument.invalid", message)
    return write(handoff, handoff_pb2.Handoff)


def from_bytes(data: bytes) -> Handoff:
    """Read what `to_bytes` wrote, or raise `InvalidHandoffError`. It does not call `check`."""
    try:
        message = handoff_pb2.Handoff.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise InvalidHandoffError("wire.malformed", f"not a Handoff message: {error}") from None
    return from_proto(message)


def to_bytes(handoff: Handoff) -> bytes:
    """The handoff as a serialised `mmhandoff.v1.Handoff` message."""
    return to_proto(handoff).SerializeToString(deterministic=True)


def read(message: Message, kind: type[V]) -> V:
    # Every field is given, and none is mutable, so the constructor would have nothing to add.
    value = object.__new__(kind)
    fields = vars(value)
    for name, read_field in _READERS[kind]:
        fields[name] = read_field(message)
    return value


def _reader(blank: Message, name: str) -> _Reader:
    """How to read one field from any message of `blank`'s type."""
    if name == "_unknown":
        return _unknown_fields
    if name == "source":
        choices = {each: _reader(blank, each) for each in ("inline_bytes", "lease")}
        return lambda m: choices[chosen](m) if (chosen := m.WhichOneof(name)) else None
    present = _content_reader(blank, name)
    return (lambda m: present(m) if m.HasField(name) else None) if name in _OPTIONAL else present


def _content_reader(blank: Message, name: str) -> _Reader:
    get = attrgetter(name)
    content = get(blank)
    if isinstance(content, (int, float, str, bytes)):
        return get
    if isinstance(content, model_pb2.ModelIdentity):
        return lambda m: read_identity(get(m))
    if isinstance(content, Message):
        kind = _VALUE_OF[type(content)]
        return lambda m: read(get(m), kind)
    if name in _REPEATED_SCALARS:
        return lambda m: tuple(get(m)[:])  # a slice is copied in C, an element at a time is not
    if name == "extensions":
        return lambda m: dict(get(m)) if get(m) else {}
    if name == "locations":
        return lambda m: tuple([location.SerializeToString() for location in get(m)[:]])
    return lambda m: tuple([read(each, _VALUE_OF[type(each)]) for each in get(m)[:]])


def read_identity(message: model_pb2.ModelIdentity) -> ModelIdentity:
    """Cached, since nearly every handoff that a process sees names the same model."""
    data = message.SerializeToString()
    return _cached(data) if len(data) <= _MAX_CACHED_BYTES else read(message, ModelIdentity)


@lru_cache(16)
def _cached(identity: bytes) -> ModelIdentity:
    return read(model_pb2.ModelIdentity.FromString(identity), ModelIdentity)


def _unknown_fields(message: Message) -> bytes:
    if not len(UnknownFieldSet(message)):
        return b""
    rest = type(message)()
    rest.CopyFrom(message)
    for known, _ in rest.ListFields():
        rest.ClearField(known.name)
    return rest.SerializeToString()


_READERS = {
    kind: [(name, _reader(message(), name)) for name in kind.__dataclass_fields__]
    for kind, message in _PAIRS
}


def write(value: Value, kind: type[M]) -> M:
    fields: dict[str, object] = {}
    for name, content in vars(value).items():
        if content is None or name == "_unknown":
            continue
        if name == "source":
            name = "lease" if isinstance(content, Lease) else "inline_bytes"
        if isinstance(content, Value):
            content = write(content, _MESSAGE_OF[type(content)])
        elif name == "locations":
            content = [tensor_pb2.Location.FromString(location) for location in content]
        elif isinstance(content, tuple) and name not in _REPEATED_SCALARS:
            content = [write(element, _MESSAGE_OF[type(element)]) for element in content]
        fields[name] = content
    try:
        message = kind(**fields)
    except (TypeError, ValueError) as error:
        raise InvalidHandoffError(
            "wire.malformed", f"a field of {kind.__name__} does not fit the schema: {error}"
        ) from None
    message.MergeFromString(value._unknown)
    return message
