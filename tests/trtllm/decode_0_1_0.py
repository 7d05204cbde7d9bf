"""The decode state, as release 0.1.0 wrote and read it. It must never follow the product."""

import json

import msgpack
from blake3 import blake3

KINDS = {
    "first_gen_tokens": list,
    "draft_tokens": list,
    "ctx_request_id": int,
    "disagg_request_id": int,
    "ctx_dp_rank": int,
    "ctx_info_endpoint": str,
    "opaque_state": bytes,
}


def write(output):
    params = output.disaggregated_params
    state = {name: value for name in KINDS if (value := getattr(params, name)) is not None}
    return msgpack.packb(state | {"prompt": _digest(output.prompt_token_ids)})


def read(state, token_ids):
    """It refuses another prompt's digest, and any name that it does not know."""
    values = msgpack.unpackb(state)
    assert values.pop("prompt") == _digest(token_ids)
    assert all(type(value) is KINDS.get(name) for name, value in values.items())
    return values


def _digest(token_ids):
    text = json.dumps(list(map(int, token_ids))).encode()
    return blake3(len(text).to_bytes(8, "little") + text).digest()
