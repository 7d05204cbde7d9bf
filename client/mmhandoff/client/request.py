"""An OpenAI chat body, to wire messages. A field is used, known to be harmless, or refused."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from mmhandoff.client.media import Frames, describe_frames, resolve
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.sampling import Sampling
from mmhandoff.v1 import chat_pb2, prefill_pb2

Request = Mapping[str, Any]
Upload = bytes | memoryview

_CHAT_FIELDS = ("messages", "mm_processor_kwargs", "video_pruning_rate", "cache_salt")
_SAMPLING_FIELDS = (
    *("max_tokens", "max_completion_tokens"),
    *("temperature", "top_p", "top_k", "seed", "stop"),
)
# These cannot change the answer.
_IGNORED_FIELDS = ("model", "stream", "stream_options", "logprobs", "user", "metadata", "store")
# Clients often send these defaults. Any other value asks for something that is not offered.
_NEUTRAL_VALUES: dict[str, object] = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "top_logprobs": 0,
    "logit_bias": {},
    "tools": [],
}


@dataclass(frozen=True)
class ChatUpload:
    chat: chat_pb2.Chat
    uploads: list[Upload]  # in prompt order


def read_sampling(request: Request) -> prefill_pb2.Sampling:
    body = _known_fields(request)
    sampling = prefill_pb2.Sampling()
    if len({repr(body[name]) for name in _SAMPLING_FIELDS[:2] if name in body}) > 1:
        raise _invalid("max_tokens", "differs from max_completion_tokens; give one of them")
    for name in _SAMPLING_FIELDS[:2]:
        if name in body:
            sampling.max_tokens = _integer(body[name], name, 1, 2**32)
    for name in ("temperature", "top_p"):
        if name in body:
            setattr(sampling, name, _number(body[name], name))
    if "top_k" in body:  # vLLM writes "no cut" as -1
        sampling.top_k = max(0, _integer(body["top_k"], "top_k", -1, 2**32))
    if "seed" in body:
        sampling.seed = _integer(body["seed"], "seed", -(2**63), 2**63)
    stop = body.get("stop", [])
    stops = stop if isinstance(stop, list | tuple) else [stop]
    sampling.stop.extend(_text(each, "stop") for each in stops)
    Sampling.from_proto(sampling)  # a wrong value is refused before any media is encoded
    return sampling


def read_chat(request: Request, local_files: bool = True) -> ChatUpload:
    """Reads local files, so it blocks."""
    body = _known_fields(request)
    chat = chat_pb2.Chat(
        video_pruning_rate=_number(body.get("video_pruning_rate", 0), "video_pruning_rate"),
        cache_salt=_text(body.get("cache_salt", ""), "cache_salt"),
    )
    options = _object(body.get("mm_processor_kwargs", {}), "mm_processor_kwargs")
    try:
        chat.processor_options_json = json.dumps(options, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _invalid("mm_processor_kwargs", f"must hold only JSON values ({error})") from None

    messages = body.get("messages")
    if not isinstance(messages, list | tuple) or not messages:
        raise _invalid("messages", "must be a list of at least one message")
    uploads: list[Upload] = []
    for index, entry in enumerate(messages):
        at = f"messages[{index}]"
        message = _object(entry, at)
        _refuse_others(message, ("role", "content", "name", "tool_call_id"), at)
        turn = chat.messages.add(role=_text(message.get("role"), f"{at}.role"))
        content = message.get("content")
        if isinstance(content, str):
            turn.text = _text(content, f"{at}.content")
        elif isinstance(content, list | tuple):
            for number, part in enumerate(content):
                turn.parts.append(_part(part, f"{at}.content[{number}]", uploads, local_files))
        else:
            raise _invalid(f"{at}.content", "must be a string or a list of parts")
    return ChatUpload(chat, uploads)


def _part(entry: object, at: str, uploads: list[Upload], local_files: bool) -> chat_pb2.Part:
    if isinstance(entry, str):
        return chat_pb2.Part(text=_text(entry, at))
    part = _object(entry, at)
    kind = part.get("type")
    if kind == "text":
        _refuse_others(part, ("type", "text", "cache_control"), at)
        return chat_pb2.Part(text=_text(part.get("text"), f"{at}.text"))
    if kind not in ("image_url", "video_url", "image", "video"):
        message = f"{at} has type {kind!r}, which is not text, image_url, video_url, image or video"
        raise InvalidRequestError("request.unsupported", message, f"{at}.type")
    source = part.get(kind)
    if isinstance(source, Mapping):
        _refuse_others(source, ("url", "detail"), f"{at}.{kind}")
        source = source.get("url")
    if source is not None:
        _refuse_others(part, ("type", kind, "cache_control"), at)

    if kind == "video" and isinstance(source, Frames):
        described, pixels = describe_frames(source, at)
        uploads.append(pixels)
        return chat_pb2.Part(frames=described)
    if isinstance(source, str | os.PathLike):
        source = resolve(os.fspath(source), at, local_files)
    if isinstance(source, str):
        file = chat_pb2.MediaFile(url=_text(source, at))
    elif isinstance(source, bytes | bytearray | memoryview):
        uploads.append(bytes(source))
        file = chat_pb2.MediaFile(upload_bytes=len(uploads[-1]))
    else:
        raise _invalid(f"{at}.{kind}", "must be a URL, a path or bytes")
    return chat_pb2.Part(image=file) if kind.startswith("image") else chat_pb2.Part(video=file)


def _known_fields(request: Request) -> dict[str, Any]:
    body = _object(request, "the request")
    known = (*_CHAT_FIELDS, *_SAMPLING_FIELDS, *_IGNORED_FIELDS)
    for name, value in body.items():
        if name not in known and _NEUTRAL_VALUES.get(name) != value:
            close = difflib.get_close_matches(str(name), known, n=1, cutoff=0.75)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            message = f"the field {name!r} is not supported{hint}"
            raise InvalidRequestError("request.unsupported", message, str(name))
    return body


def _refuse_others(entry: Mapping[str, Any], known: Sequence[str], field: str) -> None:
    """Other libraries take images, fps or tool calls here. Dropping one would misread silently."""
    for name, value in entry.items():
        if name not in known and value is not None and not (isinstance(value, list) and not value):
            message = f"{field} has the key {name!r}, which is not supported there"
            raise InvalidRequestError("request.unsupported", message, field)


def snapshot(value: Any, depth: int = 8) -> Any:
    """A copy of a request's lists and objects, though not of its media, for reading later."""
    if depth and isinstance(value, Mapping):
        return {name: snapshot(entry, depth - 1) for name, entry in value.items()}
    if depth and isinstance(value, list | tuple):
        return [snapshot(entry, depth - 1) for entry in value]
    return value


def _object(value: object, field: str) -> dict[str, Any]:
    """As in OpenAI's API, null is the same as absent."""
    if not isinstance(value, Mapping):
        raise _invalid(field, f"must be an object, not {type(value).__name__}")
    return {name: entry for name, entry in value.items() if entry is not None}


def _text(value: object, field: str) -> str:
    if value is None:
        raise _invalid(field, "is missing")
    if not isinstance(value, str):
        raise _invalid(field, f"must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise _invalid(field, f"is not valid Unicode at character {error.start}") from None
    return value


def _number(value: Any, field: str) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1e300:
        raise _invalid(field, f"must be a finite number, not {value!r:.50}")
    return float(value)


def _integer(value: Any, field: str, low: int, high: int) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or not low <= int(value) < high:
        raise _invalid(field, f"must be an integer from {low} to {high - 1}, not {value!r:.50}")
    return int(value)


def _invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError("request.invalid", f"{field} {problem}", field)
