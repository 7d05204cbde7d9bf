"""Cryptographic digests, and the prefix-cache keys that are made of them."""

from __future__ import annotations

import json

import numpy as np
from blake3 import blake3

from mmhandoff.core.handoff import Handoff, Item
from mmhandoff.core.tensor import InlineBytes, bytes_of
from mmhandoff.core.window import Window

# All that a token's key and value depend on, besides the model and the tokens before it.
_TOKEN = np.dtype([("id", "<i8"), ("position", "<i8", 3), ("row", "<i8"), ("item", "u1", 32)])


def digest(description: object, *data: bytes | bytearray | memoryview) -> bytes:
    """32 bytes that stand for a JSON-like description, whatever its keys' order, and for `data`."""
    text = json.dumps(description, sort_keys=True).encode()
    hasher = blake3(len(text).to_bytes(8, "little") + text)
    for piece in data:
        hasher.update(piece)
    return hasher.digest()


def block_keys(handoff: Handoff, prompt: Window, block_tokens: int) -> list[bytes]:
    """See `CheckedHandoff.block_keys`. `prompt` is the window over all of `handoff`."""
    tokens = np.zeros(len(prompt.token_ids), _TOKEN)
    tokens["id"] = prompt.token_ids
    tokens["position"] = np.atleast_2d(prompt.positions).T
    item_keys = [np.frombuffer(item_key(item), np.uint8) for item in handoff.items]
    for index, rows, target in prompt.placements:
        tokens["row"][target] = np.arange(rows.start, rows.stop)
        tokens["item"][target] = item_keys[index]
        if handoff.items[index].modality in handoff.model.format.uncuttable:
            # Each token sees its whole run: how long it is, and where its later tokens are.
            tokens["item"][target] = np.frombuffer(digest("run", bytes_of(tokens[target])), "u1")

    data, size = bytes_of(tokens), block_tokens * _TOKEN.itemsize
    key = digest(["prefix", handoff.model.facts(), handoff.cache_salt])
    keys = []
    for start in range(0, len(data) - size + 1, size):
        key = blake3(data[start : start + size], key=key).digest()
        keys.append(key)
    return keys


def item_key(item: Item) -> bytes:
    # Nobody can vouch for the content key of inline rows, so it is not used.
    if isinstance(item.rows.source, InlineBytes):
        return digest("inline", item.rows.source.data)
    return digest("leased", item.content_key)
