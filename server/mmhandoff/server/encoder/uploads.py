"""Brings in the files that a request has and the cache lacks, within the budget for them."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from itertools import islice

from mmhandoff.client.fields import invalid
from mmhandoff.client.upload import asking_for, digest_of
from mmhandoff.core.errors import InvalidRequestError, OverloadedError
from mmhandoff.media import download
from mmhandoff.rpc.offload import off_loop
from mmhandoff.server.calls import current_call
from mmhandoff.server.encoder.failures import naming
from mmhandoff.server.encoder.files import Content, FileCache, Shelf
from mmhandoff.server.encoder.request import (
    Conversation,
    File,
    MediaPart,
    unknown_uuids,
    upload_bytes,
)
from mmhandoff.server.handler import RequestStream
from mmhandoff.server.metrics import Metrics
from mmhandoff.server.patience import Patience
from mmhandoff.server.settings import EncoderSettings
from mmhandoff.transport.budget import Budget, Share

_MAX_DOWNLOADS = 8  # at once, for one request
_LEAST_PROGRESS = 1 << 20  # bytes of an upload in each `media_timeout`


class Uploads:
    def __init__(self, settings: EncoderSettings, metrics: Metrics) -> None:
        self.budget = Budget(settings.max_upload_bytes)
        self.cache = FileCache(settings.cache_bytes // 2)
        self._settings = settings
        self._file_bytes = metrics.counter(
            "file_bytes", "Media, by where it came from.", source=("upload", "download", "cache")
        )

    async def reserve(self, parts: Sequence[MediaPart], seconds: float) -> Share:
        """Before a byte is sent. Cached files count too, since they may be evicted while in use."""
        announced = upload_bytes(parts)
        if (share := await self.budget.take(announced, seconds)) is None:
            error = self._no_room(f"{announced} bytes of uploads in {seconds} s")
            error.retry_after = seconds
            raise error
        return share

    async def receive(
        self,
        conversation: Conversation,
        stream: RequestStream,
        share: Share,
        keeps: bool,
    ) -> list[list[Content]]:
        """Each part's files."""
        parts, shelf = conversation.media, Shelf(self.cache, conversation.cache_salt)
        files = [file for part in parts for file in part.files]
        found = {file: content for file in files if (content := _cached(file, shelf))}
        if gone := [p.origin for p in parts if p.is_recalled and not found.keys() >= set(p.files)]:
            raise unknown_uuids(gone)
        self._count("cache", sum(len(content.data) for content in found.values()))
        uploads = [f for part in parts if not part.is_recalled for f in part.files if f.url is None]
        found |= await self._upload(uploads, found, stream)
        for file in uploads:
            if keeps and file.digest:  # without one, its caller will send it again anyway
                shelf.keep(found[file])
        if remote := [file for file in files if file.url is not None]:
            current_call.get().watch.begin("download")
            found |= await self._download(remote, shelf, share)
        in_order = (found[file] for file in files)
        contents = [list(islice(in_order, len(part.files))) for part in parts]
        for part, own in zip(parts, contents, strict=True):
            if keeps and part.wire.uuid and not part.is_recalled:
                shelf.keep_uuid(part.origin.modality, part.wire, own)
        return contents

    async def _upload(
        self, files: Sequence[File], found: dict[File, Content], stream: RequestStream
    ) -> dict[File, Content]:
        """A file that a request has twice is asked for once."""
        firsts: dict[object, File] = {}
        same = {
            file: firsts.setdefault((file.digest, file.upload_bytes) if file.digest else file, file)
            for file in files
            if file not in found
        }
        if files and not same:
            return {}
        await stream.accept(asking_for([same.get(file) is file for file in files]))
        wanted = list(firsts.values())
        uploads = await self._read(wanted, stream)
        num_bytes = sum(map(len, uploads))
        contents = await off_loop(num_bytes, lambda: list(map(_verified, wanted, uploads)))
        arrived = dict(zip(wanted, contents, strict=True))
        self._count("cache", sum(file.upload_bytes for file in same) - num_bytes)  # the repeats
        return {file: arrived[first] for file, first in same.items()}

    async def _read(self, files: Sequence[File], stream: RequestStream) -> list[bytearray]:
        uploads: list[bytearray] = []
        rest, progress = memoryview(b""), 0

        async def next_bytes(*, may_end: bool) -> bytes | None:
            nonlocal progress
            if (data := await stream.data(may_end=may_end)) is None:
                return None
            self._count("upload", len(data))
            if (progress := progress + len(data)) >= _LEAST_PROGRESS:
                progress = 0
                patience.renew()
            return data

        what = "less than 1 MiB of the upload came"
        with Patience("request.upload_stalled", what, self._settings.media_timeout) as patience:
            for file in files:
                upload = bytearray()
                while (missing := file.upload_bytes - len(upload)) > 0:
                    if not rest:
                        if (data := await next_bytes(may_end=False)) is None:
                            problem = f"lacks {missing} of its {file.upload_bytes} bytes"
                            raise invalid(file.origin.field, problem)
                        rest = memoryview(data)
                    upload += rest[:missing]
                    rest = rest[missing:]
                uploads.append(upload)
            if rest or await next_bytes(may_end=True) is not None:
                announced = sum(map(len, uploads))
                raise invalid(
                    "the stream", f"goes on past the {announced} bytes that were announced"
                )
        return uploads

    async def _download(
        self, files: Sequence[File], shelf: Shelf, share: Share
    ) -> dict[File, Content]:
        settings, places = self._settings, asyncio.Semaphore(_MAX_DOWNLOADS)

        def spend(num_bytes: int) -> None:
            """It cannot wait, since it may hold what others are waiting for."""
            total, others = share.num_bytes + num_bytes, self.budget.used_bytes - share.num_bytes
            settings.limits.enforce("media_bytes", total, "bytes of media, at least")
            if others and others + total > self.budget.size:
                raise self._no_room(f"{num_bytes} more bytes of a download")
            share.resize(total)

        async def get(url: str) -> Content:
            content, kept = shelf.by_url(url) or (None, None)
            body, validators = await download(
                url,
                settings.allow_media_host,
                max_bytes=settings.limits.max_media_bytes - share.num_bytes,
                timeout=settings.media_timeout,
                spend=spend,
                kept=kept,
            )
            if content and body is None:
                spend(len(content.data))
            else:
                content = Content(await off_loop(len(data := body or b""), digest_of, data), data)
            self._count("cache" if body is None else "download", len(content.data))
            shelf.keep_url(url, content, validators)
            return content

        async def in_turn(file: File) -> Content:
            async with places:
                with naming(file.origin):
                    return await get(file.url or "")

        tasks = [asyncio.create_task(in_turn(file)) for file in files]
        try:
            return dict(zip(files, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _count(self, source: str, num_bytes: int) -> None:
        if num_bytes:
            self._file_bytes(source).inc(num_bytes)
            current_call.get().add(f"file_bytes_{source}", num_bytes)

    def _no_room(self, what: str) -> OverloadedError:
        held = f"{self.budget.used_bytes} are held, and max_upload_bytes is {self.budget.size}"
        return OverloadedError("overload.upload_bytes", f"no room came free for {what}; {held}")


def _cached(file: File, shelf: Shelf) -> Content | None:
    content = shelf.by_digest(file.digest) if file.digest else None
    return content if content and len(content.data) == file.upload_bytes else None


def _verified(file: File, data: bytearray) -> Content:
    found = digest_of(data)
    if file.digest and file.digest != found:
        message = f"its digest is given as {file.digest.hex()}, but its bytes have {found.hex()}"
        with naming(file.origin):
            raise InvalidRequestError("media.digest_mismatch", message)
    return Content(found, data)
