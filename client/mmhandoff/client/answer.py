"""What a generation gives back: a stream of deltas, and then the whole answer."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

from mmhandoff.core.errors import CallCancelledError
from mmhandoff.core.handoff import Handoff
from mmhandoff.rpc import fork
from mmhandoff.v1 import chat_pb2, prefill_pb2


class Candidate(NamedTuple):
    """One of the likeliest tokens at a step."""

    token_id: int
    logprob: float
    piece: bytes  # the token's bytes, which may be part of a character


class ToolCall(NamedTuple):
    """A call that the model made of one of the request's tools."""

    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Delta:
    """What has been generated since the previous delta.

    Attributes:
        text: It lags the tokens while a character or a stop string is unfinished.
        token_ids: The new tokens.
        logprobs: One for each token, before any sampling option.
        index: Which of the request's `n` answers this belongs to.
        finish_reason: "stop" or "length" on an answer's last delta, and otherwise None.
        pieces: Each token's bytes, if the request has `logprobs` or `top_logprobs`.
        top_logprobs: For each token, the likeliest candidates, if the request has `top_logprobs`.
            A candidate has `token_id`, `logprob` and `piece`, which is its bytes.
        reasoning: The model's new reasoning, if the request has `parse_response`.
        tool_calls: The calls that have become whole, if the request has `parse_response`. A call
            has `name`, and `arguments` as JSON text.
    """

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    _: KW_ONLY
    index: int = 0
    finish_reason: str | None = None
    pieces: tuple[bytes, ...] = ()
    top_logprobs: tuple[tuple[Candidate, ...], ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Usage:
    """What a request cost.

    Attributes:
        prompt_tokens: The length of the prompt, with every placeholder expanded.
        completion_tokens: The tokens generated, in all `n` answers.
        total_tokens: The sum of those two.
        cached_tokens: The prompt tokens that came from the prefix cache.
        fetched_bytes: The bytes of embeddings that the prefill service fetched from encoders.
    """

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int
    fetched_bytes: int


@dataclass(frozen=True)
class Answer:
    """A finished generation, from a stream's `result()`.

    Attributes:
        text, token_ids, logprobs, finish_reason: As in `Delta`, for the whole first answer.
        usage: Counts of tokens and bytes.
        timings: "transport", and milliseconds under "<stage>_ms". The stages' names may change.
        extensions: The engine's own metadata, as one msgpack object for each name.
        handoff: The handoff that was answered. After a retry, it is the new one.
        choices: Each of the request's `n` answers, joined into one `Delta`, in order.
    """

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: str
    usage: Usage
    timings: Mapping[str, float | str]
    extensions: Mapping[str, bytes]
    handoff: Handoff = field(repr=False)
    choices: tuple[Delta, ...] = field(default=(), repr=False, kw_only=True)


def read_delta(response: prefill_pb2.GenerateResponse) -> Delta:
    """This runs for every token, so it slices repeated fields, which is cheaper than iterating."""
    tops, calls = response.top_logprobs[:], response.tool_calls[:]
    return Delta(
        response.text,
        tuple(response.token_ids[:]),
        tuple(response.logprobs[:]),
        index=response.index,
        finish_reason=response.finish.reason or None,
        pieces=tuple(response.pieces[:]),
        top_logprobs=tuple(map(_candidates, tops)),
        reasoning=response.reasoning,
        tool_calls=tuple(map(_tool_call, calls)),
    )


def _candidates(top: prefill_pb2.TopLogprobs) -> tuple[Candidate, ...]:
    return tuple(Candidate(each.token_id, each.logprob, each.piece) for each in top.candidates)


def _tool_call(call: chat_pb2.ToolCall) -> ToolCall:
    return ToolCall(call.name, call.arguments_json)


def assemble(
    deltas: Sequence[Sequence[Delta]],
    finishes: Sequence[prefill_pb2.Finish],
    handoff: Handoff,
    earlier_timings: Mapping[str, float],
) -> Answer:
    """`deltas` and `finishes` have an entry for each of the `n` answers."""
    choices, finish = tuple(map(_joined, deltas)), finishes[0]
    completion_tokens = sum(each.completion_tokens for each in finishes)
    return Answer(
        text=choices[0].text,
        token_ids=choices[0].token_ids,
        logprobs=choices[0].logprobs,
        finish_reason=finish.reason,
        usage=Usage(
            prompt_tokens=finish.prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=finish.prompt_tokens + completion_tokens,
            cached_tokens=finish.cached_tokens,
            fetched_bytes=sum(each.fetched_bytes for each in finishes),
        ),
        timings={
            **earlier_timings,
            # Both services may have waited for the vision tower.
            **{
                stage: round(ms + earlier_timings.get(stage, 0), 3)
                for stage, ms in named_timings(finish.timings_ms).items()
            },
            "transport": ",".join(finish.transports) or "none",
        },
        extensions=dict(finish.extensions),
        handoff=handoff,
        choices=choices,
    )


def _joined(deltas: Sequence[Delta]) -> Delta:
    sequences: dict[str, Any] = {
        name: tuple(entry for delta in deltas for entry in getattr(delta, name))
        for name in ("token_ids", "logprobs", "pieces", "top_logprobs", "tool_calls")
    }
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        **sequences,
    )


def openai_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def named_timings(timings_ms: Mapping[str, float]) -> dict[str, float]:
    return {f"{stage}_ms": round(timings_ms[stage], 3) for stage in sorted(timings_ms)}


Emit = Callable[[Delta], None]


class AsyncStream:
    """A generation in progress. Iterate over it for `Delta`s, await `result()`, or do both.

    The call starts at the first read. It is cancelled by `cancel()`, by the end of an `async with`
    block, by cancelling a task that is reading, and by dropping the stream.
    """

    def __init__(self, _produce: Callable[[Emit], Awaitable[Answer]]) -> None:
        self._produce = _produce
        self._deltas: asyncio.Queue[Delta | None] = asyncio.Queue()
        self._task: asyncio.Future[Answer] | None = None

    def _started(self) -> asyncio.Future[Answer]:
        fork.require_grpc()
        if self._task is None:
            # Neither closure may hold `self`, or dropping the stream would not cancel it.
            deltas = self._deltas
            self._task = asyncio.ensure_future(self._produce(deltas.put_nowait))
            self._task.add_done_callback(lambda _: deltas.put_nowait(None))
        return self._task

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Delta:
        self._started()
        try:
            delta = await self._deltas.get()
        except asyncio.CancelledError:
            await self.cancel()
            raise
        if delta is not None:
            return delta
        self._deltas.put_nowait(None)  # the end stays readable
        await self.result()
        raise StopAsyncIteration

    async def result(self) -> Answer:
        """Wait for the end, and return the whole answer, including any deltas already read."""
        task = self._started()
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            await self.cancel()
            raise
        if task.cancelled():
            raise CallCancelledError("rpc.cancelled", "the stream was cancelled")
        return task.result()

    async def cancel(self) -> None:
        """Stop the work on both services, and release what it holds. Harmless after the end."""
        if fork.has_lost_grpc():  # the call belongs to the parent process
            return
        task = self._started()
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel()

    def __del__(self) -> None:
        if self._task and not self._task.done() and not self._task.get_loop().is_closed():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
