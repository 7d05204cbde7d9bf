"""One request to an `LLM`: a prefill, and perhaps its decoding on a separate worker.

The engine's own parameters hold handles, which work once and on one host. The decode state holds
plain values, and the decode worker takes its positions from the handoff.
"""

from __future__ import annotations

import copy
import secrets
from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from mmhandoff.adapters.trtllm import handles, models
from mmhandoff.adapters.trtllm import state as states
from mmhandoff.adapters.trtllm.handles import Exports
from mmhandoff.adapters.trtllm.inputs import (
    decode_inputs,
    engine_inputs,
    engine_salt,
    export_mrope,
    hashes_in,
)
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

_FIRST_GLOBAL_ID = 1 << 40  # the engine's own request ids are below it

_prefilled: WeakKeyDictionary[Any, states.Media] = WeakKeyDictionary()  # by context_only output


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
    models.require_runnable(llm, checked)
    require_room(llm, checked.num_tokens)
    if context_only:
        require_transceiver(llm)
    rows = [item.rows.array() for item in handoff.items]
    exports = Exports()
    with typed_errors(llm), exports.reclaimed_on_error():
        inputs = engine_inputs(llm, checked, rows, exports, context_only)
        return submit(
            llm, checked, inputs, sampling_params, streaming=streaming, context_only=context_only
        )


def submit(
    llm: Any,
    checked: CheckedHandoff,
    inputs: Any,
    sampling_params: Any,
    *,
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
    hashes = hashes_in(inputs)  # a worker in this process takes them out
    output = llm.generate_async(
        inputs,
        sampling_params=copy.copy(sampling_params),  # context_only overwrites max_tokens
        streaming=streaming,
        disaggregated_params=disaggregated,
        cache_salt=engine_salt(checked),
    )
    if context_only:
        _prefilled[output] = states.Media(states.claims_of(checked), hashes)
    return output


def decode_state(output: Any) -> bytes | None:
    """What `decode_async` needs of a finished `context_only` output, as one msgpack map.

    None if there is nothing to decode, as when the first token ended the answer. It opens CUDA
    handles, so keep it off an event loop.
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
    return states.write(params, output.prompt_token_ids, _prefilled.get(output))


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
    models.require_runnable(llm, checked)
    require_transceiver(llm)
    require_context(llm, checked.num_tokens)
    values, hashes = states.read(state, checked)
    exports = Exports()
    with typed_errors(llm), exports.reclaimed_on_error():
        mrope = export_mrope(checked, exports.add_by_value)
        values |= {f"{name}_handle": each for name, each in mrope.items()}
        return llm.generate_async(
            decode_inputs(checked, hashes, mrope),
            sampling_params=sampling_params,
            streaming=streaming,
            disaggregated_params=DisaggregatedParams(request_type="generation_only", **values),
            cache_salt=engine_salt(checked),
        )
