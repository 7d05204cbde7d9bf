"""SGLang's tokenizer manager, but a chat with media goes to an encoder. Others are unchanged."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from mmhandoff.adapters.models.families import MODALITIES
from mmhandoff.adapters.sglang.calls import within_positions
from mmhandoff.adapters.sglang.chats import Chat, HandoffChat
from mmhandoff.adapters.sglang.inputs import Deferred, fetch_output, in_place_of_media, salt_of
from mmhandoff.adapters.sglang.target import Target
from mmhandoff.adapters.shared.encoders import Encoders
from mmhandoff.adapters.shared.launch import ServerSettings
from mmhandoff.adapters.shared.refusals import reply_to
from mmhandoff.client.async_client import has_lost_rows
from mmhandoff.core.checked import check
from mmhandoff.core.errors import MMHandoffError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import NO_LIMITS
from mmhandoff.rpc.metadata import request_id_in
from mmhandoff.rpc.offload import off_loop, weight_of

_log = logging.getLogger("mmhandoff.sglang")

# SGLang drops these when it parses a body, so they are read from the raw JSON. (Only its chat route
# keeps the last.)
_DROPPED_FIELDS = ("video_pruning_rate", "media_io_kwargs", "mm_processor_kwargs")
_POLL_SECONDS = 0.25


class HandoffManager(TokenizerManager):  # type: ignore[misc]
    def __init__(self, server_args: Any, port_args: Any, settings: ServerSettings) -> None:
        super().__init__(server_args, port_args)
        self._digests = settings.compatible_digest
        self._target, self._encoders = Target(self, settings.intake), Encoders(settings)

    @property
    def serving_chat_class(self) -> type:
        return HandoffChat

    async def generate_request(self, obj: Any, request: Any = None) -> AsyncGenerator[Any, None]:
        """The chat is encoded where SGLang would decode its media.

        SGLang knows of the request by then, so that it can abort it, and waits for it in a drain.
        """
        if chat := in_place_of_media(obj, Chat):
            deferred = Deferred(partial(self._output, chat, request))
            for modality in MODALITIES:
                setattr(obj, f"{modality}_data", [deferred] * len(chat.media[modality]) or None)
        async with aclosing(super().generate_request(obj, request)) as outputs:
            async for output in outputs:
                yield output

    async def _output(self, chat: Chat, request: Any, obj: Any) -> Any:
        try:
            work = self._hand_off(chat, obj, request)
            return await _unless_gone(work, not obj.background and request)
        except MMHandoffError as error:
            status, message = reply_to(error, _log)
            if status == HTTPStatus.BAD_REQUEST:
                raise ValueError(message) from None  # as SGLang's routes expect
            raise HTTPException(status, message) from None

    async def _hand_off(self, chat: Chat, obj: Any, request: Any) -> Any:
        """Encodes the chat, and returns what SGLang's processor would have.

        It also sets the salt and sampling parameters of `obj`, SGLang's request. The leases have
        been released by the time that it returns.
        """
        fields = await request.json() if request else {}
        body = chat.body(self) | {name: fields.get(name) for name in _DROPPED_FIELDS}
        body["cache_salt"] = obj.cache_salt
        request_id = request_id_in(request.headers) if request else None
        try:
            return await self._attempt(body, obj, request_id)
        except MMHandoffError as error:
            if not has_lost_rows(error):
                raise
            _log.warning("a chat is encoded again after %s", error.rule)
            return await self._attempt(body, obj, request_id)

    async def _attempt(self, body: dict[str, Any], obj: Any, request_id: str | None) -> Any:
        def fit(handoff: Handoff) -> tuple[Any, dict[str, Any]]:
            model, digests = self._target.model, self._digests
            checked = check(handoff, model=model, compatible_digests=digests, limits=NO_LIMITS)
            return checked, within_positions(checked, self._target, obj.sampling_params)

        async with self._encoders.turn(body):
            encoded = await self._encoders.client.encode(body, request_id=request_id)
        async with encoded:
            handoff = self._encoders.handoff_of(encoded)
            checked, params = await off_loop(weight_of(handoff), fit, handoff)
            output = await fetch_output(checked, self._target)
        obj.cache_salt, obj.sampling_params = salt_of(checked), params
        return output


async def _unless_gone(work: Coroutine[Any, Any, Any], request: Any) -> Any:
    """Does `work`, but cancels it if the caller hangs up. The server would not."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
            if request and await request.is_disconnected():
                raise ValueError("the caller left while its media was being encoded")
        return task.result()
    finally:
        task.cancel()
