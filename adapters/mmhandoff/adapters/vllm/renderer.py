"""vLLM's renderer, but a chat with media goes to an encoder. vLLM renders the others itself."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from vllm.inputs import tokens_input
from vllm.renderers.hf import HfRenderer

from mmhandoff.adapters.shared.encoders import Encoders
from mmhandoff.adapters.vllm import chats
from mmhandoff.adapters.vllm.inputs import engine_input
from mmhandoff.adapters.vllm.middleware import EXCHANGE, Exchange
from mmhandoff.adapters.vllm.serve import MIDDLEWARE
from mmhandoff.adapters.vllm.target import connector_settings, describe
from mmhandoff.client.request import weight_of_body
from mmhandoff.core.checked import check
from mmhandoff.core.envelope import to_json
from mmhandoff.core.errors import InvalidRequestError, MMHandoffError
from mmhandoff.core.handoff import Handoff
from mmhandoff.core.limits import NO_LIMITS
from mmhandoff.rpc.offload import off_loop, weight_of


class HandoffRenderer(HfRenderer):  # type: ignore[misc]
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._target = describe(config)  # before any weight is loaded
        has_connector = self._target.has_connector
        settings = connector_settings(config.ec_transfer_config) if has_connector else None
        if not (settings and settings.encoder):
            message = "--ec-transfer-config must name mmhandoff's connector, and an encoder for it"
            raise InvalidRequestError("setting.invalid", message)
        self._settings, self._encoders = settings, Encoders(settings)
        super().__init__(config, tokenizer)

    def warmup_mm(self) -> None:
        """vLLM's processor is never given media."""

    async def render_chat_async(
        self,
        conversations: Sequence[Sequence[Mapping[str, Any]]],
        chat_params: Any,
        tok_params: Any = None,
        *,
        prompt_extras: dict[str, Any] | None = None,
        skip_mm_cache: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        exchange, stock = EXCHANGE.get(), super().render_chat_async
        tok_params = tok_params or self.default_chat_tok_params

        async def render(given: Sequence[Mapping[str, Any]]) -> tuple[Any, Any]:
            messages, media = chats.take_media(given)
            if not media:
                options = {"prompt_extras": prompt_extras, "skip_mm_cache": skip_mm_cache}
                [conversation], [prompt] = await stock(
                    [messages], chat_params, tok_params, **options
                )
                return conversation, prompt
            if exchange is None:
                message = f"media needs vLLM's HTTP server, with --middleware {MIDDLEWARE}"
                raise InvalidRequestError("setting.invalid", message)
            arrival_time = time.time()
            chat = self, messages, media, chat_params, prompt_extras or {}
            weight = weight_of_body(messages)
            conversation, body = await off_loop(weight, chats.encoder_request, *chat)
            prompt = await self._hand_off(exchange, body, tok_params)
            return conversation, prompt | {"arrival_time": arrival_time}

        try:
            rendered = [await render(each) for each in conversations]
        except MMHandoffError as error:
            raise (exchange or Exchange()).refusal(error) from None
        return [each for each, _ in rendered], [each for _, each in rendered]

    async def _hand_off(self, exchange: Exchange, body: dict[str, Any], tok_params: Any) -> Any:
        fields = await exchange.fields()
        body["video_pruning_rate"] = fields["video_pruning_rate"]
        if fields["background"]:
            # A background request outlives its response, when nothing would be left to release its
            # leases. So its rows are fetched now.
            with closing(Exchange()) as brief:
                handoff = await self._encoders.client.fetch(await self._encode(brief, body))
        else:
            handoff = await self._encode(exchange, body)
        chats.require_untouched(handoff.token_ids, self.get_tokenizer(), tok_params)

        if exchange.only_counts:  # a prompt that is only counted need not fit the engine
            counted = tokens_input(list(handoff.token_ids))
            return tok_params.apply_post_tokenization(self.get_tokenizer(), counted)
        order = None
        if handoff.leases:
            exchange.tickets.append(ticket := uuid.uuid4().hex)
            # Beam search makes new requests at every step.
            num_requests = None if fields["use_beam_search"] else fields["n"] or 1
            order = {"ticket": ticket, "num_requests": num_requests}
        elif not exchange.tickets:  # no rows are leased, so no fetch can fail
            exchange.settle()
        max_tokens = tok_params.max_output_tokens
        prompt = await off_loop(weight_of(handoff), self._input, handoff, order, max_tokens)
        if fields["return_prompt_text"]:
            prompt["prompt"] = await self._async_tokenizer_decode(prompt["prompt_token_ids"])
        return prompt

    async def _encode(self, exchange: Exchange, body: Mapping[str, Any]) -> Handoff:
        async with self._encoders.turn(body):
            encoded = await self._encoders.client.encode(
                body, early=exchange.goes_early(), request_id=exchange.request_id
            )
            exchange.hold(encoded)
        return self._encoders.handoff_of(encoded)

    def _input(self, handoff: Handoff, order: dict[str, Any] | None, max_tokens: int | None) -> Any:
        # The workers may have cut the context down to what their memory holds.
        target = replace(self._target, context_tokens=self.model_config.max_model_len)
        digests = self._settings.compatible_digest
        checked = check(handoff, model=target.model, compatible_digests=digests, limits=NO_LIMITS)
        if order is None:
            rows = [item.rows.array() for item in handoff.items]
            return engine_input(checked, target, rows, max_tokens)
        return engine_input(
            checked, target, None, max_tokens, order | {"handoff": to_json(handoff)}
        )
