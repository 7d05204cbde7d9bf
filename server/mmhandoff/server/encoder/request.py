"""From a `Chat` message to a conversation, within every limit that needs no media."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mmhandoff.adapters.interface import Options, SampledVideo, TemplateInputs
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
class MediaPart:
    field: str  # where it stands in the request, as the caller wrote it
    modality: str
    wire: chat_pb2.MediaFile | chat_pb2.SampledFrames

    @property
    def origin(self) -> Origin:
        return Origin(self.field, self.modality)

    @property
    def url(self) -> str | None:
        wire = self.wire
        return wire.url if isinstance(wire, chat_pb2.MediaFile) and wire.HasField("url") else None

    @property
    def upload_bytes(self) -> int:
        if isinstance(self.wire, chat_pb2.MediaFile):
            return self.wire.upload_bytes
        return self.wire.count * self.wire.height * self.wire.width * 3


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
    turns: list[tuple[str, str | list[str | MediaPart], Options]] = []
    media: list[MediaPart] = []
    for index, message in enumerate(chat.messages):
        at = f"messages[{index}]"
        if message.role not in _ROLES:
            raise invalid(f"{at}.role", f"is {message.role!r}, not one of {', '.join(_ROLES)}")
        parts = [_part(part, f"{at}.content[{n}]") for n, part in enumerate(message.parts)]
        if parts and message.HasField("text"):
            raise invalid(at, "has both text and parts")
        extras = template_inputs.of_message(message, at)
        turns.append((_ROLES[message.role], parts or message.text, extras))
        media += [part for part in parts if isinstance(part, MediaPart)]

    limits.enforce("items", len(media), "media items", "messages")
    limits.enforce("media_bytes", sum(part.upload_bytes for part in media), "bytes of media")
    for part in media:
        if isinstance(part.wire, chat_pb2.SampledFrames):
            _check_frames(part.wire, part.field, limits)
    options = template_inputs.json_object(chat.processor_options_json, "mm_processor_kwargs")
    inputs = template_inputs.of_chat(chat)
    return Conversation(turns, inputs, media, options, chat.video_pruning_rate, chat.cache_salt)


def _characters(message: chat_pb2.ChatMessage) -> int:
    texts = [message.text, message.name, message.tool_call_id, message.reasoning_content]
    texts += [part.text for part in message.parts]
    return sum(map(len, texts)) + sum(call.ByteSize() for call in message.tool_calls)


def _part(part: chat_pb2.Part, field: str) -> str | MediaPart:
    kind = part.WhichOneof("kind")
    if kind == "text":
        return part.text
    if kind is None or (kind != "frames" and not getattr(part, kind).WhichOneof("source")):
        message = f"{field} is of a kind that this encoder does not know"
        raise InvalidRequestError("request.unsupported", message, field)
    return MediaPart(field, "image" if kind == "image" else "video", getattr(part, kind))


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
    if not frames.count * frames.height * frames.width:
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


def sampled_video(frames: chat_pb2.SampledFrames, pixels: bytes | bytearray) -> SampledVideo:
    shape = (frames.count, frames.height, frames.width, 3)
    return SampledVideo(
        frames=np.frombuffer(pixels, np.uint8).reshape(shape),
        times=_times(frames),
        indices=tuple(frames.indices) or None,
        fps=frames.fps or None,
        total_frames=frames.total_frames or None,
        duration=_duration(frames),
    )


def _times(frames: chat_pb2.SampledFrames) -> tuple[float, ...]:
    return tuple(frames.times) or tuple(index / frames.fps for index in frames.indices)


def _duration(frames: chat_pb2.SampledFrames) -> float | None:
    if frames.duration:
        return frames.duration
    return frames.total_frames / frames.fps if frames.total_frames and frames.fps else None
