"""Turns a chat, as vLLM's server holds it, into a request for the encoder.

vLLM's own code parses the text, so that a chat means the same with an image as without. An option
that the encoder cannot honour is refused by name.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.renderers import hf
from vllm.renderers.chat_utils import parse_chat_messages
from vllm.renderers.chat_utils.chat_message import (
    TEXT_PART_TYPES,
    parse_chat_message_content_mm_part,
)
from vllm.renderers.params import recursively_merge_kwargs

from mmhandoff.adapters.shared.refusals import (
    no_special_tokens,
    own_template_only,
    require_allowed,
    unsupported,
)
from mmhandoff.core.errors import InvalidRequestError, LimitExceededError

Entry = dict[str, Any]

_MODALITIES = {
    "image_url": "image",
    "input_image": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}
# A part of these types is accepted only if it has no data, and names earlier media by its uuid.
_BY_UUID_ONLY = {
    "image_pil": "image",
    "image_embeds": "image",
    "video_embeds": "video",
    "audio_embeds": "audio",
}
_NOT_MEDIA = (*TEXT_PART_TYPES, "tool_reference", "prompt_embeds")
# This stands in for an item while vLLM parses the messages. vLLM leaves no other type of part
# alone.
_PLACE = {"type": "tool_reference", "name": "mmhandoff\0media"}
_OWN_FIELDS = ("tools", "add_generation_prompt", "continue_final_message")


def take_media(given: Sequence[Mapping[str, Any]]) -> tuple[list[Entry], list[Entry]]:
    """The messages with `_PLACE` for each item, and the items as the SDK's parts."""
    messages, media = [dict(message) for message in given], []
    for index, message in enumerate(messages):
        if isinstance(message.get("content"), str | None):
            continue
        parts = message["content"] = list(message["content"])  # pydantic's can be read only once
        for number, part in enumerate(parts):
            if not isinstance(part, dict):
                continue
            kind, source = parse_chat_message_content_mm_part(part)
            if kind not in _NOT_MEDIA:
                media.append(_item(part, kind, source, f"messages[{index}].content[{number}]"))
                parts[number] = _PLACE
    return messages, media


def _item(part: Entry, kind: str, source: object, at: str) -> Entry:
    uuid = "" if part.get("uuid") is None else str(part["uuid"])
    if kind == "input_audio" and isinstance(source, dict):
        source = source.get("data") and f"data:;base64,{source['data']}"
    is_recalled = bool(uuid) and not source
    if not (modality := _MODALITIES.get(kind) or (is_recalled and _BY_UUID_ONLY.get(kind))):
        raise unsupported(
            at, f"{at} has type {kind!r}, but media must be an image, video or audio file"
        )
    if not is_recalled and not (source and isinstance(source, str)):
        raise unsupported(at, f"{at} has no URL, and no uuid of media that was sent earlier")
    name = f"{modality}_url"
    # The SDK refuses the keys that it does not know. vLLM ignores `detail`.
    others = {key: value for key, value in part.items() if key not in (kind, "detail")}
    inner = part[name] if isinstance(part.get(name), dict) else {}
    return others | {"type": name, name: inner | {"url": source or ""}, "uuid": uuid}


def encoder_request(
    renderer: Any, messages: list[Entry], media: list[Entry], params: Any, extras: Mapping[str, Any]
) -> tuple[list[Entry], Entry]:
    """The conversation, for vLLM to echo, and a body for the SDK."""
    config, tokenizer = renderer.model_config, renderer.get_tokenizer()
    arguments = params.get_apply_chat_template_kwargs()
    if arguments.pop("chat_template", None) is not None:
        raise own_template_only()
    media_config = config.get_multimodal_config()
    _require_few_enough(media, media_config.limit_per_prompt)
    for item in media:
        require_allowed(item[item["type"]]["url"], config.allowed_media_domains)

    template = hf.resolve_chat_template(tokenizer, None, None, model_config=config)
    conversation, embeddings, _ = parse_chat_messages(messages, config, content_format="openai")
    if embeddings:
        raise unsupported("messages", "prompt_embeds cannot be in one chat with media")
    has_developer = any(message["role"] == "developer" for message in conversation)
    if has_developer and not hf._detect_developer_role_support(template):
        conversation = hf._convert_developer_to_system(conversation)
        conversation = hf._consolidate_system_messages(conversation)

    # Drop the arguments that the template does not read, as vLLM does. The encoder would refuse
    # them.
    arguments = hf.resolve_chat_template_kwargs(tokenizer, template, arguments, False)
    del arguments["return_dict"]
    body = {name: arguments.pop(name, None) for name in _OWN_FIELDS}
    defaults = media_config.mm_processor_kwargs
    options = recursively_merge_kwargs(defaults, extras.get("mm_processor_kwargs"))
    return conversation, body | {
        "messages": _with_media(conversation, media),
        "chat_template_kwargs": arguments or None,
        "mm_processor_kwargs": _with_video_size(options),
        "media_io_kwargs": params.media_io_kwargs,
        "cache_salt": extras.get("cache_salt"),
    }


def _with_video_size(options: Entry) -> Entry:
    """vLLM applies min_pixels and max_pixels to Qwen3-VL's videos even beside an image."""
    shared = {name: options[name] for name in ("min_pixels", "max_pixels") if name in options}
    if not shared or not isinstance(videos := options.get("videos_kwargs") or {}, dict):
        return options
    return options | {"videos_kwargs": shared | videos}


def _with_media(conversation: list[Entry], media: list[Entry]) -> list[Entry]:
    lists = [each["content"] for each in conversation if isinstance(each["content"], list)]
    if sum(parts.count(_PLACE) for parts in lists) != len(media):
        problem = "vLLM joins system and developer messages as text, which would drop their media"
        raise InvalidRequestError("request.media_unplaced", problem, "messages")
    items = iter(media)

    def restored(part: Entry) -> Entry:
        if part["type"] == "text":  # the Responses API's come with annotations
            return {"type": "text", "text": part["text"]}
        return next(items) if part == _PLACE else part

    messages = [dict(message) for message in conversation]
    for message in messages:
        message.pop("reasoning", None)  # vLLM has copied it to reasoning_content
        if isinstance(message["content"], list):
            message["content"] = [restored(part) for part in message["content"]]
        # vLLM wraps "" in a list, which a template takes for text that comes before the calls.
        if "tool_calls" in message and message["content"] == [{"type": "text", "text": ""}]:
            message["content"] = ""
    return messages


def _require_few_enough(media: list[Entry], limits: Mapping[str, Any]) -> None:
    """Applies --limit-mm-per-prompt. Without a tower, vLLM's own check would allow no media."""
    for modality, count in Counter(_MODALITIES[item["type"]] for item in media).items():
        most = getattr(limits.get(modality), "count", None)
        if most is not None and count > most:
            what = "audio file" if modality == "audio" else modality
            message = f"the chat has {count} {what}s, but --limit-mm-per-prompt allows {most}"
            raise LimitExceededError("limit.items", message, "messages")


def require_untouched(token_ids: Sequence[int], tokenizer: Any, params: Any) -> None:
    """Refuses truncation and special tokens, unless they would leave the prompt as it is."""
    limit = params.truncate_prompt_tokens
    if limit is not None and len(token_ids) > (
        params.max_truncation_tokens if limit < 0 else limit
    ):
        message = (
            f"truncate_prompt_tokens or truncation would cut this prompt of {len(token_ids)} "
            "tokens, and a prompt with media is never cut"
        )
        raise unsupported("truncate_prompt_tokens", message)
    if params.add_special_tokens and tokenizer.encode("", add_special_tokens=True):
        raise no_special_tokens()
