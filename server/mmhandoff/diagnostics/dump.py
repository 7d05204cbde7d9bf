"""A prompt as plain JSON, in the shapes and under the names that engines give it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Integers = NDArray[np.int64]

IDS = ("prompt_token_ids", "prompt_ids", "input_ids", "input_token_ids", "origin_input_ids")
# Engines also use these names for generated tokens, so they count only if no name above is there.
LOOSE_IDS = ("token_ids", "tokens", "ids")
POSITIONS = ("positions", "position_ids", "mrope_positions", "mrope_position_ids")
DELTA = (
    *("mrope_delta", "mrope_position_delta", "mrope_position_deltas"),
    *("rope_deltas", "rope_delta", "delta"),
)
_SIGNS_OF_AN_ANSWER = ("finish_reason", "logprobs", "stop_reason")
_RELEVANT = re.compile("position|rope|timestamp")
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Dump:
    ids: Integers
    positions: Integers | None  # [3, length] or [1, length], where the length may be wrong
    delta: int | None
    timestamps: list[list[float]] | None  # per video
    read: list[str]  # the keys that were used
    passed_over: list[str]  # keys that sound as if they should have been


@dataclass(frozen=True)
class _Entry:
    path: str
    name: str  # in snake case
    value: Any
    parent: dict[str, Any]


def read_dump(value: Any) -> Dump:
    """Raises ValueError, also where the file could be read in two ways."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        if len(value) > 1:
            raise ValueError(f"it is a list of {len(value)} objects; give one, as in jq '.[0]'")
    elif isinstance(value, list):
        return Dump(_ids(value, "the list"), None, None, None, [], [])
    entries, read = list(_entries(value)), list[str]()

    def agreed(names: tuple[str, ...], convert: Callable[[Any, str], T]) -> T | None:
        found = {each.path: convert(each.value, each.path) for each in _named(entries, names)}
        first = next(iter(found), "")
        for path, other in found.items():
            if _plain(other) != _plain(found[first]):
                raise ValueError(f"{first} and {path} differ, and either could be meant; keep one")
        read.extend(found)
        return found.get(first)

    ids = agreed(_names_of_ids(entries), _ids)
    if ids is None:
        raise ValueError(f"it has no list of token ids under any of {', '.join(IDS + LOOSE_IDS)}")
    positions = agreed(POSITIONS, lambda found, path: _positions(found, path, len(ids)))
    delta, timestamps = agreed(DELTA, _delta), agreed(("timestamps",), _timestamps)
    passed_over = [
        each.path
        for each in entries
        if _RELEVANT.search(each.name)
        and each.path not in read
        and not isinstance(each.value, dict)
    ]
    return Dump(ids, positions, delta, timestamps, read, passed_over)


def _entries(value: Any, path: str = "", depth: int = 0) -> Iterator[_Entry]:
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, list) and value and isinstance(value[0], dict):
        for index, each in enumerate(value):
            yield from _entries(each, f"{path}[{index}]", depth + 1)
    elif isinstance(value, dict):
        for key, each in value.items():
            below = f"{path}.{key}".removeprefix(".")
            if each is not None:
                name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", key.strip()).lower()
                yield _Entry(below, name, each, value)
                yield from _entries(each, below, depth + 1)


def _named(entries: list[_Entry], names: tuple[str, ...]) -> list[_Entry]:
    # In a streamed answer "delta" is an object, and in a usage record "tokens" is a count.
    return [
        each
        for each in entries
        if each.name in names
        and not (each.name == "delta" and isinstance(each.value, dict | str))
        and not (each.name in LOOSE_IDS and not isinstance(each.value, list))
    ]


def _names_of_ids(entries: list[_Entry]) -> tuple[str, ...]:
    if _named(entries, IDS):
        return IDS
    for each in _named(entries, LOOSE_IDS):
        if any(sign in each.parent for sign in _SIGNS_OF_AN_ANSWER):
            raise ValueError(
                f"{each.path} seems to be an answer's tokens, and there is no prompt_token_ids; "
                "`mmhandoff run --json` gives those with --layout"
            )
    if any(each.path == "error" for each in entries):
        raise ValueError("it is the record of a request that failed")
    return LOOSE_IDS


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else value


def _integers(value: Any, path: str) -> Integers:
    try:
        cells = np.array(value, object)
        flat = cells.ravel().tolist()
    except (ValueError, RuntimeError):
        raise ValueError(f"{path} is not a regular array") from None
    for index, cell in enumerate(flat):
        if isinstance(cell, list):
            raise ValueError(f"{path} holds lists of unequal length")
        is_whole = type(cell) is int or (type(cell) is float and cell.is_integer())
        if not is_whole or abs(cell) >= 2**62:
            at = "".join(f"[{each}]" for each in np.unravel_index(index, cells.shape))
            shown = f"a {type(cell).__name__}" if isinstance(cell, str | dict) else f"{cell!r:.30}"
            raise ValueError(f"{path}{at} is {shown}, but must be an integer")
    return cells.astype(np.int64)


def _ids(value: Any, path: str) -> Integers:
    ids = _integers(value, path)
    if not ids.ndim or ids.size != max(ids.shape) or not ids.size:
        raise ValueError(f"{path} has shape {list(ids.shape)}, but must be one prompt's token ids")
    return ids.ravel()


def _positions(value: Any, path: str, num_tokens: int) -> Integers:
    given = _integers(value, path)
    shape = f"{path} has shape {list(given.shape)}"
    positions = given.reshape(-1, 1) if num_tokens == 1 and given.size == 3 else given.squeeze()
    if given.ndim and given.size and positions.ndim < 2:
        return positions.reshape(1, -1)
    ways = [positions, positions.T] if positions.ndim == 2 else []
    # transformers puts the plain count before the three axes.
    ways = [
        way[-3:]
        for way in ways
        if len(way) == 3 or (len(way) == 4 and np.array_equal(way[0], np.arange(way.shape[1])))
    ]
    ways = [way for way in ways if way.shape[1] == num_tokens] or ways
    if not ways or not given.size:
        raise ValueError(f"{shape}, but must be one axis or three, each as long as the prompt")
    if not np.array_equal(ways[0], ways[-1]):
        raise ValueError(f"{shape}, so either its rows or its columns could be the axes")
    return ways[0]


def _delta(value: Any, path: str) -> int:
    delta = _integers(value, path)
    if delta.size != 1:
        raise ValueError(f"{path} has shape {list(delta.shape)}, but must be one integer")
    return int(delta.item())


def _timestamps(value: Any, path: str) -> list[list[float]]:
    is_flat = isinstance(value, list) and value and not isinstance(value[0], list)
    videos = [value] if is_flat else value
    if not isinstance(videos, list) or not all(
        isinstance(times, list) and all(type(t) in (int, float) and abs(t) < 1e300 for t in times)
        for times in videos
    ):
        raise ValueError(f"{path} must be a list of seconds, as finite numbers, for each video")
    return [[float(seconds) for seconds in times] for times in videos]
