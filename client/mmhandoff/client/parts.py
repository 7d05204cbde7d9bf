"""The parts of a message, as OpenAI, vLLM, transformers and Qwen's tools write them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mmhandoff.client import media
from mmhandoff.client.fields import (
    as_integer,
    as_json,
    as_list,
    as_number,
    as_object,
    as_text,
    invalid,
    refuse_others,
    unsupported,
)
from mmhandoff.client.local_file import LocalFile
from mmhandoff.client.upload import Upload, digest_of
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.v1 import chat_pb2

_MODALITIES = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
    "image": "image",
    "video": "video",
    "audio": "audio",
}
SOURCE_KEYS = (*_MODALITIES, "url", "path")
_IMAGE_OPTIONS = ("min_pixels", "max_pixels")
_HOW_MANY = ("fps", "nframes", "num_frames")
_SAMPLING = ("fps", "num_frames", "min_frames", "max_frames")
_VIDEO_OPTIONS = (*_IMAGE_OPTIONS, *_SAMPLING, "nframes", "total_pixels")
_OPTIONS = {"image": _IMAGE_OPTIONS, "video": (*_VIDEO_OPTIONS, "sample_fps"), "audio": ()}
_LOADER = "media_io_kwargs"
_LOADER_KEYS = ("fps", "frames_indices", "total_num_frames", "duration")


class PartReader:
    """Reads one chat's parts, in prompt order. It reads local files, so it blocks."""

    def __init__(self, local_files: bool, options: Mapping[str, Any], loader: object) -> None:
        """`options` is the body's `mm_processor_kwargs`, and `loader` its `media_io_kwargs`."""
        self.uploads: list[Upload] = []
        self._local_files = local_files
        self._options = dict(options)
        self._loader = _video_loader(loader)
        self._sources: dict[tuple[str, str], object] = {}  # by modality and uuid

    def read(self, entry: object, at: str) -> chat_pb2.Part:
        if isinstance(entry, str):
            return chat_pb2.Part(text=as_text(entry, at))
        part = as_object(entry, at)
        if (kind := part.get("type")) == "text":
            refuse_others(part, ("type", "text", "cache_control"), at)
            return chat_pb2.Part(text=as_text(part.get("text"), f"{at}.text"))
        if not isinstance(kind, str) or kind not in _MODALITIES:
            known = ", ".join(("text", *_MODALITIES))
            message = f"{at} has type {kind!r:.50}, which is not one of {known}"
            raise unsupported(f"{at}.type", message)
        modality, field = _MODALITIES[kind], f"{at}.{kind}"
        uuid = as_text(part.get("uuid", ""), f"{at}.uuid")
        source, options = _source_and_options(part, kind, _OPTIONS[modality], at)
        if uuid and (source is None or (isinstance(source, str) and not source)):
            source = self._sources.get((modality, uuid))
        elif uuid:
            self._sources[modality, uuid] = source
        if uuid and source is None:
            options.pop("sample_fps", None)  # a list's times are kept with its frames
            wire = chat_pb2.Part()
            getattr(wire, modality).SetInParent()
        elif modality == "image":
            wire = chat_pb2.Part(image=self._file(source, at, field))
        elif modality == "audio":
            wire = chat_pb2.Part(audio=self._audio(source, at, field))
        else:
            wire = self._video(source, options, at, field)
        wire.uuid = uuid
        wire.options_json = as_json(options, at) if options else ""
        return wire

    def finish(self, chat: chat_pb2.Chat) -> dict[str, Any]:
        """Apply the body's frame options to each video, and return the remaining options."""
        videos = {
            f"messages[{index}].content[{number}]": part
            for index, message in enumerate(chat.messages)
            for number, part in enumerate(message.parts)
            if part.WhichOneof("kind") in ("video", "frames")
        }
        is_list = [bool(part.frames.files) for part in videos.values()]
        files = [part for part in videos.values() if part.video.WhichOneof("source")]
        pixels = [part for part in videos.values() if part.frames.digest]
        if self._loader and (files or pixels or not videos):  # a uuid may stand for a list
            raise _for_lists_only()
        if not any(is_list) and not isinstance(self._options.get("fps"), list | tuple):
            return self._options
        sampling = self._take_sampling()
        rates = _rates(sampling.pop("fps", None), len(videos))
        for (at, part), rate in zip(videos.items(), rates, strict=True):
            if part.frames.files:
                self._time_list(part.frames, rate, at)
            elif part.HasField("video"):
                own = json.loads(part.options_json or "{}")
                replaced = _HOW_MANY if own.keys() & _HOW_MANY else ()
                shared = as_object(sampling | {"fps": rate}, "mm_processor_kwargs")
                if own := {name: shared[name] for name in shared if name not in replaced} | own:
                    part.options_json = as_json(own, "mm_processor_kwargs")
        return self._options

    def _take_sampling(self) -> dict[str, Any]:
        """Remove and return the options that choose frames. They suit files, not frame lists."""
        scopes = [self._options]
        if isinstance(scoped := self._options.get("videos_kwargs"), Mapping):
            scopes.append(scoped := dict(scoped))
            self._options["videos_kwargs"] = scoped
        return {name: scope.pop(name) for scope in scopes for name in _SAMPLING if name in scope}

    def _time_list(self, frames: chat_pb2.SampledFrames, rate: object, at: str) -> None:
        """Give a list of frames its times from the body, unless its part gave a rate."""
        has_own = frames.HasField("fps")
        if (of_source := self._loader.keys() - {"fps"}) and (has_own or "fps" not in self._loader):
            problem = f"needs the source's fps beside it, and no rate on {at}"
            raise invalid(f"{_LOADER}.video.{min(of_source)}", problem)
        if not has_own:
            _set_times(frames, {"fps": rate} | self._loader, at)

    def _video(self, source: object, options: dict[str, Any], at: str, field: str) -> chat_pb2.Part:
        """For a list of frames, this moves the frame rate out of `options` and into the part."""
        if isinstance(source, str):
            source = media.jpeg_frame_urls(source) or source
        if isinstance(source, list | tuple):
            if not source:
                raise invalid(field, "is a list with no frames")
            fields = (f"{field}[{number}]" for number in range(len(source)))
            files = [self._file(each, own, own) for each, own in zip(source, fields, strict=True)]
            frames = chat_pb2.SampledFrames(count=len(files), files=files)
            names = [name for name in ("sample_fps", "fps") if name in options]
            rates = [as_number(options.pop(name), f"{at}.{name}") for name in names]
            if rates and rates[0] != rates[-1]:
                raise invalid(f"{at}.fps", "differs from sample_fps; give one of them")
            if rates:
                _set_times(frames, {"fps": rates[0]}, at)
            return chat_pb2.Part(frames=frames)
        if "sample_fps" in options:
            raise unsupported(at, f"{at} has the key 'sample_fps', which is for a list of frames")
        if isinstance(source, media.Frames):
            frames, pixels = media.describe_frames(source, at)
            self.uploads.append(pixels)
            frames.digest = digest_of(pixels)
            return chat_pb2.Part(frames=frames)
        return chat_pb2.Part(video=self._file(source, at, field))

    def _audio(self, source: object, at: str, field: str) -> chat_pb2.MediaFile:
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
            problem = "must be a URL, a path or a file's bytes; write samples to a WAV file first"
            raise invalid(field, problem)
        return self._file(source, at, field)

    def _file(self, source: object, at: str, field: str) -> chat_pb2.MediaFile:
        if isinstance(source, str | os.PathLike):
            source = media.resolve(os.fspath(source), at, self._local_files, lazily=True)
        elif media.is_pil_image(source):
            source = media.pil_image_bytes(source, at)
        if isinstance(source, str):
            return chat_pb2.MediaFile(url=as_text(source, at))
        if not isinstance(source, bytes | bytearray | memoryview | LocalFile):
            raise invalid(field, "must be a URL, a path, bytes or a PIL image")
        self.uploads.append(data := source if isinstance(source, LocalFile) else bytes(source))
        return chat_pb2.MediaFile(upload_bytes=len(data), digest=digest_of(data))


def _rates(given: object, num_videos: int) -> Sequence[object]:
    """Qwen's tools give an `fps` for each video. For a list of frames, it is their rate."""
    if not isinstance(given, list | tuple):
        return [given] * num_videos
    if len(given) != num_videos:
        problem = f"has {len(given)} rates, but the chat has {num_videos} videos"
        raise invalid("mm_processor_kwargs.fps", problem)
    return given


def _source_and_options(
    part: dict[str, Any], kind: str, options: Sequence[str], at: str
) -> tuple[object, dict[str, Any]]:
    given = [key for key in (kind, "url", "path", "base64") if key in part]
    if not given and not part.get("uuid"):
        raise invalid(f"{at}.{kind}", "is missing")
    if len(given) > 1:
        raise invalid(at, f"has both {given[0]!r} and {given[1]!r}; give one of them")
    refuse_others(part, ("type", "cache_control", "uuid", *given, *options), at)
    source = part.get(key := next(iter(given), kind))
    if key == "base64":
        source = _data_url(source, f"{at}.{key}")
    elif key == "input_audio" and source is not None:
        inner = as_object(source, field := f"{at}.{key}")
        refuse_others(inner, ("data", "format"), field)  # the content tells the format
        is_recalled = part.get("uuid") and not inner.get("data")
        source = None if is_recalled else _data_url(inner.get("data"), f"{field}.data")
    elif isinstance(source, Mapping):
        refuse_others(source, ("url", "detail"), f"{at}.{key}")
        source = source.get("url")
    return source, {name: part[name] for name in options if name in part}


def _data_url(base64: object, field: str) -> str:
    text = as_text(base64, field)
    return text if text.lstrip().startswith("data:") else f"data:;base64,{text}"


def _video_loader(value: object) -> dict[str, Any]:
    """vLLM's settings for its decoders, of which only the times of a list of frames apply."""
    loaders = as_object(value, _LOADER)
    video = as_object(loaders.pop("video", {}), f"{_LOADER}.video")
    if video.get("do_sample_frames") is False:
        del video["do_sample_frames"]
    if any(loaders.values()) or video.keys() - _LOADER_KEYS:
        raise _for_lists_only()
    return video


def _for_lists_only() -> InvalidRequestError:
    return unsupported(
        _LOADER,
        f"{_LOADER} may give only the {', '.join(_LOADER_KEYS)} of videos that are lists of "
        "frames; for any other video, give mm_processor_kwargs",
    )


def _set_times(frames: chat_pb2.SampledFrames, given: Mapping[str, Any], at: str) -> None:
    """`given` has vLLM's names. Without indices, the frames are the whole video."""
    if given["fps"] is None:
        message = (
            f"{at} is a list of frames, and a frame rate is never assumed; give fps on the part, "
            f"in mm_processor_kwargs or in {_LOADER}.video"
        )
        raise InvalidRequestError("frames.times_missing", message, at)
    frames.fps = as_number(given["fps"], f"{at}.fps")
    field = f"{_LOADER}.video.frames_indices"
    if "frames_indices" in given:
        indices = as_list(given["frames_indices"], field)
        frames.indices.extend(as_integer(each, field, 0, 2**63) for each in indices)
    else:
        frames.indices.extend(range(frames.count))
        frames.total_frames = frames.count
    if "total_num_frames" in given:
        field = f"{_LOADER}.video.total_num_frames"
        frames.total_frames = as_integer(given["total_num_frames"], field, 1, 2**63)
    if "duration" in given:
        frames.duration = as_number(given["duration"], f"{_LOADER}.video.duration")
