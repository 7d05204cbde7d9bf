"""Where two prompts first differ, aspect by aspect. A is expected, and B was found."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from mmhandoff.core import Item
from mmhandoff.core.tensor import Array
from mmhandoff.diagnostics.prompt import (
    LABELS,
    PADS,
    Prompt,
    Role,
    inline_array,
    occurrences,
    stretches,
)
from mmhandoff.diagnostics.vocabulary import Vocabulary
from mmhandoff.diagnostics.wording import counted, size_of

SAME, DIFFERS, NOT_COMPARED = "same", "differs", "not compared"

_KINDS = {
    Role.TIMESTAMP: "timestamp token",
    Role.LABEL: "label token",
    Role.MARKER: "marker",
    **dict.fromkeys(PADS.values(), "pad"),
}
_ROWS_AT_ONCE = 256
_BEFORE, _AFTER = 6, 10  # tokens of context; one that repeats counts once


@dataclass(frozen=True)
class Finding:
    status: str
    message: str
    index: int | None = None  # the first token concerned
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Difference:
    is_same: bool
    verdict: str
    index: int | None
    sides: dict[str, dict[str, Any]]  # "a" and "b", each with its tokens around the index
    findings: dict[str, Finding]


def difference(a: Prompt, b: Prompt, tolerance: float, vocabulary: Vocabulary | None) -> Difference:
    """The verdict is that of the first aspect that differs."""
    if vocabulary:
        a, b = vocabulary.label(a), vocabulary.label(b)
    findings = compare(a, b, tolerance)
    first = next((each for each in findings.values() if each.status == DIFFERS), None)
    compared = ", ".join(name for name, each in findings.items() if each.status == SAME)
    verdict = first.message if first else f"no difference in {compared}"
    index = first.index if first else None
    sides = {
        label: {"file": side.name, "form": side.form, "prompt_tokens": len(side.ids)}
        | ({} if index is None else {"context": _context(side, index, vocabulary)})
        for label, side in (("a", a), ("b", b))
    }
    return Difference(not first, verdict, index, sides, findings)


def compare(a: Prompt, b: Prompt, tolerance: float = 0.0) -> dict[str, Finding]:
    """A finding for each aspect, with causes before consequences. `tolerance` is for row values."""
    a, b = a.like(b), b.like(a)
    return {
        "tokens": _tokens(a, b),
        "runs": _runs(a, b),
        "timestamps": _timestamps(a, b),
        "positions": _positions(a, b),
        "delta": _delta(a, b),
        "model": _model(a, b),
        "grids": _grids(a, b),
        "pruning": _pruning(a, b),
        "rows": _rows(a, b, tolerance),
    }


def _context(side: Prompt, index: int, vocabulary: Vocabulary | None) -> dict[str, str]:
    def spelt(ids: list[int], kept: slice) -> str:
        words = []
        for token, count in [(token, len(list(run))) for token, run in groupby(ids)][kept]:
            word = vocabulary.spell([token]) if vocabulary else str(token)
            words += [word] * count if count < 4 else [f"{word}*{count}"]
        return ("" if vocabulary else " ").join(words)

    return {
        "before": spelt(side.ids[:index].tolist(), slice(-_BEFORE, None)),
        "after": spelt(side.ids[index:].tolist(), slice(_AFTER)),
    }


def _absent(a: object, b: object, what: str) -> Finding:
    if a is None and b is None:
        return Finding(NOT_COMPARED, f"neither side has {what}")
    return Finding(NOT_COMPARED, f"only {'B' if a is None else 'A'} has {what}")


def _first_unequal(a: Any, b: Any) -> int:
    """The first index at which two sequences differ, which may be the end of the shorter."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def _tokens(a: Prompt, b: Prompt) -> Finding:
    ids_a, ids_b = a.ids.tolist(), b.ids.tolist()
    if ids_a == ids_b:
        return Finding(SAME, counted(len(ids_a), "token"))
    start = _first_unequal(ids_a, ids_b)
    tail = _first_unequal(ids_a[start:][::-1], ids_b[start:][::-1])
    missing, extra = _surplus(a, b, start, tail), _surplus(b, a, start, tail)
    parts = [_tally(kinds, how) for kinds, how in ((missing, "missing"), (extra, "extra")) if kinds]
    what = "; ".join(parts) or "the same tokens come in another order"
    details = {"missing": _record(missing), "extra": _record(extra)}
    return Finding(DIFFERS, f"first difference at index {start}; {what}", start, details)


def _surplus(ours: Prompt, theirs: Prompt, start: int, tail: int) -> Counter[str]:
    """The kinds of token that `ours` has more of, between the shared start and the shared end.

    Ids are counted, since aligning thousands of equal pads has no one answer. An id such as a digit
    may be text in one place and a timestamp in another, so timestamps that `theirs` lacks are
    charged first, and those that it has are charged last.
    """
    stop = len(ours.ids) - tail
    owed = Counter(ours.ids[start:stop].tolist())
    owed -= Counter(theirs.ids[start : len(theirs.ids) - tail].tolist())
    roles = np.zeros_like(ours.ids) if ours.roles is None else ours.roles
    turn = np.ones_like(ours.ids)
    for role, span in stretches(roles):
        if role in LABELS:
            with_marker = ours.ids[span.offset : span.stop + 1]
            turn[span.offset : span.stop] = 2 * bool(occurrences(theirs.ids, with_marker))
    kinds: Counter[str] = Counter()
    order = start + np.argsort(turn[start:stop], kind="stable")
    for token, role in zip(ours.ids[order].tolist(), roles[order].tolist(), strict=True):
        if owed[token]:
            owed[token] -= 1
            kinds[_KINDS.get(role, "other")] += 1
    return kinds


def _tally(kinds: Counter[str], how: str) -> str:
    known = [
        f"{kinds[kind]:,} " + (f"is a {kind}" if kinds[kind] == 1 else f"are {kind}s")
        for kind in dict.fromkeys(_KINDS.values())
        if kinds[kind]
    ]
    listed = " and ".join(filter(None, [", ".join(known[:-1]), *known[-1:]]))
    return f"{counted(kinds.total(), 'token')} {how}" + f", of which {listed}" * bool(known)


def _record(kinds: Counter[str]) -> dict[str, int]:
    named = {f"{kind.replace(' ', '_')}s": kinds[kind] for kind in _KINDS.values()}
    return {"total": kinds.total(), **named, "other": kinds["other"]}


def _runs(a: Prompt, b: Prompt) -> Finding:
    runs_a, runs_b = a.runs, b.runs
    if runs_a is None or runs_b is None:
        return Finding(NOT_COMPARED, "it takes a handoff or --model to tell pads from text")
    if runs_a == runs_b:
        return Finding(SAME, counted(len(runs_a), "run"))
    number = _first_unequal(runs_a, runs_b)
    ours, theirs = (runs[number] if number < len(runs) else None for runs in (runs_a, runs_b))
    message = f"run {number} is {ours or 'absent'} in A and {theirs or 'absent'} in B"
    if len(runs_a) != len(runs_b):
        message += f"; A has {counted(len(runs_a), 'run')} and B has {len(runs_b):,}"
    index = min(run.offset for run in (ours, theirs) if run)
    return Finding(DIFFERS, message, index, {"run": number})


def _timestamps(a: Prompt, b: Prompt) -> Finding:
    if a.timestamps is None or b.timestamps is None:
        return _absent(a.timestamps, b.timestamps, "timestamps in seconds")
    if len(a.timestamps) != len(b.timestamps):
        videos = counted(len(a.timestamps), "video")
        return Finding(DIFFERS, f"A has times for {videos} and B for {len(b.timestamps)}")
    for video, times in enumerate(zip(a.timestamps, b.timestamps, strict=True)):
        spelt = [["absent" if t is None else f"{t + 0.0!r} s" for t in each] for each in times]
        if spelt[0] != spelt[1]:  # as text, where NaN equals itself
            group = _first_unequal(*spelt)
            ours, theirs = ([*each, "absent"][group] for each in spelt)
            message = f"timestamp {group} of video {video} is {ours} in A and {theirs} in B"
            return Finding(DIFFERS, message, details={"video": video, "group": group})
    return Finding(SAME, counted(sum(map(len, a.timestamps)), "timestamp"))


def _positions(a: Prompt, b: Prompt) -> Finding:
    problems = [
        f"{side}'s positions cover {counted(each.positions.shape[1], 'token')} but its prompt "
        f"has {len(each.ids):,}"
        for side, each in (("A", a), ("B", b))
        if each.positions is not None and each.positions.shape[1] != len(each.ids)
    ]
    if a.positions is None or b.positions is None:
        absent = _absent(a.positions, b.positions, "positions that can be read")
        return Finding(DIFFERS, problems[0]) if problems else absent
    shared, longer = sorted([a.positions.shape[1], b.positions.shape[1]])
    wrong = np.flatnonzero((a.positions[:, :shared] != b.positions[:, :shared]).any(axis=0))
    index = int(wrong[0]) if wrong.size else None
    if index is not None:
        ours, theirs = (each[:, index].squeeze().tolist() for each in (a.positions, b.positions))
        problems.append(
            f"token {index} has position {ours} in A and {theirs} in B; positions differ at "
            f"{counted(wrong.size, 'token')}, the last at index {wrong[-1]}"
        )
    elif shared != longer and not problems:
        problems.append(f"they agree until the shorter side ends, at index {shared}")
    if problems:
        return Finding(DIFFERS, "; ".join(problems), index, {"count": wrong.size})
    return Finding(SAME, counted(shared, "token"))


def _delta(a: Prompt, b: Prompt) -> Finding:
    if a.delta is None or b.delta is None:
        return _absent(a.delta, b.delta, "a delta")
    if a.delta == b.delta:
        return Finding(SAME, f"{a.delta:,}")
    return Finding(DIFFERS, f"the delta is {a.delta:,} in A and {b.delta:,} in B")


def _model(a: Prompt, b: Prompt) -> Finding:
    if not (a.handoff and b.handoff):
        return _absent(a.handoff, b.handoff, "a model's identity")
    ours, theirs = a.handoff.model.facts(), b.handoff.model.facts()
    if not (paths := [path for path in ours if ours[path] != theirs[path]]):
        return Finding(SAME, a.handoff.model.family)
    first, *others = paths
    message = f"the model's {first} is {ours[first]!r} in A and {theirs[first]!r} in B"
    message += f"; also {', '.join(others)}" * bool(others)
    return Finding(DIFFERS, message, details={"fields": paths})


def _grids(a: Prompt, b: Prompt) -> Finding:
    if not (a.handoff and b.handoff):
        return _absent(a.handoff, b.handoff, "grids")
    ours, theirs = ([_shape(item) for item in each.items] for each in (a.handoff, b.handoff))
    if ours == theirs:
        return Finding(SAME, counted(len(ours), "item"))
    number = _first_unequal(ours, theirs)
    first, second = ([*each, "absent"][number] for each in (ours, theirs))
    message = f"item {number} is {first} in A and {second} in B"
    return Finding(DIFFERS, message, details={"item": number})


def _shape(item: Item) -> str:
    step = "" if item.seconds_per_step is None else f" at {item.seconds_per_step} s a step"
    return f"{item.modality} {size_of(item).removeprefix('grid ')}{step}"


def _pruning(a: Prompt, b: Prompt) -> Finding:
    """Under plain positions, the same tokens can stand for other cells."""
    ours, theirs = (
        [item.retention_mask for item in each.handoff.items] if each.handoff else []
        for each in (a, b)
    )
    if not any([*ours, *theirs]):
        return Finding(NOT_COMPARED, "neither side has a retention mask")
    if not (a.handoff and b.handoff):
        return _absent(a.handoff, b.handoff, "a retention mask")
    if len(ours) != len(theirs):
        return Finding(NOT_COMPARED, "the sides have different numbers of items")
    if ours == theirs:
        return Finding(SAME, counted(sum(map(bool, ours)), "pruned item"))
    number = _first_unequal(ours, theirs)
    first, second = ours[number], theirs[number]
    if first is None or second is None:
        message = f"item {number} is pruned only in {'B' if first is None else 'A'}"
    elif changed := int.from_bytes(first, "little") ^ int.from_bytes(second, "little"):
        cell = (changed & -changed).bit_length() - 1
        side = "A" if int.from_bytes(first, "little") >> cell & 1 else "B"
        message = f"cell {cell} of item {number} is kept only in {side}"
    else:
        message = f"item {number} has a mask of {len(first)} bytes in A and {len(second)} in B"
    return Finding(DIFFERS, message, details={"item": number})


def _rows(a: Prompt, b: Prompt, tolerance: float) -> Finding:
    if not (a.handoff and b.handoff):
        return _absent(a.handoff, b.handoff, "rows")
    if len(a.handoff.items) != len(b.handoff.items):
        return Finding(NOT_COMPARED, "the sides have different numbers of items")
    unread, num_rows, largest = [], 0, 0.0
    for number, (item, other) in enumerate(zip(a.handoff.items, b.handoff.items, strict=True)):
        if item.rows.shape != other.rows.shape:
            shapes = f"{list(item.rows.shape)} in A and {list(other.rows.shape)} in B"
            return Finding(DIFFERS, f"item {number} has rows {shapes}", details={"item": number})
        ours, theirs = inline_array(item.rows), inline_array(other.rows)
        if ours is None or theirs is None:
            unread.append(number)
            continue
        blocks = (slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(ours), _ROWS_AT_ONCE))
        gaps = np.concatenate([_gaps(ours[each], theirs[each]).max(axis=1) for each in blocks])
        if (wrong := np.flatnonzero(gaps > tolerance)).size:
            row = int(wrong[0])
            column = int(np.argmax(_gaps(ours[row], theirs[row]) > tolerance))
            level = column // (a.handoff.model.hidden_size or math.inf)
            index = _token_of(item, row)
            message = (
                f"row {row} of item {number} differs at token {index}, first on "
                f"{f'deepstack level {level - 1}' if level else 'the main level'}; "
                f"rows that differ: {wrong.size:,} of {len(ours):,}, by up to {gaps.max():.3g}"
            )
            details = {"item": number, "row": row, "column": column, "count": wrong.size}
            return Finding(DIFFERS, message, index, details | {"largest": float(gaps.max())})
        num_rows, largest = num_rows + len(ours), max(largest, gaps.max())
    if unread:
        return Finding(NOT_COMPARED, f"those of items {unread} are under a lease, or unreadable")
    return Finding(SAME, counted(num_rows, "row") + f", to within {largest:.3g}" * bool(largest))


def _gaps(ours: Array, theirs: Array) -> Array:
    """Absolute differences. A NaN is infinitely far from anything but another NaN."""
    with np.errstate(all="ignore"):
        x, y = ours.astype(np.float64), theirs.astype(np.float64)
        gaps = np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf)
    return np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, gaps)


def _token_of(item: Item, row: int) -> int | None:
    for run in item.runs:
        if row < run.length:
            return run.offset + row
        row -= run.length
    return None
