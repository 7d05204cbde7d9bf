"""The prefill back end. The engine batches, chunks and reuses prefixes by its own settings."""

from __future__ import annotations

import asyncio
import math
import os
import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mmhandoff.adapters.interface import Backend, RowSource, Step
from mmhandoff.adapters.trtllm import calls, target
from mmhandoff.adapters.trtllm.handles import Exports
from mmhandoff.adapters.trtllm.inputs import engine_inputs
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InternalError, InvalidRequestError, LimitExceededError
from mmhandoff.core.sampling import GREEDY_BELOW, Sampling
from mmhandoff.transport.threads import run_to_end

DECODE_STATE = "trtllm.decode_state"
_FINISHED = ("stop", "length", "not_finished")  # the last is how context_only may end


class TrtllmEngine:
    def __init__(self, backend: Backend) -> None:
        arguments = dict(backend.engine_args)
        self._context_only = arguments.pop("context_only", False)
        if not isinstance(self._context_only, bool):
            raise InvalidRequestError("setting.invalid", "context_only must be true or false")
        os.environ["TLLM_MULTIMODAL_DISAGGREGATED"] = "1"  # the workers then build no vision tower
        self._llm = llm = target.start("LLM", replace(backend, engine_args=arguments))
        if self._context_only:
            try:
                target.require_transceiver(llm)
            except InvalidRequestError:
                self.close()
                raise
        checkpoint = target.checkpoint_of(llm)
        self.model = checkpoint.identity
        self.tokenizer = checkpoint.tokenizer.backend_tokenizer
        self.context_tokens = target.context_tokens(llm)
        self.prefix_reuse = bool(llm.args.kv_cache_config.enable_block_reuse)
        self._endings: set[asyncio.Task[None]] = set()

    async def generate(
        self, checked: CheckedHandoff, rows: RowSource, sampling: Sampling
    ) -> AsyncGenerator[Step, None]:
        llm, exports = self._llm, Exports()
        target.require_room(llm, checked.num_tokens)
        # The engine does not say beforehand what it has cached, so every row is fetched.
        lent = await rows.read(checked.window(0, checked.num_tokens))
        with target.typed_errors(llm), exports.discarded_on_error():
            params = sampling_params(sampling, self.model.format.vocab_size)
            inputs = await run_to_end(partial(engine_inputs, llm, checked, lent, exports))
            rows.verify()
            only = self._context_only
            output = calls.submit(llm, checked, inputs, params, not only, only)
        del lent, inputs

        num_sent = 0
        try:
            while not output.finished:
                await self._advance(output, exports)
                steps = self._new_steps(output, num_sent)
                num_sent += len(steps)
                for step in steps:
                    yield step
        finally:
            if not output.finished:
                self._abort(output)

    def close(self) -> None:
        self._llm.shutdown()

    async def _advance(self, output: Any, exports: Exports) -> None:
        with target.typed_errors(self._llm):
            try:
                await anext(output)
            except RuntimeError as error:
                # The worker may cut its context to fit its KV cache, and tells nobody. It refuses
                # a longer prompt in these words, before it has opened anything.
                if "`default_max_tokens`" not in str(error):
                    raise
                exports.discard()
                message = f"the prompt does not fit the engine's KV cache: {error}"
                raise LimitExceededError("limit.prompt_tokens", message, "token_ids") from None

    def _new_steps(self, output: Any, num_sent: int) -> list[Step]:
        [answer] = output.outputs
        state = calls.decode_state(output) if self._context_only and output.finished else None
        reason = answer.finish_reason
        if output.finished and not (answer.token_ids and reason in _FINISHED):
            message = f"TensorRT-LLM ended the request as {reason!r}"
            raise InternalError("engine.request_failed", message)
        steps = []
        for index in range(num_sent, len(answer.token_ids)):
            token_id = answer.token_ids[index]
            logprob = answer.logprobs[index][token_id].logprob
            if not math.isfinite(logprob):
                raise InternalError("engine.not_finite", "the model's logits are NaN or infinite")
            is_end = reason == "stop" and index == len(answer.token_ids) - 1
            extensions = {DECODE_STATE: state} if state else {}
            steps.append(Step(token_id, logprob, is_end, output.cached_tokens, extensions))
        return steps

    def _abort(self, output: Any) -> None:
        with suppress(Exception):  # an engine that has died has nothing to abort
            output.abort()
        if self._context_only:
            ending = asyncio.create_task(_release_when_ended(output))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)


def sampling_params(sampling: Sampling, vocab_size: int) -> Any:
    """Stop strings are the service's to find. Values are kept within the engine's 32-bit types."""
    from tensorrt_llm import SamplingParams

    drawing: dict[str, Any] = {"temperature": 0.0}
    if sampling.temperature >= GREEDY_BELOW:
        drawing = {
            "temperature": min(sampling.temperature, 1e30),
            "top_p": max(sampling.top_p, 1e-30),
            "top_k": min(sampling.top_k, vocab_size),
            # The engine's seeds are unsigned, and its default is always the same one.
            "seed": secrets.randbits(63) if sampling.seed is None else sampling.seed % 2**64,
        }
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        logprobs=0,
        detokenize=False,
        include_stop_str_in_output=True,  # or a model's second end token would be cut off
        **drawing,
    )


async def _release_when_ended(output: Any) -> None:
    """The last response to an aborted request may still carry handles."""
    with suppress(Exception):  # one that fails carries none
        calls.decode_state(await output.aresult())
