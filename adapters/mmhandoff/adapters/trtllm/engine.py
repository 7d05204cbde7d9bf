"""The prefill back end. The engine batches, chunks and reuses prefixes by its own settings."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from mmhandoff.adapters.interface import Backend, RowSource, Step
from mmhandoff.adapters.models.checkpoint import first_line
from mmhandoff.adapters.shared.sampling import bad_schema, require_finite
from mmhandoff.adapters.trtllm import calls, models, target
from mmhandoff.adapters.trtllm.handles import Exports
from mmhandoff.adapters.trtllm.inputs import engine_inputs
from mmhandoff.adapters.trtllm.sampling import end_ids, ends_answer, offered, sampling_params
from mmhandoff.core import shapes
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.errors import InternalError, InvalidRequestError, LimitExceededError
from mmhandoff.core.sampling import Sampling, likeliest
from mmhandoff.transport.threads import run_to_end

_DECODE_STATE = "trtllm.decode_state"
_FINISHED = ("stop", "length", "not_finished")  # the last is how context_only may end
_GRAMMAR_FAILED = "Guided decoding error:"  # its errors cross from the worker as text
# The worker may cut its context to fit its KV cache, and tells nobody until a prompt is too long.
_TOO_LONG = ("`default_max_tokens`", "maximum context length")


class TrtllmEngine:
    layout_features = (shapes.GRIDLESS, shapes.FRAME_LABELS)

    def __init__(self, backend: Backend) -> None:
        arguments = dict(backend.engine_args)
        self._context_only = arguments.pop("context_only", False)
        if not isinstance(self._context_only, bool):
            raise InvalidRequestError("setting.invalid", "context_only must be true or false")
        self._llm = llm = target.start("LLM", replace(backend, engine_args=arguments))
        checkpoint = target.checkpoint_of(llm)
        try:
            models.require_prefill(llm, checkpoint.identity)
            if self._context_only:
                target.require_transceiver(llm)
            self.prefix_reuse = target.reuses_prefixes(llm)
        except BaseException:
            self.close()
            raise
        self.model = checkpoint.identity
        self.tokenizer = checkpoint.tokenizer.backend_tokenizer
        self.context_tokens = target.context_tokens(llm)
        self.sampling_features = offered(llm)
        self._end_ids = end_ids(checkpoint)
        self._endings: set[asyncio.Task[None]] = set()

    async def generate(
        self, checked: CheckedHandoff, rows: RowSource, sampling: Sampling
    ) -> AsyncGenerator[Step, None]:
        llm, exports, context_only = self._llm, Exports(), self._context_only
        models.require_runnable(llm, checked)
        target.require_room(llm, checked.num_tokens)
        with target.typed_errors(llm):
            params = sampling_params(sampling, self.model.format.vocab_size, checked.num_tokens)
        # The engine does not say beforehand what it has cached, so every row is fetched.
        lent = await rows.read(checked.window(0, checked.num_tokens))
        with target.typed_errors(llm), exports.reclaimed_on_error():
            build = partial(engine_inputs, llm, checked, lent, exports, context_only)
            inputs = await run_to_end(build)
            rows.verify()
            output = calls.submit(
                llm, checked, inputs, params, streaming=not context_only, context_only=context_only
            )
        del lent, build, inputs  # or they would be held until the answer ends

        num_sent = 0
        try:
            while not output.finished:
                await self._advance(output, exports)
                state = None
                if context_only and output.finished:
                    state = await run_to_end(partial(calls.decode_state, output))
                steps = self._new_steps(output, num_sent, sampling, state)
                num_sent += len(steps)
                for step in steps:
                    yield step
        finally:
            if not output.finished:
                self._abort(output, exports)

    def close(self) -> None:
        self._llm.shutdown()

    async def _advance(self, output: Any, exports: Exports) -> None:
        with target.typed_errors(self._llm):
            try:
                await _reclaiming(anext(output), exports)
            except RuntimeError as error:
                if _GRAMMAR_FAILED in str(error):
                    cause = first_line(error).partition(_GRAMMAR_FAILED)[2]
                    raise bad_schema("TensorRT-LLM", cause) from None
                if not any(words in str(error) for words in _TOO_LONG):
                    raise
                message = f"the prompt does not fit the engine's KV cache: {error}"
                raise LimitExceededError("limit.prompt_tokens", message, "token_ids") from None

    def _new_steps(
        self, output: Any, num_sent: int, sampling: Sampling, state: bytes | None
    ) -> list[Step]:
        [answer] = output.outputs
        reason = answer.finish_reason
        if output.finished and not (answer.token_ids and reason in _FINISHED):
            message = f"TensorRT-LLM ended the request as {reason!r}"
            raise InternalError("engine.request_failed", message)
        steps = []
        for index in range(num_sent, len(answer.token_ids)):
            token_id = answer.token_ids[index]
            logprobs = {id: each.logprob for id, each in answer.logprobs[index].items()}
            require_finite(logprob := logprobs[token_id])
            is_end = reason == "stop" and index == len(answer.token_ids) - 1
            is_end |= ends_answer(sampling, self._end_ids, token_id, index)
            extensions = {_DECODE_STATE: state} if state and not is_end else {}
            top = likeliest(logprobs, sampling.top_logprobs)
            steps.append(Step(token_id, logprob, is_end, output.cached_tokens, extensions, top))
        return steps

    def _abort(self, output: Any, exports: Exports) -> None:
        with suppress(Exception):  # an engine that has died has nothing to abort
            output.abort()
        if self._context_only or not output.outputs[0].token_ids:
            ending = asyncio.create_task(self._release_when_ended(output, exports))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)

    async def _release_when_ended(self, output: Any, exports: Exports) -> None:
        """The worker may yet refuse an aborted request, or answer it with handles of its own."""
        with suppress(Exception):  # nobody is left to tell
            await _reclaiming(output.aresult(), exports)
            if self._context_only:
                await run_to_end(partial(calls.decode_state, output))


async def _reclaiming(response: Awaitable[object], exports: Exports) -> None:
    """Awaits a response, and frees the request's handles if it fails.

    The error does not say whether the worker had opened them.
    """
    try:
        await response
    except Exception:
        await run_to_end(exports.reclaim)
        raise
