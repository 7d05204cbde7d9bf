"""How vLLM's and SGLang's HTTP servers call the encoders."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any

from mmhandoff.adapters.shared.launch import ServerSettings
from mmhandoff.client import AsyncClient, AsyncEncoded, Tls
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.tensor import Lease
from mmhandoff.rpc.credentials import read_tokens
from mmhandoff.transport.intake import encoder_channels

# Further calls queue here, as a burst would on a stock server. At this number, two servers fit
# within an encoder's default limit on requests.
_CALLS_PER_ENCODER = 32
# A call lasts until the tower has finished, so chats with video must leave turns for the others.
_VIDEO_CALLS_PER_ENCODER = 24


class Encoders:
    def __init__(self, settings: ServerSettings) -> None:
        encoder_channels(settings.intake)  # what the first fetch would refuse
        tls = Tls(ca=settings.tls_ca, cert=settings.tls_cert, key=settings.tls_key)
        self._trusts_addresses = bool(settings.allow_encoder)
        self._turns, self._video_turns = Turns(_CALLS_PER_ENCODER), Turns(_VIDEO_CALLS_PER_ENCODER)
        self.client = AsyncClient(
            encoder=settings.encoder,
            tls=None if tls == Tls() else tls,
            token=next(iter(read_tokens(settings.token_file)), None),
            local_files=False,
            keepalive_seconds=settings.keepalive_seconds,
        )

    @asynccontextmanager
    async def turn(self, body: Mapping[str, Any]) -> AsyncIterator[None]:
        """Waits until an encoder has room for `body`. Make the Encode call inside the block."""
        count = await self.client._encoders.count()
        video_turn = self._video_turns.take(count) if _has_video(body) else nullcontext()
        async with video_turn, self._turns.take(count):
            yield

    def handoff_of(self, encoded: AsyncEncoded) -> Handoff:
        """The handoff, with each lease pointing at the address that the client dialled.

        The address that an encoder advertises is used only if --allow-encoder was given.
        """
        if self._trusts_addresses:
            return encoded.handoff
        address = encoded._peer.address
        items = (
            replace(item, rows=replace(item.rows, source=replace(source, address=address)))
            if isinstance(source := item.rows.source, Lease)
            else item
            for item in encoded.handoff.items
        )
        return replace(encoded.handoff, items=tuple(items))


class Turns:
    """A semaphore whose size follows the number of encoders, which a DNS name can change."""

    def __init__(self, per_encoder: int) -> None:
        self._per_encoder = per_encoder
        self._free = asyncio.Semaphore(0)
        self._size = self._wanted = 0

    @asynccontextmanager
    async def take(self, num_encoders: int) -> AsyncIterator[None]:
        """Calls wait in order of arrival. The latest one's count of encoders holds for all."""
        self._wanted = self._per_encoder * num_encoders
        while self._size < self._wanted:
            self._size += 1
            self._free.release()
        await self._free.acquire()
        while self._size > self._wanted:
            self._size -= 1
            await self._free.acquire()
        try:
            yield
        finally:
            self._free.release()


def _has_video(body: Mapping[str, Any]) -> bool:
    lists = [each["content"] for each in body["messages"] if isinstance(each["content"], list)]
    return any(part["type"] == "video_url" for parts in lists for part in parts)
