"""Brings in a request's files, by upload and download, within the budget for them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from itertools import islice

from mmhandoff.adapters.interface import FrameList, Media
from mmhandoff.core.errors import OverloadedError
from mmhandoff.media import download
from mmhandoff.server.encoder.failures import naming
from mmhandoff.server.encoder.request import File, MediaPart, invalid, upload_bytes
from mmhandoff.server.patience import Patience
from mmhandoff.server.settings import EncoderSettings
from mmhandoff.server.telemetry import Stopwatch
from mmhandoff.transport.budget import Budget, Share
from mmhandoff.v1 import encoder_pb2

_MAX_DOWNLOADS = 8  # at once, for one request
_LEAST_PROGRESS = 1 << 20  # bytes of an upload in each `media_timeout`

Stream = AsyncIterator[encoder_pb2.EncodeRequest]


class Uploads:
    def __init__(self, settings: EncoderSettings) -> None:
        self.budget = Budget(settings.max_upload_bytes)
        self._settings = settings

    async def reserve(self, parts: Sequence[MediaPart]) -> Share:
        """Before a byte is sent."""
        announced, seconds = upload_bytes(parts), self._settings.reserve_seconds
        if (share := await self.budget.take(announced, seconds)) is None:
            error = self._no_room(f"{announced} bytes of uploads in {seconds} s")
            error.retry_after = seconds
            raise error
        return share

    async def receive(
        self, parts: Sequence[MediaPart], stream: Stream, share: Share, watch: Stopwatch
    ) -> list[Media | FrameList]:
        """One per part."""
        files = [file for part in parts for file in part.files]
        contents: list[bytes | bytearray] = [*await self._read(files, stream)]
        watch.lap("upload")
        if remote := {index: file for index, file in enumerate(files) if file.url is not None}:
            fetched = await self._download(list(remote.values()), share)
            for index, data in zip(remote, fetched, strict=True):
                contents[index] = data
            watch.lap("download")
        in_order = iter(contents)
        return [part.media(list(islice(in_order, len(part.files)))) for part in parts]

    async def _read(self, files: Sequence[File], stream: Stream) -> list[bytearray]:
        uploads: list[bytearray] = []
        rest, progress = memoryview(b""), 0

        async def next_bytes() -> bytes | None:
            nonlocal progress
            if (message := await anext(stream, None)) is None:
                return None
            if (progress := progress + len(data := message.data)) >= _LEAST_PROGRESS:
                progress = 0
                patience.renew()
            return data

        what = "less than 1 MiB of the upload came"
        with Patience("request.upload_stalled", what, self._settings.media_timeout) as patience:
            for file in files:
                upload = bytearray()
                while (missing := file.upload_bytes - len(upload)) > 0:
                    if not rest:
                        if (data := await next_bytes()) is None:
                            problem = f"lacks {missing} of its {file.upload_bytes} bytes"
                            raise invalid(file.origin.field, problem)
                        rest = memoryview(data)
                    upload += rest[:missing]
                    rest = rest[missing:]
                uploads.append(upload)
            if rest or await next_bytes() is not None:
                announced = sum(map(len, uploads))
                raise invalid(
                    "the stream", f"goes on past the {announced} bytes that were announced"
                )
        return uploads

    async def _download(self, files: Sequence[File], share: Share) -> list[bytes]:
        settings, places = self._settings, asyncio.Semaphore(_MAX_DOWNLOADS)

        def spend(num_bytes: int) -> None:
            """It cannot wait, since it may hold what others are waiting for."""
            total, others = share.num_bytes + num_bytes, self.budget.used_bytes - share.num_bytes
            settings.limits.enforce("media_bytes", total, "bytes of media, at least")
            if others and others + total > self.budget.size:
                raise self._no_room(f"{num_bytes} more bytes of a download")
            share.resize(total)

        async def fetch(file: File) -> bytes:
            async with places:
                with naming(file.origin):
                    return await download(
                        file.url or "",
                        settings.allow_media_host,
                        max_bytes=settings.limits.max_media_bytes - share.num_bytes,
                        timeout=settings.media_timeout,
                        spend=spend,
                    )

        tasks = [asyncio.create_task(fetch(file)) for file in files]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _no_room(self, what: str) -> OverloadedError:
        held = f"{self.budget.used_bytes} are held, and max_upload_bytes is {self.budget.size}"
        return OverloadedError("overload.upload_bytes", f"no room came free for {what}; {held}")
