"""The generate worker: a request and an encoder's offer in, tokens out."""

from __future__ import annotations

import asyncio
import json
import logging
import random
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any

from dynamo.llm.exceptions import HttpError, InvalidArgument

from mmhandoff.adapters.dynamo import hop
from mmhandoff.adapters.dynamo.reply import Chunk, OpenReasoning, Reply, last_chunks
from mmhandoff.adapters.dynamo.request import Preprocessed, read_request
from mmhandoff.adapters.shared.refusals import CALLERS_FAULT, TRANSIENT
from mmhandoff.client import Answer, AsyncClient
from mmhandoff.core import errors
from mmhandoff.core.envelope import from_json
from mmhandoff.core.errors import LeaseLostError, MMHandoffError, UnavailableError
from mmhandoff.core.handoff import Handoff

_log = logging.getLogger("mmhandoff.dynamo")

_NO_HANDOFF = (*TRANSIENT, errors.OverloadedError)

_QUIET_SECONDS = 1.0  # without a token, after which an empty chunk is sent
_MAX_ASKED = 3  # encode workers that are tried for one request
_CLAIM_TIMEOUT = 5.0

Source = hop.Result | int  # what the hop brought, or the id of a worker to ask


class GenerateWorker:
    def __init__(self, client: AsyncClient, encoders: Encoders, parses_reasoning: bool) -> None:
        self._client = client
        self._encoders = encoders
        self._reasoning = OpenReasoning() if parses_reasoning else None

    async def generate(self, request: Preprocessed, context: Any) -> AsyncIterator[Chunk]:
        # The work is a task, so that it ends with its caller even if nobody reads this again.
        chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()
        work = asyncio.create_task(self._answer(request, context, chunks.put_nowait))
        work.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while chunk := await _next_or_empty(chunks):
                yield chunk
            for chunk in last_chunks(work.result()):
                yield chunk
        except MMHandoffError as error:
            if not context.is_stopped():
                raise _for_the_caller(error, context) from None
        finally:
            work.cancel()

    async def _answer(
        self, request: Preprocessed, context: Any, emit: Callable[[Chunk], None]
    ) -> Answer:
        body = read_request(request)
        curable: tuple[type[MMHandoffError], ...]  # what another handoff could cure just now

        async def stream(handoff: Handoff, release: Callable[[], None]) -> Answer:
            nonlocal curable
            reply = Reply("top_logprobs" in body, await self._opening(handoff, body, context))
            sampling = await self._sampling(body)
            deltas = self._client.generate(handoff, sampling, request_id=hop.request_id(context))
            async with deltas:
                async for delta in deltas:
                    curable = ()
                    release()  # a first token means that the rows have been used
                    emit(reply.chunk(delta))
                return await deltas.result()

        failure: MMHandoffError = UnavailableError(
            "dynamo.no_handoff", "the request came with no handoff, and there is no encode worker"
        )
        unknown = None
        sources = self._encoders.sources(request, context)
        while (source := next(sources, None)) is not None:
            curable = _NO_HANDOFF
            try:
                async with self._encoders.claim(source, request, context) as (handoff, release):
                    curable = TRANSIENT
                    return await hop.unless_stopped(context, stream(handoff, release))
            except curable as error:
                _log.warning("request %s needs another handoff: %s", context.id(), error)
                failure = error
                if error.rule == "lease.mispredicted" and not request.get(hop.NOT_EARLY):
                    # Any encoder would plan it wrongly, but this one may hold the other items.
                    request = {**request, hop.NOT_EARLY: True}
                    sources = chain([_worker_of(source)], sources)
            except errors.InvalidRequestError as error:
                if error.rule != "media.uuid_unknown":
                    raise
                if not unknown:  # Dynamo picks a worker with no regard to where the media went
                    unknown, sources = error, self._encoders.all_but(source)
        # An overloaded encoder may still have the media, so the caller should retry. If only a lost
        # encoder could have had it, the caller must send the media again.
        raise unknown if unknown and not isinstance(failure, errors.OverloadedError) else failure

    async def _opening(self, handoff: Handoff, body: Mapping[str, Any], context: Any) -> str:
        # A schema holds from the first token, so such an answer has no reasoning.
        if not self._reasoning or "response_format" in body:
            return ""
        return await self._reasoning.opening(handoff, partial(self._encoders.lay_out, context))

    async def _sampling(self, body: dict[str, Any]) -> dict[str, Any]:
        """Dynamo writes a plain `logprobs: true` as `top_logprobs: 1`, and any engine has that."""
        if body.get("top_logprobs") != 1:
            return body
        features = (await self._client.prefill_info()).info.features
        return body if "top_logprobs" in features else body | {"top_logprobs": 0}


def _worker_of(source: Source) -> int:
    return source if isinstance(source, int) else int(source["worker"])


async def _next_or_empty(chunks: asyncio.Queue[Chunk | None]) -> Chunk | None:
    """The next chunk, or an empty one after a quiet spell.

    If the caller left during the hop, Dynamo finds that out only by failing to send a chunk.
    """
    getting = asyncio.create_task(chunks.get())
    try:
        await asyncio.wait([getting], timeout=_QUIET_SECONDS)
        return getting.result() if getting.done() else {"token_ids": [], "text": ""}
    finally:
        getting.cancel()


def _for_the_caller(error: MMHandoffError, context: Any) -> Exception:
    # A `lease.` rule, such as an encoder that prefill may not fetch from, is the operator's
    # mistake.
    is_callers = isinstance(error, CALLERS_FAULT) and not error.rule.startswith("lease.")
    if is_callers or error.rule == "version.feature_unsupported":
        refusal: Exception = InvalidArgument(str(error))
    else:
        # The front end passes on the text of no other kind of error.
        _log.error("request %s failed: %s", context.id(), error)
        status = 429 if isinstance(error, errors.OverloadedError) else 500
        refusal = HttpError(503 if isinstance(error, TRANSIENT) else status, str(error))
    return refusal


class Encoders:
    """The encode workers, as Dynamo's discovery shows them."""

    def __init__(self, encode: Any, hold: Any) -> None:
        """Takes Dynamo's clients of the two endpoints."""
        self._encode = encode
        self._hold = hold

    def sources(self, request: Preprocessed, context: Any) -> Iterator[Source]:
        """Where to get a handoff, in order: the hop's result, and then encode workers to ask.

        The front end skips the hop for a chat with no media, and goes on without a result if the
        hop fails.
        """
        last = None
        if result := request.get("encoder_result"):
            last = result.get("worker")
            yield result
        elif request.get("multi_modal_data"):
            _log.warning("request %s has media, but the hop brought no handoff", context.id())
        workers = self._encode.instance_ids()
        workers.sort(key=lambda worker: (str(worker) == last, random.random()))
        yield from workers[:_MAX_ASKED]

    def all_but(self, source: Source) -> Iterator[Source]:
        return (worker for worker in self._encode.instance_ids() if worker != _worker_of(source))

    async def lay_out(self, context: Any, text: str) -> Handoff:
        """The prompt of a chat that is only this text."""
        chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": text}]}]}
        request = {"token_ids": list(json.dumps(chat).encode())}
        failure: MMHandoffError = UnavailableError("dynamo.no_handoff", "there is no encode worker")
        for source in self.sources(request, context):
            try:
                async with self.claim(source, request, context) as (handoff, _):
                    return handoff
            except _NO_HANDOFF as error:
                failure = error
        raise failure

    @asynccontextmanager
    async def claim(
        self, source: Source, request: Preprocessed, context: Any
    ) -> AsyncIterator[tuple[Handoff, Callable[[], None]]]:
        """A handoff that is held until the block ends, and a function to release it sooner."""
        if isinstance(source, int):
            asking = _call(self._encode, source, request, context)
            result = (await hop.unless_stopped(context, asking))[0]["encoder_result"]
        else:
            result = source
        hop.raise_refusal(result)
        if not str(result.get("worker")).isdecimal():
            raise LeaseLostError("dynamo.not_offered", "the result is not an encode worker's")

        # Claimed even if the caller has gone, since that is the quick way to free the leases.
        holding = context.detached(context.id())
        ticket = {"ticket": hop.ticket(context, result)}
        try:
            claiming = _call(self._hold, int(result["worker"]), ticket, holding, _CLAIM_TIMEOUT)
            reply, _open_call = await claiming
            if not reply["held"]:
                message = "the handoff was not offered for this request, or the offer has lapsed"
                raise LeaseLostError("dynamo.not_offered", message)
            yield from_json(result["envelope"]), holding.stop_generating
        finally:
            holding.stop_generating()


async def _call(
    client: Any, worker: int, request: Mapping[str, Any], context: Any, timeout: float | None = None
) -> tuple[Mapping[str, Any], object]:
    """The first reply, and the call, which ends when it is dropped."""

    async def call() -> tuple[Mapping[str, Any], object]:
        replies = await client.direct(request, worker, annotated=False, context=context)
        return await anext(replies), replies

    try:
        return await asyncio.wait_for(call(), timeout)
    except Exception as error:  # Dynamo raises plain exceptions as well as its own
        message = f"encode worker {worker:x} gave no answer ({error!r:.300})"
        raise UnavailableError("dynamo.no_handoff", message) from None
