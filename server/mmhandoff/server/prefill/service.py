"""`mmhandoff.v1.PrefillService`."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import replace

from mmhandoff.adapters.interface import Engine, ReadsDeviceRows
from mmhandoff.core import features, wire
from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import Sampling
from mmhandoff.server.admission import (
    Admission,
    max_prompt_tokens,
    require_features,
    require_fit,
    service_info,
)
from mmhandoff.server.host import Stop, serving
from mmhandoff.server.listening import bind
from mmhandoff.server.prefill.text import TextStream
from mmhandoff.server.settings import PrefillSettings
from mmhandoff.server.telemetry import Metrics, Stopwatch
from mmhandoff.transport.intake import open_intake
from mmhandoff.transport.reader import Intake, RowReader
from mmhandoff.v1 import handoff_pb2, prefill_pb2


@asynccontextmanager
async def serve(
    settings: PrefillSettings, engine: Engine, stop: Stop | None = None
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives its address."""
    reads_device_rows = isinstance(engine, ReadsDeviceRows) and engine.reads_device_rows
    if settings.gpu is not None and not reads_device_rows:
        message = f"engine {settings.engine!r} takes rows from host memory, so not by CUDA IPC"
        raise InvalidRequestError("setting.invalid", message)
    server, address = bind(settings)
    with ExitStack() as resources:
        service = PrefillService(settings, engine, open_intake(settings.intake, resources))
        async with serving(server, service, settings, stop or Stop()):
            yield address


class PrefillService:
    descriptor = prefill_pb2.DESCRIPTOR.services_by_name["PrefillService"]
    listens_while_draining = False  # so callers reconnect, through any load balancer, to another

    def __init__(self, settings: PrefillSettings, engine: Engine, intake: Intake) -> None:
        self._settings = settings
        self._engine = engine
        self._intake = intake
        self.admission = Admission(settings.max_requests)
        self.metrics, buffers = Metrics(), intake.buffers
        self.metrics.gauge("held_bytes", "Rows being received.", lambda: buffers.used_bytes)
        self.metrics.queue_depth.labels("memory").set_function(lambda: buffers.num_waiting)
        self._max_tokens = max_prompt_tokens(settings.limits, engine.context_tokens)
        transports = [receiver.name for receiver in intake.receivers]
        limits = {"max_prompt_tokens": self._max_tokens}
        if chunk_tokens := getattr(engine, "chunk_tokens", None):
            limits["chunk_tokens"] = chunk_tokens
        self._info = service_info(settings, engine.model, transports, (), **limits)

    def is_idle(self) -> bool:
        return not self.admission.in_progress

    async def info(self, _: object) -> prefill_pb2.PrefillServiceInfoResponse:
        return prefill_pb2.PrefillServiceInfoResponse(
            info=self._info, prefix_reuse=self._engine.prefix_reuse
        )

    async def check(self, request: prefill_pb2.CheckRequest) -> prefill_pb2.CheckResponse:
        with self.admission.admit(is_typical=False):
            await asyncio.to_thread(self._checked, request.handoff)
        return prefill_pb2.CheckResponse()

    async def generate(
        self, request: prefill_pb2.GenerateRequest
    ) -> AsyncGenerator[prefill_pb2.GenerateResponse, None]:
        with self.admission.admit():
            watch = Stopwatch()
            sampling = Sampling.from_proto(request.sampling)
            required = [*request.required_features, *features.of_sampling(sampling)]
            require_features(required, self._info)
            checked = await asyncio.to_thread(self._checked, request.handoff)
            room = self._engine.context_tokens - checked.num_tokens
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
            rows = RowReader(checked, self._intake)
            async with aclosing(self._engine.generate(checked, rows, sampling)) as steps:
                async with rows:
                    watch.lap("check")
                    step = await anext(steps)
                watch.lap("prefill")
                for transport, num_bytes in rows.fetched_bytes.items():
                    self.metrics.row_bytes.labels(transport).inc(num_bytes)

                text = TextStream(self._engine.tokenizer, sampling.stop)
                for count in range(1, sampling.max_tokens + 1):
                    response = prefill_pb2.GenerateResponse(
                        token_ids=[step.token_id],
                        logprobs=[step.logprob],
                        text=text.push(step.token_id),
                    )
                    if step.is_end or text.has_stopped or count == sampling.max_tokens:
                        break
                    yield response
                    response = prefill_pb2.GenerateResponse()
                    if (following := await anext(steps, None)) is None:
                        break
                    step = following

            watch.lap("decode")
            watch.split("prefill", rows.waits)
            response.text += text.flush()
            finish = prefill_pb2.Finish(
                reason="stop" if step.is_end or text.has_stopped else "length",
                prompt_tokens=checked.num_tokens,
                completion_tokens=count,
                cached_tokens=step.cached_tokens,
                timings_ms=watch.timings_ms,
                fetched_bytes=rows.fetched_bytes.total(),
                extensions=step.extensions,
                transports=list(rows.fetched_bytes),
            )
            response.finish.CopyFrom(finish)
            self.metrics.observe(watch.timings_ms)
            for kind in ("prompt", "cached", "completion"):
                self.metrics.tokens.labels(kind).inc(getattr(finish, f"{kind}_tokens"))
            yield response

    def _checked(self, message: handoff_pb2.Handoff) -> CheckedHandoff:
        # Counted on the wire message: as values, tokens and runs take many times the memory.
        limits = self._settings.limits
        require_fit(len(message.token_ids), self._max_tokens)
        limits.enforce("items", len(message.items), "media items", "items")
        spans = sum(max(len(item.runs), len(item.groups)) for item in message.items)
        limits.enforce("runs", spans, "runs or frame groups", "items")
        offsets = sum(len(item.special_token_offsets) for item in message.items)
        limits.enforce("prompt_tokens", offsets, "special tokens", "items")
        return check(
            wire.from_proto(message),
            model=self._engine.model,
            compatible_digests=self._settings.compatible_digest,
            limits=limits,
        )
