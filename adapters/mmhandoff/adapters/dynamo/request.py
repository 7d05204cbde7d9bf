"""From what Dynamo's front end sends a worker, back to the chat body that its caller wrote."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmhandoff.adapters.dynamo.prompt import read_prompt
from mmhandoff.client.sampling import read_sampling
from mmhandoff.core.errors import InvalidRequestError

Preprocessed = Mapping[str, Any]

_MEDIA_KINDS = ("image_url", "video_url", "audio_url")
_OPTION_GROUPS = ("stop_conditions", "sampling_options", "output_options")
_PASSED_ON = ("mm_processor_kwargs", "media_io_kwargs", "prompt_embeds")
# Not for the SDK: the card's end token, and options that the front end applies by itself.
_IGNORED = ("stop_token_ids_hidden", "return_tokens_as_token_ids", "formatted_prompt")
# With these values, the options change nothing. With any other, the SDK refuses them by name.
_NEUTRAL_VALUES = {"add_vision_id": False, "detokenize": True, "include_stop_str_in_output": False}
_OPENAI_NAMES = {"max_thinking_tokens": "thinking_token_budget", "logprobs": "top_logprobs"}
_FLOAT32 = (
    *("temperature", "top_p", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)


def read_request(request: Preprocessed) -> dict[str, Any]:
    """The body for the SDK. Whatever cannot be honoured is refused here, before any work."""
    extra = request.get("extra_args") or {}
    given = read_prompt(request["token_ids"])
    _place_media(given["messages"], request)
    for group in (*(request.get(name) for name in _OPTION_GROUPS), extra.get("sampling_options")):
        given |= group or {}
    given |= {name: request.get(name) for name in _PASSED_ON}
    given["cache_salt"] = (request.get("routing") or {}).get("cache_salt")
    given |= _guidance(given.pop("guided_decoding", None) or {})
    body = {
        _OPENAI_NAMES.get(name, name): value
        for name, value in given.items()
        if value is not None and name not in _IGNORED and value != _NEUTRAL_VALUES.get(name)
    }
    for name in body.keys() & _FLOAT32:  # Dynamo has made 0.7 into 0.699999988
        body[name] = float(str(np.float32(body[name])))
    read_sampling(body)
    return body


def _guidance(guided: Mapping[str, Any]) -> dict[str, Any]:
    """Dynamo makes a JSON schema of `response_format`, and of a forced `tool_choice` too."""
    fields = {f"guided_{name}": value for name, value in guided.items()}
    if (schema := fields.pop("guided_json", None)) is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return fields


def _place_media(messages: list[Any], request: Preprocessed) -> None:
    """The front end leaves a bare {"type": "image"} in place, and lists URLs and uuids by kind."""
    media, uuids = (request.get(f"multi_modal_{name}") or {} for name in ("data", "uuids"))
    places = [
        part
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if isinstance(part, dict)
    ]
    for kind in sorted({*_MEDIA_KINDS, *media}):
        sources = media.get(kind, [])
        if sources and kind not in _MEDIA_KINDS:
            raise _unsupported(f"parts of type {kind} are not supported")
        parts = [part for part in places if part.get("type") == kind.removesuffix("_url")]
        if len(parts) != len(sources):
            raise _unsupported(f"{len(parts)} {kind} parts came with {len(sources)} URLs")
        names = iter(uuids.get(kind) or ())
        for part, source in zip(parts, sources, strict=True):
            if "Url" not in source and "UuidOnly" not in source:
                raise _unsupported(f"each {kind} part needs a URL or a uuid")
            part |= {"type": kind, kind: source.get("Url"), "uuid": next(names, None)}


def _unsupported(message: str) -> InvalidRequestError:
    return InvalidRequestError("request.unsupported", message, "messages")
