"""From what Dynamo's front end sends a worker, back to the chat body that its caller wrote.

The front end renders and tokenises every chat, and forwards the messages only if they hold media.
But the encoder must be the only author of a prompt. So the workers register the files in `card/`
in place of the model's: a template that writes the chat as JSON, and a token for each byte.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmhandoff.client.sampling import read_sampling
from mmhandoff.core.errors import InvalidRequestError

CARD = Path(__file__).with_name("card")

Preprocessed = Mapping[str, Any]

_OPTION_GROUPS = ("stop_conditions", "sampling_options", "output_options")
_PASSED_ON = ("mm_processor_kwargs", "media_io_kwargs", "prompt_embeds")
# The card's own end token, and what the front end does by itself.
_IGNORED = ("stop_token_ids_hidden", "return_tokens_as_token_ids", "formatted_prompt")
# These ask for nothing. With another value they go to the SDK, which refuses them by name.
_NEUTRAL_VALUES: dict[str, object] = {
    "add_generation_prompt": True,
    "add_vision_id": False,
    "detokenize": True,
    "ignore_eos": False,
    "include_stop_str_in_output": False,
    "min_p": 0,
    "min_tokens": 0,
    "skip_special_tokens": True,
    "stop_token_ids": [],
}
_OPENAI_NAMES = {"guided_decoding": "response_format"}


def read_request(request: Preprocessed) -> dict[str, Any]:
    """The body for the SDK. Whatever cannot be honoured is refused here, before any work."""
    extra = request.get("extra_args") or {}
    given = _read_prompt(request["token_ids"])
    _place_media(given["messages"], request.get("multi_modal_data") or {})
    for group in (*(request.get(name) for name in _OPTION_GROUPS), extra.get("sampling_options")):
        given |= group or {}
    given |= {name: request.get(name) for name in _PASSED_ON}
    given["cache_salt"] = (request.get("routing") or {}).get("cache_salt")
    body = {
        _OPENAI_NAMES.get(name, name): value
        for name, value in given.items()
        if value is not None and name not in _IGNORED and value != _NEUTRAL_VALUES.get(name)
    }

    # Dynamo writes `logprobs: true` as 1, just as it writes `top_logprobs: 1`.
    if body.get("logprobs", 0) > 1:
        body["top_logprobs"] = body["logprobs"]
    # It keeps these in float32, which makes 0.7 into 0.699999988.
    for name in body.keys() & {"temperature", "top_p"}:
        body[name] = float(str(np.float32(body[name])))
    read_sampling(body)
    return body


def _read_prompt(token_ids: list[int]) -> dict[str, Any]:
    try:
        chat = json.loads(bytes(token_ids))
    except (ValueError, RecursionError):
        chat = None
    if not isinstance(chat, dict) or not isinstance(chat.get("messages"), list):
        raise InvalidRequestError(
            "request.unsupported",
            "the prompt is not a whole chat; nvext.token_data, continue_final_message and "
            "the migration of a begun answer are not supported",
        )
    return chat


def _place_media(messages: list[Any], media: Mapping[str, list[Any]]) -> None:
    """The front end leaves a bare {"type": "image"} in place, and lists the URLs by modality."""
    places = [
        part
        for message in messages
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for part in message["content"]
        if isinstance(part, dict)
    ]
    for kind in sorted({"image_url", "video_url", *media}):
        sources = media.get(kind, [])
        if sources and kind not in ("image_url", "video_url"):
            raise _unsupported(f"parts of type {kind} are not supported")
        parts = [part for part in places if part.get("type") == kind.removesuffix("_url")]
        if len(parts) != len(sources):
            raise _unsupported(f"{len(parts)} {kind} parts came with {len(sources)} URLs")
        for part, source in zip(parts, sources, strict=True):
            if "Url" not in source:
                raise _unsupported(f"each {kind} part needs a URL; a uuid cannot stand for one")
            part |= {"type": kind, kind: source["Url"]}


def _unsupported(message: str) -> InvalidRequestError:
    return InvalidRequestError("request.unsupported", message, "messages")
