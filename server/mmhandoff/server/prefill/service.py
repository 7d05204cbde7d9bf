"""`mmhandoff.v1.PrefillService`."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from mmhandoff.adapters.interface import DeclaresLayouts, DeclaresSampling, Engine, ReadsDeviceRows
from mmhandoff.core import features, shapes, wire
from mmhandoff.core.checked import CheckedHandoff, check
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import Sampling
from mmhandoff.core.tensor import Array
from mmhandoff.core.window import Window
from mmhandoff.rpc.offload import LARGE, off_loop, weight_of
from mmhandoff.server.admission import (
    Admission,
    max_prompt_tokens,
    require_features,
    require_fit,
    service_info,
)
from mmhandoff.server.calls import Stopwatch, TokenClock, current_call
from mmhandoff.server.host import Stop, serving
from mmhandoff.server.listening import bind
from mmhandoff.server.metrics import Metrics, TokenLatencies, build_labels
from mmhandoff.server.prefill.checkpoint import recommended_sampling, response_format
from mmhandoff.server.prefill.interleave import Answer, interleave
from mmhandoff.server.prefill.text import Vocabulary
from mmhandoff.server.prefill.writer import Writer
from mmhandoff.server.settings import PrefillSettings
from mmhandoff.transport.intake import Intake, open_intake
from mmhandoff.transport.reader import RowReader
from mmhandoff.v1 import handoff_pb2, prefill_pb2

_TOKEN_KINDS = ("prompt", "cached", "completion")


@asynccontextmanager
async def serve(
    settings: PrefillSettings, engine: Engine, stop: Stop | None = None
) -> AsyncIterator[str]:
    """Serves for the length of the block, and gives its address.

    `settings.model` is the checkpoint's folder, or empty if the engine has none.
    """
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
        labels, buffers = build_labels(settings, engine.model), intake.buffers
        self.metrics = metrics = Metrics("prefill", "Generate", **labels)
        metrics.gauge("held_bytes", "Rows being received.", lambda: buffers.used_bytes)
        metrics.queue_depth.labels("memory").set_function(lambda: buffers.num_waiting)
        metrics.refusals("model.mismatch")  # from zero, for its alert
        self._latencies = TokenLatencies(metrics)
        self._row_bytes = metrics.counter("row_bytes", "Rows received.", transport=())
        self._tokens = metrics.counter("tokens", "Tokens of finished answers.", kind=_TOKEN_KINDS)
        self._max_tokens = max_prompt_tokens(settings.limits, engine.context_tokens)
        transports = [receiver.name for receiver in intake.receivers]
        limits = {"max_prompt_tokens": self._max_tokens}
        if chunk_tokens := getattr(engine, "chunk_tokens", None):
            limits["chunk_tokens"] = chunk_tokens
        self._vocabulary = Vocabulary(engine.tokenizer)
        folder = Path(settings.model) if settings.model else None
        self._format = response_format(folder, self._vocabulary)
        declared = engine.sampling_features if isinstance(engine, DeclaresSampling) else ()
        offered = [name for name in features.OF_ENGINES if name in declared]
        offered += engine.layout_features if isinstance(engine, DeclaresLayouts) else ()
        offered += [
            name for name in features.OF_PREFILL if name != "parse_response" or self._format
        ]
        self._recommended = recommended_sampling(folder, offered)
        self._info = service_info(settings, engine.model, transports, offered, **limits)

    def is_idle(self) -> bool:
        return not self.admission.in_progress

    async def info(self, _: object) -> prefill_pb2.PrefillServiceInfoResponse:
        return prefill_pb2.PrefillServiceInfoResponse(
            info=self._info,
            prefix_reuse=self._engine.prefix_reuse,
            checkpoint_sampling=self._recommended,
        )

    async def check(self, request: prefill_pb2.CheckRequest) -> prefill_pb2.CheckResponse:
        with self.admission.admit(is_typical=False):
            await off_loop(_weight(request.handoff), self._checked, request.handoff)
        return prefill_pb2.CheckResponse()

    async def generate(self, request: prefill_pb2.GenerateRequest) -> Answer:
        call = current_call.get()
        call.facts["other_requests"] = self.admission.in_progress
        call.facts["items"] = len(request.handoff.items)
        call.facts["prompt_tokens"] = len(request.handoff.token_ids)
        sampling = Sampling.from_proto(request.sampling)
        with self.admission.admit(num_answers=sampling.n):
            call.watch.begin("check")
            required = [*request.required_features, *features.of_sampling(sampling)]
            require_features(required, self._info)
            _require_known_tokens(sampling, self._engine.model.format.vocab_size)
            weight = LARGE if sampling.parse_response else _weight(request.handoff)
            checked, writers = await off_loop(weight, self._prepare, request, sampling)
            room = self._engine.context_tokens - checked.num_tokens
            answers = [
                self._answer(checked, _for_engine(sampling, writer.index, room), writer)
                for writer in writers
            ]
            stream = interleave(answers, self._engine.prefix_reuse) if answers[1:] else answers[0]
            clock = TokenClock(call, self._latencies)
            async with aclosing(stream):
                async for response in stream:
                    clock.tick(response.index, len(response.token_ids))
                    yield response

    def _prepare(
        self, request: prefill_pb2.GenerateRequest, sampling: Sampling
    ) -> tuple[CheckedHandoff, list[Writer]]:
        checked, new_parser = self._checked(request.handoff), None
        # A schema holds from the first token, so its JSON is text even after an open `<think>`.
        if self._format and sampling.parse_response and not sampling.json_schema:
            new_parser = self._format.parsers(request.handoff.token_ids, sampling.tools_json)
        with_pieces = request.sampling.HasField("top_logprobs")
        parsers = (new_parser() if new_parser else None for _ in range(sampling.n))
        return checked, [
            Writer(self._vocabulary, sampling, index, with_pieces, parser)
            for index, parser in enumerate(parsers)
        ]

    def _account(self, rows: _Reader, watch: Stopwatch) -> None:
        """However an answer has ended."""
        call = current_call.get()
        for transport, num_bytes in rows.fetched_bytes.items():
            self._row_bytes(transport).inc(num_bytes)
            call.add("fetched_bytes", num_bytes)
        if rows.fetched_bytes:
            call.facts["transport"] = ",".join(rows.fetched_bytes)
        seconds = rows.unmet_seconds()
        watch.stop()
        if watch.stage == "prefill" and seconds is not None:
            watch.split("prefill", {**rows.waits, "rows": seconds})
            watch.stage = "rows"
        elif "prefill" in watch.timings_ms:
            watch.split("prefill", rows.waits)

    async def _answer(self, checked: CheckedHandoff, sampling: Sampling, writer: Writer) -> Answer:
        """The first answer stands for the request, in the metrics of its prompt and its stages."""
        call, is_first = current_call.get(), writer.index == 0
        watch = call.watch if is_first else Stopwatch()
        if not is_first:
            watch.begin("check")
        rows = _Reader(checked, self._intake)
        async with AsyncExitStack() as at_end:
            at_end.callback(self._account, rows, watch)  # last, since an engine's workers tell late
            steps = self._engine.generate(checked, rows, sampling)
            at_end.push_async_callback(steps.aclose)
            async with rows:
                watch.begin("prefill")
                step = await anext(steps)
            watch.begin("decode")
            call.facts.setdefault("cached_tokens", step.cached_tokens)
            for count in range(1, sampling.max_tokens + 1):
                response = writer.write(step)
                if step.is_end or writer.has_stopped or count == sampling.max_tokens:
                    break
                yield response
                response = prefill_pb2.GenerateResponse()
                if (following := await anext(steps, None)) is None:
                    break
                step = following

        writer.end(response)
        finish = prefill_pb2.Finish(
            reason="stop" if step.is_end or writer.has_stopped else "length",
            prompt_tokens=checked.num_tokens,
            completion_tokens=count,
            cached_tokens=step.cached_tokens,
            timings_ms=watch.timings_ms,
            fetched_bytes=rows.fetched_bytes.total(),
            extensions=step.extensions,
            transports=list(rows.fetched_bytes),
        )
        response.finish.CopyFrom(finish)
        if is_first:
            self.metrics.observe(watch.timings_ms)
        for kind in _TOKEN_KINDS if is_first else ("completion",):
            self._tokens(kind).inc(getattr(finish, f"{kind}_tokens"))
        yield response

    def _checked(self, message: handoff_pb2.Handoff) -> CheckedHandoff:
        named = message.version.required_features  # the rules refuse those that are unknown
        require_features((name for name in named if name in shapes.FEATURES), self._info)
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


class _Reader(RowReader):
    """`waits` gains a wait only once rows have come, since only they tell what it was for."""

    _asked: tuple[float, float] | None = None  # when, and the sum of `waits` then

    async def read(self, window: Window) -> list[Array]:
        self._asked = time.monotonic(), sum(self.waits.values())
        tensors = await super().read(window)
        self._asked = None
        return tensors

    def unmet_seconds(self) -> float | None:
        """Spent on rows that never came, beyond `waits`. None if the engine lacked none."""
        if self._asked is None:
            return None
        when, counted = self._asked
        return max(0.0, time.monotonic() - when - (sum(self.waits.values()) - counted))


def _weight(handoff: handoff_pb2.Handoff) -> int:
    return weight_of(handoff) + current_call.get().request_bytes


def _require_known_tokens(sampling: Sampling, vocab_size: int) -> None:
    for name in ("logit_bias", "stop_token_ids"):
        if (highest := max(getattr(sampling, name), default=0)) >= vocab_size:
            message = f"{name} has the token {highest}, but the vocabulary has {vocab_size}"
            raise InvalidRequestError("sampling.invalid", message, name)


def _for_engine(sampling: Sampling, index: int, room: int) -> Sampling:
    """One of the `n` answers, within the context. Its seed wraps as a signed 64-bit number."""
    seed = None if sampling.seed is None else (sampling.seed + index + 2**63) % 2**64 - 2**63
    max_tokens, min_tokens = min(sampling.max_tokens, room), min(sampling.min_tokens, room)
    return replace(sampling, n=1, seed=seed, max_tokens=max_tokens, min_tokens=min_tokens)
