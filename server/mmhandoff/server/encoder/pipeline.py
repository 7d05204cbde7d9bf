"""One Encode request, from a conversation to a checked handoff under lease."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast
from weakref import WeakValueDictionary

from prometheus_client import Counter

from mmhandoff.adapters.interface import (
    Encoder,
    Expansion,
    Options,
    RendersWholeChats,
    TakesPartOptions,
    TemplateInputs,
    Turn,
)
from mmhandoff.core import features, shapes, wire
from mmhandoff.core.checked import check
from mmhandoff.core.errors import (
    InternalError,
    InvalidHandoffError,
    InvalidRequestError,
    LeaseLostError,
    LimitExceededError,
)
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.keys import digest
from mmhandoff.core.tensor import Lease, TensorHandle
from mmhandoff.rpc.offload import off_loop
from mmhandoff.server.admission import max_prompt_tokens, require_fit
from mmhandoff.server.calls import Call, current_call
from mmhandoff.server.encoder import pruning
from mmhandoff.server.encoder.failures import call_back_end, is_misprediction, mispredicted, naming
from mmhandoff.server.encoder.files import Content
from mmhandoff.server.encoder.fleet import Errand, Fleet, Team
from mmhandoff.server.encoder.item import EncodedItem, EncoderContext, Source, State
from mmhandoff.server.encoder.request import Conversation, MediaPart
from mmhandoff.server.encoder.scheduler import Turns
from mmhandoff.server.encoder.store import Holding, Store, new_lease_id
from mmhandoff.server.encoder.uploads import Uploads
from mmhandoff.server.handler import RequestStream
from mmhandoff.server.settings import EncoderSettings
from mmhandoff.v1 import encoder_pb2, handoff_pb2, tensor_pb2

_log = logging.getLogger("mmhandoff.server")

_BYTES_PER_TOKEN = 32  # of an id and its positions, to judge how long the rules will take
_SMALL_PATCHES = 512  # no more than this are encoded sooner than a peer could be asked


@dataclass
class Request:
    conversation: Conversation
    team: Team
    holding: Holding
    call: Call = field(default_factory=current_call.get)
    sources: list[Source] = field(default_factory=list)
    making: list[asyncio.Task[None]] = field(default_factory=list)  # these hold its files

    @property
    def items(self) -> list[EncodedItem]:
        return [self.holding.items[source.key] for source in self.sources]


@dataclass(frozen=True)
class Pipeline:
    settings: EncoderSettings
    context: EncoderContext
    store: Store
    uploads: Uploads
    fleet: Fleet
    layout_threads: Executor
    address: str
    locate: Callable[[EncodedItem], list[tensor_pb2.Location]]
    item_counts: Callable[[str], Counter]  # by cache outcome
    # Of the requests that peers lead, by their ids.
    peers_turns: WeakValueDictionary[str | None, Turns] = field(default_factory=WeakValueDictionary)

    @property
    def max_tokens(self) -> int:
        return max_prompt_tokens(self.settings.limits, self.context.backend.context_tokens)

    async def run(
        self, conversation: Conversation, stream: RequestStream
    ) -> encoder_pb2.EncodeResponse:
        first = stream.first
        team = Team(self.fleet, first.encoders, stream.token, Turns(), leads=True)
        async with self.receiving(conversation, team, stream) as request:
            for retries in reversed(range(len(request.sources) + 1)):
                try:
                    handoff = await self._encode(request, first)
                    break
                except LeaseLostError as error:  # each file can contradict its headers once
                    if not (retries and is_misprediction(error)):
                        raise
                    request.call.add("retries", 1)
        request.call.watch.stop()
        seconds, timings = self.store.lease_seconds, request.call.watch.timings_ms
        return encoder_pb2.EncodeResponse(
            handoff=handoff, lease_seconds=seconds, timings_ms=timings
        )

    @asynccontextmanager
    async def receiving(
        self,
        conversation: Conversation,
        team: Team,
        stream: RequestStream,
        *,
        waits: bool = True,
        keeps: bool = True,
    ) -> AsyncIterator[Request]:
        """A request with its files. It `waits` for room for them, and `keeps` them for later."""
        request = Request(conversation, team, Holding(self.store))
        request.call.watch.begin("upload")
        request.call.facts["items"] = len(conversation.media)
        options, uploads = self._options_for(conversation), self.uploads
        seconds = self.settings.reserve_seconds if waits else 0
        share = await uploads.reserve(conversation.media, seconds)
        try:
            with closing(request.holding):
                received = await uploads.receive(conversation, stream, share, keeps)
                request.call.watch.begin("process")
                parts = zip(conversation.media, received, options, strict=True)
                for part, contents, own in parts:
                    request.sources.append(self._source(request, part, contents, own))
                yield request
        finally:
            if making := [task for task in request.making if not task.done()]:
                done = asyncio.gather(*making, return_exceptions=True)
                done.add_done_callback(lambda _: share.release())
            else:
                share.release()

    def _options_for(self, conversation: Conversation) -> list[Options]:
        """One for each item."""
        backend, model = self.context.backend, self.context.backend.model
        for part in conversation.media:
            if (modality := part.origin.modality) not in (taken := model.format.pad_ids):
                field = part.origin.field
                message = f"{field} is {modality}, but this {model.family} takes {', '.join(taken)}"
                raise InvalidRequestError("request.unsupported", message, field)
        has_frames = model.position_scheme == "mrope" or shapes.label_side(model.format)
        if conversation.pruning_rate and not has_frames:
            raise InvalidRequestError(
                "pruning.unsupported",
                f"video_pruning_rate compares a video's frames, but {model.family} has neither a "
                "grid nor a run for each",
                "video_pruning_rate",
            )
        of_chat = backend.options_for(conversation.options, conversation.modalities)

        def of_part(part: MediaPart) -> Options:
            modality, given = part.origin.modality, conversation.options_for(part)
            is_usual = given is conversation.options
            shared = of_chat if is_usual else backend.options_for(given, conversation.modalities)
            if not part.options:
                return shared[modality]
            with naming(part.origin):  # only a back end that declares so gets here
                takes = cast(TakesPartOptions, backend)
                return takes.options_for_part(shared[modality], part.options, modality)

        return [of_part(part) for part in conversation.media]

    def _source(
        self, request: Request, part: MediaPart, contents: Sequence[Content], own: Options
    ) -> Source:
        """The key stands for everything on which an item's rows and expansion depend."""
        model, conversation = self.context.backend.model, request.conversation
        media = part.media([each.data for each in contents])
        rate = conversation.pruning_rate if media.modality == "video" else 0.0
        facts = ["item", media.modality, own, rate, model.facts(), conversation.cache_salt]
        key = digest([*facts, part.sampling], *(each.digest for each in contents))
        errand = Errand(request.team, conversation, part, len(request.sources), contents)
        return Source(key, media, own, rate, errand)

    async def _encode(
        self, request: Request, first: encoder_pb2.EncodeRequest
    ) -> handoff_pb2.Handoff:
        await self.plan(request)
        layout = await self.lay_out(request)
        await self.start(request)
        items = request.items

        # A round trip would cost more than carrying so few rows in the handoff.
        inline = sum(item.handle.num_bytes for item in items) <= self.settings.inline_bytes
        # An SDK encodes again only once, so no other file of this request may fail it then.
        is_retry = any(item.key in self.context.mispredicted for item in items)
        early = first.return_early and not inline and not is_retry
        request.call.watch.begin("vision")
        # A pruned video's layout depends on its rows.
        await self._all_reach(
            request, lambda item: State.ENCODING if early and not item.pruning_rate else State.WHOLE
        )
        handoff = await self.checked(request, layout, inline)
        for part, item, entry in zip(request.conversation.media, items, handoff.items, strict=True):
            if not inline:
                self.store.grant(entry.rows.lease.id, item, part.origin, first.encode_id)
        if pending := [item for item in items if item.state is not State.WHOLE]:
            request.call.facts["items_pending"] = len(pending)
            _log_when_made(pending)
        return handoff

    async def plan(self, request: Request) -> None:
        request.call.watch.begin("process")
        whole_items = self.context.whole_items
        new: list[Source] = []
        is_new = not all(self.store.has(source.key) for source in request.sources)
        try:
            async with whole_items.turn() if whole_items and is_new else nullcontext():
                await self._plan_each(request, new)
            grids = (item.expansion.grid for item in request.items if not item.slot)
            request.team.is_worthwhile = sum(g.t * g.h * g.w for g in grids) > _SMALL_PATCHES
            request.call.facts["row_bytes"] = sum(item.handle.num_bytes for item in request.items)
        finally:
            for source in new:
                if not source.stretch_of:
                    self._count(request, "peer" if source.errand.home() else "miss")

    async def _plan_each(self, request: Request, new: list[Source]) -> None:
        def make(source: Source) -> EncodedItem:
            request.making.append((item := EncodedItem(source, self.context)).task)
            return item

        num_rows = 0
        for part, source in zip(request.conversation.media, request.sources, strict=True):
            if self.store.has(source.key):
                self._count(request, "hit")
            else:
                new.append(source)
            item = request.holding.find(source.key, partial(make, source))
            with naming(part.origin):
                await item.reaches(State.PLANNED)
            what = f"bytes of {part.origin.field}'s rows"
            self.settings.limits.enforce("tensor_bytes", item.handle.num_bytes, what)
            if not source.stretch_of:  # which is not pruned yet
                self._require_fit(request, num_rows := num_rows + item.num_kept, "at least ")

    def _count(self, request: Request, outcome: str) -> None:
        self.item_counts(outcome).inc()
        request.call.add(f"items_{outcome}", 1)

    async def start(self, request: Request) -> None:
        """Reserves the rows of planned items, and sets the tower to work."""
        request.call.watch.begin("reserve")
        expansions = [item.expansion for item in request.items]
        await request.holding.reserve()
        await self._all_reach(request, lambda _: State.ENCODING)
        if expansions != [item.expansion for item in request.items]:  # one was made again meanwhile
            raise mispredicted()
        places = reversed(list(zip(request.items, request.sources, strict=True)))
        if jobs := {item.job: source.errand.place for item, source in places if item.job}:
            self.context.scheduler.submit(jobs, request.team.turns)

    async def lay_out(self, request: Request) -> Handoff:
        request.call.watch.begin("layout")
        conversation, items, backend = request.conversation, request.items, self.context.backend
        expansions = (item.expansion for item in items)

        def expand(part: str | MediaPart) -> str | Expansion:
            return part if isinstance(part, str) else next(expansions)

        turns = [
            Turn(role, content if isinstance(content, str) else tuple(map(expand, content)), extras)
            for role, content, extras in conversation.turns
        ]
        lay_out = partial(backend.lay_out, turns)
        if conversation.inputs != TemplateInputs():  # only a back end that declares so gets here
            whole = cast(RendersWholeChats, backend)
            lay_out = partial(whole.lay_out_chat, turns, conversation.inputs)
        loop = asyncio.get_running_loop()
        layout = await loop.run_in_executor(self.layout_threads, call_back_end, lay_out)
        num_dropped = sum(item.num_pads for item in layout.items) - sum(i.num_kept for i in items)
        request.call.facts["prompt_tokens"] = num_tokens = len(layout.token_ids) - num_dropped
        self._require_fit(request, num_tokens)
        return layout

    def _require_fit(self, request: Request, num_tokens: int, qualifier: str = "") -> None:
        try:
            require_fit(num_tokens, self.max_tokens, qualifier)
        except LimitExceededError as error:
            if "video" not in request.conversation.modalities:
                raise
            hint = "for fewer frames, give a lower fps or num_frames in mm_processor_kwargs"
            raise LimitExceededError(error.rule, f"{error.message}; {hint}", error.field) from None

    async def _all_reach(self, request: Request, state: Callable[[EncodedItem], State]) -> None:
        for part, item in zip(request.conversation.media, request.items, strict=True):
            with naming(part.origin):
                await item.reaches(state(item))

    async def checked(self, request: Request, layout: Handoff, inline: bool) -> handoff_pb2.Handoff:
        """Its leases are still to be granted."""
        request.call.watch.begin("layout")
        items, conversation = request.items, request.conversation
        handles = [TensorHandle.inline(i.rows) if inline else self._leased(i) for i in items]

        def complete() -> handoff_pb2.Handoff:
            pruned = pruning.prune(layout, [item.mask for item in items])
            described = (
                replace(entry, content_key=item.content_key, rows=handle)
                for entry, item, handle in zip(pruned.items, items, handles, strict=True)
            )
            handoff = replace(pruned, items=tuple(described), cache_salt=conversation.cache_salt)
            try:
                check(handoff, model=self.context.backend.model, limits=self.settings.limits)
            except InvalidHandoffError as error:
                message = f"the encoder's back end made an invalid handoff: {error.message}"
                raise InternalError(error.rule, message, error.field) from None
            return wire.to_proto(handoff)

        message = await off_loop(len(layout.token_ids) * _BYTES_PER_TOKEN, complete)
        for item in items:
            item.has_passed_rules = True
        return message

    def _leased(self, item: EncodedItem) -> TensorHandle:
        lease = Lease(
            new_lease_id(),
            self.address,
            expires_at=time.time() + self.store.lease_seconds,
            locations=tuple(location.SerializeToString() for location in self.locate(item)),
            pending=item.state is not State.WHOLE,
        )
        return replace(item.handle, source=lease)


def _log_when_made(items: Sequence[EncodedItem]) -> None:
    """An early Encode's line cannot tell of the tower, and the engine may write none of ours."""
    began = time.perf_counter()

    def log(_: object) -> None:
        errors = (item.error for item in items if item.state is not State.WHOLE)
        error = next(filter(None, errors), None)
        outcome = {"code": error.code, "rule": error.rule} if error else {"code": "OK"}
        milliseconds = round((time.perf_counter() - began) * 1000, 1)
        _log.info("Rows", extra={"facts": {**outcome, "ms": milliseconds, "items": len(items)}})

    asyncio.gather(*(item.task for item in items), return_exceptions=True).add_done_callback(log)


def features_of(backend: Encoder) -> list[str]:
    """What a pipeline with this back end honours."""
    of_templates = features.OF_TEMPLATES if isinstance(backend, RendersWholeChats) else ()
    of_parts = [features.PART_OPTIONS] if isinstance(backend, TakesPartOptions) else []
    return [*of_templates, *of_parts, features.FRAME_LIST, features.UUID, features.AUDIO]
