"""The decode state: what a decode worker needs of a `context_only` request, as plain values.

A decode worker takes from prefill only the KV blocks that it does not hold, and it finds those by
item hashes. It reads no rows, so it can neither compute a hash nor confirm one. The state
therefore carries the hashes that prefill used.
"""

from __future__ import annotations

import logging
import secrets
from typing import Any, NamedTuple

import msgpack

from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.keys import digest

FIELDS = {
    "first_gen_tokens": list,
    "draft_tokens": list,
    "ctx_request_id": int,
    "disagg_request_id": int,
    "ctx_dp_rank": int,
    "ctx_info_endpoint": str,
    "opaque_state": bytes,
}

_log = logging.getLogger("mmhandoff.trtllm")


class Media(NamedTuple):
    claims: bytes  # from `claims_of`
    hashes: list[list[int]]


def claims_of(checked: CheckedHandoff) -> bytes:
    """A digest that tells apart handoffs with the same token ids, wherever their rows are."""
    following = checked.decode_positions(checked.num_tokens, checked.num_tokens + 1)
    return digest([item.content_key.hex() for item in checked.handoff.items], following.tobytes())


def write(params: Any, token_ids: list[int], media: Media | None) -> bytes:
    """Packs the state as one msgpack map.

    Release 0.1.0 refuses a key that it does not know, and keeps the last of two equal keys. So
    `media` is hidden from it under an earlier, duplicate "prompt" key.
    """
    pairs = [(name, value) for name in FIELDS if (value := getattr(params, name)) is not None]
    pairs = [("prompt", media)] * bool(media) + pairs + [("prompt", _prompt_digest(token_ids))]
    packed: bytes = msgpack.Packer().pack_map_pairs(pairs)
    return packed


def read(state: bytes, checked: CheckedHandoff) -> tuple[dict[str, Any], list[list[int]]]:
    """Keywords for `DisaggregatedParams`, and a hash for each item."""
    try:
        pairs = msgpack.unpackb(state, object_pairs_hook=tuple)
    except (TypeError, ValueError, msgpack.UnpackException) as error:
        raise _malformed(f"is not msgpack ({error!r})") from None
    values = dict(pairs) if isinstance(pairs, tuple) else {}
    if not values.get("first_gen_tokens"):
        raise _malformed("is not what decode_state returns")
    if values.pop("prompt", None) != _prompt_digest(list(checked.handoff.token_ids)):
        raise _malformed("is for another prompt than the handoff's")
    vocabulary = range(checked.handoff.model.format.vocab_size)
    for name, value in values.items():
        if type(value) is not FIELDS.get(name) or (type(value) is int and not 0 <= value < 2**63):
            raise _malformed(f"may not have {name!r:.80} of {value!r:.80}")
        if type(value) is list and not _are_in(vocabulary, value):
            raise _malformed(f"has {name} that are not in the vocabulary")
    *media, _ = (value for name, value in pairs if name == "prompt")
    return values, _hashes(media[0], checked) if media else _one_off_hashes(checked)


def _hashes(media: Any, checked: CheckedHandoff) -> list[list[int]]:
    if not (type(media) is list and len(media) == 2 and media[0] == claims_of(checked)):
        raise _malformed("is for other media than the handoff's")
    hashes: list[list[int]] = media[1]
    if not (
        type(hashes) is list
        and len(hashes) == len(checked.handoff.items)
        and all(_are_in(range(-(2**31), 2**31), words) and len(words) == 8 for words in hashes)
    ):
        raise _malformed("does not have a hash of eight int32 for each item")
    return hashes


def _one_off_hashes(checked: CheckedHandoff) -> list[list[int]]:
    """Random hashes, which match nothing in the KV cache.

    The handoff's own keys are unconfirmed here, and could file one image's KV under another's name.
    """
    if items := checked.handoff.items:
        _log.info("a decode state has no item hashes, as from 0.1.0, so its media is not reused")
    return [[secrets.randbits(31) for _ in range(8)] for _ in items]


def _are_in(allowed: range, values: object) -> bool:
    return type(values) is list and all(type(each) is int and each in allowed for each in values)


def _prompt_digest(token_ids: list[int]) -> bytes:
    return digest(list(map(int, token_ids)))


def _malformed(problem: str) -> InvalidRequestError:
    return InvalidRequestError("argument.invalid", f"the decode state {problem}", "state")
