"""A handoff and its rows in one safetensors file, which any tensor tool can open."""

from __future__ import annotations

import os
import secrets
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from mmhandoff.core import wire
from mmhandoff.core.errors import InvalidHandoffError, InvalidRequestError
from mmhandoff.core.handoff import Handoff, Item
from mmhandoff.core.tensor import DTYPES, Array, InlineBytes


def save(handoff: Handoff, path: str | os.PathLike[str]) -> None:
    """Write a handoff and its rows to one safetensors file.

    The rows must be inline, so pass what the client's `fetch` returns. The handoff need not be
    valid.
    """
    if handoff.leases:
        message = "the rows are still on the encoder; save what client.fetch(handoff) returns"
        raise InvalidRequestError("argument.invalid", message)
    tensors = {}
    items = []
    for index, item in enumerate(handoff.items):
        if isinstance(item.rows.source, InlineBytes):
            tensors[f"rows.{index}"] = _as_array(item, item.rows.source)
        items.append(_with_data(item, b""))
    message_bytes = wire.to_bytes(replace(handoff, items=tuple(items)))
    tensors["handoff"] = np.frombuffer(message_bytes, np.uint8)

    # A failure halfway must not destroy an earlier file of the same name.
    draft = Path(f"{os.fspath(path)}.{secrets.token_hex(4)}.part")
    try:
        safetensors.numpy.save_file(tensors, draft)
        draft.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidRequestError("file.unwritable", f"cannot write {path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Handoff:
    """Read a handoff that `save` wrote, with its rows inline. It does not call `check`."""
    try:
        return parse_saved(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}"
        raise InvalidRequestError("file.unreadable", message) from None


def parse_saved(data: bytes, name: str) -> Handoff:
    try:
        tensors = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise _malformed(name, str(error)) from None
    if "handoff" not in tensors:
        raise _malformed(name, "it has no tensor named 'handoff'")
    handoff = wire.from_bytes(bytes(tensors["handoff"]["data"]))
    items = []
    for index, item in enumerate(handoff.items):
        rows = tensors.pop(f"rows.{index}", None)
        if rows is None and isinstance(item.rows.source, InlineBytes):
            raise _malformed(name, f"it has no tensor named 'rows.{index}'")
        items.append(item if rows is None else _with_data(item, bytes(rows["data"])))
    return replace(handoff, items=tuple(items))


def _as_array(item: Item, source: InlineBytes) -> Array:
    if item.rows.dtype in DTYPES and item.rows.num_bytes == len(source.data) > 0:
        return item.rows.array()
    return np.frombuffer(source.data, np.uint8)


def _with_data(item: Item, data: bytes) -> Item:
    if not isinstance(item.rows.source, InlineBytes):
        return item
    return replace(item, rows=replace(item.rows, source=replace(item.rows.source, data=data)))


def _malformed(name: str, reason: str) -> InvalidHandoffError:
    return InvalidHandoffError("file.malformed", f"{name} is not a saved handoff: {reason}")
