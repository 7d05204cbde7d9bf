"""From a `Chat` message to a conversation, within every limit that needs no media."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from mmhandoff.adapters.interface import FrameList, Media, Options, SampledVideo, TemplateInputs
from mmhandoff.client.fields import invalid
from mmhandoff.core import features
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.limits import Limits
from mmhandoff.server.admission import require_fit
from mmhandoff.server.encoder import template_inputs
from mmhandoff.server.encoder.failures import Origin
from mmhandoff.server.encoder.files import Shelf
from mmhandoff.v1 import chat_pb2

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# No token of a supported vocabulary is longer, so more text than this cannot fit the limit.
_MAX_CHARACTERS_PER_TOKEN = 128

_DIGEST_BYTES = 32
_MAX_UUID = 4096
_SAMPLING = ("fps", "num_frames", "nframes", "min_frames", "max_frames")
_MAX_SECONDS = 1e7  # 115 days. More is an epoch time, or the wrong unit.


@dataclass(frozen=True, eq=False)
class File:
    """Bytes that the encoder must bring in, by upload or from a URL."""

    origin: Origin
    upload_bytes: int
    digest: bytes  # a claim, which may be empty
    url: str | None = None


@dataclass(frozen=True)
class MediaPart:
    origin: Origin
    files: Sequence[File]  # one, but for a list of frames
    frames: chat_pb2.SampledFrames | None  # if the caller has sampled it
    options: Options  # its own
    wire: chat_pb2.Part
    is_recalled: bool = False  # by its uuid, so that the caller has nothing to send

    @property
    def sampling(self) -> object:
        """All but their pixels, of frames that the caller has sampled."""
        frames = self.frames
        return frames and [frames.count, frames.height, frames.width, _timing(frames)]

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
    modalities: tuple[str, ...]  # one for each item
    options: Options
    pruning_rate: float
    cache_salt: str

    def options_for(self, part: MediaPart) -> Options:
        """The chat's. Its sampling is not for a list, which only we know a uuid to stand for."""
        is_list = part.is_recalled and part.wire.frames.files
        return _without_sampling(self.options) if is_list else self.options


def read_chat(chat: chat_pb2.Chat, limits: Limits, max_tokens: int, shelf: Shelf) -> Conversation:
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
    recalled = _recall(chat, shelf)
    # Together, since each is a file to bring in.
    listed = sum(len(part.frames.files) for part in [*items, *recalled.values()])
    limits.enforce("frames", listed, "frames in the chat's lists", "messages")
    turns: list[tuple[str, str | list[str | MediaPart], Options]] = []
    media: list[MediaPart] = []
    for index, message in enumerate(chat.messages):
        at = f"messages[{index}]"
        if message.role not in _ROLES:
            raise invalid(f"{at}.role", f"is {message.role!r}, not one of {', '.join(_ROLES)}")
        parts: list[str | MediaPart] = []
        for number, wire in enumerate(message.parts):
            part = _part(recalled.get(field := f"{at}.content[{number}]", wire), field, limits)
            is_recalled = field in recalled
            parts.append(part if isinstance(part, str) else replace(part, is_recalled=is_recalled))
        if parts and message.HasField("text"):
            raise invalid(at, "has both text and parts")
        extras = template_inputs.of_message(message, at)
        turns.append((_ROLES[message.role], parts or message.text, extras))
        media += [part for part in parts if isinstance(part, MediaPart)]

    limits.enforce("media_bytes", upload_bytes(media), "bytes of media")
    options = template_inputs.json_object(chat.processor_options_json, "mm_processor_kwargs")
    return Conversation(
        turns,
        template_inputs.of_chat(chat),
        media,
        tuple(part.origin.modality for part in media),
        options,
        chat.video_pruning_rate,
        chat.cache_salt,
    )


def _recall(chat: chat_pb2.Chat, shelf: Shelf) -> dict[str, chat_pb2.Part]:
    """By field: what each uuid that has no media stands for."""
    recalled, unknown = {}, []
    for index, message in enumerate(chat.messages):
        for number, part in enumerate(message.parts):
            if not part.uuid:
                continue
            origin = Origin(f"messages[{index}].content[{number}]", _modality(part))
            if (size := len(part.uuid)) > _MAX_UUID:
                raise invalid(
                    f"{origin.field}.uuid", f"has {size} characters, not {_MAX_UUID} at most"
                )
            if features.is_uuid_alone(part):
                if (earlier := shelf.by_uuid(origin.modality, part.uuid)) is None:
                    unknown.append(origin)
                else:
                    own = template_inputs.json_object(part.options_json, origin.field)
                    own = _without_sampling(own) if earlier.frames.files else own
                    earlier.options_json = json.dumps(own) if own else ""
                    recalled[origin.field] = earlier
    if unknown:
        raise unknown_uuids(unknown)
    return recalled


def _without_sampling(options: Options) -> dict[str, Any]:
    rest = {name: value for name, value in options.items() if name not in _SAMPLING}
    if isinstance(scoped := rest.get("videos_kwargs"), dict):
        rest["videos_kwargs"] = {name: scoped[name] for name in scoped.keys() - _SAMPLING}
    return rest


def unknown_uuids(origins: Sequence[Origin]) -> InvalidRequestError:
    places = ", ".join(f"{each.field} ({each.modality})" for each in origins)
    message = (
        "send the media again with its uuid, since the encoder has none under this cache_salt "
        f"for the uuid of {places}"
    )
    return InvalidRequestError("media.uuid_unknown", message, origins[0].field)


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
        if options or part.uuid:
            raise invalid(field, "is text, so it cannot have options or a uuid")
        return part.text
    origin = Origin(field, _modality(part))
    if kind != "frames":
        return MediaPart(origin, [_file(getattr(part, kind), origin)], None, options, part)
    _check_frames(frames := part.frames, field, limits)
    files = [
        _file(each, Origin(f"{field}.video[{number}]", "frame"))
        for number, each in enumerate(frames.files)
    ]
    pixels = File(origin, frames.count * frames.height * frames.width * 3, _claimed(frames, origin))
    return MediaPart(origin, files or [pixels], frames, options, part)


def _modality(part: chat_pb2.Part) -> str:
    kind = part.WhichOneof("kind")
    return kind if kind in ("image", "audio") else "video"


def _file(wire: chat_pb2.MediaFile, origin: Origin) -> File:
    if not wire.WhichOneof("source"):
        raise _unknown(origin.field)
    if not wire.HasField("url"):
        return File(origin, wire.upload_bytes, _claimed(wire, origin))
    if wire.digest:
        raise invalid(origin.field, "is a URL, so it cannot have a digest")
    return File(origin, 0, b"", wire.url)


def _claimed(wire: chat_pb2.MediaFile | chat_pb2.SampledFrames, origin: Origin) -> bytes:
    if (size := len(wire.digest)) not in (0, _DIGEST_BYTES):
        raise invalid(origin.field, f"has a digest of {size} bytes, not {_DIGEST_BYTES}")
    return wire.digest


def _unknown(field: str) -> InvalidRequestError:
    message = f"{field} is of a kind that this encoder does not know"
    return InvalidRequestError("request.unsupported", message, field)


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
