"""vLLM as the prefill service's back end."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import asdict, replace
from typing import Any

from mmhandoff.adapters.interface import Backend, RowSource, Step, TimedRowSource
from mmhandoff.adapters.shared.launch import ON_LOOPBACK, set_defaults, start_errors
from mmhandoff.adapters.shared.sampling import bad_schema
from mmhandoff.adapters.vllm import calls
from mmhandoff.adapters.vllm.sampling import offered, sampling_params, steps
from mmhandoff.adapters.vllm.target import describe, without_tower
from mmhandoff.core import shapes
from mmhandoff.core.checked import CheckedHandoff
from mmhandoff.core.defaults import Default
from mmhandoff.core.errors import (
    InvalidRequestError,
    LeaseLostError,
    LimitExceededError,
    MMHandoffError,
)
from mmhandoff.core.sampling import Sampling
from mmhandoff.core.tensor import Lease
from mmhandoff.transport.intake import IntakeSettings
from mmhandoff.transport.threads import run_to_end

_ASKING_SECONDS = 10.0  # the longest that an answer's end waits to learn what its fetch cost
_NOT_COMPILED = "Invalid structured outputs:"  # a schema passed vLLM's check, but did not compile

ENVIRONMENT = (
    # Otherwise vLLM opens a socket to a public address to learn its own, and listens there.
    {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", **ON_LOOPBACK},
    {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
    {"VLLM_LOGGING_STREAM": "ext://sys.stderr"},  # standard output is for the address
    {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"},  # gRPC does not survive a fork
)


class VllmEngine:
    layout_features = (
        shapes.AUDIO,
        shapes.GRIDLESS,
        shapes.FRAME_LABELS,
        shapes.PLAIN_PRUNING,
        shapes.UNCUTTABLE_RUNS,
    )

    def __init__(self, backend: Backend, intake: IntakeSettings | None = None) -> None:
        set_defaults(ENVIRONMENT)
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        with start_errors("vLLM"):
            arguments = AsyncEngineArgs(**_arguments(backend, intake or IntakeSettings()))
            # The usage context sets the default batch size. Without one, a large GPU gets the
            # default of a small one.
            config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
            self._target = describe(config)  # before any weight is loaded
            self._llm = AsyncLLM.from_vllm_config(
                config,
                enable_log_requests=arguments.enable_log_requests,
                disable_log_stats=arguments.disable_log_stats,
            )
        self.model = replace(self._target.model, name=backend.name)
        self.tokenizer = self._target.tokenizer
        # vLLM's workers may have cut the context down to what their memory holds.
        self.context_tokens: int = config.model_config.max_model_len
        self.prefix_reuse = bool(config.cache_config.enable_prefix_caching)
        self.sampling_features = offered(config)

    @classmethod
    def with_intake(cls, backend: Backend, intake: IntakeSettings) -> VllmEngine:
        return cls(backend, intake)

    async def generate(
        self, checked: CheckedHandoff, rows: RowSource, sampling: Sampling
    ) -> AsyncGenerator[Step, None]:
        params = await asyncio.to_thread(sampling_params, self._llm, sampling)
        prompt, params = await self._render(checked, rows, params)
        outputs = self._outputs(prompt, params, checked, rows)
        async with AsyncExitStack() as at_end, aclosing(outputs):
            asking = None
            async for output in outputs:
                if asking is None:  # in the background, so that only the last token waits for it
                    asking = asyncio.create_task(self._credit(checked, rows, params, output))
                    at_end.push_async_callback(asyncio.wait, [asking], timeout=_ASKING_SECONDS)
                for step in steps(output, sampling.top_logprobs):
                    yield step

    def close(self) -> None:
        self._llm.shutdown()

    async def _outputs(
        self, prompt: Any, params: Any, checked: CheckedHandoff, rows: RowSource
    ) -> AsyncGenerator[Any, None]:
        # With a reasoning parser, vLLM would otherwise hold a schema back until reasoning ends.
        outputs = calls.generate(
            self._llm, self._target, prompt, params, uuid.uuid4().hex, reasoning_ended=True
        )
        needs_rows = self._fetches_in_workers(checked)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    needs_rows = False
                    yield output
        except MMHandoffError as error:
            if error.rule == "engine.refused" and _NOT_COMPILED in error.message:
                raise bad_schema("vLLM", error.message.partition(_NOT_COMPILED)[2]) from None
            # vLLM gives no cause for a failed fetch or for a grammar at a dead end. The worker
            # extension would have named a failed fetch, which leaves the grammar.
            has_no_cause = error.rule == "engine.request_failed" and error.__cause__ is None
            if has_no_cause and needs_rows:
                await _raise_if_unfetchable(checked, rows)
            if has_no_cause and params.structured_outputs and self._target.has_worker_extension:
                cause = "no token could continue the answer; see vLLM's log"
                raise bad_schema("vLLM", cause) from None
            raise

    async def _credit(
        self, checked: CheckedHandoff, rows: RowSource, params: Any, first: Any
    ) -> None:
        """Records the bytes and waits of the workers' fetch. It is called at the first token."""
        if not self._fetches_in_workers(checked):
            return
        with suppress(Exception):  # the answer itself reports an engine that has died
            costs = await calls.fetch_costs(self._llm, self._target, params)
            # If the workers cannot be asked, count the rows past the prefix hit.
            counts = [cost["bytes"] for cost in costs]
            if total := sum(counts or _leased_bytes(checked, first.num_cached_tokens or 0)):
                rows.credit(total, "vllm_worker")
            if costs and isinstance(rows, TimedRowSource):
                rows.credit_waits(costs[0]["waits"])

    def _fetches_in_workers(self, checked: CheckedHandoff) -> bool:
        return self._target.has_connector and bool(checked.handoff.leases)

    async def _render(
        self, checked: CheckedHandoff, rows: RowSource, params: Any
    ) -> tuple[Any, Any]:
        from mmhandoff.adapters.vllm.inputs import engine_input

        if self._fetches_in_workers(checked):
            return await asyncio.to_thread(calls.render_checked, checked, self._target, params)
        params = await asyncio.to_thread(calls.within_positions, checked, self._target, params)
        lent = await rows.read(checked.window(0, checked.num_tokens))
        prompt = await run_to_end(
            lambda: engine_input(checked, self._target, lent, params.max_tokens)
        )
        rows.verify()
        return prompt, params


def _leased_bytes(checked: CheckedHandoff, first_token: int) -> Iterator[int]:
    start, _ = checked.nearest_cuts(first_token)
    for index, rows, _ in checked.window(start, checked.num_tokens).placements:
        if isinstance((handle := checked.handoff.items[index].rows).source, Lease):
            yield (rows.stop - rows.start) * handle.num_bytes // handle.shape[0]


async def _raise_if_unfetchable(checked: CheckedHandoff, rows: RowSource) -> None:
    """Repeats a failed fetch here, to learn its cause when the workers cannot be asked.

    A bad file or a lost lease fails every fetch in the same way.
    """
    try:
        await rows.read(checked.window(0, checked.num_tokens))
    except (InvalidRequestError, LimitExceededError, LeaseLostError):
        raise
    except MMHandoffError:
        pass  # this fetch's own trouble, such as a full buffer, says nothing of the worker's


def _arguments(backend: Backend, intake: IntakeSettings) -> dict[str, Any]:
    from vllm import AsyncEngineArgs
    from vllm.platforms import current_platform

    given, device = backend.engine_args, current_platform.device_type
    if unknown := sorted(given.keys() - AsyncEngineArgs.__dataclass_fields__.keys()):
        raise InvalidRequestError("setting.invalid", f"vLLM has no engine arguments {unknown}")
    if "model" in given:
        raise InvalidRequestError("setting.invalid", "name the model with --model")
    if given.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
        message = "logprobs_mode must be raw_logprobs, since answers promise those"
        raise InvalidRequestError("setting.invalid", message)
    if backend.device not in ("auto", device):
        raise InvalidRequestError(
            "setting.invalid",
            f"--device is {backend.device!r} but this vLLM runs on {device!r}; choose GPUs with "
            "CUDA_VISIBLE_DEVICES",
        )
    flags: dict[str, Any] = {
        "dtype": "float32" if backend.dtype == "auto" and device == "cpu" else backend.dtype,
    }
    if not isinstance(backend.chunk_tokens, Default):
        flags["long_prefill_token_threshold"] = backend.chunk_tokens
    if not backend.prefix_cache_bytes:
        flags["enable_prefix_caching"] = False
    return without_tower(backend.folder, intake=asdict(intake), **flags | dict(given))
