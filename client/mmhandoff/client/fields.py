"""The fields of an OpenAI chat body. Each is used, known to be harmless, or refused by name."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.spelling import did_you_mean

Request = Mapping[str, Any]

_CHAT = (
    *("messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
    *("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "cache_salt"),
)
_SAMPLING = (
    *("max_tokens", "max_completion_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "logit_bias", "response_format"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logprobs", "top_logprobs"),
    *("skip_special_tokens", "parse_response", "parallel_tool_calls"),
)
# These cannot change the answer.
_IGNORED = (
    *("model", "stream", "stream_options", "user", "metadata", "store"),
    *("service_tier", "safety_identifier", "prompt_cache_key"),
)
# Clients send these defaults. Any other value asks for something that is not offered.
_NEUTRAL_VALUES: dict[str, object] = {"modalities": ["text"], "echo": False}


def known_fields(request: Request) -> dict[str, Any]:
    body = as_object(request, "the request")
    known = (*_CHAT, *_SAMPLING, *_IGNORED)
    for name, value in body.items():
        if name not in known and _NEUTRAL_VALUES.get(name) != value:
            hint = did_you_mean(str(name), known)
            raise unsupported(str(name), f"the field {name!r} is not supported{hint}")
    if body.get("tool_choice", "auto") not in ("auto", "none"):
        message = "tool_choice may be 'auto' or 'none'; force a call's form with response_format"
        raise unsupported("tool_choice", message)
    return body


def refuse_others(entry: Mapping[str, Any], known: Sequence[str], field: str) -> None:
    """Other libraries take images, fps or tool calls here. Dropping one would misread silently."""
    for name, value in entry.items():
        if name not in known and value is not None and not (isinstance(value, list) and not value):
            message = f"{field} has the key {name!r}, which is not supported there"
            raise unsupported(field, message)


def snapshot(value: Any, depth: int = 8) -> Any:
    """A copy of a request's lists and objects, though not of its media, for reading later."""
    if depth and isinstance(value, Mapping):
        return {name: snapshot(entry, depth - 1) for name, entry in value.items()}
    if depth and isinstance(value, list | tuple):
        return [snapshot(entry, depth - 1) for entry in value]
    return value


def as_object(value: object, field: str) -> dict[str, Any]:
    """As in OpenAI's API, null is the same as absent."""
    if not isinstance(value, Mapping):
        raise invalid(field, f"must be an object, not {type(value).__name__}")
    return {name: entry for name, entry in value.items() if entry is not None}


def as_list(value: object, field: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise invalid(field, f"must be a list, not {type(value).__name__}")
    return value


def as_flag(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise invalid(field, f"must be true or false, not {value!r:.50}")
    return value


def as_json(value: object, field: str) -> str:
    """Keys keep their order, since a template writes them in it."""
    try:
        return as_text(json.dumps(value, allow_nan=False, ensure_ascii=False), field)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(field, f"must hold only JSON values ({error})") from None


def as_text(value: object, field: str) -> str:
    if value is None:
        raise invalid(field, "is missing")
    if not isinstance(value, str):
        raise invalid(field, f"must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise invalid(field, f"is not valid Unicode at character {error.start}") from None
    return value


def as_number(value: Any, field: str) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1e300:
        raise invalid(field, f"must be a finite number, not {value!r:.50}")
    return float(value)


def as_integer(value: Any, field: str, low: int, high: int) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or not low <= int(value) < high:
        raise invalid(field, f"must be an integer from {low} to {high - 1}, not {value!r:.50}")
    return int(value)


def invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError("request.invalid", f"{field} {problem}", field)


def unsupported(field: str, message: str) -> InvalidRequestError:
    return InvalidRequestError("request.unsupported", message, field)
