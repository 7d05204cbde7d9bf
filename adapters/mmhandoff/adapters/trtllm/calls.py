"""One request to an `LLM`: a prefill, and perhaps its decoding on a separate worker.

The engine's own parameters hold handles, which work once and on one host. The decode state here
holds plain values, and the decode worker takes its positions from the handoff.
"""

from __future__ import annotations

import copy
import secrets
from collections.abc import Collection
from typing import Any

import msgpack

from mmhandoff.adapters.trtllm import handles
from mmhandoff.adapters.trtllm.handles import Exports
from mmhandoff.adapters.trtllm.inputs import engine_inputs, export_mrope
from mmhandoff.adapters.trtllm.target import (
    checkpoint_of,
    require_context,
    require_room,
    require_transceiver,
    typed_errors,
)
from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.keys import digest

_FIRST_GLOBAL_ID = 1 << 40  # the engine's own request ids are below it

_STATE_FIELDS = {
    "first_gen_tokens": list,
    "draft_tokens": list,
    "ctx_request_id": int,
    "disagg_request_id": int,
    "ctx_dp_rank": int,
    "ctx_info_endpoint": str,
    "opaque_state": bytes,
}


def generate_async(
    llm: Any,
    handoff: Handoff,
    sampling_params: Any = None,
    *,
    streaming: bool = False,
    context_only: bool = False,
    compatible_digests: Collection[str] = (),
) -> Any:
    """Check a handoff whose rows are inline, submit it to an `LLM`, and return its `RequestOutput`.

    A handoff may be submitted any number of times. After `context_only`, pass the finished output
    to `decode_state`, which also frees what the engine attached to it.
    """
    model = checkpoint_of(llm).identity
    checked = check(handoff, model=model, compatible_digests=compatible_digests)
    require_room(llm, checked.num_tokens)
    if context_only:
        require_transceiver(llm)
    rows = [item.rows.array() for item in handoff.items]
    exports = Exports()
    with typed_errors(llm), exports.discarded_on_error():
        inputs = engine_inputs(llm, checked, rows, exports)
        return submit(llm, checked, inputs, sampling_params, streaming, context_only)


def submit(
    llm: Any,
    checked: CheckedHandoff,
    inputs: Any,
    sampling_params: Any,
    streaming: bool,
    context_only: bool,
) -> Any:
    """Call it on the thread whose event loop will read the output."""
    from tensorrt_llm import DisaggregatedParams

    # It carries none of our handles, so any that come back on it are the worker's own.
    disaggregated = None
    if context_only:
        request_id = _FIRST_GLOBAL_ID + secrets.randbits(62)
        disaggregated = DisaggregatedParams(
            request_type="context_only", disagg_request_id=request_id
        )
    return llm.generate_async(
        inputs,
        sampling_params=copy.copy(sampling_params),  # context_only overwrites max_tokens
        streaming=streaming,
        disaggregated_params=disaggregated,
        cache_salt=checked.handoff.cache_salt or None,
    )


def decode_state(output: Any) -> bytes | None:
    """What `decode_async` needs of a finished `context_only` output, as one msgpack map.

    None if there is nothing to decode, as when the first token ended the answer.
    """
    if not output.finished:
        raise InvalidRequestError("argument.invalid", "the request has not finished")
    params = output.disaggregated_params
    if attached := handles.mrope_handles(params):
        params.mrope_position_ids_handle = params.mrope_position_deltas_handle = None
        handles.discard(attached)
    goes_on = output.outputs[0].finish_reason in ("length", "not_finished")
    if not (goes_on and getattr(params, "first_gen_tokens", None)):
        return None
    state = {name: value for name in _STATE_FIELDS if (value := getattr(params, name)) is not None}
    packed: bytes = msgpack.packb(state | {"prompt": _prompt_digest(output.prompt_token_ids)})
    return packed


def decode_async(
    llm: Any,
    handoff: Handoff,
    state: bytes,
    sampling_params: Any = None,
    *,
    streaming: bool = False,
    compatible_digests: Collection[str] = (),
) -> Any:
    """Continue on a decode worker's `LLM`, and return its `RequestOutput`. No rows are read.

    `state` tells the engine which peer to connect to, so do not take it from a stranger.
    """
    from tensorrt_llm import DisaggregatedParams

    model = checkpoint_of(llm).identity
    checked = check(handoff, model=model, compatible_digests=compatible_digests)
    require_transceiver(llm)
    require_context(llm, checked.num_tokens)
    token_ids = list(map(int, handoff.token_ids))
    values = _read_state(state, token_ids, model.format.vocab_size)
    exports = Exports()
    with typed_errors(llm), exports.discarded_on_error():
        mrope = {f"{name}_handle": each for name, each in export_mrope(checked, exports).items()}
        params = DisaggregatedParams(request_type="generation_only", **values, **mrope)
        return llm.generate_async(
            {"prompt_token_ids": token_ids},
            sampling_params=sampling_params,
            streaming=streaming,
            disaggregated_params=params,
            cache_salt=handoff.cache_salt or None,
        )


def _read_state(state: bytes, token_ids: list[int], vocab_size: int) -> dict[str, Any]:
    try:
        values = msgpack.unpackb(state)
    except (TypeError, ValueError, msgpack.UnpackException) as error:
        raise _malformed(f"is not msgpack ({error!r})") from None
    if not isinstance(values, dict) or not values.get("first_gen_tokens"):
        raise _malformed("is not what decode_state returns")
    if values.pop("prompt", None) != _prompt_digest(token_ids):
        raise _malformed("is for another prompt than the handoff's")
    for name, value in values.items():
        if type(value) is not _STATE_FIELDS.get(name) or (
            type(value) is int and not 0 <= value < 2**63
        ):
            raise _malformed(f"may not have {name!r:.80} of {value!r:.80}")
        if type(value) is list and not all(type(x) is int and 0 <= x < vocab_size for x in value):
            raise _malformed(f"has {name} that are not in the vocabulary")
    return values


def _prompt_digest(token_ids: list[int]) -> bytes:
    return digest(list(map(int, token_ids)))


def _malformed(problem: str) -> InvalidRequestError:
    return InvalidRequestError("argument.invalid", f"the decode state {problem}", "state")
