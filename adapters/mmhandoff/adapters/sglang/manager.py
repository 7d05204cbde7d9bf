"""SGLang's tokenizer manager, but a chat with media goes to an encoder. Any other runs as ever."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from sglang.srt.managers.tokenizer_manager import TokenizerManager

from mmhandoff.adapters.sglang.calls import within_room
from mmhandoff.adapters.sglang.chats import MODALITIES, Chat, HandoffChat
from mmhandoff.adapters.sglang.inputs import Order, fetched, prompt_of
from mmhandoff.adapters.sglang.target import Target
from mmhandoff.adapters.shared.encoders import Encoders, ServerSettings
from mmhandoff.adapters.shared.refusals import reply_to, unsupported
from mmhandoff.client.async_client import has_lost_rows
from mmhandoff.core.checked import check
from mmhandoff.core.errors import MMHandoffError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import NO_LIMITS
from mmhandoff.rpc.offload import off_loop, weight_of

_log = logging.getLogger("mmhandoff.sglang")

_DROPPED_FIELDS = ("video_pruning_rate", "media_io_kwargs")  # of a body, as SGLang parses it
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
        if chat := _chat_in(obj):
            self._validate_mm_limits(obj)
            try:
                await _unless_gone(
                    self._hand_off(chat, obj, request), not obj.background and request
                )
            except MMHandoffError as error:
                status, message = reply_to(error, _log)
                if status == HTTPStatus.BAD_REQUEST:
                    raise ValueError(message) from None  # as SGLang's routes expect
                raise HTTPException(status, message) from None
        async with aclosing(super().generate_request(obj, request)) as outputs:
            async for output in outputs:
                yield output

    async def _hand_off(self, chat: Chat, obj: Any, request: Any) -> None:
        """Puts the encoder's prompt and rows in `obj`. No lease outlasts this."""
        if not isinstance(obj.cache_salt, str | None):
            raise unsupported("cache_salt", "cache_salt must be one string in a chat with media")
        fields = await request.json() if request else {}
        body = chat.body(self) | {name: fields.get(name) for name in _DROPPED_FIELDS}
        body["cache_salt"] = obj.cache_salt
        try:
            await self._attempt(body, obj)
        except MMHandoffError as error:
            if not has_lost_rows(error):
                raise
            _log.warning("a chat is encoded again after %s", error.rule)
            await self._attempt(body, obj)

    async def _attempt(self, body: dict[str, Any], obj: Any) -> None:
        def fit(handoff: Handoff) -> tuple[Any, dict[str, Any]]:
            model, digests = self._target.model, self._digests
            checked = check(handoff, model=model, compatible_digests=digests, limits=NO_LIMITS)
            return checked, within_room(checked, self._target, obj.sampling_params)

        async with self._encoders.turn(body):
            encoded = await self._encoders.client.encode(body)
        async with encoded:
            handoff = self._encoders.handoff_of(encoded)
            checked, params = await off_loop(weight_of(handoff), fit, handoff)
            order = Order.ready(await fetched(checked, self._target))
        obj.text = obj.video_data = obj.audio_data = None
        for name, value in (prompt_of(checked, order) | {"sampling_params": params}).items():
            setattr(obj, name, value)


def _chat_in(obj: Any) -> Chat | None:
    lists = (getattr(obj, f"{modality}_data") for modality in MODALITIES)
    firsts = (items[0] for items in lists if isinstance(items, list) and items)
    return next((each for each in firsts if isinstance(each, Chat)), None)


async def _unless_gone(work: Coroutine[Any, Any, None], request: Any) -> None:
    """The server does not cancel a route when its caller hangs up."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
            if request and await request.is_disconnected():
                raise ValueError("the caller left while its media was being encoded")
        task.result()
    finally:
        task.cancel()
