"""Turns a chat, as SGLang's server holds it, into a request for the encoder.

SGLang's own code prepares the messages, tools and template arguments, so that a chat means the same
with an image as without. What it then gives its template is what the encoder is given.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses

from mmhandoff.adapters.models.families import MODALITIES
from mmhandoff.adapters.models.template import arguments_of
from mmhandoff.adapters.shared.refusals import (
    no_special_tokens,
    own_template_only,
    require_allowed,
    unsupported,
)

Entry = dict[str, Any]

_FOR_OWN_PROCESSORS = ("max_dynamic_patch", "min_dynamic_patch", "use_audio_in_video")
_PART_OPTIONS = ("max_dynamic_patch", "max_long_side_pixel")

_rendered: ContextVar[Entry] = ContextVar("mmhandoff_rendered")


@dataclass(frozen=True)
class Chat:
    """Stands in for each of a request's items, until the tokenizer manager has it encoded."""

    request: Any = field(repr=False)
    rendered: Entry = field(repr=False)  # what SGLang gave its template
    media: Mapping[str, list[Any]] = field(repr=False)  # by modality, in prompt order

    def body(self, manager: Any) -> Entry:
        """The chat as a body for the SDK. An option that the encoder cannot honour is refused."""
        request, arguments = self.request, self.rendered["template_kwargs"]
        if arguments.get("chat_template") is not None:
            raise own_template_only()
        for name in _FOR_OWN_PROCESSORS:
            if getattr(request, name):
                raise unsupported(name, f"{name} is for SGLang's own processors")
        if request._format_add_special_tokens:
            raise no_special_tokens()
        parts = {modality: self._parts(modality, manager) for modality in MODALITIES}
        messages = [_with_media(message, parts) for message in self.rendered["messages"]]
        # SGLang has taken out a final message that is to be continued, so it is put back.
        if continues := bool(request._continuation_prefix):
            messages.append({"role": "assistant", "content": request._continuation_prefix})
        # Drop the arguments that the template does not read. The encoder would refuse them.
        known = arguments_of(manager.processor)
        return {
            "messages": messages,
            "tools": self.rendered["tools"],
            "continue_final_message": continues,
            "add_generation_prompt": self.rendered["add_generation_prompt"] and not continues,
            "chat_template_kwargs": {name: arguments[name] for name in arguments.keys() & known},
        }

    def _parts(self, modality: str, manager: Any) -> Iterator[Entry]:
        of_request = {"image": self.request.images_config, "video": self.request.video_config}
        of_server = manager.config_value("mm_process_config") or {}
        options = (of_server.get(modality) or {}) | (of_request.get(modality) or {})
        for item in self.media[modality]:
            url = item if isinstance(item, str) else item.url
            require_allowed(url, manager.config_value("allowed_media_domains"))
            own = {name: getattr(item, name) for name in _PART_OPTIONS if getattr(item, name, None)}
            own |= getattr(item, "preprocess_kwargs", None) or {}
            # The SDK refuses the keys that it does not know.
            yield options | own | {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def _with_media(message: Entry, parts: Mapping[str, Iterator[Entry]]) -> Entry:
    if not isinstance(content := message["content"], list):
        return message
    restored = [next(parts[part["type"]]) if part["type"] in parts else part for part in content]
    return message | {"content": restored}


class HandoffChat(OpenAIServingChat):  # type: ignore[misc]
    """Records what SGLang gives its chat template. Anthropic's routes use this class too."""

    def _apply_jinja_template(self, request: Any, tools: Any, is_multimodal: bool) -> Any:
        rendered: Entry = {}
        token = _rendered.set(rendered)
        try:
            result = super()._apply_jinja_template(request, tools, is_multimodal)
        finally:
            _rendered.reset(token)
        media = {modality: getattr(result, f"{modality}_data") or [] for modality in MODALITIES}
        chat = Chat(request, rendered, media)
        for modality, items in media.items():
            setattr(result, f"{modality}_data", [chat] * len(items) or None)
        return result

    def _render_and_encode_chat_template(self, messages: list[Entry], **options: Any) -> Any:
        _rendered.get({}).update({"add_generation_prompt": True, **options, "messages": messages})
        return super()._render_and_encode_chat_template(messages, **options)


class HandoffResponses(HandoffChat, OpenAIServingResponses):  # type: ignore[misc]
    async def responses_full_generator(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().responses_full_generator(*args, **kwargs)
        except HTTPException as error:  # SGLang would give it status 400, and no client retries
            status = error.status_code
            return self.create_error_response(error.detail, str(status), status)
