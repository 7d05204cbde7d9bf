"""One Encode request, from a conversation to a checked handoff under lease."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar, cast

from mmhandoff.adapters.interface import (
    Encoder,
    Expansion,
    Media,
    Options,
    RendersWholeChats,
    SampledVideo,
    TemplateInputs,
    Turn,
)
from mmhandoff.core.checked import check
from mmhandoff.core.errors import (
    InternalError,
    InvalidHandoffError,
    InvalidRequestError,
    MMHandoffError,
)
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.keys import digest
from mmhandoff.core.model import ModelIdentity
from mmhandoff.core.tensor import Lease, TensorHandle, bytes_of
from mmhandoff.media import download
from mmhandoff.server.admission import max_prompt_tokens, require_fit
from mmhandoff.server.encoder import pruning
from mmhandoff.server.encoder.item import EncodedItem, EncoderContext
from mmhandoff.server.encoder.request import Conversation, MediaPart, sampled_video
from mmhandoff.server.encoder.store import Store, new_lease_id
from mmhandoff.server.settings import EncoderSettings
from mmhandoff.server.telemetry import Stopwatch
from mmhandoff.v1 import chat_pb2, tensor_pb2

T = TypeVar("T")


class _Job(NamedTuple):
    part: MediaPart
    key: bytes
    make: Callable[[], EncodedItem]


@dataclass(frozen=True)
class Pipeline:
    settings: EncoderSettings
    backend: Encoder
    context: EncoderContext
    store: Store
    address: str
    locate: Callable[[EncodedItem], list[tensor_pb2.Location]]

    @property
    def max_tokens(self) -> int:
        return max_prompt_tokens(self.settings.limits, self.backend.context_tokens)

    def options_for(self, conversation: Conversation) -> Mapping[str, Options]:
        """Refuses what can be refused before any media is uploaded."""
        model = self.backend.model
        if conversation.pruning_rate and model.position_scheme != "mrope":
            raise InvalidRequestError(
                "pruning.unsupported",
                f"video_pruning_rate needs mRoPE, but {model.family} has plain positions",
                "video_pruning_rate",
            )
        modalities = {part.modality for part in conversation.media}
        return self.backend.options_for(conversation.options, modalities)

    async def run(
        self,
        conversation: Conversation,
        options: Mapping[str, Options],
        uploads: list[bytearray],
        early: bool,
        watch: Stopwatch,
    ) -> Handoff:
        with ExitStack() as holds:
            jobs = await self._jobs(conversation, options, uploads, watch)
            items = await self._prepare(jobs, holds)
            if self.store.forget_if_in_the_way(items):
                holds.close()
                items = await self._prepare(jobs, holds)
            del jobs  # and with them the media's bytes
            watch.lap("process")
            layout = await self._lay_out(conversation, items)
            watch.lap("layout")
            await self.store.start(items)
            watch.lap("reserve")

            # A round trip would cost more than carrying so few rows in the handoff.
            inline = sum(item.handle.num_bytes for item in items) <= self.settings.inline_bytes
            for part, item in zip(conversation.media, items, strict=True):
                # A pruned video's layout depends on its rows.
                needs_rows = not early or item.pruning_rate or inline
                await _for_part(part, item.whole() if needs_rows else item.placed())
            watch.lap("vision")
            handoff = self._complete(layout, items, inline, conversation.cache_salt)
            self._check(handoff)
            for described, item in zip(handoff.items, items, strict=True):
                item.has_passed_rules = True
                if isinstance(described.rows.source, Lease):
                    self.store.grant(described.rows.source.id, item)
            watch.lap("layout")
            return handoff

    async def _jobs(
        self,
        conversation: Conversation,
        options: Mapping[str, Options],
        uploads: list[bytearray],
        watch: Stopwatch,
    ) -> list[_Job]:
        jobs, salt = [], conversation.cache_salt
        download_bytes = self.settings.limits.max_media_bytes - sum(map(len, uploads))
        for part in conversation.media:
            media = Media(part.modality, data := uploads.pop(0))
            if isinstance(part.wire, chat_pb2.SampledFrames):
                media = Media(part.modality, sampled_video(part.wire, data))
            elif part.wire.HasField("url"):
                watch.lap("process")
                fetched = await _for_part(part, self._download(part.wire.url, download_bytes))
                watch.lap("download")
                download_bytes -= len(fetched)
                media = Media(part.modality, fetched)
            own = options[part.modality]
            rate = conversation.pruning_rate if part.modality == "video" else 0.0
            key = await asyncio.to_thread(_content_key, media, own, rate, self.backend.model, salt)
            prepare = partial(self.backend.prepare, media, own)
            jobs.append(_Job(part, key, partial(EncodedItem, key, prepare, rate, self.context)))
        return jobs

    async def _prepare(self, jobs: Sequence[_Job], holds: ExitStack) -> list[EncodedItem]:
        items, num_rows = [], 0
        for part, key, make in jobs:
            self.context.metrics.items.labels("hit" if self.store.has(key) else "miss").inc()
            item = holds.enter_context(self.store.holding(self.store.find(key, make)))
            items.append(item)
            await _for_part(part, item.prepared())
            what = f"bytes of {part.field}'s rows"
            self.settings.limits.enforce("tensor_bytes", item.handle.num_bytes, what)
            require_fit(num_rows := num_rows + self._num_kept(item), self.max_tokens, "at least ")
        return items

    async def _download(self, url: str, max_bytes: int) -> bytes:
        hosts, seconds = self.settings.allow_media_host, self.settings.media_timeout
        return await download(url, hosts, max_bytes=max_bytes, timeout=seconds)

    async def _lay_out(self, conversation: Conversation, items: Sequence[EncodedItem]) -> Handoff:
        expansions = (item.expansion for item in items)

        def expand(part: str | MediaPart) -> str | Expansion:
            return part if isinstance(part, str) else next(expansions)

        turns = [
            Turn(role, content if isinstance(content, str) else tuple(map(expand, content)), extras)
            for role, content, extras in conversation.turns
        ]
        lay_out = partial(self.backend.lay_out, turns)
        if conversation.inputs != TemplateInputs():  # only a back end that declares so gets here
            whole = cast(RendersWholeChats, self.backend)
            lay_out = partial(whole.lay_out_chat, turns, conversation.inputs)
        loop = asyncio.get_running_loop()
        layout = await loop.run_in_executor(self.context.media_thread, lay_out)
        num_dropped = sum(item.num_pads for item in layout.items) - sum(map(self._num_kept, items))
        require_fit(len(layout.token_ids) - num_dropped, self.max_tokens)
        return layout

    def _num_kept(self, item: EncodedItem) -> int:
        grid = item.expansion.grid
        num_rows = grid.t * grid.cells_per_step(self.backend.model.format.spatial_merge_size)
        return pruning.num_kept(num_rows, grid.t, item.pruning_rate)

    def _complete(
        self, layout: Handoff, items: Sequence[EncodedItem], inline: bool, salt: str
    ) -> Handoff:
        layout = pruning.prune(layout, [item.mask for item in items])
        described = (
            replace(entry, content_key=item.key, rows=self._handle(item, inline))
            for entry, item in zip(layout.items, items, strict=True)
        )
        return replace(layout, items=tuple(described), cache_salt=salt)

    def _handle(self, item: EncodedItem, is_inline: bool) -> TensorHandle:
        if is_inline:
            return TensorHandle.inline(item.rows)
        lease = Lease(
            new_lease_id(),
            self.address,
            expires_at=time.time() + self.store.lease_seconds,
            locations=tuple(location.SerializeToString() for location in self.locate(item)),
            pending=not item.is_whole,
        )
        return replace(item.handle, source=lease)

    def _check(self, handoff: Handoff) -> None:
        try:
            check(handoff, model=self.backend.model, limits=self.settings.limits)
        except InvalidHandoffError as error:
            message = f"the encoder's back end made an invalid handoff: {error.message}"
            raise InternalError(error.rule, message, error.field) from None


async def _for_part(part: MediaPart, work: Awaitable[T]) -> T:
    try:
        return await work
    except MMHandoffError as error:
        message = f"{part.field} ({part.modality}): {error.message}"
        raise type(error)(error.rule, message, part.field) from None


def _content_key(
    media: Media, options: Options, pruning_rate: float, model: ModelIdentity, cache_salt: str
) -> bytes:
    """It stands for everything on which an item's rows and expansion depend."""
    facts = ["item", media.modality, options, pruning_rate, model.facts(), cache_salt]
    content = media.content
    if isinstance(content, SampledVideo):
        timing = vars(content) | {"frames": content.frames.shape}
        return digest([*facts, timing], bytes_of(content.frames))
    return digest(facts, content)
