"""Processor options: a chat's `mm_processor_kwargs`, and the options on one content part.

A processor silently ignores an option that it does not know, so each option is checked here.
A `resizer` is the model's image processor or its video processor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from mmhandoff.adapters.interface import Options
from mmhandoff.core.errors import InvalidRequestError
from mmhandoff.core.spelling import did_you_mean

SAMPLING = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames")
_SIZE_SIDES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_SCOPES = {"images_kwargs": "image", "videos_kwargs": "video"}
_FRAME_COUNTS = {"fps", "num_frames"}  # ways to say how many frames to take
# A video part's own bounds on pixels, which `for_frames` turns into a `size`.
_FRAME_BOUNDS = (*_SIZE_SIDES, "total_pixels")


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 2**40


def _is_size(value: object) -> bool:
    return (
        isinstance(value, dict)
        and set() < value.keys() <= set(_SIZE_SIDES.values())
        and all(map(_is_count, value.values()))
    )


_Kind = tuple[Callable[[Any], bool], str]
_COUNT: _Kind = (_is_count, "a positive integer")
_FLAG: _Kind = (lambda value: isinstance(value, bool), "true or false")

# Any other option would change the model's input format, or where the work runs.
_OFFERED: dict[str, _Kind] = {
    "fps": (lambda value: type(value) in (int, float) and 0 < value < 1e6, "a positive number"),
    "num_frames": _COUNT,
    "min_frames": _COUNT,
    "max_frames": _COUNT,
    "do_sample_frames": _FLAG,
    "size": (_is_size, "an object with a positive shortest_edge or longest_edge"),
    "min_pixels": _COUNT,
    "max_pixels": _COUNT,
    "total_pixels": _COUNT,
    "do_resize": _FLAG,
    "resample": (lambda value: type(value) is int and 0 <= value <= 3, "0, 1, 2 or 3"),
    "do_image_splitting": _FLAG,
    "cap_pixels_per_frame": _FLAG,
    "max_video_tokens": _COUNT,
    "do_pan_and_scan": _FLAG,
    "crop_to_patches": _FLAG,
    "max_soft_tokens": _COUNT,
}
# Set by the encoder, and never by a caller: the prompt has other images too.
AMONG_OTHERS = "among_others"


def split(processor: Any, options: Options, modalities: Collection[str]) -> dict[str, Options]:
    """A chat's options by modality. `modalities` has an entry for each of its items."""
    resizers = _resizers(processor)
    takes = {modality: _taken_by(resizer) for modality, resizer in resizers.items()}
    common = _validated(
        {name: value for name, value in options.items() if name not in _SCOPES},
        set().union(*takes.values()),
    )
    chosen: dict[str, Options] = {"audio": {}}
    for scope, modality in _SCOPES.items():
        scoped = options.get(scope) or {}
        if not isinstance(scoped, dict):
            raise _invalid(scope, "must be an object")
        if modality not in resizers:
            chosen[modality] = _validated(scoped, ())
            continue
        # Qwen3's video processor takes no `min_pixels` or `max_pixels`, but vLLM accepts them. In a
        # chat that also has an image, they apply only to images, as in transformers.
        widened = takes[modality] | area_bounds(resizers[modality])
        shared = takes[modality] if "image" in modalities else widened
        merged = {name: value for name, value in common.items() if name in shared}
        merged |= _validated(scoped, widened)
        chosen[modality] = _with_whole_size(merged, size_of(resizers[modality]))
    return chosen


def require_no_growth(processor: Any, given: Options, modality: str) -> None:
    """Refuse options that could enlarge an item past the model's own size.

    An item that is prepared whole has no plan, so its size is known only once the memory is spent.
    """
    if given.get("do_resize") is False:
        raise _invalid("do_resize", "cannot be turned off for this model")
    resizer = _resizers(processor).get(modality)
    if "size" in given and max(given["size"].values()) > (most := max(size_of(resizer).values())):
        raise _invalid("size", f"may be at most this model's own, which is {most}")
    if given.get("max_video_tokens", 0) > (most := getattr(resizer, "max_video_tokens", 0) or 0):
        raise _invalid("max_video_tokens", f"may be at most this model's own, which is {most}")


def for_part(processor: Any, of_chat: Options, own: Options, modality: str) -> Options:
    """A part's `own` options, as Qwen's tools read them, over `of_chat`, which `split` gave."""
    if (resizer := _resizers(processor).get(modality)) is None:
        return _validated(own, ())
    known = area_bounds(resizer)
    if modality == "video":
        known |= {"total_pixels"} if known else set()
        known |= _taken_by(resizer) & {*_FRAME_COUNTS, "min_frames", "max_frames"}
    if {"nframes", "num_frames"} <= own.keys():
        raise _invalid("nframes", "is another name for num_frames; give one of them")
    own = _validated({name.replace("nframes", "num_frames"): own[name] for name in own}, known)
    if own.get("min_pixels", 0) > own.get("max_pixels", math.inf):
        raise _invalid("min_pixels", "is above max_pixels")
    if (bounds := own.keys() & _FRAME_BOUNDS) and of_chat.get("do_resize") is False:
        raise _invalid(min(bounds), "has no effect when do_resize is false")
    if modality == "image":
        if "max_pixels" in own:  # or a small image would be enlarged past it
            least = (of_chat.get("size") or size_of(resizer))["shortest_edge"]
            own.setdefault("min_pixels", min(least, own["max_pixels"]))
        return _with_whole_size({**of_chat, **own}, size_of(resizer))
    replaced = {*_FRAME_COUNTS, "do_sample_frames"} if own.keys() & _FRAME_COUNTS else set()
    return {name: value for name, value in of_chat.items() if name not in replaced} | own


def for_frames(resizer: Any, options: Options, num_frames: int) -> Options:
    """Turn a video part's bounds, which are on the pixels of each frame, into a `size`."""
    rest = {name: value for name, value in options.items() if name not in _FRAME_BOUNDS}
    if len(rest) == len(options):
        return options
    size = rest.get("size") or size_of(resizer)
    group = frames_per_group(resizer)
    num_groups = -(-num_frames // group)
    # Qwen2's size bounds a frame. Qwen3's bounds the video, and still does beside `max_pixels`.
    is_of_frame = "max_pixels" in _taken_by(resizer)
    scale = 1 if is_of_frame else num_groups * group
    bounds = [options["max_pixels"] * scale] if "max_pixels" in options else []
    if "total_pixels" in options:
        bounds.append(options["total_pixels"] * scale // num_groups)
    if ("max_pixels" if is_of_frame else "total_pixels") not in options:
        bounds.append(size["longest_edge"])
    most, least = max(1, min(bounds)), options.get("min_pixels", 0) * scale
    sides = {"shortest_edge": least or min(size["shortest_edge"], most)}
    return rest | {"size": sides | {"longest_edge": max(most, least)}}


def after_sampling(options: Options) -> Options:
    """A video's options, for a processor that is given the chosen frames."""
    rest = {name: value for name, value in options.items() if name not in SAMPLING}
    return rest | {"do_sample_frames": False}


def _resizers(processor: Any) -> dict[str, Any]:
    found = {each: getattr(processor, f"{each}_processor", None) for each in _SCOPES.values()}
    return {modality: resizer for modality, resizer in found.items() if resizer is not None}


def frames_per_group(resizer: Any) -> int:
    return getattr(resizer, "temporal_patch_size", None) or 1


def size_of(resizer: Any) -> dict[str, int]:
    return dict(getattr(resizer, "size", None) or {})


def _taken_by(resizer: Any) -> set[str]:
    return _OFFERED.keys() & set(resizer.valid_kwargs.__annotations__)


def area_bounds(resizer: Any) -> set[str]:
    """`min_pixels` and `max_pixels`, if the two sides of its size are areas."""
    has_both = size_of(resizer).keys() >= set(_SIZE_SIDES.values())
    return set(_SIZE_SIDES) if has_both else set()


def _validated(options: Options, known: Collection[str]) -> dict[str, Any]:
    validated = {}
    for name, value in options.items():
        if name not in known:
            hint = did_you_mean(name, known) or f"; it takes {sorted(known) or 'none'}"
            raise InvalidRequestError(
                "options.unsupported",
                f"this model's processor does not take {name!r} here{hint}",
                f"mm_processor_kwargs.{name}",
            )
        if value is None:
            continue
        # 2.0 and 2 are one option, and so must give one content key.
        validated[name] = int(value) if isinstance(value, float) and value.is_integer() else value
        is_valid, expected = _OFFERED[name]
        if not is_valid(validated[name]):
            raise _invalid(name, f"must be {expected}, not {value!r:.80}")
    return validated


def _with_whole_size(options: dict[str, Any], default: dict[str, int]) -> Options:
    """Fill in a side of `size` that is not given. The processor would drop its default for it."""
    size = dict(options.get("size", {}))
    size |= {side: options.pop(name) for name, side in _SIZE_SIDES.items() if name in options}
    if unknown := size.keys() - default.keys():
        raise _invalid("size", f"has {min(unknown)}, but this model takes {sorted(default)}")
    if size:
        options["size"] = default | size
    return options


def _invalid(name: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(
        "options.invalid", f"{name} {problem}", f"mm_processor_kwargs.{name}"
    )
