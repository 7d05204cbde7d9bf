"""From a `Chat` message to a conversation, within every limit that needs no media."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mmhandoff.adapters.interface import FrameList, Media, Options, SampledVideo, TemplateInputs
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.limits import Limits
from mmhandoff.server.admission import require_fit
from mmhandoff.server.encoder import template_inputs
from mmhandoff.server.encoder.failures import Origin
from mmhandoff.v1 import chat_pb2

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# No token of a supported vocabulary is longer, so more text than this cannot fit the limit.
_MAX_CHARACTERS_PER_TOKEN = 128

_MAX_SECONDS = 1e7  # 115 days. More is an epoch time, or the wrong unit.


@dataclass(frozen=True)
class File:
    """Bytes that the encoder must bring in, by upload or from a URL."""

    origin: Origin
    upload_bytes: int
    url: str | None = None


@dataclass(frozen=True)
class MediaPart:
    origin: Origin
    files: Sequence[File]  # one, but for a list of frames
    frames: chat_pb2.SampledFrames | None  # if the caller has sampled it
    options: Options  # its own

    def media(self, contents: Sequence[bytes | bytearray]) -> Media | FrameList:
        """`contents` are those of its files."""
        if (frames := self.frames) is None:
            return Media(self.origin.modality, contents[0])
        if frames.files:
            return FrameList(files=contents, timing=_timing(frames))
        shape = (frames.count, frames.height, frames.width, 3)
        pixels = np.frombuffer(contents[0], np.uint8).reshape(shape)
        return Media("video", SampledVideo(frames=pixels, **_timing(frames)))


@dataclass(frozen=True)
class Conversation:
    turns: list[tuple[str, str | list[str | MediaPart], Options]]  # as in `Turn`
    inputs: TemplateInputs
    media: list[MediaPart]  # in prompt order
    options: Options
    pruning_rate: float
    cache_salt: str


def read_chat(chat: chat_pb2.Chat, limits: Limits, max_tokens: int) -> Conversation:
    if not chat.messages:
        raise invalid("messages", "is empty")
    if not 0 <= chat.video_pruning_rate < 1:
        problem = f"is {chat.video_pruning_rate} but must be at least 0 and below 1"
        raise invalid("video_pruning_rate", problem)
    # First, so that JSON which cannot fit is never parsed.
    characters = sum(map(_characters, chat.messages)) + len(chat.tools_json)
    characters += len(chat.template_arguments_json)
    least = len(chat.messages) + characters // _MAX_CHARACTERS_PER_TOKEN
    require_fit(least, max_tokens, "at least ")
    items = [part for each in chat.messages for part in each.parts if not part.HasField("text")]
    limits.enforce("items", len(items), "media items", "messages")
    # Together, since each is a file to bring in.
    listed = sum(len(part.frames.files) for part in items)
    limits.enforce("frames", listed, "frames in the chat's lists", "messages")
    turns: list[tuple[str, str | list[str | MediaPart], Options]] = []
    media: list[MediaPart] = []
    for index, message in enumerate(chat.messages):
        at = f"messages[{index}]"
        if message.role not in _ROLES:
            raise invalid(f"{at}.role", f"is {message.role!r}, not one of {', '.join(_ROLES)}")
        parts = [_part(each, f"{at}.content[{n}]", limits) for n, each in enumerate(message.parts)]
        if parts and message.HasField("text"):
            raise invalid(at, "has both text and parts")
        extras = template_inputs.of_message(message, at)
        turns.append((_ROLES[message.role], parts or message.text, extras))
        media += [part for part in parts if isinstance(part, MediaPart)]

    limits.enforce("media_bytes", upload_bytes(media), "bytes of media")
    options = template_inputs.json_object(chat.processor_options_json, "mm_processor_kwargs")
    inputs = template_inputs.of_chat(chat)
    return Conversation(turns, inputs, media, options, chat.video_pruning_rate, chat.cache_salt)


def upload_bytes(parts: Sequence[MediaPart]) -> int:
    return sum(file.upload_bytes for part in parts for file in part.files)


def _characters(message: chat_pb2.ChatMessage) -> int:
    texts = [message.text, message.name, message.tool_call_id, message.reasoning_content]
    texts += [part.text or part.options_json for part in message.parts]
    return sum(map(len, texts)) + sum(call.ByteSize() for call in message.tool_calls)


def _part(part: chat_pb2.Part, field: str, limits: Limits) -> str | MediaPart:
    kind = part.WhichOneof("kind")
    options = template_inputs.json_object(part.options_json, field)
    if kind is None:
        raise _unknown(field)
    if kind == "text":
        if options:
            raise invalid(field, "is text, so it cannot have options")
        return part.text
    origin = Origin(field, "image" if kind == "image" else "video")
    if kind != "frames":
        return MediaPart(origin, [_file(getattr(part, kind), origin)], None, options)
    _check_frames(frames := part.frames, field, limits)
    files = [
        _file(each, Origin(f"{field}.video[{number}]", "frame"))
        for number, each in enumerate(frames.files)
    ]
    pixels = File(origin, frames.count * frames.height * frames.width * 3)
    return MediaPart(origin, files or [pixels], frames, options)


def _file(wire: chat_pb2.MediaFile, origin: Origin) -> File:
    if not wire.WhichOneof("source"):
        raise _unknown(origin.field)
    return File(origin, wire.upload_bytes, wire.url if wire.HasField("url") else None)


def _unknown(field: str) -> InvalidRequestError:
    message = f"{field} is of a kind that this encoder does not know"
    return InvalidRequestError("request.unsupported", message, field)


def invalid(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError("request.invalid", f"{field} {problem}", field)


def _check_frames(frames: chat_pb2.SampledFrames, field: str, limits: Limits) -> None:
    """Their times are taken as given, and never assumed."""
    pixels = frames.height * frames.width
    limits.enforce("frames", frames.count, f"frames of {field}", field)
    limits.enforce("image_pixels", pixels, f"pixels of a frame of {field}", field)
    limits.enforce("video_pixels", pixels * frames.count, f"pixels of {field}", field)
    if not frames.times and not (frames.indices and frames.HasField("fps")):
        message = f"{field} needs times, or indices and fps; a frame rate is never assumed"
        raise InvalidRequestError("frames.times_missing", message, field)
    if problem := _frames_problem(frames):
        raise InvalidRequestError("frames.invalid", f"{field} {problem}", field)


def _frames_problem(frames: chat_pb2.SampledFrames) -> str | None:
    if frames.files and (frames.height or frames.width or len(frames.files) != frames.count):
        return f"has {len(frames.files)} files, so it needs that count, and no height or width"
    if not frames.files and not frames.count * frames.height * frames.width:
        return f"has {frames.count} frames of {frames.width}x{frames.height}"
    for name in ("fps", "duration", "total_frames"):
        if frames.HasField(name) and not 0 < getattr(frames, name) < math.inf:
            return f"has {name} {getattr(frames, name)}, which is not positive and finite"
    for name, values in (("indices", frames.indices), ("times", frames.times)):
        if values and len(values) != frames.count:
            return f"has {frames.count} frames but {len(values)} {name}"
        if not all(earlier <= later for earlier, later in pairwise([0, *values])):
            return f"has {name} that are negative, decreasing or not numbers"
    if frames.indices and 0 < frames.total_frames <= frames.indices[-1]:
        return f"has index {frames.indices[-1]} but total_frames {frames.total_frames}"
    if frames.times and frames.indices and frames.fps:
        return "has times as well as indices and fps; give one or the other"
    last, duration = _times(frames)[-1], _duration(frames)
    if max(last, duration or 0) > _MAX_SECONDS:
        return f"runs to {max(last, duration or 0)} s; times are seconds from the first frame"
    if duration is not None and last > duration:
        return f"has a frame at {last} s but lasts {duration} s"
    return None


def _timing(frames: chat_pb2.SampledFrames) -> dict[str, Any]:
    return {
        "times": _times(frames),
        "indices": tuple(frames.indices) or None,
        "fps": frames.fps or None,
        "total_frames": frames.total_frames or None,
        "duration": _duration(frames),
    }


def _times(frames: chat_pb2.SampledFrames) -> tuple[float, ...]:
    return tuple(frames.times) or tuple(index / frames.fps for index in frames.indices)


def _duration(frames: chat_pb2.SampledFrames) -> float | None:
    if frames.duration:
        return frames.duration
    return frames.total_frames / frames.fps if frames.total_frames and frames.fps else None
